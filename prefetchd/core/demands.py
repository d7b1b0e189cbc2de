"""A demand, and which version of its table it works on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from ..errors import OverBudgetError, VersionGoneError
from ..model import Policy, Reference
from .admission import Bid, Verdict
from .context import Context
from .events import Sighting
from .requests import Count, Key
from .residency import Cache, FileSet
from .retries import Failure
from .speed import Speedometer
from .tables import Table
from .targets import PlanSeries, Target

Rank = tuple[int, ...]  # lower wins: the priority first, and the order within a table last

# A newer commit takes over from a warm, but after this many takeovers in a row the warm runs to
# its end, or a stream of commits would let no version ever become warm.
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
    def file_sets(self) -> tuple[FileSet, ...]:
        return tuple(target.files for target in self.targets)

    @property
    def pin(self) -> Reference:
        return Reference(self.sighting.snapshot.version, None, self.sighting.snapshot.branch)

    @property
    def failure(self) -> Failure | None:
        return next((target.failure for target in self.targets if target.failure), None)

    @property
    def keep_failure(self) -> Failure | None:
        """Why what it still lacks cannot be read, if a failed `Keep` is the reason."""
        failures = (files.keep_failure for files in self.file_sets if not files.is_read)
        return next(filter(None, failures), None)

    @property
    def planned_sets(self) -> tuple[FileSet, ...]:
        return tuple(target.planned_files for target in self.targets)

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
    series: PlanSeries
    reference: Reference
    made_at: float
    waits: Sequence[int] = ()  # the stamp of each unanswered one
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
        return bool(
            working and isinstance(latest, Sighting) and not latest.is_same(working.sighting)
        )

    @property
    def knows_its_size(self) -> bool:
        """Whether it is known yet how much room it wants."""
        working = self.working
        if isinstance(self.latest, Failure) or self.previous or self.verdict.reserved:
            return True
        return bool(working and (working.plan.outline or working.failure))

    def versions(self) -> list[Version]:
        return [version for version in (self.working, self.previous, self.warm) if version]

    def ranked(self, policy: Policy, rank: Rank) -> None:
        self.policy, self.rank = policy, rank

    def waited_for(self, waits: Sequence[int]) -> None:
        self.waits = waits
        self.table.want_fresh_look(after=max(waits, default=0))

    def judged(self, context: Context, verdict: Verdict) -> None:
        if verdict.is_refused and not self.verdict.is_refused:
            context.emit(Count(self.key, "error", 1, OverBudgetError.kind))
        self.verdict = verdict

    def sample_speed(self, now: float) -> None:
        if self.working and not self.working.is_done:
            self.speed.sample(now, sum(files.done_bytes for files in self.working.file_sets))
        else:
            self.speed.reset()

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
        targets = self.table.targets_of(context, self.series, sighting, caches)
        if self.working and self.working.plan.is_planned:
            self.previous = self.working
        self.working = Version(sighting, targets, taken_at=context.now, seen=self.table.fresh)
        if self.start_at is None and self.key.pin is None:
            self.start_at = context.now + context.random.uniform(0, context.setup.jitter)

    def bid(self, job_budget: int) -> Bid:
        working = self.working
        bid = Bid(
            level=self.rank[0],
            previous=self.previous.file_sets if self.previous else (),
            fallback=self.warm.planned_sets if self.warm else (),
            job_budget=job_budget if self.policy.is_job else None,
            is_staged=self.key.staged,
        )
        if working is None:
            return bid
        plan = working.plan
        if outline := plan.outline:
            return bid._replace(
                plan=working.planned_sets, steps=outline.steps, narrow_steps=outline.narrow_steps
            )
        # Reading may start before planning ends, unless the cache has turned this table down.
        if plan.expected is None or self.series.refused or plan.files.caches - {plan.home}:
            return bid
        return bid._replace(reserve=(plan.home, plan.expected))

    def admitted(self) -> list[FileSet]:
        """All that the budget counts for it."""
        working, verdict = self.working, self.verdict
        versions = (
            working if working and working.plan.outline and not verdict.is_refused else None,
            self.previous if verdict.previous_fits else None,
            self.warm if verdict.fallback_fits else None,
        )
        return [files for version in versions if version for files in version.file_sets]

    def note_warmth(self, context: Context) -> None:
        working, last = self.working, self.warm
        is_done = bool(working and working.is_done and not self.verdict.is_refused)
        if working and working is not last and is_done and not working.is_partial:
            self.warm = working
            if last and last.pin != working.pin:
                committed_at = max(target.committed_at for target in working.targets)
                context.emit(Count(self.key, "commit_to_warm", max(context.now - committed_at, 0)))
        elif last:
            # A version that is merely being replaced is reported until then, even without room.
            is_stuck = self.verdict.lack or (working and working.failure)
            has_no_room = is_stuck and not self.verdict.fallback_fits
            if has_no_room or not all(files.proof for files in last.planned_sets):
                self.warm = None
        if working and (working is self.warm or is_done):
            self.takeovers, self.start_at = 0, None
