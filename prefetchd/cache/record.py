"""The record beside a data file: which inode it describes, and a slot for each block.

A slot has a mark, a last use and checksums. A mark vouches for a block only if it was made from
the head's present epoch. So one write of a new epoch puts all blocks in doubt, and what a process
writes after a long suspension vouches for nothing. No write here depends on an earlier read.
"""

import contextlib
import errno
import functools
import json
import os
import struct
import sys
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import os_error
from .layout import HEAD_BYTES, SLOT, Shape, block_cost, runs

ABSENT = 0
TORN = 1  # it takes room but is not whole: being written, left by a kill, or damaged
_HEAD = struct.Struct("<QQQQQII")
_WORD = struct.Struct("<Q")
_LINKED_AT = HEAD_BYTES - _WORD.size
_SLOTS_A_READ = 4096
_MOST_NAME_BYTES = 1 << 16


@functools.cache
def boot() -> int:
    """Differs after each start of the kernel, which may have lost what was not synced."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return crc32(file.read())
    return int.from_bytes(os.urandom(4), "little")


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    if os.pwrite(fd, data, offset) != len(data):
        raise os_error(errno.ENOSPC)


class Head(NamedTuple):
    size: int
    inode: int
    generation: int  # tells apart the files that have had that number
    sealed_ns: int  # the data file's mtime whenever none of us is writing to it
    epoch: int  # even, and above TORN
    block_size: int

    @property
    def synced(self) -> int:
        """The mark of a block that is right, and on the disk for good."""
        return self.epoch

    @property
    def written(self) -> int:
        """The mark of one that is right until the machine goes down."""
        return self.epoch ^ (boot() << 1 | 1)


def read_head(fd: int) -> Head | None:
    raw = os.pread(fd, _HEAD.size, 0)
    if len(raw) < _HEAD.size:
        return None
    *fields, check = _HEAD.unpack(raw)
    return Head(*fields) if check == crc32(raw[:-4]) and fields[-1] else None


class Record:
    def __init__(self, fd: int, shape: Shape) -> None:
        self.fd, self.shape = fd, shape

    def write_head(self, head: Head) -> None:
        raw = _HEAD.pack(*head, 0)[:-4]
        write_all(self.fd, raw + crc32(raw).to_bytes(4, "little"), 0)

    def write_names(self, name: str, table: str) -> None:
        """For people, who list and clear the cache by table. The first line after the slots."""
        line = json.dumps({"name": name, "table": table}).encode() + b"\n"
        write_all(self.fd, line, self.shape.slot_at(self.shape.count))

    def names(self) -> tuple[str, str]:
        """The object's and its table's. Either may be empty."""
        raw = os.pread(self.fd, _MOST_NAME_BYTES, self.shape.slot_at(self.shape.count))
        try:
            found = json.loads(raw.partition(b"\n")[0])
            return str(found["name"]), str(found["table"])
        except (ValueError, LookupError, TypeError):
            return "", ""

    def linked_inode(self) -> int:
        return int.from_bytes(os.pread(self.fd, _WORD.size, _LINKED_AT), "little")

    def write_linked_inode(self, inode: int) -> None:
        write_all(self.fd, _WORD.pack(inode), _LINKED_AT)

    def slots(self, numbers: Iterable[int] | None = None) -> Iterator[tuple[int, int, int]]:
        """The number, mark and last use of these blocks, or of all."""
        shape, step = self.shape, self.shape.slot_bytes // _WORD.size
        for run in [range(shape.count)] if numbers is None else runs(numbers):
            for first in run[::_SLOTS_A_READ]:
                part = range(first, min(first + _SLOTS_A_READ, run.stop))
                size = len(part) * shape.slot_bytes
                raw = os.pread(self.fd, size, shape.slot_at(first)).ljust(size, b"\0")
                words = struct.unpack("<" + f"QQ{(step - 2) * _WORD.size}x" * len(part), raw)
                yield from zip(part, words[::2], words[1::2], strict=True)

    def _words(self, place: int) -> "array[int]":
        """That word of every slot, with no step of Python's for each."""
        shape, words = self.shape, array("Q")
        for first in range(0, shape.count, _SLOTS_A_READ):
            size = min(_SLOTS_A_READ, shape.count - first) * shape.slot_bytes
            raw = os.pread(self.fd, size, shape.slot_at(first)).ljust(size, b"\0")
            own = memoryview(raw).cast("Q")[place :: shape.slot_bytes // _WORD.size]
            words.frombytes(own.tobytes())
        if sys.byteorder == "big":
            words.byteswap()
        return words

    def marks(self) -> "array[int]":
        return self._words(0)

    def held(self) -> tuple[int, int]:
        """The cost and number of the blocks that take room."""
        shape, marks = self.shape, self.marks()
        count, whole = len(marks) - marks.count(ABSENT), block_cost(shape.block_size)
        short = whole - shape.cost([shape.count - 1]) if count and marks[-1] != ABSENT else 0
        return count * whole - short, count

    def uses(self) -> Iterable[int]:
        """Also of the blocks that have gone."""
        return self._words(1)

    def taken(self) -> list[int]:
        """The blocks that take room."""
        return [number for number, mark, _ in self.slots() if mark != ABSENT]

    def sums(self, number: int) -> bytes:
        shape = self.shape
        return os.pread(self.fd, shape.slot_bytes - SLOT.size, shape.slot_at(number) + SLOT.size)

    def write_slot(self, number: int, mark: int, used_ns: int, sums: bytes) -> None:
        write_all(self.fd, SLOT.pack(mark, used_ns) + sums, self.shape.slot_at(number))

    def mark(self, numbers: Iterable[int], mark: int) -> None:
        for number in numbers:
            write_all(self.fd, _WORD.pack(mark), self.shape.slot_at(number))

    def use(self, number: int, used_ns: int) -> None:
        write_all(self.fd, _WORD.pack(used_ns), self.shape.slot_at(number) + _WORD.size)


@contextlib.contextmanager
def reading(path: str, key: bytes, flags: int = os.O_RDONLY) -> Iterator[Record | None]:
    """With no lock, and no look at the data file. None if it is absent or means nothing."""
    try:
        fd = os.open(path, flags | os.O_NOFOLLOW)
    except FileNotFoundError:
        yield None
        return
    try:
        head = read_head(fd)
        yield head and Record(fd, Shape(key, head.size, head.block_size))
    finally:
        os.close(fd)
