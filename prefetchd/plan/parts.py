"""What planning one file yields, and how such parts add up to a plan."""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from ..errors import CorruptError, PrefetchError, UsageError
from ..model import File, FilePlan, Plan, Selection, Snapshot
from ..ranges import merge
from ..system.source import Source

_MOST_WARNINGS = 20


class Part(NamedTuple):
    files: tuple[FilePlan, ...] = ()
    costs: tuple[tuple[int, int], ...] = ()  # a column's id, and its bytes here
    warning: str | None = None
    complete: bool = True
    unreachable: PrefetchError | None = None
    # For a partial selection: a column's id, or None for metadata, with bytes that belong to it.
    owned: tuple[tuple[int | None, FilePlan], ...] = ()


def sized_file(source: Source, path: str, size: int) -> File:
    """The file at `path`, which its table says has `size` bytes; 0 if it does not say."""
    file = source.stat(path)
    if not file.size or file.size != (size or file.size):
        expected = f", where its table says {size}" if size else ""
        raise CorruptError(f"{path}: damaged: it has {file.size} bytes{expected}", path)
    return file


def merged_files(parts: Iterable[Part]) -> tuple[FilePlan, ...]:
    """Each file once. One that a single part names stays the same object."""
    first: dict[str, FilePlan] = {}
    repeated: dict[str, list[FilePlan]] = {}
    for part in parts:
        for plan in part.files:
            if first.setdefault(plan.file.path, plan) is not plan:
                repeated.setdefault(plan.file.path, []).append(plan)
    for path, more in repeated.items():
        spans = [span for plan in (first[path], *more) for span in plan.ranges]
        first[path] = FilePlan(first[path].file, merge(spans))
    return tuple(first.values())


def summed_costs(parts: Iterable[Part]) -> Counter[int]:
    costs: Counter[int] = Counter()
    for part in parts:
        for column, size in part.costs:
            costs[column] += size
    return costs


def few_warnings(warnings: Iterable[str | None]) -> tuple[str, ...]:
    distinct = [warning for warning in dict.fromkeys(warnings) if warning]
    if len(distinct) > _MOST_WARNINGS:
        distinct[_MOST_WARNINGS:] = [f"and {len(distinct) - _MOST_WARNINGS} more warnings"]
    return tuple(distinct)


def unstaged(table: str, snapshot: Snapshot, why: str) -> Plan:
    return Plan(table, snapshot.version, (), 0, (f"staged files of {table} are not warmed: {why}",))


def refuse_options(selection: Selection, keys: Iterable[str], table: str, kind: str) -> None:
    default = Selection()
    for key in keys:
        if getattr(selection, key) != getattr(default, key):
            raise UsageError(f'{table} is {kind}, to which "{key}" does not apply; drop it', table)


def require_if_whole(source: Source, table: str, sizes: Sequence[tuple[str, int]]) -> None:
    """Call before reading the footers of these files, each given with its stated size."""

    def whole() -> list[FilePlan]:
        files: list[File] = []
        source.each(lambda own: files.append(sized_file(source, *own)), sizes, itemgetter(0))
        return list(map(FilePlan.whole, files))

    if sizes and source.fetches_whole_files(table):
        source.require(whole)
