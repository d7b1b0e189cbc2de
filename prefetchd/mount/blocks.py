"""Serves reads from the store, and fetches each absent block once however many want it."""

import errno
import mmap
import os
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import pairwise

import trio

from ..ranges import Range
from .origin import Origin
from .store import Store
from .tree import Node

_FETCH_THREADS = 64
_DISK_THREADS = 32
_READ_AHEAD_THREADS = 16
_READ_AHEAD_BYTES = 16 << 20
_SPARE_BYTES = 64 << 20  # of idle buffers, and again of blocks that the disk refused
_PAGE = os.sysconf("SC_PAGE_SIZE")
_KERNEL_READ_AHEAD = 256 << 10


@dataclass(slots=True)
class Handle:
    """One open file."""

    node: Node
    direct: bool  # opened with O_DIRECT, as warmers do: gets no read-ahead
    last_cold: int = -2  # the last block that was not cached before this reader came
    streak: int = 0  # how many such blocks in a row led up to it
    ahead_to: int = -1  # the last block that read-ahead has asked for
    refused: tuple[int, ...] = ()  # the offsets of the last few requests that were turned away


@dataclass(slots=True)
class _Fetch:
    done: trio.Event = field(default_factory=trio.Event)
    parts: dict[Range, bytes] = field(default_factory=dict)  # what each waiting reader wants
    error: int = 0


class Blocks:
    def __init__(self, origin: Origin, store: Store, size: int, nursery: trio.Nursery) -> None:
        self._origin, self._store, self._nursery = origin, store, nursery
        self.size = size
        self.hits = self.misses = self.origin_bytes = 0
        # Separate, so that hits never queue behind misses.
        self._fetchers = trio.CapacityLimiter(_FETCH_THREADS)
        self._disk = trio.CapacityLimiter(_DISK_THREADS)
        self._fetches: dict[str, _Fetch] = {}
        # Kept, since new memory cost more than the rest of a fetch. Whole pages, since the
        # kernel splits a direct read into any other buffer in two.
        self._buffers: list[mmap.mmap] = []
        # Blocks that the disk refused. Without these, each 128 KiB read would fetch a whole block.
        self._unstored: OrderedDict[str, bytes] = OrderedDict()

    def _length(self, node: Node, index: int) -> int:
        return min(self.size, node.entry.stat.st_size - index * self.size)

    async def read(self, handle: Handle, offset: int, size: int) -> bytes | memoryview:
        stop = min(offset + size, handle.node.entry.stat.st_size)
        if not handle.direct and self._runs_off_the_cache(handle, offset, stop):
            handle.refused = (*handle.refused[-7:], offset)
            raise InterruptedError(errno.EINTR, "")
        parts = []
        while offset < stop:
            index, start = divmod(offset, self.size)
            end = min(start + stop - offset, self.size)
            parts.append(await self._part(handle, index, start, end))
            offset += end - start
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _runs_off_the_cache(self, handle: Handle, start: int, stop: int) -> bool:
        """Whether this may be the kernel reading ahead from a warm range into a cold block.

        A reader of the range's last rows would wait for that block, since the kernel asks for both
        in one request. So the request is turned away, once. The kernel ignores a failed read-ahead
        and asks again for just the pages that are really wanted.
        """
        first, last = start // self.size, (stop - 1) // self.size
        reading_cold = first - 1 <= handle.last_cold <= last
        if stop - start <= _PAGE or start in handle.refused or reading_cold:
            return False
        blocks = range(first - (start % self.size < _KERNEL_READ_AHEAD), last + 1)
        held = [f"{handle.node.key}-{index}" in self._store for index in blocks]
        return (True, False) in pairwise(held)

    async def held(self, node: Node, first: int, count: int) -> bytes:
        def look() -> bytes:
            lengths = ((i, self._length(node, i)) for i in range(first, first + count))
            return bytes(n > 0 and self._store.holds(f"{node.key}-{i}", n) for i, n in lengths)

        return await trio.to_thread.run_sync(look, limiter=self._disk)

    async def _part(self, handle: Handle, index: int, start: int, stop: int) -> memoryview:
        node = handle.node
        name, length = f"{node.key}-{index}", self._length(node, index)
        try:
            data = self._store.get(name, length, start, stop, self._store.is_quick)
        except BlockingIOError:
            data = await trio.to_thread.run_sync(
                self._store.get, name, length, start, stop, True, limiter=self._disk
            )
        if not handle.direct and (data is None or index <= handle.ahead_to):
            self._read_ahead(handle, index)
        if data is not None:
            self.hits += 1
            return data
        self.misses += 1
        # A warmer's read is there to get the block onto the disk, so it always tries again.
        if name in self._unstored and not (handle.direct and stop - start == 1):
            return memoryview(self._unstored[name])[start:stop]
        fetch = self._fetch(node, index)
        fetch.parts[start, stop] = b""
        await fetch.done.wait()
        if fetch.error:
            raise OSError(fetch.error, os.strerror(fetch.error))
        return memoryview(fetch.parts[start, stop])

    def _read_ahead(self, handle: Handle, index: int) -> None:
        """Starts at the second cold block in a row, and doubles with each one after."""
        if index in (handle.last_cold, handle.last_cold - 1):
            return
        handle.streak = handle.streak + 1 if index == handle.last_cold + 1 else 0
        handle.last_cold = index
        if not handle.streak:
            handle.ahead_to = -1
            return
        window = min(2 ** min(handle.streak, 16), max(_READ_AHEAD_BYTES // self.size, 1))
        for ahead in range(max(index, handle.ahead_to) + 1, index + window + 1):
            if self._length(handle.node, ahead) <= 0 or len(self._fetches) >= _READ_AHEAD_THREADS:
                return
            name, handle.ahead_to = f"{handle.node.key}-{ahead}", ahead
            if name not in self._store and name not in self._unstored:
                self._fetch(handle.node, ahead)

    def _fetch(self, node: Node, index: int) -> _Fetch:
        name = f"{node.key}-{index}"
        if name not in self._fetches:
            self._fetches[name] = _Fetch()
            self._nursery.start_soon(self._run_fetch, node, index, name)
        return self._fetches[name]

    async def _run_fetch(self, node: Node, index: int, name: str) -> None:
        def fetch_and_store() -> bool:
            self._origin.read(node.path, node.entry.stat, index * self.size, data)
            return self._store.put(name, data)

        fetch = self._fetches[name]
        buffer = (
            self._buffers.pop() if self._buffers else mmap.mmap(-1, self.size, mmap.MAP_PRIVATE)
        )
        data = memoryview(buffer)[: self._length(node, index)]
        try:
            stored = await trio.to_thread.run_sync(
                fetch_and_store, limiter=self._fetchers, abandon_on_cancel=True
            )
        except OSError as error:
            gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)
            fetch.error = errno.ESTALE if gone else error.errno or errno.EIO
        else:
            fetch.parts = {(start, stop): bytes(data[start:stop]) for start, stop in fetch.parts}
            self.origin_bytes += len(data)
            self._unstored.pop(name, None)
            if not stored:
                self._unstored[name] = bytes(data)
                if len(self._unstored) > max(_SPARE_BYTES // self.size, 2):
                    self._unstored.popitem(last=False)
        if len(self._buffers) < _SPARE_BYTES // self.size:
            self._buffers.append(buffer)
        del self._fetches[name]
        fetch.done.set()
