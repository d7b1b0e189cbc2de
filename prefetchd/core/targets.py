"""One plan that some demand wants in the cache, and how the work on it stands."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import NamedTuple

from ..errors import BadFileError, MountError, NotCachedError, PrefetchError
from ..model import Selection, Snapshot
from ..settings.units import format_duration, format_size
from .context import Context
from .events import Outline
from .requests import Count, Key, Log
from .residency import Cache, Tally
from .retries import Failure, judge

_MOST_ROUNDS = 24
_FRUITLESS_ROUNDS = 3
_YIELDING_ROUNDS = 2
_FIRST_REWARM_DELAY = 2.0
_STABLE_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class Series:
    """The plans of one table for one selection, of whichever version. They share a planner."""

    path: str
    selection: Selection
    planning: bool = False
    was_warm: bool = False
    rests_until: float = -inf  # before a commit makes it use all its files again
    refused: tuple[int, Failure] | None = None  # a size that the cache would not keep


class Terms(NamedTuple):
    """What its demands allow a target just now. A target without terms is only remembered."""

    key: Key  # under which its work is counted
    priority: int
    asked: int  # the stamp of the newest wait for it, or 0
    renew: int  # files that were last used before this stamp are to be used again
    may_plan: bool
    may_check: bool
    may_fetch: bool

    def joined(self, lower: Terms) -> Terms:
        return self._replace(
            asked=max(self.asked, lower.asked),
            may_plan=self.may_plan or lower.may_plan,
            may_check=self.may_check or lower.may_check,
            may_fetch=self.may_fetch or lower.may_fetch,
        )


class Refetching(NamedTuple):
    """How reading again goes, after checks have found blocks missing."""

    rounds: int = 0
    fruitless: int = 0  # the last rounds that gained next to nothing
    least: float = inf  # the fewest bytes that any round missed
    not_before: float = -inf
    missed: int = 0  # by all rounds together


@dataclass(slots=True, eq=False)
class Target:
    series: Series
    snapshot: Snapshot
    home: Cache
    committed_at: float
    is_pointers: bool = False  # its files came with the look, and no plan would include them
    tally: Tally = field(default_factory=Tally)  # grows while the first plan is made
    whole: Tally | None = None  # all of the plan, while `tally` is only the admitted part of it
    outline: Outline | None = None  # None until the first plan is made
    planned: int = 0  # the call that made the plan
    expires_at: float = -inf  # when to plan it again
    expected: int | None = None  # the most that the first plan can come to
    terms: Terms | None = None
    failure: Failure | None = None  # stays through the retries, until it is warm
    progressed: int = 0  # the last fetch that brought something in
    renewed: int = 0
    missing_bytes: int | None = 0
    refetching: Refetching = Refetching()  # noqa: RUF009 (a tuple)
    warm_since: float | None = None  # until a loss has been taken note of
    relapses: int = 0  # how often in a row it was lost soon after it was warm
    settled: int = 0  # the stamp at which it stopped contending for a part that is being evicted

    @property
    def is_planned(self) -> bool:
        return self.outline is not None and not self.outline.interim

    @property
    def planned_tally(self) -> Tally:
        return self.whole or self.tally

    @property
    def is_settled(self) -> bool:
        """Until a new wait, or the next refresh."""
        terms = self.terms
        return self.settled > (max(terms.asked, terms.renew, 0) if terms else 0)

    @property
    def is_done(self) -> bool:
        """Whether all that is admitted of it has been warmed."""
        proven = self.tally.proof is not None or self.is_settled
        return self.is_planned and proven and self.failure is None

    @property
    def _yields(self) -> bool:
        """Where a part cannot be kept, a job's misses evict it as fast as it is fetched."""
        return self.whole is not None and not all(cache.facts.keeps for cache in self.tally.caches)

    def admit(self, steps: int | None, stamp: int) -> None:
        """Narrows the work to the first steps of the plan, or with None widens it to all."""
        old, whole = self.tally, self.planned_tally
        count = len(whole.items)
        if steps is not None and self.outline:
            count = (0, *self.outline.steps)[steps]
        if count == len(old.items):
            return
        self.tally, self.whole = (whole, None) if count == len(whole.items) else (Tally(), whole)
        for item in islice(whole.items, count) if self.whole else ():
            self.tally.add(item.want, item.cache, stamp)
        if count < len(old.items):
            self.tally.proof, old.proof = old.proof, None
        else:
            self.warm_since, self.settled = None, 0  # it has grown, and lost nothing
        if old is not whole:
            old.release()

    def release(self) -> None:
        self.tally.release()
        self.planned_tally.release()
        self.whole = None

    def needs_plan(self, now: float) -> bool:
        """A window that moves, or a plan with gaps, may have changed for whoever asks next."""
        outline, terms = self.outline, self.terms
        if self.is_pointers:
            return False
        if outline is None or terms is None or now >= self.expires_at:
            return True
        lasting = outline.complete and outline.valid_seconds is None
        return not lasting and self.planned < max(terms.asked, terms.renew)

    def is_halted(self, context: Context) -> bool:
        """A failure stops all work until its retry, or until someone new waits."""
        failure, asked = self.failure, self.terms.asked if self.terms else 0
        return bool(failure and asked < failure.stamp and not context.reached(failure.retry_at))

    def count(self, context: Context, read: int = 0, refetched: int = 0) -> None:
        if self.terms and read:
            context.emit(Count(self.terms.key, "read", read))
        if self.terms and refetched:
            context.emit(Count(self.terms.key, "refetched", refetched))

    def add_missing(self, size: int | None) -> None:
        known = self.missing_bytes
        self.missing_bytes = None if size is None or known is None else known + size

    def fail(self, context: Context, error: PrefetchError, call: int) -> None:
        """Of the calls that were under way together, the first to fail counts."""
        if self.failure and call < self.failure.stamp:
            return
        age = context.now - self.committed_at
        self.failure = judge(context, error, self.failure, self.home.facts.lag_seconds, age)
        self.refetching, self.warm_since, context.changed = Refetching(), None, True
        if isinstance(error, BadFileError):
            self.expires_at = -inf  # a file is not what it was when it was planned
        elif isinstance(error, MountError):
            self.tally.forget_reads()
        elif isinstance(error, NotCachedError) and self.tally.items:
            if self.series.was_warm:  # so the cause may pass, as another reader's scan does
                self.relapses = max(self.relapses, 1)
                self.failure = self.failure._replace(retry_at=context.now + self._relapse(context))
            self.series.refused = self.tally.cache_bytes, self.failure
        if self.terms and self.failure.is_news:
            context.emit(Count(self.terms.key, "error", 1, error.kind))

    def succeed(self, context: Context) -> None:
        """Its tally has a new proof."""
        assert self.outline is not None
        context.changed, self.refetching = True, Refetching()
        if self.outline.interim or self.outline.unreachable:
            self.expires_at = -inf
        if self.outline.unreachable:
            self.fail(context, self.outline.unreachable, context.stamp())
            return
        self.failure, self.settled = None, 0
        if self.is_planned and self.warm_since is None:
            self.warm_since, self.series.was_warm, self.series.refused = context.now, True, None

    def notice_loss(self, context: Context) -> None:
        """Warms it again at once the first time, and ever later if the cache keeps losing it."""
        if self.warm_since is None or self.tally.proof is not None:
            return
        lasted, self.warm_since = context.now - self.warm_since, None
        if self._yields:
            if not (self.terms and self.terms.asked):
                self._settle(context)
            return
        if lasted > max(_STABLE_SECONDS, _FIRST_REWARM_DELAY * 2.0 ** min(self.relapses, 32)):
            self.relapses = 0
        delay = self._relapse(context)
        self.refetching = Refetching(not_before=context.now + delay)
        if self.terms and self.terms.may_fetch:
            when = f" in {format_duration(delay)}" if delay else ""
            when = " after the pause" if context.setup.paused else when
            why = f"the cache has lost blocks of version {self.snapshot.version}"
            context.emit(Log("warning", f"{self.terms.key}: {why}; warming it again{when}"))

    def miss(self, context: Context) -> None:
        """A round of checks after a fetch has found blocks missing."""
        last, size = self.refetching, self.tally.unread_bytes
        rounds, fruitless = last.rounds + 1, last.fruitless + 1 if size > 0.9 * last.least else 0
        if self._yields and rounds >= _YIELDING_ROUNDS:
            self._settle(context)
            return
        # Blocks are dropped when they arrive faster than the cache's disk takes them.
        pause = 0.05 * (4 ** min(fruitless, 2) - 1)
        least, missed = min(size, last.least), last.missed + size
        self.refetching = Refetching(rounds, fruitless, least, context.now + pause, missed)
        # A full cache that evicts at random takes a few blocks of ours for each that we add, until
        # a lucky round. By then those can add up to the plan's size, but hardly to twice that.
        hopeless = fruitless >= _FRUITLESS_ROUNDS and missed >= 2 * self.tally.cache_bytes
        if not hopeless and rounds < _MOST_ROUNDS:
            return
        path = next(item.want.file.path for item in self.tally.items if item.unread_bytes)
        error = NotCachedError(
            f"the cache under {self.series.path} does not keep what is read: "
            f"{format_size(size)} still missing after {rounds} rounds; see `prefetchd "
            "doctor`, and give the cache more room or the mount a smaller budget",
            path,
        )
        self.fail(context, error, context.stamp())

    def _settle(self, context: Context) -> None:
        self.settled, self.refetching, self.failure = context.stamp(), Refetching(), None
        context.changed = True

    def _relapse(self, context: Context) -> float:
        tries, self.relapses = self.relapses, self.relapses + 1
        refresh = context.setup.limits.refresh
        return context.back_off(_FIRST_REWARM_DELAY, tries, refresh) if tries else 0.0
