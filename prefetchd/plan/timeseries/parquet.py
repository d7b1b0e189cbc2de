"""Reads a Parquet footer: each row group's index values, and where its chunks lie."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import CorruptError
from ...model import File
from ...ranges import Range
from ...system.source import Source
from ..isolated import isolated

MAX_FOOTER_BYTES = 256 << 20
_NANOSECONDS = {"milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
_ANY = (-(2**127), 2**127)


class RowGroup(NamedTuple):
    first: int
    last: int
    chunks: tuple[tuple[int, Range], ...]  # the position of a wanted column, and bytes of it


class Footer(NamedTuple):
    tail: Range  # the page index and the footer
    groups: tuple[RowGroup, ...]


def read_footer(source: Source, file: File, index: str, columns: Sequence[str]) -> Footer:
    ending = source.read(file, max(file.size - 8, 0), file.size)
    length = int.from_bytes(ending[:4], "little")
    if ending[4:] != b"PAR1" or length + 12 > file.size:
        raise _damaged(file, 'it does not end in a length and "PAR1"')
    if length > MAX_FOOTER_BYTES:
        raise _damaged(file, "it is over the limit of 256 MiB")
    data = source.read(file, file.size - 8 - length, file.size)
    return isolated(file.path, _decode, file, data, index, columns)


def _damaged(file: File, problem: str) -> CorruptError:
    return CorruptError(f"{file.path}: damaged footer: {problem}", file.path)


def _decode(file: File, data: bytes, index: str, columns: Sequence[str]) -> Footer:
    import pyarrow
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(pyarrow.BufferReader(data))
        return _parse(metadata, file.size - len(data), file.size, index, columns)
    except (pyarrow.ArrowException, OSError, ValueError, LookupError) as error:
        raise _damaged(file, " ".join(str(error).split())[:200]) from None


def _parse(metadata: Any, start: int, size: int, index: str, columns: Sequence[str]) -> Footer:
    leaves = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
    positions = {name: at for at, name in enumerate(columns)}
    wanted = {}
    for leaf, path in enumerate(leaves):
        parts = path.split(".")  # a name may hold dots too, so try each prefix
        for name in (".".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            if name in positions:
                wanted[leaf] = positions[name]
    index_leaf = leaves.index(index)
    groups, data_stop = [], 4
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        chunks = [(at, span) for leaf, at in wanted.items() for span in _spans(group.column(leaf))]
        data_stop = max(data_stop, _spans(group.column(len(leaves) - 1))[0][1])
        if not all(0 <= low <= high <= start for _, (low, high) in [*chunks, (0, (0, data_stop))]):
            raise ValueError("a column chunk lies outside the data")
        groups.append(RowGroup(*_index_values(group.column(index_leaf)), tuple(chunks)))
    return Footer((data_stop, size), tuple(groups))


def _spans(chunk: Any) -> list[Range]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    spans = [(start, start + chunk.total_compressed_size)]
    if offset := getattr(chunk, "bloom_filter_offset", None):
        spans.append((offset, offset + (chunk.bloom_filter_length or 0)))
    return spans


def _index_values(chunk: Any) -> tuple[int, int]:
    """The least and greatest. Without statistics that we understand, any."""
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max or chunk.physical_type != "INT64":
        return _ANY
    kind = json.loads(statistics.logical_type.to_json())
    first, last = statistics.min_raw, statistics.max_raw
    if kind.get("Type") == "Timestamp":
        scale = _NANOSECONDS.get(kind.get("timeUnit"))
        return (first * scale, last * scale + scale - 1) if scale else _ANY
    return (first % 2**64, last % 2**64) if kind.get("isSigned") is False else (first, last)
