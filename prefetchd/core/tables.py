"""Which tables there are and which versions they have. A table has one look, whoever wants it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from math import inf

from ..errors import PrefetchError
from ..model import Policy, Reference, Selection
from .commands import Discover, Look
from .context import Context
from .events import Discovered, Failed, Looked, Sighting
from .residency import Cache
from .retries import Failure, judge
from .targets import Series, Target

_DISCOVERY_SHARE = 1 / 1000  # of a core
_LONGEST_DISCOVERY_PAUSE = 30.0


@dataclass(slots=True, eq=False)
class Table:
    path: str
    renewed_at: float
    references: set[Reference] = field(default_factory=set)  # what its demands want looked up
    found: dict[Reference, Sighting | Failure] = field(default_factory=dict)
    looking: Look | None = None
    # Stamps: the last look that ended and the last fresh one; each is wanted after the other two.
    looked: int = 0
    fresh: int = 0
    look_after: int = 0
    fresh_after: int = 0
    looked_at: float = 0.0
    lag_seconds: float = 0.0
    renew: int = 0  # the stamp of the last refresh
    spread: float = 1.0  # so that tables do not all refresh at once
    series: dict[Selection, Series] = field(default_factory=dict)
    targets: dict[Hashable, Target] = field(default_factory=dict)

    def refresh_if_due(self, context: Context) -> None:
        setup = context.setup
        if setup.mode != "follow" or setup.paused:
            return
        if context.reached(self.renewed_at + setup.limits.refresh * self.spread):
            self.renew, self.renewed_at = context.stamp(), context.now
            self.spread = context.random.uniform(0.9, 1)
            context.reached(self.renewed_at + setup.limits.refresh * self.spread)

    def look_if_due(self, context: Context) -> Look | None:
        if self.looking:
            return None
        failures = (seen for seen in self.found.values() if isinstance(seen, Failure))
        fresh = self.fresh < self.fresh_after
        if (
            fresh
            or self.looked < self.look_after
            or not self.references <= self.found.keys()
            or context.reached(min((failure.retry_at for failure in failures), default=inf))
        ):
            self.looking = Look(context.stamp(), self.path, tuple(self.references), fresh)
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
                same = isinstance(last, Sighting) and last[:3] == seen[:3]
                self.found[reference] = last if last and same else seen
                self.lag_seconds = caches[seen.cache].facts.lag_seconds
        self.looked, self.looked_at = look.id, context.now
        self.fresh = look.id if look.fresh else self.fresh
        return self.found != before

    def _failure(
        self, context: Context, error: PrefetchError, last: Sighting | Failure | None, look: Look
    ) -> Failure:
        if not isinstance(last, Failure):
            return judge(context, error, None, self.lag_seconds)
        if last.error == error and context.now < last.retry_at and not look.fresh:
            return last  # the look was for another version's sake, and is no try
        return judge(context, error, last, self.lag_seconds)


@dataclass(slots=True, eq=False)
class Finder:
    """The tables of one policy."""

    policy: Policy
    paths: tuple[str, ...]
    error: PrefetchError | None = None
    listing: int = 0  # the call under way
    listed: int = 0
    list_after: int = 0
    due_at: float = -inf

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
