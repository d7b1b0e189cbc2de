"""The room in a cache: what is used, what is promised to claims, and making more."""

import contextlib
import errno
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable

from ..errors import PrefetchError
from ..ranges import Ranges, merge, subtract
from . import census
from .claims import Claimed, Claims, Steps
from .directory import Directory
from .eviction import Eviction, Kept, Need
from .floor import Floor, Reservation
from .layout import RECORD, Shape, data_path, ranges_cost
from .ledger import Ledger
from .record import TORN, Record, reading
from .uses import Uses

log = logging.getLogger(__name__)
_COMPLAINT_SECONDS = 600
_GIVING_BYTES = 64 << 20  # between two looks at the disk, since other processes give back too
_GIVING_SECONDS = 0.5
# Evictions that the disk shows nothing of: readers have the files open, or it frees room late.
_MOST_IN_VAIN = 4


class NoRoom(OSError):
    """The cache cannot take these bytes: what it holds must stay, or its disk refuses."""


class Space:
    """Thread-safe."""

    def __init__(
        self, home: Directory, size: int | None, share: float, kept: Kept, idle_seconds: float
    ) -> None:
        """Without a `size`, the cache takes that `share` of what is free or already its own."""
        self._home, self._size, self._share, self.kept = home, size, share, kept
        self.directory, self.old_roots = home.path, home.old_roots
        self.ledger = Ledger(f"{home.path}/objects/ledger", (home.old_roots, home.old_times))
        self.claims, self.uses = Claims(home.path, self.ledger.news), Uses(home.path)
        self.floor = Floor(self.ledger)
        self.eviction = Eviction(
            home.path, home.old_roots, self.ledger, self.claims, kept, self.uses, idle_seconds
        )
        self._evicting, self._restoring = threading.RLock(), threading.Lock()
        # Revisions of what is kept and claimed, each with bytes that were counted under it.
        self._unasked, self._beside = ((0, 0, 0), 0), (-1, 0)
        self._complained_at = -float(_COMPLAINT_SECONDS)
        self.damaged = self.write_errors = 0
        self.capacity = self._capacity()

    @property
    def used(self) -> int:
        return self.ledger.totals()[0]

    def limit(self, to_promise: bool = False) -> int:
        """The most that the cache may hold just now: its size, or less if the disk is short."""
        return min(self.capacity, self.used + self.floor.spare(to_promise))

    def _capacity(self) -> int:
        used = self.used
        room = shutil.disk_usage(self.directory).free + used
        return self._size or max(int(room * self._share), used if self._home.is_alone else 0)

    def recount(self, shards: Iterable[int]) -> None:
        census.recount(self.directory, self.old_roots, self.ledger, shards)
        self.capacity = self._capacity()

    def restore(self) -> None:
        """Starts afresh if the cache was cleared."""
        if self.ledger.is_removed:
            with self._restoring:
                if self.ledger.is_removed:
                    try:
                        self._home.prepare()
                    except PrefetchError as error:
                        raise NoRoom(errno.EBUSY, str(error)) from None
                    self.ledger.reopen()
                    self.claims.sweep()
                    self.recount(self.ledger.in_doubt())

    def refusal(self, error: OSError) -> NoRoom:
        """For a write that the disk refused."""
        self.write_errors += error.errno != errno.EBUSY
        if (
            error.errno != errno.EBUSY
            and time.monotonic() > self._complained_at + _COMPLAINT_SECONDS
        ):
            self._complained_at = time.monotonic()
            log.warning("cannot write to %s (%s); reading through", self.directory, error.strerror)
        return NoRoom(error.errno, f"cannot write to {self.directory}: {error.strerror}")

    def is_kept(self, key: bytes, number: int) -> bool:
        return self.kept.is_kept(key, number) or self.claims.covers(key, number)

    def _revision(self) -> tuple[int, int, int]:
        return self.kept.revision, self.claims.revision, self.ledger.clear_mark()

    def _stored_unasked(self) -> int:
        revision, size = self._unasked
        return min(size, self.used) if size and revision == self._revision() else 0

    def has_room(self, shape: Shape, number: int, need: Need, may_search: bool) -> bool:
        """Raises BlockingIOError if only a search can tell, unless it `may_search`."""
        if self.claims.is_outdated and not may_search:
            raise BlockingIOError
        self.claims.update()
        if self.floor.is_crossed:
            return False
        cost, limit = shape.cost([number]), self.limit()
        if self.is_kept(shape.key, number):
            need = Need.KEEPER
        elif not self._spares_claims(shape.key, cost, may_search):
            return False
        if self.used + cost <= limit:
            # Room that a keeper has yet to fill is not to spare.
            promised = max(self.kept.bytes, self.claims.cost) + self._stored_unasked()
            return need is not Need.RANDOM or promised + cost <= limit
        if not self._evicting.acquire(blocking=may_search):
            raise BlockingIOError
        try:
            return self.eviction.has_victim(need, may_search) or self.used + cost <= self.limit()
        finally:
            self._evicting.release()

    def _spares_claims(self, key: bytes, cost: int, may_search: bool) -> bool:
        """Whether so many unclaimed bytes may go into this file, where a link would fix them."""
        claims = self.claims
        promised = max(claims.cost, self.kept.bytes)
        if key not in claims.objects:
            return True
        if self.used + promised + cost <= (limit := self.limit(to_promise=True)):
            return True
        if self._beside[0] != (revision := claims.revision):
            if not may_search:
                raise BlockingIOError
            found = self._unclaimed(claims.objects)
            self._beside = revision, sum(ranges_cost(r, s.block_size) for s, r, _ in found.values())
        return promised + self._beside[1] + cost <= limit

    def reserve(
        self, record: Record, numbers: list[int], need: Need | None, reservation: Reservation
    ) -> bool:
        """Gives these absent blocks their room, evicting for them. With no `need`, in any case."""

        def take() -> bool:
            reservation.set(cost)  # first, so that of two at once, one sees the other's
            if need is None or self.floor.spare() >= 0:
                with self.ledger.changing(key[0]):
                    if self.ledger.add(key[0], cost, len(numbers), need and self.capacity):
                        record.mark(numbers, TORN)
                        return True
            reservation.set(0)
            return False

        shape = record.shape
        cost, key = shape.cost(numbers), shape.key
        if need is None:
            return take()
        self.claims.update()
        unkept = shape.cost(number for number in numbers if not self.is_kept(key, number))
        if cost > self.limit() or (unkept and not self._spares_claims(key, unkept, True)):
            return False
        need = need if unkept else Need.KEEPER
        if not self.make_room(cost, need, take):
            return False
        if need is Need.RANDOM:
            self._unasked = self._revision(), self._stored_unasked() + cost
        if key in self.claims.objects:
            self._beside = self._beside[0], self._beside[1] + unkept
        return True

    def make_room(self, cost: int, need: Need, take: Callable[[], bool]) -> bool:
        """Evicts until `take` succeeds, which needs `cost` bytes."""
        if take():
            return True
        with self._evicting:
            tried: set[tuple[bytes, int]] = set()
            in_vain = 0
            while not take():
                spare, over = self.floor.spare(), self.used + cost - self.capacity
                if (lacking := max(over, min(cost - spare, _GIVING_BYTES))) <= 0:
                    continue
                # Which an eviction that frees its bytes leaves as it is, and so do other fillers.
                possible = self.used + spare
                if in_vain >= _MOST_IN_VAIN or not self.eviction.evict(lacking, need, tried):
                    return take()
                lost = possible - self.used - self.floor.spare()
                in_vain = in_vain + 1 if over <= 0 and lost > lacking // 2 else 0
            return True

    def give_back(self) -> None:
        """Evicts for the floor. A thread that is evicting already does the same."""
        if not self.floor.is_crossed or not self._evicting.acquire(blocking=False):
            return
        try:
            self.claims.sweep()
            tried: set[tuple[bytes, int]] = set()
            deadline, goal = time.monotonic() + _GIVING_SECONDS, self.used + self.floor.spare()
            while (lacking := min(-self.floor.spare(), self.used - goal, _GIVING_BYTES)) > 0:
                if not self.eviction.has_victim(Need.WARMER, may_search=True):
                    break
                if not self.eviction.evict(lacking, Need.WARMER, tried):
                    break
                if time.monotonic() > deadline:
                    break
        finally:
            self._evicting.release()

    def _unclaimed(self, claimed: Claimed) -> dict[bytes, tuple[Shape, Ranges, bool]]:
        """What else the files of these objects hold, and whether each has a link."""
        found = {}
        for key, (shape, ranges) in list(claimed.items()):
            path = data_path(self.directory, key)
            with contextlib.suppress(OSError), reading(path + RECORD, key) as record:
                if record and (rest := subtract(shape.ranges(record.taken()), ranges)):
                    found[key] = shape, rest, os.stat(path).st_nlink > 1
        return found

    def room(self) -> int:
        self.claims.sweep()
        found = self._unclaimed(self.claims.objects).values()
        fixed = sum(ranges_cost(rest, own.block_size) for own, rest, linked in found if linked)
        return max(self.limit(to_promise=True) - self.claims.cost - fixed, 0)

    def admit(self, steps: Steps, write: Callable[[Claimed], None]) -> int:
        with self.ledger.admitting():
            self.claims.sweep()
            claimed = dict(self.claims.objects)
            asked = [[(e.shape, e.shape.aligned(ranges)) for e, ranges in step] for step in steps]
            most = sum(ranges_cost(r, own.block_size) for step in asked for own, r in step)
            limit = self.limit(to_promise=True)
            is_tight = self.used + self.claims.cost + most > limit
            beside = self._unclaimed(claimed) if is_tight else {}
            # What lies in a linked file stays, whether it is claimed or not.
            fixed = {key: rest for key, (_, rest, linked) in beside.items() if linked}
            taken = {key: merge([*r, *fixed.get(key, ())]) for key, (_, r) in claimed.items()}
            cost = sum(ranges_cost(taken[key], own.block_size) for key, (own, _) in claimed.items())
            added: Claimed = {}
            count = 0
            for step in asked:
                more = 0
                for shape, ranges in step:
                    before = taken.get(shape.key, ())
                    taken[shape.key] = after = merge([*before, *ranges])
                    more += ranges_cost(after, shape.block_size)
                    more -= ranges_cost(before, shape.block_size)
                if more and cost + more > limit:
                    break
                cost, count = cost + more, count + 1
                for shape, ranges in step:
                    earlier = added[shape.key][1] if shape.key in added else ()
                    added[shape.key] = shape, merge([*earlier, *ranges])
            if added:
                write(added)
        if added and is_tight:
            self._clear_way(limit - cost)
        return count

    def _clear_way(self, spare: int) -> None:
        """Unclaimed blocks cannot go once their file is linked, so what is too much goes now."""
        self.claims.update()
        for key, (shape, rest, linked) in self._unclaimed(self.claims.objects).items():
            if linked:
                continue
            if (cost := ranges_cost(rest, shape.block_size)) <= spare:
                spare -= cost
            else:
                with self._evicting:
                    self.eviction.evict_from(key, set(shape.numbers(rest)), Need.KEEPER)
