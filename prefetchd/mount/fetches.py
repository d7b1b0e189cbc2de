"""Fetches from the origin: each absent block once however many want it, and a job's first."""

import contextlib
import errno
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeVar

import trio

from ..errors import os_error
from .eviction import Claim
from .handle import Handle
from .index import Block, block_of, number_of
from .origin import Origin
from .store import Store
from .tree import Node

log = logging.getLogger(__name__)
T = TypeVar("T")
_THREADS = 128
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
    def __init__(self, origin: Origin, store: Store, size: int, nursery: trio.Nursery) -> None:
        self._origin, self._store, self._size, self._nursery = origin, store, size, nursery
        self._threads = trio.CapacityLimiter(_THREADS)
        self.under_way: dict[Block, _Fetch] = {}
        # Blocks that found no room. Without these, each 128 KiB read would fetch a whole block.
        self.unstored: OrderedDict[Block, bytes] = OrderedDict()
        self.origin_bytes = 0
        self._jobs_waiting = self._warming = 0
        self.job_read_at = self._job_missed_at = float("-inf")
        self._held_back = trio.lowlevel.ParkingLot()

    def length(self, node: Node, number: int) -> int:
        return min(self._size, node.entry.size - number * self._size)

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
                if block_of(node.key, number) in self.under_way:  # with a claim that may be weaker
                    await self.block(node, number, Claim.WARMER)
                # Long requests cost the least, but a job that needs one of their blocks must wait.
                is_quiet = trio.current_time() > self._job_missed_at + _QUIET_SECONDS
                is_alone = is_quiet and not self._jobs_waiting
                run = range(number, number + (max(_RUN_BYTES // self._size, 1) if is_alone else 1))
                if count := len(
                    list(takewhile(lambda n: n in numbers and self._lacks(node, n), run))
                ):
                    asked_to = number + count
                    self.start(node, number, count, Claim.WARMER)
                    await self.block(node, number, Claim.WARMER)
            finally:
                self._warming -= 1
                self._held_back.unpark()

    def _most_warming(self) -> float:
        if self._jobs_waiting:
            return _WARMING_BESIDE_A_JOB
        is_read = time.monotonic() < self.job_read_at + _QUIET_SECONDS
        return _WARMING_BESIDE_HITS if is_read else float("inf")

    def _lacks(self, node: Node, number: int) -> bool:
        block = block_of(node.key, number)
        if block in self.under_way or block in self._store:
            return False
        return self._store.has_room(block, self.length(node, number), Claim.WARMER)

    def start(self, node: Node, first: int, count: int, claim: Claim) -> _Fetch:
        """In one request. Only the first of the blocks may be under way already."""
        if (fetch := self.under_way.get(block_of(node.key, first))) is None:
            blocks, fetch = [block_of(node.key, first + at) for at in range(count)], _Fetch()
            self.under_way |= dict.fromkeys(blocks, fetch)
            self._nursery.start_soon(self._run, node, blocks, claim)
        return fetch

    async def block(self, node: Node, number: int, claim: Claim) -> bytes | None:
        """Its bytes, if it was not stored."""
        fetch = self.start(node, number, 1, claim)
        await fetch.done.wait()
        if fetch.error:
            raise os_error(fetch.error)
        return fetch.unstored.get(block_of(node.key, number))

    async def exactly(self, node: Node, start: int, stop: int) -> memoryview:
        """These bytes alone, which are not stored."""
        return memoryview(await self._read(node, start, stop, bytes))

    async def _read(self, node: Node, start: int, stop: int, use: Callable[[memoryview], T]) -> T:
        def read() -> T:
            return use(self._origin.read(node.path, node.entry, start, stop))

        try:
            result = await trio.to_thread.run_sync(
                read, limiter=self._threads, abandon_on_cancel=True
            )
        except OSError as error:
            gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)
            raise OSError(errno.ESTALE if gone else error.errno or errno.EIO, "") from None
        except Exception as error:  # such as no memory for a thread: it must not end the mount
            log.error("cannot fetch from %s: %r", os.fsdecode(b"/".join(node.path)), error)
            raise OSError(errno.EIO, "") from None
        self.origin_bytes += stop - start
        return result

    async def _run(self, node: Node, blocks: list[Block], claim: Claim) -> None:
        def store(data: memoryview) -> dict[Block, bytes]:
            unstored, is_tight = {}, self._store.used + _SPARE_BYTES > self._store.capacity
            for at, block in enumerate(blocks):
                stored = self._store.put(block, own := data[at * size : (at + 1) * size], claim)
                # In the little room that kept blocks leave, read-ahead evicts itself unread.
                if not stored or (claim is Claim.SEQUENTIAL and is_tight):
                    unstored[block] = bytes(own)
            return unstored

        fetch, size = self.under_way[blocks[0]], self._size
        start = number_of(blocks[0]) * size
        try:
            stop = min(start + len(blocks) * size, node.entry.size)
            fetch.unstored = await self._read(node, start, stop, store)
        except OSError as error:
            fetch.error = error.errno or errno.EIO
        for block in blocks:
            del self.under_way[block]
            self.unstored.pop(block, None)
        self.unstored.update(fetch.unstored)
        while len(self.unstored) > max(_SPARE_BYTES // size, 2):
            self.unstored.popitem(last=False)
        fetch.done.set()
