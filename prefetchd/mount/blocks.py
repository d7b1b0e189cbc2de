"""Serves reads: from the store, by fetching their blocks, or by passing them through."""

import errno
from itertools import pairwise

import trio

from .eviction import Claim
from .fetches import Fetches
from .handle import PAGE, Handle
from .index import block_of
from .refusals import Refusals
from .store import Store
from .tree import Node

_DISK_THREADS = 32
_READ_AHEAD_FETCHES = 16
_READ_AHEAD_BYTES = 16 << 20
_KERNEL_READ_AHEAD = 256 << 10
_SEQUENTIAL_BYTES = 512 << 10  # a run this long is no row


class Blocks:
    def __init__(self, fetches: Fetches, store: Store, size: int) -> None:
        self.fetches, self._store, self.size = fetches, store, size
        self.hits = self.misses = 0
        self.hit_bytes = self.miss_bytes = 0  # of buffered reads, which leaves out prefetchd's own
        self._disk = trio.CapacityLimiter(_DISK_THREADS)  # so that hits never queue behind misses
        self._refusals = Refusals()

    def hit(self, handle: Handle, offset: int, size: int) -> memoryview | None:
        """The commonest read, without waiting: all in one cached block. Else use `read`."""
        node, (number, start) = handle.node, divmod(offset, self.size)
        length = self.fetches.length(node, number)
        if (
            start + size > self.size
            or start >= length
            or handle.direct
            or number <= handle.ahead_to
        ):
            return None
        stop, store = min(start + size, length), self._store
        try:
            data = store.get(block_of(node.key, number), length, start, stop, store.is_quick)
        except BlockingIOError:
            return None
        if data is not None:
            handle.run_to(offset, offset + stop - start)
            self.hits += 1
            self.hit_bytes += stop - start
        return data

    async def read(self, handle: Handle, offset: int, size: int) -> bytes | memoryview:
        stop = min(offset + size, handle.node.entry.size)
        if not handle.direct and self._runs_off_the_cache(handle, offset, stop):
            handle.refuse(offset)
            self._refusals.note(handle.node, offset, stop)
            raise InterruptedError(errno.EINTR, "")
        if handle.direct and size == 1 and offset < stop:  # how the first release warms a block
            await self.warm(handle.node, offset // self.size, 1)
        parts, run, served = [], handle.run_to(offset, stop), offset
        while offset < stop:
            number, start = divmod(offset, self.size)
            end = min(start + stop - offset, self.size)
            if (part := await self._part(handle, number, start, end, run)) is not None:
                if served < offset:
                    parts.append(await self._pass_through(handle, served, offset))
                parts.append(part)
                served = offset + len(part)
            offset += end - start
        if served < stop:
            parts.append(await self._pass_through(handle, served, stop))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _runs_off_the_cache(self, handle: Handle, start: int, stop: int) -> bool:
        """Whether this may be the kernel reading ahead from a warm range into a cold block.

        A reader of the range's last rows would wait for that block, since the kernel asks for both
        in one request. So the request is turned away, once. The kernel ignores a failed read-ahead
        and asks again for just the pages that are really wanted.
        """
        first, last = start // self.size, (stop - 1) // self.size
        reading_cold = first - 1 <= handle.last_cold <= last
        if stop - start <= PAGE or reading_cold or start in handle.refused:
            return False
        numbers = range(max(first - (start % self.size < _KERNEL_READ_AHEAD), 0), last + 1)
        return (True, False) in pairwise(
            block_of(handle.node.key, n) in self._store for n in numbers
        )

    async def held(self, node: Node, first: int, count: int) -> bytes:
        def look() -> bytes:
            lengths = ((n, self.fetches.length(node, n)) for n in range(first, first + count))
            return bytes(
                size > 0 and self._store.holds(block_of(node.key, n), size) for n, size in lengths
            )

        if count <= 16 and self._store.is_quick:
            return look()
        return await trio.to_thread.run_sync(look, limiter=self._disk)

    async def warm(self, node: Node, first: int, count: int) -> None:
        count = min(count, -(-node.entry.size // self.size) - first)
        held = await self.held(node, first, count)
        absent = [first + at for at, is_held in enumerate(held) if not is_held]
        self.misses += len(absent)
        await self.fetches.warm(node, absent)

    async def _stored(self, node: Node, number: int, start: int, stop: int) -> memoryview | None:
        place = block_of(node.key, number), self.fetches.length(node, number), start, stop
        try:
            return self._store.get(*place, self._store.is_quick)
        except BlockingIOError:
            return await trio.to_thread.run_sync(self._store.get, *place, True, limiter=self._disk)

    async def _part(
        self, handle: Handle, number: int, start: int, stop: int, run: int
    ) -> memoryview | None:
        """None if the cache has nothing to gain from it."""
        node, fetches = handle.node, self.fetches
        block, length = block_of(node.key, number), fetches.length(node, number)
        claim = Claim.SEQUENTIAL if run >= min(length, _SEQUENTIAL_BYTES) else Claim.RANDOM
        if (data := await self._stored(node, number, start, stop)) is not None:
            self.hits += 1
            self.hit_bytes += 0 if handle.direct else stop - start
            if number <= handle.ahead_to:
                self._read_ahead(handle, number, run)
            return data
        self.misses += 1
        self.miss_bytes += 0 if handle.direct else stop - start
        whole = fetches.unstored.get(block)
        gains = claim is Claim.SEQUENTIAL or block in fetches.under_way
        if not (whole or gains or self._store.has_room(block, length, claim)):
            return None
        with fetches.for_reader(handle):
            if not handle.direct:
                self._read_ahead(handle, number, run)
            if whole := whole or await fetches.block(node, number, claim):
                return memoryview(whole)[start:stop]
            return await self._stored(node, number, start, stop)

    async def _pass_through(self, handle: Handle, start: int, stop: int) -> memoryview:
        node, refusals = handle.node, self._refusals
        end = None if handle.direct or stop - start > PAGE else refusals.end_of(node, start)
        if end and (data := refusals.filled(node, start, stop)) is not None:
            return data
        with self.fetches.for_reader(handle):
            data = await self.fetches.exactly(node, start, max(end or 0, stop))
        if end:
            refusals.fill(node, start, data)
        return data[: stop - start]

    def _read_ahead(self, handle: Handle, number: int, run: int) -> None:
        node, fetches = handle.node, self.fetches
        claim = Claim.SEQUENTIAL if run >= _SEQUENTIAL_BYTES else Claim.RANDOM
        for ahead in handle.ahead_of(number, max(_READ_AHEAD_BYTES // self.size, 1)):
            block, length = block_of(node.key, ahead), fetches.length(node, ahead)
            if length <= 0 or len(fetches.under_way) >= _READ_AHEAD_FETCHES:
                return
            if block not in self._store and block not in fetches.unstored:
                # With no room to spare, a guess may waste only a part of what the run has read.
                is_safe = (ahead - number) * self.size <= run // 2
                if not is_safe and not self._store.has_room(block, length, Claim.RANDOM):
                    return
                fetches.start(node, ahead, 1, claim)
            handle.ahead_to = ahead
