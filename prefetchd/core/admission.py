"""Which plans may be kept: a pure function of ranked bids and the budgets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ranges import Ranges, merge, total
from .residency import Cache, Item, Record, Tally


class Bid(NamedTuple):
    """What one demand would keep. Plans are admitted whole."""

    plan: tuple[Tally, ...] = ()
    stand_in: tuple[Tally, ...] = ()  # holds the demand's place while its next plan is made
    fallback: tuple[Tally, ...] = ()  # its last warm version, for when `plan` does not fit
    reserve: tuple[Cache, int] | None = None  # the most that the plan under way can come to


class Verdict(NamedTuple):
    shortfall: int = 0
    budget: int = 0  # the one that falls short
    keeps_fallback: bool = True
    reserved: bool = False


def admit(bids: Sequence[Bid], caches: Iterable[Cache]) -> list[Verdict]:
    """`bids` is in order of rank. Fallbacks, and then reserves, get only what is left over."""
    wanted = Counter({cache: cache.wanted_bytes for cache in caches})
    wanted += sum((Counter(dict([bid.reserve])) for bid in bids if bid.reserve), Counter())
    if not _Room().lack(wanted)[0]:  # so there is no need to go through the files
        return [Verdict(reserved=bid.reserve is not None) for bid in bids]
    room, lacks = _Room(), []
    for bid in bids:
        lacks.append(room.take(bid.plan))
        room.take(bid.stand_in)
    kept = [
        not lack[0] or not room.take(bid.fallback)[0] for bid, lack in zip(bids, lacks, strict=True)
    ]
    return [
        Verdict(*lack, keeps, bid.reserve is not None and room.reserve(*bid.reserve))
        for bid, lack, keeps in zip(bids, lacks, kept, strict=True)
    ]


class _Room:
    """Bytes in use, with whatever several plans share counted once."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()  # by budget
        self._items: set[Item] = set()
        self._ranges: dict[Record, Ranges] = {}

    def lack(self, costs: Counter[Cache]) -> tuple[int, int]:
        """By how much `costs` would exceed a budget at worst, and that budget."""
        used = self._with(costs)
        budgets = (budget for cache in costs for budget in cache.facts.budgets)
        return max(
            [(0, 0), *((used[name] - size, size) for name, size in budgets if used[name] > size)]
        )

    def take(self, tallies: Iterable[Tally]) -> tuple[int, int]:
        """Adds them all if they fit. Returns the lack."""
        new = {item for tally in tallies for item in tally.items.keys() - self._items}
        grown: dict[Record, Ranges] = {}
        costs: Counter[Cache] = Counter()
        for item in new:
            if before := grown.get(item.record) or self._ranges.get(item.record):
                grown[item.record] = after = merge([*before, *item.want.footprint])
                costs[item.cache] += total(after) - total(before)
            else:
                grown[item.record] = item.want.footprint
                costs[item.cache] += item.cache_bytes
        if not (lack := self.lack(costs))[0]:
            self._used = self._with(costs)
            self._items |= new
            self._ranges |= grown
        return lack

    def reserve(self, cache: Cache, size: int) -> bool:
        costs = Counter({cache: size})
        if fits := not self.lack(costs)[0]:
            self._used = self._with(costs)
        return fits

    def _with(self, costs: Counter[Cache]) -> Counter[str]:
        used = self._used.copy()
        for cache, cost in costs.items():
            for name, _ in cache.facts.budgets:
                used[name] += cost
        return used
