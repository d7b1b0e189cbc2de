"""What an object's files are called, how it is cut into blocks, and what those cost."""

import hashlib
import struct
from collections.abc import Iterable, Iterator

from zlib_ng.zlib_ng import crc32  # the same sums as zlib's, several times as fast

from ..ranges import Range, Ranges, align

PAGE = 4096
SEGMENT = 32 << 10  # has a checksum of its own, so that a small read need not check a block
RECORD, STAGED = ".record", ".new"  # after the name of the data file
SHARDS = 256  # directories, by the first byte of the keys in them
HEAD_BYTES = 64  # of a record, before its slots
SLOT = struct.Struct("<QQ")  # a block's mark and last use, which its checksums follow


def key_of(identity: object) -> bytes:
    return hashlib.sha256(repr(identity).encode()).digest()[:16]


def bucket_key(
    bucket_url: str, key: str, size: int, version: str | int, block_size: int = 1 << 20
) -> bytes:
    """`version` is the object's ETag, or its mtime in ns if it has none."""
    return key_of((bucket_url, block_size, key, size, version))


def data_path(directory: str, key: bytes) -> str:
    name = key.hex()
    return f"{directory}/objects/{name[:2]}/{name}"


def block_cost(length: int) -> int:
    """With a page for the record, which is what an object of one block takes."""
    return -(-length // PAGE) * PAGE + PAGE


def ranges_cost(ranges: Ranges, block_size: int) -> int:
    """Of whole blocks."""
    return sum(
        -((start - stop) // PAGE) * PAGE + -((start - stop) // block_size) * PAGE
        for start, stop in ranges
    )


def runs(numbers: Iterable[int]) -> Iterator[range]:
    """Ascending numbers, with neighbours joined."""
    first = stop = -1
    for number in numbers:
        if number != stop:
            if first >= 0:
                yield range(first, stop)
            first = number
        stop = number + 1
    if first >= 0:
        yield range(first, stop)


class Shape:
    """One object as blocks."""

    __slots__ = ("block_size", "count", "key", "size", "slot_bytes")

    def __init__(self, key: bytes, size: int, block_size: int) -> None:
        self.key, self.size, self.block_size = key, size, block_size
        self.count = -(-size // block_size)
        self.slot_bytes = SLOT.size + 8 * -(-min(size, block_size) // (2 * SEGMENT))

    def length(self, number: int) -> int:
        return min(self.block_size, self.size - number * self.block_size)

    def span(self, run: range) -> Range:
        return run.start * self.block_size, min(run.stop * self.block_size, self.size)

    def ranges(self, numbers: Iterable[int]) -> Ranges:
        return tuple(self.span(run) for run in runs(numbers))

    def aligned(self, ranges: Iterable[Range]) -> Ranges:
        return align((own for own in ranges if own[0] < own[1]), self.block_size, self.size)

    def numbers(self, ranges: Iterable[Range]) -> list[int]:
        size = self.block_size
        return [n for a, b in self.aligned(ranges) for n in range(a // size, -(-b // size))]

    def cost(self, numbers: Iterable[int]) -> int:
        return sum(block_cost(self.length(number)) for number in numbers)

    def slot_at(self, number: int) -> int:
        return HEAD_BYTES + number * self.slot_bytes

    def seed(self, number: int) -> int:
        """Plus a segment's place, its checksum starts from this, so no other's bytes pass."""
        return crc32(self.key, number) >> 1


def checksums(seed: int, data: memoryview) -> bytes:
    sums = [
        crc32(data[at : at + SEGMENT], seed + at // SEGMENT & 0xFFFFFFFF)
        for at in range(0, len(data), SEGMENT)
    ]
    return struct.pack(f"<{len(sums)}I", *sums)
