"""Fetches from the origin: each absent block once however many want it, and a job's first."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from ..cache import NoRoom
from ..cache.eviction import Need
from ..errors import os_error
from .cache_access import CacheAccess
from .handle import Block, Handle
from .origin import Origin
from .tree import Node

log = logging.getLogger(__name__)
T = TypeVar("T")
_THREADS = 320  # a batch of 256 misses, beside read-ahead and a warm
_SPARE_BYTES = 64 << 20
_RUN_BYTES = 4 << 20
_QUIET_SECONDS = 1.0
_WARMING_BESIDE_A_JOB = 4  # fetches at once, while a job waits for the store
# More than this keeps every core busy, which made the slowest hits ten times as slow.
_WARMING_BESIDE_HITS = max(2 * len(os.sched_getaffinity(0)), _WARMING_BESIDE_A_JOB)


@dataclass(slots=True)
class _Fetch:
    done: trio.Event = field(default_factory=trio.Event)
    unstored: dict[Block, bytes] = field(default_factory=dict)
    error: int = 0


class Fetches:
    def __init__(
        self, origin: Origin, cache: CacheAccess, size: int, nursery: trio.Nursery
    ) -> None:
        self._origin, self._cache, self.size, self._nursery = origin, cache, size, nursery
        self._threads = trio.CapacityLimiter(_THREADS)
        self.under_way: dict[Block, _Fetch] = {}
        # Blocks that found no room. Without these, each 128 KiB read would fetch a whole block.
        self.unstored: OrderedDict[Block, bytes] = OrderedDict()
        self.origin_bytes = 0
        self._counting = threading.Lock()
        self._jobs_waiting = self._warming = 0
        self.job_read_at = self._job_missed_at = float("-inf")
        self._held_back = trio.lowlevel.ParkingLot()

    def length(self, node: Node, number: int) -> int:
        return min(self.size, node.entry.size - number * self.size)

    @contextlib.contextmanager
    def for_reader(self, handle: Handle) -> Iterator[None]:
        """Holds the warm back meanwhile, if the reader is a job."""
        if handle.is_ours:
            yield
            return
        self._jobs_waiting += 1
        try:
            yield
        finally:
            self._jobs_waiting -= 1
            self._job_missed_at = trio.current_time()
            if not self._jobs_waiting:
                self._held_back.unpark_all()

    async def warm(self, node: Node, numbers: list[int]) -> None:
        """Gets these blocks onto the disk, unless only kept blocks could make room for them."""
        asked_to = 0
        for number in (own for own in numbers if own >= asked_to):
            while self._warming >= self._most_warming():
                await self._held_back.park()
            self._warming += 1
            try:
                if (node.key, number) in self.under_way:  # with a need that may be weaker
                    await self.block(node, number, Need.WARMER)
                # Long requests cost the least, but a job that needs one of their blocks must wait.
                is_quiet = trio.current_time() > self._job_missed_at + _QUIET_SECONDS
                is_alone = is_quiet and not self._jobs_waiting
                run = range(number, number + (max(_RUN_BYTES // self.size, 1) if is_alone else 1))
                if count := await self._lacking(node, [own for own in run if own in numbers], run):
                    asked_to = number + count
                    self.start(node, number, count, Need.WARMER)
                    await self.block(node, number, Need.WARMER)
            finally:
                self._warming -= 1
                self._held_back.unpark()

    def _most_warming(self) -> float:
        if self._jobs_waiting:
            return _WARMING_BESIDE_A_JOB
        is_read = time.monotonic() < self.job_read_at + _QUIET_SECONDS
        return _WARMING_BESIDE_HITS if is_read else float("inf")

    async def _lacking(self, node: Node, wanted: list[int], run: range) -> int:
        """How many blocks at the start of `run` are to be fetched."""
        if not await self._cache.has_room(node, run.start, Need.WARMER):
            return 0
        absent = set(wanted) - self._cache.entry(node).present(wanted)
        others = (n for n in run if n not in absent or (node.key, n) in self.under_way)
        return next(others, run.stop) - run.start

    def start(self, node: Node, first: int, count: int, need: Need) -> _Fetch:
        """In one request. Only the first of the blocks may be under way already."""
        if (fetch := self.under_way.get((node.key, first))) is None:
            blocks, fetch = [(node.key, first + at) for at in range(count)], _Fetch()
            self.under_way |= dict.fromkeys(blocks, fetch)
            self._nursery.start_soon(self._run, node, blocks, need)
        return fetch

    async def block(self, node: Node, number: int, need: Need) -> bytes | None:
        """Its bytes, if it was not stored."""
        fetch = self.start(node, number, 1, need)
        await fetch.done.wait()
        if fetch.error:
            raise os_error(fetch.error)
        return fetch.unstored.get((node.key, number))

    async def exactly(self, node: Node, start: int, stop: int) -> memoryview:
        """These bytes alone, which are not stored."""
        return memoryview(await self._call(node, lambda: bytes(self._read(node, start, stop))))

    def _read(self, node: Node, start: int, stop: int) -> memoryview:
        data = self._origin.read(node.path, node.entry, start, stop)
        with self._counting:
            self.origin_bytes += stop - start
        return data

    async def _call(self, node: Node, fetch: Callable[[], T]) -> T:
        try:
            return await trio.to_thread.run_sync(
                fetch, limiter=self._threads, abandon_on_cancel=True
            )
        except OSError as error:
            gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)
            raise OSError(errno.ESTALE if gone else error.errno or errno.EIO, "") from None
        except Exception as error:  # such as no memory for a thread: it must not end the mount
            log.error("cannot fetch from %s: %r", os.fsdecode(b"/".join(node.path)), error)
            raise OSError(errno.EIO, "") from None

    def _store(self, node: Node, numbers: range, need: Need) -> dict[Block, bytes]:
        """In a thread. Returns what a reader may not find in the cache."""
        entry, last = self._cache.entry(node), dict[int, memoryview]()

        def fetch(start: int, stop: int) -> list[memoryview]:
            last.clear()  # this read takes its buffer
            data = self._read(node, start, stop)
            for at in range(0, len(data), self.size):
                last[(start + at) // self.size] = data[at : at + self.size]
            return [data]

        # In the little room that kept blocks leave, read-ahead evicts itself unread.
        may_go = need is Need.SEQUENTIAL and self._cache.is_tight(_SPARE_BYTES)
        try:
            entry.fill(entry.shape.span(numbers), fetch, need, for_good=False)
        except NoRoom:
            may_go = True
            if not last and need is Need.SEQUENTIAL:
                fetch(*entry.shape.span(numbers))
        return {(node.key, number): bytes(data) for number, data in last.items() if may_go}

    async def _run(self, node: Node, blocks: list[Block], need: Need) -> None:
        fetch, size = self.under_way[blocks[0]], self.size
        numbers = range(blocks[0][1], blocks[-1][1] + 1)
        try:
            fetch.unstored = await self._call(node, lambda: self._store(node, numbers, need))
        except OSError as error:
            fetch.error = error.errno or errno.EIO
        for block in blocks:
            del self.under_way[block]
            self.unstored.pop(block, None)
        self.unstored.update(fetch.unstored)
        while len(self.unstored) > max(_SPARE_BYTES // size, 2):
            self.unstored.popitem(last=False)
        fetch.done.set()
