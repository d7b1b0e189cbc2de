"""Fetches from the origin: each absent block once however many want it, and a job's first."""

import contextlib
import errno
import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from .eviction import Claim
from .index import Block, block_of
from .origin import Origin
from .store import Store
from .tree import Node

log = logging.getLogger(__name__)
T = TypeVar("T")
_THREADS = 128
_SPARE_BYTES = 64 << 20
_WARMING_BESIDE_A_JOB = 4  # fetches at once, while a job waits for the store


@dataclass(slots=True)
class _Fetch:
    done: trio.Event = field(default_factory=trio.Event)
    unstored: bytes | None = None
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
        self._held_back = trio.lowlevel.ParkingLot()

    def length(self, node: Node, number: int) -> int:
        return min(self._size, node.entry.size - number * self._size)

    @contextlib.contextmanager
    def for_a_job(self) -> Iterator[None]:
        self._jobs_waiting += 1
        try:
            yield
        finally:
            self._jobs_waiting -= 1
            if not self._jobs_waiting:
                self._held_back.unpark_all()

    async def warm(self, node: Node, number: int) -> None:
        """Gets a block onto the disk, unless only kept blocks could make room for it."""
        block = block_of(node.key, number)
        while self._jobs_waiting and self._warming >= _WARMING_BESIDE_A_JOB:
            await self._held_back.park()
        self._warming += 1
        try:
            if block in self.under_way:  # for a reader whose claim may find no room
                await self.block(node, number, Claim.WARMER)
            length = self.length(node, number)
            if block not in self._store and self._store.has_room(block, length, Claim.WARMER):
                await self.block(node, number, Claim.WARMER)
        finally:
            self._warming -= 1
            self._held_back.unpark()

    def start(self, node: Node, number: int, claim: Claim) -> _Fetch:
        if (block := block_of(node.key, number)) not in self.under_way:
            self.under_way[block] = _Fetch()
            self._nursery.start_soon(self._run, node, number, claim)
        return self.under_way[block]

    async def block(self, node: Node, number: int, claim: Claim) -> bytes | None:
        """Its bytes, if it was not stored."""
        fetch = self.start(node, number, claim)
        await fetch.done.wait()
        if fetch.error:
            raise OSError(fetch.error, os.strerror(fetch.error))
        return fetch.unstored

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

    async def _run(self, node: Node, number: int, claim: Claim) -> None:
        def store(data: memoryview) -> bytes | None:
            return None if self._store.put(block, data, claim) else bytes(data)

        block, start = block_of(node.key, number), number * self._size
        fetch = self.under_way[block]
        try:
            fetch.unstored = await self._read(node, start, start + self.length(node, number), store)
        except OSError as error:
            fetch.error = error.errno or errno.EIO
        self.unstored.pop(block, None)
        if fetch.unstored is not None:
            self.unstored[block] = fetch.unstored
            if len(self.unstored) > max(_SPARE_BYTES // self._size, 2):
                self.unstored.popitem(last=False)
        del self.under_way[block]
        fetch.done.set()
