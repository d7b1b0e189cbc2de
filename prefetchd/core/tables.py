"""Which tables there are and which versions they have. A table has one look, whoever wants it."""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

from ..errors import PrefetchError
from ..model import Policy, Reference, Selection
from .commands import Discover, Look
from .context import Context
from .events import Discovered, Failed, Looked, Outline, Sighting
from .residency import Cache, FileSet
from .retries import Failure, failure_after
from .targets import PlanSeries, Target

_DISCOVERY_SHARE = 1 / 1000  # of a core
_LONGEST_DISCOVERY_PAUSE = 30.0


@dataclass(slots=True, eq=False)
class Table:
    path: str
    refreshed_at: float
    references: tuple[Reference, ...] = ()  # what its demands want looked up
    found: dict[Reference, Sighting | Failure] = field(default_factory=dict)
    looking: Look | None = None
    # Stamps: the last look that ended and the last fresh one; each is wanted after the other two.
    looked: int = 0
    fresh: int = 0
    look_after: int = 0
    fresh_after: int = 0
    looked_at: float = 0.0
    lag_seconds: float = 0.0
    refreshed: int = 0  # the stamp of the last refresh
    spread: float = 1.0  # so that tables do not all refresh at once
    series: dict[Selection, PlanSeries] = field(default_factory=dict)
    targets: dict[Hashable, Target] = field(default_factory=dict)

    @property
    def is_unused(self) -> bool:
        return not (self.series or self.targets or self.looking)

    def series_of(self, selection: Selection) -> PlanSeries:
        return self.series.setdefault(selection, PlanSeries(self.path, selection))

    def targets_of(
        self, context: Context, series: PlanSeries, sighting: Sighting, caches: Mapping[int, Cache]
    ) -> tuple[Target, ...]:
        """A version's plan, and then any pointers to it. Whoever wants the same shares them."""
        snapshot, home = sighting.snapshot._replace(pointers=()), caches[sighting.cache]
        committed_at, pointers = self.looked_at - sighting.age_seconds, sighting.pointers
        if (key := (series, snapshot.commit)) not in self.targets:
            self.targets[key] = Target(series, snapshot, home, committed_at)
        if pointers and pointers not in self.targets:
            self.targets[pointers] = Target(
                PlanSeries(self.path, series.selection),
                snapshot,
                home,
                committed_at,
                is_pointers=True,
                files=FileSet.of(pointers, caches, context.stamp()),
                outline=Outline(),
            )
        return (self.targets[key], self.targets[pointers]) if pointers else (self.targets[key],)

    def narrow_to(
        self,
        references: Iterable[Reference],
        selections: Container[Selection],
        targets: Container[Target],
    ) -> None:
        """Lets go of all but these, which its demands still want."""
        self.references = tuple(wanted := dict.fromkeys(references))
        self.found = {reference: s for reference, s in self.found.items() if reference in wanted}
        self.series = {s: own for s, own in self.series.items() if s in selections or own.planning}
        for key in [key for key, target in self.targets.items() if target not in targets]:
            self.targets.pop(key).dropped()

    def unmounted(self) -> None:
        self.found = {}
        while self.targets:
            self.targets.popitem()[1].dropped()

    def want_look(self, after: int) -> None:
        self.look_after = max(self.look_after, after)

    def want_fresh_look(self, after: int) -> None:
        self.fresh_after = max(self.fresh_after, after)

    def refresh_if_due(self, context: Context) -> None:
        setup = context.setup
        if setup.mode != "follow" or setup.paused:
            return
        if context.reached(self.refreshed_at + setup.limits.refresh * self.spread):
            self.refreshed, self.refreshed_at = context.stamp(), context.now
            self.spread = context.random.uniform(0.9, 1)
            context.reached(self.refreshed_at + setup.limits.refresh * self.spread)

    def look_if_due(self, context: Context) -> Look | None:
        if self.looking:
            return None
        failures = (seen for seen in self.found.values() if isinstance(seen, Failure))
        fresh = self.fresh < self.fresh_after
        if (
            fresh
            or self.looked < self.look_after
            or any(reference not in self.found for reference in self.references)
            or context.reached(min((failure.retry_at for failure in failures), default=inf))
        ):
            self.looking = Look(context.stamp(), self.path, self.references, fresh)
        return self.looking

    def saw(self, context: Context, event: Looked | Failed, caches: Mapping[int, Cache]) -> bool:
        """Tells whether anything is not as it was."""
        look, self.looking = self.looking, None
        assert look is not None
        before, self.found = self.found, {}
        for reference in look.references:
            seen = event.found[reference] if isinstance(event, Looked) else event.error
            last = before.get(reference)
            if isinstance(seen, PrefetchError):
                self.found[reference] = self._failure(context, seen, last, look)
            elif seen and {seen.cache, *(want.cache for want in seen.pointers)} <= caches.keys():
                same = isinstance(last, Sighting) and last.is_same(seen)
                self.found[reference] = last if last and same else seen
                self.lag_seconds = caches[seen.cache].facts.lag_seconds
        self.looked, self.looked_at = look.id, context.now
        self.fresh = look.id if look.fresh else self.fresh
        return self.found != before

    def _failure(
        self, context: Context, error: PrefetchError, last: Sighting | Failure | None, look: Look
    ) -> Failure:
        if not isinstance(last, Failure):
            return failure_after(context, error, None, self.lag_seconds)
        if type(last.error) is type(error) and context.now < last.retry_at and not look.fresh:
            return last  # the look was for another version's sake, and is no try
        return failure_after(context, error, last, self.lag_seconds)


@dataclass(slots=True, eq=False)
class Discovery:
    """The tables of one policy."""

    policy: Policy
    paths: tuple[str, ...]
    error: PrefetchError | None = None
    listing: int = 0  # the call under way
    listed: int = 0
    list_after: int = 0
    due_at: float = -inf

    def reconfigured(self, policy: Policy) -> None:
        self.policy = policy

    def want_listing(self, after: int) -> None:
        self.list_after = max(self.list_after, after)

    def list_if_due(self, context: Context) -> Discover | None:
        if self.listing or not self.policy.is_glob:
            return None
        following = context.setup.mode == "follow" or not self.listed
        if self.listed >= self.list_after and not (following and context.reached(self.due_at)):
            return None
        self.listing = context.stamp()
        return Discover(self.listing, self.policy, frozenset(self.paths))

    def saw(self, context: Context, event: Discovered | Failed) -> bool:
        """Tells whether anything is not as it was."""
        before, pause = (self.paths, self.error), 0.0
        if isinstance(event, Failed):
            self.error = event.error
        else:
            self.paths, self.error = tuple(event.paths), None
            pause = min(event.cpu_seconds / _DISCOVERY_SHARE, _LONGEST_DISCOVERY_PAUSE)
        self.listed, self.listing = event.call, 0
        self.due_at = context.now + max(pause, min(context.setup.poll, _LONGEST_DISCOVERY_PAUSE))
        return before != (self.paths, self.error)
