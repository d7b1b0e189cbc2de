"""Reads the footer of a 2.x data file: where its tail starts and where each column lies."""

import struct
from bisect import bisect_right
from collections.abc import Iterable

from ...errors import CorruptError
from ...model import File
from ...ranges import Range, merge, total
from ...system.source import Source
from .proto import decode

MAX_METADATA_BYTES = 256 << 20
_FOOTER = struct.Struct("<QQQIIHH4s")
_ENTRY = struct.Struct("<QQ")
_VERSIONS = {(0, 3), (2, 0), (2, 1), (2, 2), (2, 3)}
# Reading this much that we do not need is cheaper than asking the mount again.
_CHEAP_GAP = 64 << 10


class Footer:
    """Reads only bytes of the tail, which every plan of this file includes."""

    def __init__(self, source: Source, file: File, last_bytes: int) -> None:
        self._source, self._file = source, file
        if file.size < _FOOTER.size:
            raise self._damaged("it is too short for a footer")
        start = max(file.size - last_bytes, 0)
        data = source.read(file, start, file.size)
        self._starts, self._chunks = [start], [data]
        metadata, self._table, buffers, buffer_count, self.column_count, *version, magic = (
            _FOOTER.unpack_from(data, len(data) - _FOOTER.size)
        )
        if magic != b"LANC":
            raise self._damaged('it does not end in "LANC"')
        if tuple(version) not in _VERSIONS:
            problem = f"file version {version[0]}.{version[1]} is unknown"
            raise CorruptError(f"{file.path}: {problem}", file.path)
        table_stop = self._table + self.column_count * _ENTRY.size
        if not buffer_count or not metadata <= self._table <= table_stop <= buffers < file.size:
            raise self._damaged("its tables are out of order")
        self._metadata_start = metadata
        if start > metadata > start - _CHEAP_GAP:
            self._load([(metadata, file.size)])
        position, size = _ENTRY.unpack(self._bytes(buffers, buffers + _ENTRY.size))
        if position + size > metadata:
            raise self._damaged("its schema lies past its column metadata")
        self._schema = (position, position + size)
        # The reader takes the last bytes blindly, then goes back as far as the schema.
        self.tail = (min(start, position), file.size)
        # Global buffers other than the schema belong to no column, so any read may want them.
        table = self._bytes(buffers, buffers + buffer_count * _ENTRY.size)
        others = [(at, at + length) for at, length in _ENTRY.iter_unpack(table)]
        if any(stop > file.size for _, stop in others):
            raise self._damaged("a buffer lies past its end")
        self.shared = merge([self.tail, *others])

    def buffers(self, indices: Iterable[int]) -> dict[int, list[Range]]:
        """The page and column buffers of each of these columns."""
        entries = {index: self._table + index * _ENTRY.size for index in indices}
        if entries and max(entries) >= self.column_count:
            raise self._damaged(f"it has no column {max(entries)}")
        self._load([(at, at + _ENTRY.size) for at in entries.values()])
        places = {}
        for index, at in entries.items():
            position, size = _ENTRY.unpack(self._bytes(at, at + _ENTRY.size))
            if position < self._metadata_start or position + size > self._table:
                raise self._damaged(f"the metadata of column {index} is misplaced")
            places[index] = (position, position + size)
        self._check_limit(total(places.values()))
        self._load(places.values())
        return {index: self._column(self._bytes(*place)) for index, place in places.items()}

    def mentions(self, text: bytes) -> bool:
        """Whether the file's own schema has `text` anywhere. Far cheaper than decoding it."""
        return text in self._bytes(*self._schema)

    def fields(self) -> list[bytes]:
        """The file's own schema, which keeps the names that its columns were written with."""
        descriptor = decode("FileDescriptor", self._bytes(*self._schema), self._file.path)
        return list(descriptor.schema.fields)

    def _column(self, data: bytes) -> list[Range]:
        column = decode("ColumnMetadata", data, self._file.path)
        spans = []
        for holder in (*column.pages, column):
            offsets, sizes = holder.offsets, holder.sizes
            if len(offsets) != len(sizes):
                raise self._damaged("a page has unequal numbers of offsets and sizes")
            for start, size in zip(offsets, sizes, strict=True):
                if start + size > self._file.size:
                    raise self._damaged("a page lies past its end")
                spans.append((start, start + size))
        return spans

    def _held(self, start: int, stop: int) -> bytes | None:
        index = bisect_right(self._starts, start) - 1
        if index < 0 or stop > self._starts[index] + len(self._chunks[index]):
            return None
        return self._chunks[index][start - self._starts[index] : stop - self._starts[index]]

    def _load(self, spans: Iterable[Range]) -> None:
        if self._starts[0] <= self._metadata_start:
            return  # one chunk holds it all
        absent = merge([span for span in spans if self._held(*span) is None], _CHEAP_GAP)
        self._check_limit(total(absent))
        for start, stop in absent:
            index = bisect_right(self._starts, start)
            self._starts.insert(index, start)
            self._chunks.insert(index, self._source.read(self._file, start, stop))

    def _bytes(self, start: int, stop: int) -> bytes:
        if (data := self._held(start, stop)) is not None:
            return data
        if stop > self._file.size:
            raise self._damaged(f"it points to byte {stop}, past its end")
        self._check_limit(stop - start)
        return self._source.read(self._file, start, stop)

    def _check_limit(self, size: int) -> None:
        if size > MAX_METADATA_BYTES:
            raise self._damaged("its metadata is over the limit of 256 MiB")

    def _damaged(self, problem: str) -> CorruptError:
        return CorruptError(f"{self._file.path}: damaged footer: {problem}", self._file.path)
