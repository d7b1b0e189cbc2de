"""Serves reads from the store, and fetches each absent block once however many want it."""

import errno
import os
from collections import OrderedDict
from dataclasses import dataclass, field

import trio

from .origin import Origin
from .store import Store
from .tree import Node

_FETCH_THREADS = 64
_DISK_THREADS = 32
_READ_AHEAD_THREADS = 16
_READ_AHEAD_BYTES = 16 << 20
_UNSTORED_BYTES = 64 << 20


@dataclass(slots=True)
class Handle:
    """One open file."""

    node: Node
    direct: bool  # opened with O_DIRECT, as warmers do: gets no read-ahead
    last_cold: int = -2  # the last block that was not cached before this reader came
    streak: int = 0  # how many such blocks in a row led up to it
    ahead_to: int = -1  # the last block that read-ahead has asked for


@dataclass(slots=True)
class _Fetch:
    done: trio.Event = field(default_factory=trio.Event)
    data: bytes = b""
    error: int = errno.EIO


class Blocks:
    def __init__(self, origin: Origin, store: Store, size: int, nursery: trio.Nursery) -> None:
        self._origin, self._store, self._nursery = origin, store, nursery
        self.size = size
        self.hits = self.misses = self.origin_bytes = 0
        # Separate, so that hits never queue behind misses.
        self._fetchers = trio.CapacityLimiter(_FETCH_THREADS)
        self._disk = trio.CapacityLimiter(_DISK_THREADS)
        self._fetches: dict[str, _Fetch] = {}
        # Blocks that the disk refused. Without these, each 128 KiB read would fetch a whole block.
        self._unstored: OrderedDict[str, bytes] = OrderedDict()

    def _length(self, node: Node, index: int) -> int:
        return min(self.size, node.entry.stat.st_size - index * self.size)

    async def read(self, handle: Handle, offset: int, size: int) -> bytes | memoryview:
        stop = min(offset + size, handle.node.entry.stat.st_size)
        parts = []
        while offset < stop:
            index, start = divmod(offset, self.size)
            end = min(start + stop - offset, self.size)
            parts.append(await self._part(handle, index, start, end))
            offset += end - start
        return parts[0] if len(parts) == 1 else b"".join(parts)

    async def held(self, node: Node, first: int, count: int) -> bytes:
        def look() -> bytes:
            lengths = ((i, self._length(node, i)) for i in range(first, first + count))
            return bytes(n > 0 and self._store.holds(f"{node.key}-{i}", n) for i, n in lengths)

        return await trio.to_thread.run_sync(look, limiter=self._disk)

    async def _part(self, handle: Handle, index: int, start: int, stop: int) -> memoryview:
        node = handle.node
        name, length = f"{node.key}-{index}", self._length(node, index)
        try:
            data = self._store.get(name, length, start, stop, False)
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
        await fetch.done.wait()
        if not fetch.data:
            raise OSError(fetch.error, os.strerror(fetch.error))
        return memoryview(fetch.data)[start:stop]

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
        def fetch_and_store() -> tuple[bytes, bool]:
            start, length = index * self.size, self._length(node, index)
            data = self._origin.read(node.path, node.entry.stat, start, length)
            return data, self._store.put(name, data)

        fetch = self._fetches[name]
        try:
            fetch.data, stored = await trio.to_thread.run_sync(
                fetch_and_store, limiter=self._fetchers, abandon_on_cancel=True
            )
        except OSError as error:
            gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)
            # Not the origin's own errno: ENOTCONN would say that this mount is the dead one.
            fetch.error = (
                errno.ESTALE if gone else errno.EACCES if error.errno == errno.EACCES else errno.EIO
            )
        else:
            self.origin_bytes += len(fetch.data)
            self._unstored.pop(name, None)
            if not stored:
                self._unstored[name] = fetch.data
                if len(self._unstored) > max(_UNSTORED_BYTES // self.size, 2):
                    self._unstored.popitem(last=False)
        del self._fetches[name]
        fetch.done.set()
