"""Reads a manifest file."""

import struct
from typing import Any, NamedTuple

from ...errors import CorruptError
from ...model import File
from ...system.source import Source, check_size
from .proto import decode, decode_text

MAX_MANIFEST_BYTES = 1 << 30
MAX_FRAGMENTS = 5_000_000
# Deletions, stable row ids, two retired bits, base paths, no transaction file, overlays, covering
# indices, mixed file versions, spilled row ids, managed blobs, inline deletions, named deletion
# files.
_KNOWN_FLAGS = sum(1 << bit for bit in (0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 19, 21))
_FOOTER = struct.Struct("<QHH4s")


class Index(NamedTuple):
    name: str
    uuid: str
    field_ids: tuple[int, ...]
    base_id: int | None

    @property
    def is_internal(self) -> bool:
        """One of Lance's own, such as the record of fragments that were compacted."""
        return not self.field_ids or self.name.startswith("__lance_")


def base_of(message: Any) -> int | None:
    return int(message.base_id) if message.HasField("base_id") else None


class Manifest:
    def __init__(self, source: Source, file: File, version: int) -> None:
        self.path = file.path
        check_size(file, MAX_MANIFEST_BYTES, "manifest")
        if file.size < _FOOTER.size + 4:
            raise self._damaged(f"it has only {file.size} bytes")
        self._source, self._file = source, file
        # One read serves a small manifest; a big one is refused or trimmed by its footer first.
        self._tail_start = max(file.size - (1 << 20), 0)
        self._tail = source.read(file, self._tail_start, file.size)
        position, _, _, magic = _FOOTER.unpack(self._tail[-_FOOTER.size :])
        if magic != b"LANC":
            raise self._damaged('it does not end in "LANC"')
        self.position: int = position
        self.message = message = decode("Manifest", self._section(position), self.path)
        if message.version != version:
            raise self._damaged(f"it holds version {message.version}, not {version}")
        if len(message.fragments) > MAX_FRAGMENTS:
            raise self._damaged(f"it lists over {MAX_FRAGMENTS} fragments, which is the limit")
        self.fields: tuple[bytes, ...] = tuple(message.fields)
        self.fragments: list[bytes] = list(message.fragments)
        self.bases: dict[int, tuple[str, bool]] = {
            base.id: (decode_text(base.path, self.path), base.is_table) for base in message.bases
        }
        # Lance does not trust the row counts of writers too old to sign their manifests.
        self.counts_rows: bool = message.HasField("writer_version")
        unknown = message.reader_flags & ~_KNOWN_FLAGS
        self.unknown_flags = [bit for bit in range(64) if unknown >> bit & 1]

    def index_section(self) -> bytes | None:
        has_one = self.message.HasField("index_section")
        return self._section(self.message.index_section) if has_one else None

    def head(self) -> bytes:
        """All before the message, which refers to it by offset."""
        return self._bytes(0, self.position)

    def ending(self) -> bytes:
        """The footer, after the message's position."""
        return self._tail[8 - _FOOTER.size :]

    def indices(self) -> list[Index]:
        found = []
        for index in decode("IndexSection", self.index_section() or b"", self.path).indices:
            digits = index.uuid.value.hex()
            if len(digits) != 32:
                raise self._damaged("an index has no UUID")
            uuid = "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))
            name = decode_text(index.name, self.path)
            found.append(Index(name, uuid, tuple(index.fields), base_of(index)))
        return found

    def _section(self, position: int) -> bytes:
        length = int.from_bytes(self._bytes(position, position + 4), "little")
        return self._bytes(position + 4, position + 4 + length)

    def _bytes(self, start: int, stop: int) -> bytes:
        if stop > self._file.size - _FOOTER.size:
            raise self._damaged(f"it points to byte {stop}, past its end")
        if start >= self._tail_start:
            return self._tail[start - self._tail_start : stop - self._tail_start]
        return self._source.read(self._file, start, stop)

    def _damaged(self, problem: str) -> CorruptError:
        return CorruptError(f"{self.path}: damaged manifest: {problem}", self.path)
