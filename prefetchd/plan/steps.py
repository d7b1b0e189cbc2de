"""The order in which a plan that may not fit is admitted: most requests saved for the size first.

A shuffled row costs a request for each column, however narrow. So metadata comes first, then narrow
columns, and then the rest, a fragment after another. Older fragments come first, and no step
depends on a newer one, so that a commit or a new budget moves as little as it can.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..model import File, FilePlan, Steps
from ..ranges import Range, merge, subtract, total
from .parts import Part, merged_files

NARROW = (64, 512, 4096)  # bytes a row, for each class of narrow columns
_METADATA, _WIDE = 0, len(NARROW) + 1
_LEAST_SLICE = 1 << 20
_SHARE = 8  # of the bytes before it, a larger step has an eighth at most


def steps_of(opening: Part, fragments: Iterable[tuple[int, Sequence[Part]]]) -> Steps:
    """Each fragment is given as its number of rows, or 0 if that is unknown, and its parts."""
    classes = [_Class() for _ in range(_WIDE + 1)]
    classes[_METADATA].steps.append(opening.files)
    for rows, parts in fragments:
        for class_, plans in _classed(rows, parts).items():
            classes[class_].add(plans)
    narrow = sum(len(own.steps) for own in classes[:_WIDE])
    return Steps(tuple(step for own in classes for step in own.steps), narrow)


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


class _Class:
    """The steps of one class. Each is small beside all that comes before it.

    So any budget is nearly filled, though none is known here, and the number of slices grows only
    with the logarithm of the table's size.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[FilePlan, ...]] = []
        self._size = 0

    @property
    def _limit(self) -> int:
        """A power of two, so that slices end where a cache's blocks do."""
        return 1 << max(self._size // _SHARE, _LEAST_SLICE).bit_length() - 1

    def add(self, plans: Sequence[FilePlan]) -> None:
        whole = merged_files([Part(tuple(plans))])
        if (size := sum(total(plan.ranges) for plan in whole)) <= self._limit:
            self.steps.append(whole)
            self._size += size
            return
        step, size = list[FilePlan](), 0
        for file, (start, stop) in ((plan.file, span) for plan in whole for span in plan.ranges):
            while start < stop:
                end = min(start - start % (limit := self._limit) + limit, stop)
                if size + end - start > limit:
                    self.add(step)
                    step, size = [], 0
                step.append(FilePlan(file, ((start, end),)))
                start, size = end, size + end - start
        self.add(step)
