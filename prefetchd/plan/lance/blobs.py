"""Where the payloads of blob columns are. They lie outside every page."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from ...errors import CorruptError, FileMissingError, UnreachableError
from ...model import File, FilePlan
from ...ranges import Range, Ranges, merge, subtract, total, within
from ...system.source import Source, blaming_the_store, inside
from ..isolated import isolated
from ..parts import Part
from .footer import Footer
from .fragments import Need
from .locations import Locations, as_uri, bypassed, is_remote
from .proto import decode
from .pylance import LanceRefusal, asking_lance, too_old
from .schema import Schema

_IN_FILE, _PACKED, _DEDICATED, _EXTERNAL, _MANAGED, _MANAGED_IN_BASE = range(6)
_DESCRIPTOR = ["kind", "position", "size", "blob_id", "blob_uri"]
_ALIGNMENT = 64
_TO_THE_END = 2**64


def inline_payloads(footer: Footer) -> Ranges:
    """All that no column's buffers take up."""
    columns = footer.buffers(range(footer.column_count)).values()
    spans = [span for column in columns for span in column if span[1] > span[0]]
    # Left in, the padding after each page would drag in a cache block of every other column.
    if all(start % _ALIGNMENT == 0 for start, _ in spans):
        spans = [(start, stop + -stop % _ALIGNMENT) for start, stop in spans]
    return subtract(((0, footer.tail[0]),), merge(spans))


def _own_schema(footer: Footer, path: str) -> Schema:
    """Here a newer blob is a struct whose children have no ids, marked as the older blobs are."""
    return Schema([raw for raw in footer.fields() if decode("Field", raw, path).id >= 0], path)


def columns_with_payloads(footer: Footer, path: str) -> set[int]:
    """The indices of the file's columns that may point outside their own pages."""
    if not (footer.mentions(b"lance-encoding:blob") or footer.mentions(b"lance.blob.")):
        return set()
    schema = _own_schema(footer, path)
    marked = schema.inline_blobs | schema.described_blobs
    if (stored := schema.stored(footer.column_count)) is None:
        return set(range(footer.column_count)) if marked else set()
    return {at for at, column in enumerate(stored) if column.id in marked}


def plan_described(
    source: Source, file: File, footer: Footer, need: Need, locations: Locations, gap: int
) -> Part:
    """The payloads that the file's descriptors point to, deleted rows' included."""
    assert need.columns is not None
    wanted = need.columns.described_blobs
    schema = _own_schema(footer, file.path)
    blobs = schema.described_blobs | (schema.inline_blobs & schema.structs)
    holders = {schema.by_id[blob].lineage()[0] for blob in blobs}
    # By position, since a file that was written apart from the table has ids of its own.
    stored = schema.stored(footer.column_count) or []
    tops = {stored[at].lineage()[0] for at, id_ in need.columns.columns if stored and id_ in wanted}
    chosen = sorted(tops & holders or holders, key=attrgetter("id"))
    spans: dict[str, list[Range]] = defaultdict(list)
    unreachable, note = None, Part()
    with blaming_the_store(source, file.path):
        descriptors = isolated(file.path, _descriptors, file, [column.name for column in chosen])
    for kind, position, size, blob_id, uri in descriptors:
        try:
            if size or kind == _EXTERNAL:
                path = _holder(kind, blob_id, uri, need, locations)
                spans[path].append((position, position + size if size else _TO_THE_END))
                if kind == _EXTERNAL and not blob_id and not note.warning and is_remote(uri):
                    note = bypassed(uri.rpartition("/")[0])
        except UnreachableError as error:
            unreachable = error
    plans = []
    for path, ranges in spans.items():
        try:
            holder = source.stat(path)
        except UnreachableError as error:
            unreachable = error
        else:
            plans.append(FilePlan(holder, tuple(within(merge(ranges, gap), (0, holder.size)))))
    cost = sum(total(plan.ranges) for plan in plans)
    return Part(tuple(plans), ((wanted[0], cost),), note.warning, note.complete, unreachable)


def plan_undescribed(source: Source, need: Need, locations: Locations) -> list[FilePlan]:
    """Every blob file that a data file may use, short of external ones."""
    plans: list[FilePlan] = []
    for directory in (need.path.removesuffix(".lance"), locations.path(need.base_id, "", "_blobs")):
        try:
            plans += map(FilePlan.whole, source.walk(directory))
        except FileMissingError:
            continue
    return plans


def _holder(kind: int, blob_id: int, uri: str, need: Need, locations: Locations) -> str:
    if kind == _IN_FILE:
        return need.path
    if kind in (_PACKED, _DEDICATED):
        return f"{need.path.removesuffix('.lance')}/{f'{blob_id:032b}'[::-1]}.blob"
    if kind == _EXTERNAL:
        return inside(locations.base(blob_id), uri, need.path) if blob_id else locations.local(uri)
    if kind in (_MANAGED, _MANAGED_IN_BASE):  # the second after a clone is compacted
        return inside(locations.base(need.base_id if kind == _MANAGED else blob_id), uri, need.path)
    raise CorruptError(f"{need.path}: blob kind {kind} is unknown", need.path)


def _descriptors(file: File, names: list[str]) -> list[tuple[int, int, int, int, str]]:
    try:
        with asking_lance() as lance:
            quoted = [f"`{name.replace('`', '``')}`" for name in names]
            reader = lance.file.LanceFileReader(as_uri(file.real_path), columns=quoted)
            found = [
                array
                for batch in reader.read_all(batch_readahead=1).to_batches()
                for column in batch.columns
                for array in _descriptor_arrays(column)
            ]
    except LanceRefusal as error:
        problem = f"its blob descriptors cannot be read ({too_old('that') or error})"
        raise CorruptError(f"{file.path}: {problem}", file.path) from None
    if not found:
        raise CorruptError(f"{file.path}: it has no blob descriptors", file.path)
    columns = ([array.field(name).to_pylist() for name in _DESCRIPTOR] for array in found)
    return [row for values in columns for row in zip(*values, strict=True)]


def _descriptor_arrays(array: Any) -> Iterator[Any]:
    """Blobs may be nested in structs and lists."""
    import pyarrow

    if pyarrow.types.is_struct(array.type):
        if {field.name for field in array.type} >= set(_DESCRIPTOR):
            yield array.drop_null()
        else:
            for child in array.flatten():
                yield from _descriptor_arrays(child)
    elif pyarrow.types.is_nested(array.type):
        yield from _descriptor_arrays(array.values)
