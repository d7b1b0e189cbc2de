"""Serves reads: from the cache, by fetching their blocks, or by passing them through."""

import errno
from itertools import pairwise

from ..cache.entry import Doubt
from ..cache.eviction import Need
from .cache_access import CacheAccess
from .fetches import Fetches
from .handle import PAGE, Handle
from .read_ahead import RefusedReadAhead
from .tree import Node

_READ_AHEAD_FETCHES = 16
_READ_AHEAD_BYTES = 16 << 20
_KERNEL_READ_AHEAD = 256 << 10
_SEQUENTIAL_BYTES = 512 << 10  # a run this long is no row


class Blocks:
    def __init__(self, fetches: Fetches, cache: CacheAccess) -> None:
        self.fetches, self._cache, self.size = fetches, cache, fetches.size
        self.hits = self.misses = 0
        self._refusals = RefusedReadAhead()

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
        try:
            data = self._cache.peek(node, number, start, stop := min(start + size, length))
        except Doubt:
            return None
        if data is not None:
            handle.run_to(offset, offset + stop - start)
            self.hits += 1
        return data

    async def read(self, handle: Handle, offset: int, size: int) -> bytes | memoryview:
        stop = min(offset + size, handle.node.entry.size)
        if not handle.direct and self._runs_off_the_cache(handle, offset, stop):
            handle.refuse(offset)
            self._refusals.note(handle.node, offset, stop)
            raise InterruptedError(errno.EINTR, "")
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
        numbers = list(range(max(first - (start % self.size < _KERNEL_READ_AHEAD), 0), last + 1))
        present = self._cache.entry(handle.node).present(numbers) if len(numbers) > 1 else set()
        return (True, False) in pairwise(number in present for number in numbers)

    async def cached(self, node: Node, first: int, count: int, trusting: bool) -> bytes:
        numbers = range(first, first + count)
        cached = await self._cache.cached(node, numbers, trusting)
        return bytes(number in cached for number in numbers)

    async def has_all_kept(self, node: Node) -> bool:
        return await self._cache.has_all_kept(node)

    async def warm(self, node: Node, first: int, count: int) -> None:
        numbers = range(first, min(first + count, -(-node.entry.size // self.size)))
        cached = await self._cache.cached(node, numbers)
        absent = [number for number in numbers if number not in cached]
        self.misses += len(absent)
        await self.fetches.warm(node, absent)

    async def _part(
        self, handle: Handle, number: int, start: int, stop: int, run: int
    ) -> memoryview | None:
        """None if the cache has nothing to gain from it."""
        node, fetches = handle.node, self.fetches
        block, length = (node.key, number), fetches.length(node, number)
        need = Need.SEQUENTIAL if run >= min(length, _SEQUENTIAL_BYTES) else Need.RANDOM
        if (data := await self._cache.read(node, number, start, stop)) is not None:
            self.hits += 1
            if number <= handle.ahead_to:
                self._read_ahead(handle, number, run)
            return data
        self.misses += 1
        gains = need is Need.SEQUENTIAL or block in fetches.under_way or block in fetches.unstored
        if not (gains or await self._cache.has_room(node, number, need)):
            return None
        whole = fetches.unstored.get(block)
        with fetches.for_reader(handle):
            if not handle.direct:
                self._read_ahead(handle, number, run)
            if whole := whole or await fetches.block(node, number, need):
                return memoryview(whole)[start:stop]
            return await self._cache.read(node, number, start, stop)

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
        need = Need.SEQUENTIAL if run >= _SEQUENTIAL_BYTES else Need.RANDOM
        for ahead in handle.ahead_of(number, max(_READ_AHEAD_BYTES // self.size, 1)):
            block, length = (node.key, ahead), fetches.length(node, ahead)
            if length <= 0 or len(fetches.under_way) >= _READ_AHEAD_FETCHES:
                return
            if block not in fetches.unstored and not self._cache.has(node, ahead):
                # With no room to spare, a guess may waste only a part of what the run has read.
                is_safe = (ahead - number) * self.size <= run // 2
                if not is_safe and not self._cache.has_evident_room(node, ahead, Need.RANDOM):
                    return
                fetches.start(node, ahead, 1, need)
            handle.ahead_to = ahead
