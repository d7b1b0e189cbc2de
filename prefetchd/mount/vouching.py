"""Lets one listing of a bucket vouch for many files, and caps the cost of those that never change.

Each request has a price. A job opens its files again and again, and to ask about thousands of them
every second or two would cost more than all of its reads. So questions about write-once files come
out of an allowance. While that lasts they are treated like any other. After that, their directory
is listed as often as the allowance refills, and they count as fresh in between.
"""

import contextlib
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Generic, TypeVar

import trio

from ..system.bucket import HEADS_A_LISTING

D = TypeVar("D", bound=Hashable)
# Lists a directory, with at most so many pages and seconds. Gives the pages, and if that was all.
Relist = Callable[[D, float, float], Awaitable[tuple[int, bool]]]

_HEADS_A_SECOND = 2.5  # $2.60 a month on S3
_MOST_HEADS = 40
_MOST_DIRECTORIES = 1024


@dataclass(slots=True)
class _Interest:
    """The files of one directory that were looked up lately."""

    since: float
    names: set[bytes] = field(default_factory=set)
    is_renewing: bool = False


@dataclass(slots=True)
class _Allowance:
    heads: float = _MOST_HEADS  # below zero after a listing
    counted_at: float = field(default_factory=trio.current_time)

    def left(self) -> float:
        now = trio.current_time()
        self.heads = min(self.heads + (now - self.counted_at) * _HEADS_A_SECOND, _MOST_HEADS)
        self.counted_at = now
        return self.heads


class Vouching(Generic[D]):
    def __init__(self, relist: Relist[D], trust: float, nursery: trio.Nursery) -> None:
        """An answer is fresh for `trust` seconds."""
        self._relist, self._trust, self._nursery = relist, trust, nursery
        self._interests: dict[D, _Interest] = {}
        self._allowances: dict[D, _Allowance] = {}
        self._sweeping: set[D] = set()

    def note_lookup(self, directory: D, name: bytes, is_new: bool = False) -> None:
        """With `is_new`, more are sure to follow."""
        interest, now = self._interests.get(directory), trio.current_time()
        if interest is None or not (interest.is_renewing or now < interest.since + self._trust):
            if len(self._interests) > _MOST_DIRECTORIES:
                self._interests = {d: own for d, own in self._interests.items() if own.is_renewing}
            interest = self._interests[directory] = _Interest(now)
        interest.names.add(name)
        if (is_new or len(interest.names) > 1) and not interest.is_renewing:
            interest.is_renewing = True
            self._nursery.start_soon(self._renew, directory, interest)

    async def _renew(self, directory: D, interest: _Interest) -> None:
        """Lists a directory while its files are in use, with no more requests than lookups."""
        with contextlib.suppress(Exception):  # each lookup then asks for itself
            while True:
                asked_at, pages, interest.names = trio.current_time(), len(interest.names), set()
                _, is_all = await self._relist(directory, pages, self._trust / 2)
                rest = (self._trust if is_all else min(self._trust, 2)) / 2
                await trio.sleep_until(asked_at + rest)
                if len(interest.names) < 2:
                    break
        self._interests.pop(directory, None)

    def may_ask(self, directory: D, payer: D) -> bool:
        """About a write-once file. If not, a listing will ask. Each `payer` has an allowance."""
        if len(self._allowances) > _MOST_DIRECTORIES:
            self._allowances = {d: a for d, a in self._allowances.items() if a.left() < _MOST_HEADS}
        allowance = self._allowances.setdefault(payer, _Allowance())
        if directory in self._sweeping:
            return False
        if allowance.left() >= 1:
            allowance.heads -= 1
            return True
        self._sweeping.add(directory)
        self._nursery.start_soon(self._sweep, directory, allowance)
        return False

    async def _sweep(self, directory: D, allowance: _Allowance) -> None:
        """All that were passed over until the listing is sent are covered by it."""
        while (debt := -allowance.left()) > 0:
            await trio.sleep(debt / _HEADS_A_SECOND)
        allowance.heads -= HEADS_A_LISTING
        self._sweeping.discard(directory)
        with contextlib.suppress(Exception):
            pages, _ = await self._relist(directory, inf, inf)
            allowance.heads -= (pages - 1) * HEADS_A_LISTING
