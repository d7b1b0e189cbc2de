"""The event loop's way to the cache: at once where that is quick, and else in a thread."""

import contextlib
import errno
import os
import time

import trio

from ..cache import Cache, Entry
from ..cache.entry import Doubt
from ..cache.eviction import Need
from .origin import Origin
from .tree import Node

_DISK_THREADS = 32
_THREAD_SECONDS = 0.0005


class CacheAccess:
    def __init__(self, cache: Cache, origin: Origin) -> None:
        self._cache, self._origin = cache, origin
        self._disk = trio.CapacityLimiter(_DISK_THREADS)  # so that hits never queue behind misses
        self._searching = trio.CapacityLimiter(1)
        self._not_waiting = os.RWF_NOWAIT
        self._read_seconds = 0.0

    def entry(self, node: Node) -> Entry:
        if node.cached is None:
            name = self._origin.name_of(node.path)
            node.cached = self._cache.entry(node.key, node.entry.size, name)
        return node.cached

    @property
    def is_quick(self) -> bool:
        """Whether waiting for the disk has lately cost less than handing the read to a thread."""
        return self._read_seconds < _THREAD_SECONDS

    def _timed(self, started: float) -> None:
        self._read_seconds += (time.monotonic() - started - self._read_seconds) / 32

    def peek(self, node: Node, number: int, start: int, stop: int) -> memoryview | None:
        """None if the block is absent. Raises Doubt if that takes a thread to tell."""
        flags, started = 0 if self.is_quick else self._not_waiting, time.monotonic()
        try:
            data = self.entry(node).peek(number, start, stop, flags)
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                self._not_waiting = 0  # tmpfs, which has no disk to wait for, and a few others
            raise Doubt from error
        if not flags and data is not None:
            self._timed(started)
        return data

    async def read(self, node: Node, number: int, start: int, stop: int) -> memoryview | None:
        """None if the block is absent or damaged."""

        def read() -> memoryview | None:
            started = time.monotonic()
            data = entry.read_block(number, start, stop)
            self._timed(started)
            return data

        try:
            return self.peek(node, number, start, stop)
        except Doubt:
            entry = self.entry(node)
        return await trio.to_thread.run_sync(read, limiter=self._disk)

    def has(self, node: Node, number: int) -> bool:
        return bool(self.entry(node).present([number]))

    async def cached(self, node: Node, numbers: range, trusting: bool = True) -> set[int]:
        """Counts as a warmer's use. Unless `trusting`, each block must pass its checksums."""
        entry = self.entry(node)
        own = list(range(numbers.start, min(numbers.stop, entry.shape.count)))
        if not own:
            return set()
        return await trio.to_thread.run_sync(
            entry.cached, own, Need.WARMER, False, trusting, limiter=self._disk
        )

    async def has_all_kept(self, node: Node) -> bool:
        entry, ranges = self.entry(node), self._cache.space.kept.ranges(node.key)
        return await trio.to_thread.run_sync(entry.has_all, ranges, limiter=self._disk)

    def has_evident_room(self, node: Node, number: int, need: Need) -> bool:
        with contextlib.suppress(OSError):
            return self.entry(node).has_room(number, need, may_search=False)
        return False

    async def has_room(self, node: Node, number: int, need: Need) -> bool:
        entry = self.entry(node)
        with contextlib.suppress(OSError):  # a failing disk has none
            with contextlib.suppress(BlockingIOError):
                return entry.has_room(number, need, may_search=False)
            return await trio.to_thread.run_sync(
                entry.has_room, number, need, limiter=self._searching
            )
        return False

    def is_tight(self, spare_bytes: int) -> bool:
        return self._cache.used + spare_bytes > self._cache.capacity
