"""Which tables fit in a mount's cache together."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .ranges import Ranges, merge, total

# Caches evict before they are quite full, and the trainer reads other things too.
SHARE_OF_CACHE = 0.9
Rank = tuple[int, ...]  # lower wins: the priority first, and the order within a table last


class Demand(NamedTuple):
    size: int
    files: Sequence[tuple[str, Ranges]]  # a real path, and what the cache holds of it


class Verdict(NamedTuple):
    shortfall: int = 0
    keeps_older: bool = True  # whether what was admitted before still has room


@dataclass(slots=True)
class _Tenant:
    rank: Rank
    on_change: Callable[[], None]
    undecided: bool = True
    demand: Demand | None = None
    admitted: Demand | None = None  # the last demand that fitted
    verdict: Verdict = Verdict()  # noqa: RUF009 (a tuple)


class _Occupancy:
    """Bytes in use, with a file that several tables share counted once."""

    def __init__(self, limit: int) -> None:
        self._free = limit
        self._held: dict[str, Ranges] = {}

    def take(self, demand: Demand) -> int:
        """Adds `demand` if it fits. Returns by how much it does not."""
        grown: dict[str, Ranges] = {}
        cost = 0
        for path, ranges in demand.files:
            before = grown.get(path) or self._held.get(path, ())
            grown[path] = merge([*before, *ranges]) if before else ranges
            cost += total(grown[path]) - total(before)
        if cost > self._free:
            return cost - self._free
        self._free -= cost
        self._held |= grown
        return 0


class Budget:
    """Admits whole plans in order of rank. `on_change` runs when others alter a verdict."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self._tenants: dict[Hashable, _Tenant] = {}
        self._lock = threading.Lock()

    def join(self, who: Hashable, rank: Rank, on_change: Callable[[], None]) -> None:
        with self._lock:
            tenant = self._tenants.setdefault(who, _Tenant(rank, on_change))
            if tenant.rank != rank:
                tenant.rank = rank
                self._decide()

    def leave(self, who: Hashable) -> None:
        with self._lock:
            self._tenants.pop(who, None)
            self._decide()

    def set_limit(self, limit: int | None) -> None:
        with self._lock:
            if limit != self.limit:
                self.limit = limit
                self._decide()

    def has_turn(self, who: Hashable) -> bool:
        """False until each higher priority, and each hold on this table, has made a first plan."""
        with self._lock:
            if (own := self._tenants.get(who)) is None:
                return True
            ahead = (t.rank for t in self._tenants.values() if t.undecided and t.rank < own.rank)
            return not any(rank[0] < own.rank[0] or rank[:-1] == own.rank[:-1] for rank in ahead)

    def pass_turn(self, who: Hashable) -> None:
        with self._lock:
            if tenant := self._tenants.get(who):
                tenant.undecided = False

    def has_room(self, who: Hashable, size: int) -> bool:
        """Whether `size` more bytes fit beside all that everyone wants."""
        with self._lock:
            wanted = sum(tenant.demand.size for tenant in self._tenants.values() if tenant.demand)
            fits = self.limit is None or wanted + size <= self.limit
        return fits and self.has_turn(who)

    def ask(self, who: Hashable, demand: Demand | None) -> Verdict:
        """Replaces the demand of `who`. None gives up all its room."""
        with self._lock:
            if (tenant := self._tenants.get(who)) is None:
                return Verdict()
            tenant.demand, tenant.undecided = demand, False
            if demand is None:
                tenant.admitted, tenant.verdict = None, Verdict()
            self._decide(asker=tenant)
            return tenant.verdict

    def _decide(self, asker: _Tenant | None = None) -> None:
        ranked = sorted(self._tenants.values(), key=lambda tenant: tenant.rank)
        demands = [(tenant, tenant.demand) for tenant in ranked if tenant.demand]
        verdicts = [Verdict()] * len(demands)
        if self.limit is not None and sum(demand.size for _, demand in demands) > self.limit:
            cache = _Occupancy(self.limit)
            shortfalls = [cache.take(demand) for _, demand in demands]
            # A table whose new version does not fit keeps its old one, if nobody needs the room.
            verdicts = [
                Verdict(
                    short, not short or not (tenant.admitted is None or cache.take(tenant.admitted))
                )
                for (tenant, _), short in zip(demands, shortfalls, strict=True)
            ]
        for (tenant, demand), verdict in zip(demands, verdicts, strict=True):
            changed, tenant.verdict = verdict != tenant.verdict, verdict
            if not verdict.shortfall:
                tenant.admitted = demand
            elif not verdict.keeps_older:
                tenant.admitted = None
            if changed and tenant is not asker:
                tenant.on_change()
