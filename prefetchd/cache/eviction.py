"""Evicts the least recently used blocks, or nearly so, of those that nobody keeps."""

import contextlib
import heapq
import os
import time
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ..ranges import Ranges
from . import census, format1
from .claims import Claims
from .layout import RECORD, SHARDS, Shape, block_cost, data_path
from .ledger import Ledger
from .record import ABSENT, TORN, reading
from .shedding import shed
from .uses import Uses

_SAMPLE = 4096  # blocks
_FEWEST_OBJECTS = 64  # in a sample, since the blocks of one are often used together
_SAMPLES_A_SEARCH = 16
_TAKEN_OF_A_SAMPLE = 16  # the oldest one in this many
_FEWEST_TAKEN = 64  # so that the little room that is not kept needs no search at all
_LASTING_SECONDS = 10.0  # a search is too long to make for every miss that finds no room
_AWAY = 2**64  # in place of a time, for a block whose keeper is away
_FORMAT_1 = -(2**64)  # added to a time
# A block that a warmer brought in counts as used this far ahead, and so outlasts other reads.
WARMED_NS = 86400 * 10**9


class Need(Enum):
    """Who wants room. Each may evict what the one before may, and more."""

    RANDOM = auto()  # only blocks that have long gone unused
    SEQUENTIAL = auto()  # it fetches whole blocks anyway: any that no warmer brought in
    WARMER = auto()  # any that is not kept
    KEEPER = auto()  # also those whose keeper is away


class Kept:
    """What one process keeps beside the claims. By default, nothing."""

    revision = 0

    def ranges(self, key: bytes) -> Ranges:
        return ()

    def is_kept(self, key: bytes, number: int) -> bool:
        return False

    def was_kept(self, key: bytes, number: int) -> bool:
        """By a keeper that is away."""
        return False

    bytes = 0  # last, since it hides the type


class _Victim(NamedTuple):
    rank: int
    key: bytes
    number: int
    cost: int
    is_old: bool  # of format 1


