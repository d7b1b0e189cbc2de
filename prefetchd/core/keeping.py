"""Tells the caches that can keep blocks what has been admitted."""

from collections.abc import Iterable, Sequence

from .commands import Keep
from .context import Context
from .demands import Demand
from .residency import Cache, Tally


class Keeping:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.calls: dict[int, Cache] = {}
        self._told: dict[Cache, frozenset[Tally]] = {}

    def run(self, demands: Iterable[Demand], caches: Sequence[Cache]) -> None:
        """A one-off warm keeps nothing, since it is about to end."""
        context = self._context
        caches = [cache for cache in caches if cache.facts.keeps and context.setup.mode == "follow"]
        self._told = {cache: self._told.get(cache, frozenset()) for cache in caches}
        admitted = {tally for demand in demands for tally in demand.admitted()} if caches else ()
        for cache, told in self._told.items():
            own = frozenset(tally for tally in admitted if cache in tally.caches)
            if own != told and cache not in self.calls.values():
                items = {item for tally in own for item in tally.items if item.cache is cache}
                call = context.stamp()
                self.calls[call], self._told[cache] = cache, own
                context.emit(Keep(call, cache.facts.cache, [item.want for item in items]))
            cache.is_rekeeping = cache in self.calls.values()

    def finish(self, call: int) -> None:
        """If it failed the mount has died, and other calls will say so."""
        self.calls.pop(call).is_rekeeping = False
        self._context.changed = True
