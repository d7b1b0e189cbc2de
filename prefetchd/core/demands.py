"""A demand, and which version of its table it works on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from ..errors import VersionGoneError
from ..model import Policy, Reference
from .admission import Bid, Verdict
from .context import Context
from .events import Outline, Sighting
from .requests import Count, Key
from .residency import Cache, Tally
from .retries import Failure
from .speed import Speedometer
from .tables import Table
from .targets import Series, Target

Rank = tuple[int, ...]  # lower wins: the priority first, and the order within a table last

# A newer commit takes over from a warm, but after this many takeovers in a row the warm runs to
# its end, or a stream of commits would keep any version from ever being warm.
_TAKEOVERS = 2
_PROTECTED_SECONDS = 30.0  # with nobody waiting, that protection ends after this long


@dataclass(slots=True, eq=False)
class Version:
    """One version as a demand wants it: its plan, and then any pointers to it, such as a tag."""

    sighting: Sighting
    targets: tuple[Target, ...]
    taken_at: float
    seen: int  # it was the wanted version after the fresh look with this stamp

    @property
    def plan(self) -> Target:
        return self.targets[0]

    @property
    def tallies(self) -> tuple[Tally, ...]:
        return tuple(target.tally for target in self.targets)

    @property
    def pin(self) -> Reference:
        return Reference(self.sighting.snapshot.version, None, self.sighting.snapshot.branch)

    @property
    def failure(self) -> Failure | None:
        return next((target.failure for target in self.targets if target.failure), None)

    @property
    def planned_tallies(self) -> tuple[Tally, ...]:
        return tuple(target.planned_tally for target in self.targets)

    @property
    def is_partial(self) -> bool:
        return self.plan.whole is not None

    @property
    def is_done(self) -> bool:
        return all(target.is_done for target in self.targets)


@dataclass(slots=True, eq=False)
class Demand:
    key: Key
    policy: Policy
    rank: Rank
    table: Table
    series: Series
    reference: Reference
    made_at: float
    waits: list[int] = field(default_factory=list)  # the stamp of each unanswered one
    working: Version | None = None
    previous: Version | None = None  # the last that had a plan, until `working` has one
    warm: Version | None = None  # the last that was warm, while none of it is known to be lost
    verdict: Verdict = Verdict()  # noqa: RUF009 (a tuple)
    takeovers: int = 0
    outrun: int = 0  # the stamp at which the writer last cleaned up `working`
    start_at: float | None = None  # the end of the jitter; None if it has none to sit out
    speed: Speedometer = field(default_factory=Speedometer)

    @property
    def latest(self) -> Sighting | Failure | None:
        return self.table.found.get(self.reference)

    @property
    def is_behind(self) -> bool:
        latest, working = self.latest, self.working
        return bool(working and isinstance(latest, Sighting) and latest[:3] != working.sighting[:3])

    @property
    def has_news(self) -> bool:
        """Whether it is known yet how much room it wants."""
        working = self.working
        if isinstance(self.latest, Failure) or self.previous or self.verdict.reserved:
            return True
        return bool(working and (working.plan.outline or working.failure))

    def versions(self) -> list[Version]:
        return [version for version in (self.working, self.previous, self.warm) if version]

    def forget(self) -> None:
        self.working = self.previous = self.warm = None
        self.takeovers = 0

    def follow(self, context: Context, caches: Mapping[int, Cache]) -> None:
        """Moves on to the version that the last look found, unless the one at hand comes first."""
        latest = self.latest
        if isinstance(latest, Failure):
            if latest.state == "waiting" or isinstance(latest.error, VersionGoneError):
                self.forget()
        elif latest and self.working and not self.is_behind:
            self.working.seen = self.table.fresh
        elif latest and self._gives_way(context):
            self._take(context, latest, caches)
        if self.working and self.working.plan.is_planned:
            self.previous = None
        if self.waits and self.start_at is not None:
            self.start_at = -inf

    def _gives_way(self, context: Context) -> bool:
        working = self.working
        if working is None or working.failure or self.verdict.is_refused or self.key.staged:
            return True
        if isinstance(self.table.found.get(working.pin), Failure):
            self.outrun = context.stamp()
            return True
        if working.is_done:  # a caller may have it, once it has been checked for them
            self.note_warmth(context)
            return not any(began < working.seen for began in self.waits)
        if self.start_at is not None and context.now < self.start_at:
            return True
        self.takeovers += 1
        if self.takeovers <= _TAKEOVERS:
            return True
        return not self.waits and context.reached(working.taken_at + _PROTECTED_SECONDS)

    def _take(self, context: Context, sighting: Sighting, caches: Mapping[int, Cache]) -> None:
        snapshot, targets = sighting.snapshot, self.table.targets
        committed_at = self.table.looked_at - sighting.age_seconds
        keys: list[object] = [(self.series, snapshot.commit)]
        keys += [sighting.pointers] if sighting.pointers else []
        for key in keys:
            if key not in targets:
                bare, home = snapshot._replace(pointers=()), caches[sighting.cache]
                targets[key] = target = Target(self.series, bare, home, committed_at)
                if key is sighting.pointers:
                    target.series = Series(self.table.path, self.series.selection)
                    target.outline, target.is_pointers = Outline(), True
                    for want in sighting.pointers:
                        target.tally.add(want, caches[want.cache], context.stamp())
        if self.working and self.working.plan.is_planned:
            self.previous = self.working
        own = tuple(targets[key] for key in keys)
        self.working = Version(sighting, own, context.now, self.table.fresh)
        if self.start_at is None and self.key.pin is None:
            self.start_at = context.now + context.random.uniform(0, context.setup.jitter)

    def bid(self) -> Bid:
        working, previous, warm = self.working, self.previous, self.warm
        level = self.rank[0]
        if working is None:
            return Bid(level)
        plan, stand_in = working.plan, previous.tallies if previous else ()
        if plan.outline is not None:
            fallback, steps = (
                (warm or working).planned_tallies,
                (plan.outline.steps, plan.outline.narrow_steps),
            )
            return Bid(level, working.planned_tallies, stand_in, fallback, None, *steps)
        # Reading may start before planning ends, unless the cache has turned this table down.
        early = plan.expected is not None and not self.series.refused
        early = early and plan.tally.caches <= {plan.home}
        return Bid(level, (), stand_in, (), (plan.home, plan.expected or 0) if early else None)

    def admitted(self) -> list[Tally]:
        """All that the budget counts for it."""
        working, verdict = self.working, self.verdict
        has_room = working and working.plan.outline and not verdict.is_refused
        falls_back = verdict.lack and verdict.keeps_fallback
        versions = (working if has_room else None, self.previous, self.warm if falls_back else None)
        return [tally for version in versions if version for tally in version.tallies]

    def note_warmth(self, context: Context) -> None:
        working, last = self.working, self.warm
        is_done = bool(working and working.is_done and not self.verdict.is_refused)
        if working and working is not last and is_done and not working.is_partial:
            self.warm = working
            if last and last.pin != working.pin:
                committed_at = max(target.committed_at for target in working.targets)
                context.emit(Count(self.key, "commit_to_warm", max(context.now - committed_at, 0)))
        elif last and not (
            self.verdict.keeps_fallback and all(t.proof for t in last.planned_tallies)
        ):
            self.warm = None
        if working and (working is self.warm or is_done):
            self.takeovers, self.start_at = 0, None