class Eviction:
    """Not thread-safe."""

    def __init__(
        self,
        directory: str,
        old_roots: Sequence[str],
        ledger: Ledger,
        claims: Claims,
        kept: Kept,
        uses: Uses,
        idle_seconds: float,
    ) -> None:
        self._directory, self._old_roots, self._ledger = directory, old_roots, ledger
        self._claims, self._kept, self._uses = claims, kept, uses
        self._idle_ns = int(idle_seconds * 1e9)
        self._queue: list[_Victim] = []  # a heap
        self._horizon = 0  # it has all of its sample up to this rank
        self._has_all = False  # whether the last search left out nothing that it found
        self._searched_at, self._revision = 0.0, (-1, -1)
        self._news: list[tuple[Shape, int, int]] = []  # blocks that were stored since
        self._walk = self._walk_round()
        self.evictions = 0

    def _rank(self, key: bytes, number: int, mark: int, used_ns: int) -> int | None:
        if mark == ABSENT or self._kept.is_kept(key, number) or self._claims.covers(key, number):
            return None
        if self._kept.was_kept(key, number):
            return _AWAY
        return 0 if mark == TORN else self._uses.latest(key, number, used_ns)

    def _old_rank(self, block: format1.OldBlock | None) -> int | None:
        rank = block and self._rank(block.key, block.number, TORN, 0)
        return _FORMAT_1 + block.used_ns if block and rank == 0 else rank

    def _allows(self, need: Need, rank: int) -> bool:
        if need is Need.RANDOM:
            return rank % -_FORMAT_1 <= time.time_ns() - self._idle_ns and rank < _AWAY
        if need is Need.SEQUENTIAL:
            return rank <= time.time_ns()
        return need is Need.KEEPER or rank < _AWAY

    def note(self, shape: Shape, number: int, used_ns: int) -> None:
        """Of a block that was stored. Any thread may call this."""
        if len(self._news) >= _SAMPLE:
            self._revision = -1, -1  # a search is cheaper by now
        elif used_ns <= self._horizon:
            self._news.append((shape, number, used_ns))

    def _rank_now(self, victim: _Victim) -> int | None:
        key, number = victim.key, victim.number
        if victim.is_old:
            return self._old_rank(format1.find(self._old_roots, key, number))
        path = data_path(self._directory, key) + RECORD
        with contextlib.suppress(OSError), reading(path, key) as record:
            return self._rank(key, *next(record.slots([number]))) if record else None
        return None

    def _first(self) -> _Victim | None:
        """Of what the last search found."""
        if self._revision != (revision := (self._kept.revision, self._claims.revision)):
            self._revision, self._queue, self._has_all = revision, [], False
        while self._news:
            shape, number, used_ns = self._news.pop()
            rank = self._rank(shape.key, number, TORN + 1, used_ns)
            if rank is not None and (self._queue or self._has_all):
                victim = _Victim(rank, shape.key, number, shape.cost([number]), False)
                heapq.heappush(self._queue, victim)
        while self._queue:
            if (rank := self._rank_now(first := self._queue[0])) == first.rank:
                return first
            heapq.heappop(self._queue)
            if rank is not None and rank <= self._horizon:
                heapq.heappush(self._queue, first._replace(rank=rank))
        return None

    def _must_search(self, need: Need) -> bool:
        first = self._first()
        if first and self._allows(need, first.rank):
            return False
        is_recent = time.monotonic() < self._searched_at + _LASTING_SECONDS
        return not (is_recent and (first or self._has_all))

    def has_victim(self, need: Need, may_search: bool) -> bool:
        """Raises BlockingIOError if it would have to search, and may not."""
        if self._must_search(need):
            if not may_search:
                raise BlockingIOError
            self._search(need, set())
        return bool(self._queue) and self._allows(need, self._queue[0].rank)

    def evict(self, size: int, need: Need, tried: set[tuple[bytes, int]]) -> bool:
        """Goes for `size` bytes. False if nothing is left that has not been `tried`."""
        self._claims.sweep()
        # A claim is not refused on the word of an earlier search: others may have stored since.
        if self._must_search(need) or (need is Need.KEEPER and not self._queue):
            self._search(need, tried)
        chosen: dict[bytes, set[int]] = {}
        count = len(tried)
        while size > 0 and (first := self._first()) and self._allows(need, first.rank):
            heapq.heappop(self._queue)
            tried.add((first.key, first.number))
            size -= first.cost
            if not first.is_old:
                chosen.setdefault(first.key, set()).add(first.number)
            elif block := format1.find(self._old_roots, first.key, first.number):
                self.evictions += format1.remove(block, self._ledger)
        for key, numbers in chosen.items():
            self.evict_from(key, numbers, need)
        return len(tried) > count

    def evict_from(self, key: bytes, numbers: set[int], need: Need) -> None:
        def may_go(number: int, mark: int, used_ns: int) -> bool:
            self._claims.update()  # a later claim's owner cannot yet have seen these blocks
            rank = self._rank(key, number, mark, used_ns)
            return rank is not None and self._allows(need, rank)

        path = data_path(self._directory, key)
        with contextlib.suppress(OSError), reading(path + RECORD, key) as record:
            if record:
                self.evictions += shed(path, record.shape, self._ledger, numbers, may_go, True)

    def _walk_round(self) -> Iterator[tuple[list[_Victim], int, int]]:
        """Each object's possible victims, and the cost and number of all its blocks."""
        start, directory = os.urandom(1)[0], self._directory  # so that processes differ
        there = set()
        for root in (f"{directory}/objects", *self._old_roots):
            with contextlib.suppress(OSError):
                there.update(os.listdir(root))
        for shard in (n % SHARDS for n in range(start, start + SHARDS)):
            if f"{shard:02x}" not in there:
                continue
            for old in format1.listed(self._old_roots, shard):
                rank = self._old_rank(old)
                own = [] if rank is None else [_Victim(rank, old.key, old.number, old.cost, True)]
                yield own, old.cost, 1
            for record in census.records(directory, shard):
                shape, key = record.shape, record.shape.key
                slots = [slot for slot in record.slots() if slot[1] != ABSENT]
                if not slots:  # left by a kill just after it was made
                    shed(data_path(directory, key), shape, self._ledger, (), lambda *_: False)
                ranks = [(self._rank(key, *slot), slot[0]) for slot in slots]
                with contextlib.suppress(OSError):
                    if os.stat(data_path(directory, key)).st_nlink > 1:
                        ranks = []
                oldest = heapq.nsmallest(_SAMPLE, (own for own in ranks if own[0] is not None))
                yield (
                    [
                        _Victim(r or 0, key, n, block_cost(shape.length(n)), False)
                        for r, n in oldest
                    ],
                    shape.cost(slot[0] for slot in slots),
                    len(slots),
                )

    def _search(self, need: Need, tried: set[tuple[bytes, int]]) -> None:
        self._claims.sweep()
        self._revision, self._news = (self._kept.revision, self._claims.revision), []
        self._horizon = _AWAY  # so that nothing is missed that is stored meanwhile
        census.recount(self._directory, self._old_roots, self._ledger, self._killed_in())
        size, blocks = self._ledger.totals()
        found, seen = self._sample(blocks <= _SAMPLE, need, tried)
        if seen is not None and seen != size == self._ledger.totals()[0]:
            # Someone else has removed files.
            census.recount(self._directory, self._old_roots, self._ledger, range(SHARDS))
        found.sort()
        count = max(-(-len(found) // _TAKEN_OF_A_SAMPLE), sum(own.rank <= 0 for own in found))
        self._queue = found[: max(count, _FEWEST_TAKEN)]
        self._has_all, self._searched_at = len(self._queue) == len(found), time.monotonic()
        self._horizon = _AWAY if self._has_all else self._queue[-1].rank

    def _killed_in(self) -> list[int]:
        """The few shards that kills have put in doubt. Many are left to the count at the start."""
        shards = self._ledger.in_doubt()
        return shards if len(shards) <= _SAMPLES_A_SEARCH else []

    def _sample(
        self, is_small: bool, need: Need, tried: set[tuple[bytes, int]]
    ) -> tuple[list[_Victim], int | None]:
        """Goes on where the last one ended. Also returns the cost of all, if it has seen all."""
        found: list[_Victim] = []
        objects = blocks = 0
        for is_from_start in (True,) if is_small else (False, True):
            if is_from_start:
                self._walk = self._walk_round()
            seen = 0
            for victims, cost, count in self._walk:
                found += (own for own in victims if (own.key, own.number) not in tried)
                seen, objects, blocks = seen + cost, objects + 1, blocks + count
                is_enough = len(found) >= _SAMPLE and objects >= _FEWEST_OBJECTS
                is_long = blocks >= _SAMPLES_A_SEARCH * _SAMPLE
                if not is_small and (is_enough or (is_long and (found or need is not Need.KEEPER))):
                    return list(set(found)), None
        return list(set(found)), seen
