"""Which block to evict next: the least recently used, or nearly so, of those that are not kept."""

import heapq
from enum import Enum, auto

from .index import Block, Index
from .keeping import Keeping

_SAMPLE = 4096
_SAMPLES_A_SEARCH = 16
_TAKEN_OF_A_SAMPLE = 16  # the oldest one in this many
_BARREN_NS = 10 * 10**9  # a search that finds nothing is too long to make for every miss
_AWAY = 2**64  # in place of a time, for a block whose keeper is away
# A block that a warmer brought in counts as used this far ahead, and so outlasts other reads.
WARMED_NS = 86400 * 10**9


class Claim(Enum):
    """Who wants room. Each may evict what the one before may, and more."""

    RANDOM = auto()  # only blocks that have long gone unused
    SEQUENTIAL = auto()  # it fetches whole blocks anyway: any that no warmer brought in
    WARMER = auto()  # any that is not kept
    KEEPER = auto()  # also those whose keeper is away


class Eviction:
    """Not thread-safe."""

    def __init__(self, index: Index, keeping: Keeping, idle_seconds: float) -> None:
        self._index, self._keeping = index, keeping
        self._idle_ns = int(idle_seconds * 1e9)
        self._queue: list[tuple[int, Block]] = []  # a heap
        self._horizon = -1  # it has all of its sample up to this time
        self._revision = -1
        self._barren_until = 0  # the last search found only kept blocks

    def _rank(self, block: Block, used_ns: int | None) -> int | None:
        if used_ns is None or self._keeping.is_kept(block):
            return None
        return _AWAY if self._keeping.was_kept(block) else used_ns

    def note(self, block: Block) -> None:
        """Of a block that is new, or has a new time."""
        if (self._queue or self._barren_until) and (
            rank := self._rank(block, self._index.used_at(block))
        ) is not None:
            self._barren_until = 0
            if rank <= self._horizon:
                heapq.heappush(self._queue, (rank, block))

    def victim(self, claim: Claim, now_ns: int) -> Block | None:
        """It stays the answer until it leaves the index, or is used."""
        limits = {
            Claim.RANDOM: now_ns - self._idle_ns,
            Claim.SEQUENTIAL: now_ns,
            Claim.WARMER: _AWAY - 1,
        }
        if self._revision != self._keeping.revision:
            self._revision, self._queue, self._barren_until = self._keeping.revision, [], 0
        while self._queue or (now_ns >= self._barren_until and self._refill(now_ns)):
            rank, block = self._queue[0]
            if rank == self._rank(block, self._index.used_at(block)):
                return block if rank <= limits.get(claim, _AWAY) else None
            heapq.heappop(self._queue)
            self.note(block)
        return None

    def _refill(self, now_ns: int) -> bool:
        for _ in range(_SAMPLES_A_SEARCH if self._index.count > _SAMPLE else 1):
            ranked = (
                (self._rank(block, used), block) for used, block in self._index.sample(_SAMPLE)
            )
            if found := sorted((rank, block) for rank, block in ranked if rank is not None):
                self._queue = found[: -(-len(found) // _TAKEN_OF_A_SAMPLE)]
                self._horizon = self._queue[-1][0]
                return True
        self._barren_until = now_ns + _BARREN_NS
        return False
