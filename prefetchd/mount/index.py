"""Which blocks are on disk, how large each is and when it was last used, in 28 bytes a block.

A node's disks hold tens of millions of blocks, and a dict takes hundreds of bytes for each. So
records lie packed in byte arrays, chosen by hash and searched with `find`.
"""

import struct
from collections.abc import Iterator

Block = bytes  # its file's key, of 16 bytes, and its number in the file, of 4
PAGE = 4096
_BLOCKS_A_BIN = 512
_TICK_NS = 100_000
_TIME, _ID = 6, 20
_RECORD = struct.Struct(f">{_TIME}s{_ID}sH")  # the last is its pages, and the flag below
_UNSAVED = 0x8000


def block_of(key: bytes, number: int) -> Block:
    return key + number.to_bytes(4, "big")


def number_of(block: Block) -> int:
    return int.from_bytes(block[16:], "big")


def _packed(used_ns: int) -> bytes:
    return (min(max(used_ns, 0), 2**63) // _TICK_NS).to_bytes(_TIME, "big")


def _unpacked(used: bytes | bytearray) -> int:
    return int.from_bytes(used, "big") * _TICK_NS


class Index:
    """Not thread-safe."""

    def __init__(self, expected: int = 0) -> None:
        """Small arrays waste memory as they grow, and large ones are slow to search."""
        self._width = min(max(expected // _BLOCKS_A_BIN, 1024), 1 << 16)
        self._bins = [bytearray() for _ in range(self._width)]
        self._unsaved: set[int] = set()  # the bins with uses that the disk does not know of
        self._hand = 0
        self.count = 0

    def __contains__(self, block: Block) -> bool:
        return block in self._bins[hash(block) % self._width]

    def add(self, block: Block, size: int, used_ns: int) -> None:
        pages = min(size // PAGE, _UNSAVED - 1)
        place, record = hash(block) % self._width, _RECORD.pack(_packed(used_ns), block, pages)
        self._bins[place] = self._bins[place] + record  # `+=` would take an eighth more
        self.count += 1

    def remove(self, block: Block) -> int | None:
        """Returns its size, if it was there."""
        records = self._bins[hash(block) % self._width]
        if (at := records.find(block) - _TIME) < 0:
            return None
        pages: int = _RECORD.unpack_from(records, at)[2] & ~_UNSAVED
        del records[at : at + _RECORD.size]
        self.count -= 1
        return pages * PAGE

    def used_at(self, block: Block) -> int | None:
        records = self._bins[hash(block) % self._width]
        at = records.find(block)
        return None if at < 0 else _unpacked(records[at - _TIME : at])

    def use(self, block: Block, used_ns: int, may_go_back: bool) -> None:
        records, used = self._bins[place := hash(block) % self._width], _packed(used_ns)
        if (at := records.find(block)) >= 0 and (may_go_back or records[at - _TIME : at] < used):
            records[at - _TIME : at] = used
            records[at + _ID] |= _UNSAVED >> 8
            self._unsaved.add(place)

    def unsaved_bins(self) -> int:
        return len(self._unsaved)

    def take_unsaved(self) -> list[tuple[Block, int]]:
        """Some of the blocks whose last use is not on disk, each with that time."""
        records, found = self._bins[self._unsaved.pop()], []
        for number, (used, block, pages) in enumerate(_RECORD.iter_unpack(bytes(records))):
            if pages & _UNSAVED:
                records[number * _RECORD.size + _TIME + _ID] &= ~(_UNSAVED >> 8)
                found.append((block, _unpacked(used)))
        return found

    def sample(self, count: int) -> Iterator[tuple[int, Block]]:
        """About `count` blocks with their times, or all. Each call goes on where the last ended."""
        for _ in range(self._width):
            self._hand = (self._hand + 1) % self._width
            if records := self._bins[self._hand]:
                for used, block, _ in _RECORD.iter_unpack(bytes(records)):
                    yield _unpacked(used), block
                if (count := count - len(records) // _RECORD.size) <= 0:
                    return
