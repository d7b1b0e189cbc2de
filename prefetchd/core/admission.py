"""Which plans may be kept: a pure function of ranked bids and the budgets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ..ranges import Ranges, merge, total
from .residency import Cache, Item, Record, Tally


class Bid(NamedTuple):
    """What one demand would keep."""

    level: int  # the demands of one level are equals
    plan: tuple[Tally, ...] = ()  # its files, and then any pointers to them
    stand_in: tuple[Tally, ...] = ()  # holds the demand's place while its next plan is made
    fallback: tuple[Tally, ...] = ()  # its last warm version, for when `plan` does not fit
    reserve: tuple[Cache, int] | None = None  # the most that the plan under way can come to
    steps: tuple[
        int, ...
    ] = ()  # after how many files it may be cut. With none, it is all or nothing
    narrow_steps: int = 0
    allowance: int | None = None  # for all such bids together, beyond what others have taken
    is_spare: bool = False  # it comes after even the fallbacks and reserves of the others


class Verdict(NamedTuple):
    lack: int = 0  # for all of the plan
    budget: int = 0  # the one that falls short
    steps: int | None = None  # how many are admitted, if it was cut
    keeps_fallback: bool = True
    reserved: bool = False

    @property
    def is_refused(self) -> bool:
        return bool(self.lack) and self.steps is None


def admit(bids: Sequence[Bid], caches: Iterable[Cache]) -> list[Verdict]:
    """`bids` is in order of rank. Fallbacks, and then reserves, get only what is left over.

    Within a level, whole plans go first. Those that are cut then get their narrow steps, and only
    after that their wide ones.
    """
    wanted = Counter({cache: cache.wanted_bytes for cache in caches})
    wanted += sum((Counter(dict([bid.reserve])) for bid in bids if bid.reserve), Counter())
    asked = [bid for bid in bids if bid.allowance is not None]
    most = sum(
        sum(t.cache_bytes for t in b.plan) + (b.reserve[1] if b.reserve else 0) for b in asked
    )
    is_allowed = all(most <= (bid.allowance or 0) for bid in asked)
    if is_allowed and not _Room().lack(wanted, None)[0]:  # so no need to go through the files
        return [Verdict(reserved=bid.reserve is not None) for bid in bids]
    room, verdicts = _Room(), list[Verdict]()
    for _, group in groupby(bids, lambda bid: bid.is_spare):
        own = list(group)
        plain = [
            v for _, equals in groupby(own, lambda b: b.level) for v in _share(room, list(equals))
        ]
        kept = [
            not v.lack or not room.take(_items(b.fallback), b.allowance)[0]
            for b, v in zip(own, plain, strict=True)
        ]
        for bid, verdict, keeps in zip(own, plain, kept, strict=True):
            reserved = bool(bid.reserve and room.reserve(*bid.reserve, bid.allowance))
            verdicts.append(verdict._replace(keeps_fallback=keeps, reserved=reserved))
    return verdicts


def _share(room: "_Room", equals: Sequence[Bid]) -> list[Verdict]:
    verdicts, cut = [], {}
    for at, bid in enumerate(equals):
        verdicts.append(Verdict(*room.take(_items(bid.plan), bid.allowance)))
        room.take(_items(bid.stand_in), bid.allowance)
        if (
            verdicts[at].lack
            and bid.steps
            and not room.take(_items(bid.plan[1:]), bid.allowance)[0]
        ):
            cut[at] = 0
    for at in cut:
        cut[at] = _take_steps(room, equals[at], 0, equals[at].narrow_steps)
    for at, taken in cut.items():
        verdicts[at] = verdicts[at]._replace(
            steps=_take_steps(room, equals[at], taken, len(equals[at].steps))
        )
    return verdicts


def _items(tallies: Iterable[Tally]) -> Iterable[Item]:
    return (item for tally in tallies for item in tally.items)


def _take_steps(room: "_Room", bid: Bid, taken: int, most: int) -> int:
    """Takes the longest run of further steps that fits, in strides that grow while they do."""
    items, ends, stride = list(bid.plan[0].items), (0, *bid.steps), 1
    while stride and taken < most:
        stride = min(stride, most - taken)
        if room.take(items[ends[taken] : ends[taken + stride]], bid.allowance)[0]:
            most, stride = taken + stride - 1, stride // 2
        else:
            taken, stride = taken + stride, 2 * stride
    return taken


class _Room:
    """Bytes in use, with whatever several plans share counted once."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()  # by budget
        self._allowed = 0  # to the bids that have an allowance
        self._items: set[Item] = set()
        self._ranges: dict[Record, Ranges] = {}

    def lack(self, costs: Counter[Cache], allowance: int | None) -> tuple[int, int]:
        """By how much `costs` would exceed a budget at worst, and that budget."""
        used = self._with(costs)
        budgets = (budget for cache in costs for budget in cache.facts.budgets)
        lacks = [(used[name] - size, size) for name, size in budgets]
        lacks += (
            [] if allowance is None else [(self._allowed + costs.total() - allowance, allowance)]
        )
        return max((lack for lack in lacks if lack[0] > 0), default=(0, 0))

    def take(self, items: Iterable[Item], allowance: int | None) -> tuple[int, int]:
        """Adds them all if they fit. Returns the lack."""
        new = set(items) - self._items
        grown: dict[Record, Ranges] = {}
        costs: Counter[Cache] = Counter()
        for item in new:
            if before := grown.get(item.record) or self._ranges.get(item.record):
                grown[item.record] = after = merge([*before, *item.want.footprint])
                costs[item.cache] += total(after) - total(before)
            else:
                grown[item.record] = item.want.footprint
                costs[item.cache] += item.cache_bytes
        if not (lack := self.lack(costs, allowance))[0]:
            self._spend(costs, allowance)
            self._items |= new
            self._ranges |= grown
        return lack

    def reserve(self, cache: Cache, size: int, allowance: int | None) -> bool:
        costs = Counter({cache: size})
        if fits := not self.lack(costs, allowance)[0]:
            self._spend(costs, allowance)
        return fits

    def _spend(self, costs: Counter[Cache], allowance: int | None) -> None:
        self._used = self._with(costs)
        self._allowed += 0 if allowance is None else costs.total()

    def _with(self, costs: Counter[Cache]) -> Counter[str]:
        used = self._used.copy()
        for cache, cost in costs.items():
            for name, _ in cache.facts.budgets:
                used[name] += cost
        return used
