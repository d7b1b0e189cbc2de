"""The order in which a plan that may not fit is admitted: most requests saved for the size first.

A shuffled row costs a request for each column, however narrow. So metadata comes first, then narrow
columns, and then whole fragments of the rest. A step's place depends only on its own fragment, and
older fragments come first, so that a commit or a new budget moves as little as it can.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..model import File, FilePlan, Steps
from ..ranges import Range, merge, split, subtract, total
from .parts import Part, merged_files

NARROW = (64, 512, 4096)  # bytes a row, for each class of narrow columns
_METADATA, _WIDE = 0, len(NARROW) + 1
_LARGEST_STEP = 1 << 30  # or a table of one huge fragment would get nothing
_SLICE = 256 << 20


def steps_of(opening: Part, fragments: Iterable[tuple[int, Sequence[Part]]]) -> Steps:
    """Each fragment is given as its number of rows, or 0 if that is unknown, and its parts."""
    classes: list[list[tuple[FilePlan, ...]]] = [[opening.files], *([] for _ in range(_WIDE))]
    for rows, parts in fragments:
        for class_, plans in _classed(rows, parts).items():
            classes[class_] += _sliced(merged_files([Part(tuple(plans))]))
    return Steps(tuple(step for own in classes for step in own), sum(map(len, classes[:_WIDE])))


def _classed(rows: int, parts: Sequence[Part]) -> dict[int, list[FilePlan]]:
    sizes: Counter[int | None] = Counter()
    for part in parts:
        for column, plan in part.owned:
            sizes[column] += total(plan.ranges)
    found: dict[int, list[FilePlan]] = defaultdict(list)
    for part in parts:
        last = _METADATA if part.owned else _WIDE
        taken: dict[File, list[Range]] = defaultdict(list)
        for column, plan in part.owned:
            class_ = 1 + bisect_left(NARROW, sizes[column] / rows) if rows else _WIDE
            class_ = _METADATA if column is None else class_
            found[class_].append(plan)
            taken[plan.file] += plan.ranges
            last = max(last, class_)
        for plan in part.files:  # the gaps between columns, or a file that is warmed whole
            if rest := subtract(plan.ranges, merge(taken[plan.file])):
                found[last].append(FilePlan(plan.file, rest))
    return found


def _sliced(plans: tuple[FilePlan, ...]) -> Iterator[tuple[FilePlan, ...]]:
    if sum(total(plan.ranges) for plan in plans) <= _LARGEST_STEP:
        yield plans
        return
    step, size = [], 0
    for plan in plans:
        for span in split(plan.ranges, _SLICE):
            step.append(FilePlan(plan.file, (span,)))
            if (size := size + span[1] - span[0]) >= _SLICE:
                yield merged_files([Part(tuple(step))])
                step, size = [], 0
    if step:
        yield merged_files([Part(tuple(step))])
