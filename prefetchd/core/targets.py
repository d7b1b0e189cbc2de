"""One plan that some demand wants in the cache, and how the work on it stands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import NamedTuple

from ..errors import BadFileError, MountError, NotCachedError, PrefetchError
from ..model import Selection, Snapshot
from ..settings.units import format_duration, format_size
from .context import Context
from .events import Outline, Planned
from .permissions import Permissions
from .requests import Count, Log
from .residency import Cache, FileSet, Proof
from .retries import Failure, failure_after

_MOST_ROUNDS = 24
_FRUITLESS_ROUNDS = 3
_YIELDING_ROUNDS = 2
_FIRST_REWARM_DELAY = 2.0
_STABLE_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class PlanSeries:
    """The plans of one table for one selection, of whichever version. They share a planner."""

    path: str
    selection: Selection
    planning: bool = False
    was_warm: bool = False
    rests_until: float = -inf  # before a commit makes it use all its files again
    refused: tuple[int, Failure] | None = None  # a size that the cache would not keep

    def rest(self, until: float) -> None:
        self.rests_until = until


class Refetching(NamedTuple):
    """How reading again goes, after checks have found blocks missing."""

    rounds: int = 0
    fruitless: int = 0  # the last rounds that gained next to nothing
    least: float = inf  # the fewest bytes that any round missed
    not_before: float = -inf
    missed: int = 0  # by all rounds together


@dataclass(slots=True, eq=False)
class Target:
    series: PlanSeries
    snapshot: Snapshot
    home: Cache
    committed_at: float
    is_pointers: bool = False  # its files came with the look, and no plan would include them
    files: FileSet = field(default_factory=FileSet)  # grows while the first plan is made
    whole: FileSet | None = None  # all of the plan, while `files` is only the admitted part of it
    outline: Outline | None = None  # None until the first plan is made
    plan_call: int = 0  # the call that made the plan
    expires_at: float = -inf  # when to plan it again
    expected: int | None = None  # the most that the first plan can come to
    permissions: Permissions | None = None
    failure: Failure | None = None  # stays through the retries, until it is warm
    progressed: int = 0  # the last fetch that brought something in
    used: int = 0  # each of its files was used through the mount after this stamp
    missing_bytes: int | None = 0
    refetching: Refetching = Refetching()  # noqa: RUF009 (a tuple)
    warm_since: float | None = None  # until a loss has been taken note of
    relapses: int = 0  # how often in a row it was lost soon after it was warm
    gave_up: int = 0  # the stamp at which it stopped contending for a part that is being evicted

    @property
    def is_planned(self) -> bool:
        return self.outline is not None and not self.outline.interim

    @property
    def planned_files(self) -> FileSet:
        return self.whole or self.files

    @property
    def has_given_up(self) -> bool:
        """Until a new wait, or the next refresh."""
        permissions = self.permissions
        return self.gave_up > (
            max(permissions.waited, permissions.use_after, 0) if permissions else 0
        )

    @property
    def is_done(self) -> bool:
        """Whether all that is admitted of it has been warmed."""
        proven = self.files.proof is not None or self.has_given_up
        return self.is_planned and proven and self.failure is None

    @property
    def _yields(self) -> bool:
        """Where a part cannot be kept, a job's misses evict it as fast as it is fetched."""
        return self.whole is not None and not all(cache.facts.keeps for cache in self.files.caches)

    def admitted(self, steps: int | None, stamp: int) -> None:
        """Narrows the work to the first steps of the plan, or with None widens it to all."""
        old, whole = self.files, self.planned_files
        count = len(whole.items)
        if steps is not None and self.outline:
            count = (0, *self.outline.steps)[steps]
        if count == len(old.items):
            return
        self.files, self.whole = (whole, None) if count == len(whole.items) else (FileSet(), whole)
        for item in islice(whole.items, count) if self.whole else ():
            self.files.add(item.want, item.cache, stamp)
        if count < len(old.items):
            if old.proof:
                self.files.proven(old.proof)
            old.forget_proof()
        else:
            self.warm_since, self.gave_up = None, 0  # it has grown, and lost nothing
        if old is not whole:
            old.release()

    def permitted(self, permissions: Permissions | None) -> None:
        self.permissions = permissions

    def lost_its_room(self) -> None:
        """What it loses from now on is no fault of the cache's."""
        self.warm_since = None

    def dropped(self) -> None:
        self.permissions = None
        self.files.forget_proof()
        self._release()

    def _release(self) -> None:
        self.files.release()
        self.planned_files.release()
        self.whole = None

    def planning_began(self) -> None:
        self.series.planning = True

    def size_announced(self, context: Context, size: int) -> None:
        self.expected = size
        context.note_change()

    def planning_ended(self, context: Context) -> None:
        self.series.planning, self.expected = False, None
        context.note_change()

    def planned(self, context: Context, event: Planned, caches: Mapping[int, Cache]) -> None:
        old, new = self.files, FileSet.of(event.wants, caches, context.stamp())
        before, was_planned = self.outline, self.is_planned
        self.outline, self.plan_call = event.outline, event.call
        self.expires_at = context.now + (event.outline.valid_seconds or inf)
        same_steps = was_planned and before and before.steps == event.outline.steps
        if same_steps and list(new.items) == list(self.planned_files.items):
            new.release()  # so nothing need be admitted, or kept, anew
            return
        if was_planned and new.items.keys() <= old.items.keys():
            if old.proof:
                new.proven(old.proof)
        elif before:
            self.warm_since = None  # it has grown, and lost nothing
        self._release()
        self.files, self.gave_up = new, 0
        refused = self.series.refused
        if refused and new.cache_bytes >= refused[0] and self.failure is None:
            self.failure = refused[1]  # or every commit would fetch it all again

    def needs_plan(self, now: float) -> bool:
        """A window that moves, or a plan with gaps, may have changed for whoever asks next."""
        outline, permissions = self.outline, self.permissions
        if self.is_pointers:
            return False
        if outline is None or permissions is None or now >= self.expires_at:
            return True
        lasting = outline.complete and outline.valid_seconds is None
        return not lasting and self.plan_call < max(permissions.waited, permissions.use_after)

    def is_halted(self, context: Context) -> bool:
        """A failure stops all work until its retry, or until someone new waits."""
        failure, waited = self.failure, self.permissions.waited if self.permissions else 0
        return bool(failure and waited < failure.stamp and not context.reached(failure.retry_at))

    def count(self, context: Context, read: int = 0, refetched: int = 0) -> None:
        if self.permissions and read:
            context.emit(Count(self.permissions.key, "read", read))
        if self.permissions and refetched:
            context.emit(Count(self.permissions.key, "refetched", refetched))

    def fetched(self, context: Context, call: int, size: int) -> None:
        self.progressed = call
        self.count(context, read=size)

    def recheck_began(self, proof: Proof) -> None:
        """What is missing is counted afresh for whoever has asked."""
        self.missing_bytes = 0 if proof.verified else None

    def found_lost(self, context: Context, size: int) -> None:
        if self.files.proof:
            self.missing_bytes = 0
        self.found_missing(size)
        self.count(context, refetched=size)

    def found_missing(self, size: int | None) -> None:
        known = self.missing_bytes
        self.missing_bytes = None if size is None or known is None else known + size

    def failed(self, context: Context, error: PrefetchError, call: int) -> None:
        """Of the calls that were under way together, the first to fail counts."""
        if self.failure and call < self.failure.stamp:
            return
        age = context.now - self.committed_at
        self.failure = failure_after(context, error, self.failure, self.home.facts.lag_seconds, age)
        self.refetching, self.warm_since = Refetching(), None
        context.note_change()
        if isinstance(error, BadFileError):
            self.expires_at = -inf  # a file is not what it was when it was planned
        elif isinstance(error, MountError):
            self.files.forget_reads()
        elif isinstance(error, NotCachedError) and self.files.items:
            if self.series.was_warm:  # so the cause may pass, as another reader's scan does
                self.relapses = max(self.relapses, 1)
                self.failure = self.failure._replace(retry_at=context.now + self._relapse(context))
            self.series.refused = self.files.cache_bytes, self.failure
        if self.permissions and self.failure.is_news:
            context.emit(Count(self.permissions.key, "error", 1, error.kind))

    def proven(self, context: Context, proof: Proof, used: int) -> None:
        assert self.outline is not None
        self.files.proven(proof)
        self.used, self.refetching = max(self.used, used), Refetching()
        context.note_change()
        if self.outline.interim or self.outline.unreachable:
            self.expires_at = -inf
        if self.outline.unreachable:
            self.failed(context, self.outline.unreachable, context.stamp())
            return
        self.failure, self.gave_up = None, 0
        if self.is_planned and self.warm_since is None:
            self.warm_since, self.series.was_warm, self.series.refused = context.now, True, None

    def notice_loss(self, context: Context) -> None:
        """Warms it again at once the first time, and ever later if the cache keeps losing it."""
        if self.warm_since is None or self.files.proof is not None:
            return
        lasted, self.warm_since = context.now - self.warm_since, None
        if self._yields:
            if not (self.permissions and self.permissions.waited):
                self._give_up(context)
            return
        if lasted > max(_STABLE_SECONDS, _FIRST_REWARM_DELAY * 2.0 ** min(self.relapses, 32)):
            self.relapses = 0
        delay = self._relapse(context)
        self.refetching = Refetching(not_before=context.now + delay)
        if self.permissions and self.permissions.may_fetch:
            when = f" in {format_duration(delay)}" if delay else ""
            when = " after the pause" if context.setup.paused else when
            why = f"the cache has lost blocks of version {self.snapshot.version}"
            context.emit(Log("warning", f"{self.permissions.key}: {why}; warming it again{when}"))

    def round_missed(self, context: Context) -> None:
        """A round of checks after a fetch has found blocks missing."""
        last, size = self.refetching, self.files.unread_bytes
        rounds, fruitless = last.rounds + 1, last.fruitless + 1 if size > 0.9 * last.least else 0
        if self._yields and rounds >= _YIELDING_ROUNDS:
            self._give_up(context)
            return
        # Blocks are dropped when they arrive faster than the cache's disk takes them.
        pause = 0.05 * (4 ** min(fruitless, 2) - 1)
        least, missed = min(size, last.least), last.missed + size
        self.refetching = Refetching(
            rounds, fruitless, least=least, not_before=context.now + pause, missed=missed
        )
        # A full cache that evicts at random takes a few blocks of ours for each that we add, until
        # a lucky round. By then those can add up to the plan's size, but hardly to twice that.
        hopeless = fruitless >= _FRUITLESS_ROUNDS and missed >= 2 * self.files.cache_bytes
        if not hopeless and rounds < _MOST_ROUNDS:
            return
        path = next(item.want.file.path for item in self.files.items if item.unread_bytes)
        error = NotCachedError(
            f"the cache under {self.series.path} does not keep what is read: "
            f"{format_size(size)} still missing after {rounds} rounds; see `prefetchd "
            "doctor`, and give the cache more room or the mount a smaller budget",
            path,
        )
        self.failed(context, error, context.stamp())

    def _give_up(self, context: Context) -> None:
        self.gave_up, self.refetching, self.failure = context.stamp(), Refetching(), None
        context.note_change()

    def _relapse(self, context: Context) -> float:
        tries, self.relapses = self.relapses, self.relapses + 1
        refresh = context.setup.limits.refresh
        return context.back_off(_FIRST_REWARM_DELAY, tries, refresh) if tries else 0.0
