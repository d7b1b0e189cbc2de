"""Which plans have room: a pure function of ranked bids and the budgets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ..ranges import Ranges, merge, total
from .residency import Cache, FileRecord, FileSet, PlanItem


class Bid(NamedTuple):
    """What one demand wants room for."""

    level: int  # the demands of one level are equals
    plan: tuple[FileSet, ...] = ()  # its files, and then any pointers to them
    previous: tuple[FileSet, ...] = ()  # saves the demand's place while its next plan is made
    fallback: tuple[FileSet, ...] = ()  # its last warm version, until `plan` is warm
    reserve: tuple[Cache, int] | None = None  # the most that the plan under way can come to
    steps: tuple[int, ...] = ()  # after how many files it may be cut, if at all
    narrow_steps: int = 0
    job_budget: int | None = None  # for all jobs together, beyond what others have taken
    is_staged: bool = False  # it comes after even the fallbacks and reserves of the others


class Verdict(NamedTuple):
    lack: int = 0  # for all of the plan
    budget: int = 0  # the one that falls short
    steps: int | None = None  # how many are admitted, if it was cut
    previous_fits: bool = True
    fallback_fits: bool = True
    reserved: bool = False

    @property
    def is_refused(self) -> bool:
        return bool(self.lack) and self.steps is None


def admit(bids: Sequence[Bid], caches: Iterable[Cache]) -> list[Verdict]:
    """`bids` is in order of rank. Fallbacks, and then reserves, get only what is left over.

    Within a level, whole plans go first. Those that are cut then get their narrow steps, and only
    after that their wide ones.
    """
    wanted = _Costs()
    for cache in (cache for cache in caches if cache.wanted_bytes):
        wanted.add(cache, cache.wanted_bytes, cache.overhead_bytes)
    for cache, size in (bid.reserve for bid in bids if bid.reserve):
        wanted.add_reserve(cache, size)
    jobs = [bid for bid in bids if bid.job_budget is not None]
    most = sum(
        sum(files.cache_bytes for files in {*b.plan, *b.previous, *b.fallback})
        + (b.reserve[1] if b.reserve else 0)
        for b in jobs
    )
    is_allowed = all(most <= (bid.job_budget or 0) for bid in jobs)
    if is_allowed and not _Room().lack(wanted, None)[0]:  # so no need to go through the files
        return [Verdict(reserved=bid.reserve is not None) for bid in bids]
    room, verdicts = _Room(), list[Verdict]()
    for _, group in groupby(bids, lambda bid: bid.is_staged):
        own = list(group)
        plain = [
            v for _, equals in groupby(own, lambda b: b.level) for v in _share(room, list(equals))
        ]
        fallbacks = [
            (b.fallback == b.plan and not v.lack)
            or not room.take(_items(b.fallback), b.job_budget)[0]
            for b, v in zip(own, plain, strict=True)
        ]
        for bid, verdict, fits in zip(own, plain, fallbacks, strict=True):
            reserved = bool(bid.reserve and room.reserve(*bid.reserve, bid.job_budget))
            verdicts.append(verdict._replace(fallback_fits=fits, reserved=reserved))
    return verdicts


def _share(room: "_Room", equals: Sequence[Bid]) -> list[Verdict]:
    verdicts, cut = [], {}
    for at, bid in enumerate(equals):
        lack, budget = room.take(_items(bid.plan), bid.job_budget)
        previous_fits = not room.take(_items(bid.previous), bid.job_budget)[0]
        verdicts.append(Verdict(lack, budget, previous_fits=previous_fits))
        if lack and bid.steps and not room.take(_items(bid.plan[1:]), bid.job_budget)[0]:
            cut[at] = 0
    for at in cut:
        cut[at] = _take_steps(room, equals[at], 0, equals[at].narrow_steps)
    for at, taken in cut.items():
        verdicts[at] = verdicts[at]._replace(
            steps=_take_steps(room, equals[at], taken, len(equals[at].steps))
        )
    return verdicts


def _items(file_sets: Iterable[FileSet]) -> Iterable[PlanItem]:
    return (item for files in file_sets for item in files.items)


def _take_steps(room: "_Room", bid: Bid, taken: int, most: int) -> int:
    """Takes the longest run of further steps that fits, in strides that grow while they do."""
    items, ends, stride = list(bid.plan[0].items), (0, *bid.steps), 1
    while stride and taken < most:
        stride = min(stride, most - taken)
        if room.take(items[ends[taken] : ends[taken + stride]], bid.job_budget)[0]:
            most, stride = taken + stride - 1, stride // 2
        else:
            taken, stride = taken + stride, 2 * stride
    return taken


class _Costs:
    def __init__(self) -> None:
        self.total = 0
        self.by_budget: Counter[tuple[str, int]] = Counter()

    def add(self, cache: Cache, size: int, overhead: int) -> None:
        self.total += size
        for budget in cache.facts.budgets:
            self.by_budget[budget] += size + overhead * (budget[0] == cache.facts.overhead.budget)

    def add_reserve(self, cache: Cache, size: int) -> None:
        self.add(cache, size, cache.facts.overhead.of(((0, size),)))


class _Room:
    """Bytes in use, with whatever several plans share counted once."""

    def __init__(self) -> None:
        self._used: Counter[str] = Counter()  # by budget
        self._used_by_jobs = 0
        self._items: set[PlanItem] = set()
        self._ranges: dict[FileRecord, Ranges] = {}

    def lack(self, costs: _Costs, job_budget: int | None) -> tuple[int, int]:
        """By how much `costs` would exceed a budget at worst, and that budget."""
        used = self._with(costs)
        lacks = [(used[name] - size, size) for name, size in costs.by_budget]
        if job_budget is not None:
            lacks.append((self._used_by_jobs + costs.total - job_budget, job_budget))
        return max((lack for lack in lacks if lack[0] > 0), default=(0, 0))

    def take(self, items: Iterable[PlanItem], job_budget: int | None) -> tuple[int, int]:
        """Adds them all if they fit. Returns the lack."""
        new = set(items) - self._items
        grown: dict[FileRecord, Ranges] = {}
        costs = _Costs()
        for item in new:
            before = grown.get(item.record) or self._ranges.get(item.record, ())
            after = merge([*before, *item.want.footprint]) if before else item.want.footprint
            grown[item.record], overhead = after, item.cache.facts.overhead.of
            costs.add(item.cache, total(after) - total(before), overhead(after) - overhead(before))
        if not (lack := self.lack(costs, job_budget))[0]:
            self._spend(costs, job_budget)
            self._items |= new
            self._ranges |= grown
        return lack

    def reserve(self, cache: Cache, size: int, job_budget: int | None) -> bool:
        (costs := _Costs()).add_reserve(cache, size)
        if fits := not self.lack(costs, job_budget)[0]:
            self._spend(costs, job_budget)
        return fits

    def _spend(self, costs: _Costs, job_budget: int | None) -> None:
        self._used = self._with(costs)
        self._used_by_jobs += 0 if job_budget is None else costs.total

    def _with(self, costs: _Costs) -> Counter[str]:
        used = self._used.copy()
        for (name, _), cost in costs.by_budget.items():
            used[name] += cost
        return used
