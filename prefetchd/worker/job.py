"""Keeps one version of one table warm: the one that a policy follows, or a pinned one.

The engine's thread calls the public methods, which never block, and the poller's calls `poll`.
The rest runs in a thread of the job's own, which exists only while there is work.
"""

import random
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..budget import SHARE_OF_CACHE, Budget, Demand
from ..errors import OverBudgetError, PrefetchError
from ..io.mounts import Mount, Mounts
from ..io.pool import Cancelled, Lane
from ..io.reader import Reader
from ..ledger import Claim
from ..model import Plan, Policy, Snapshot, TableStatus
from ..reconcile import Overseer, Reconciler
from ..settings.units import format_size
from ..watch.table import TableWatcher
from .messages import Count, Crash, Key, Setup
from .progress import Speedometer
from .retries import judge
from .standing import Standing

# A newer commit takes over from a pass, but after this many takeovers in a row the pass runs to
# its end, or a stream of commits would keep any version from ever being warm.
_TAKEOVERS = 2
_PROTECTED_SECONDS = 30.0  # with nobody waiting, that protection ends after this long
_NEVER = float("inf")


@dataclass(slots=True)
class Surroundings:
    """What the jobs of one worker share."""

    setup: Setup
    mounts: Mounts
    budget: Budget
    notify: Callable[[Count | Crash | None], None]


class Job:
    def __init__(self, key: Key, policy: Policy, around: Surroundings, like: "Job | None") -> None:
        """`like` is another job of this table, whose ledger this one starts with."""
        self.key, self.policy, self._around = key, policy, around
        selection = policy.selection
        if key.pin:
            selection = replace(selection, tag=None, version=key.pin.version, branch=key.pin.branch)
        self.standing = Standing(key.name, key.path)
        self._following = around.setup.mode == "follow"
        self._lane = Lane(policy.priority, tick=self._checkpoint)
        self._looker = Reader(around.mounts, key.path, Lane(urgent=True))
        self.watcher = TableWatcher(self._looker, key.path, selection)
        self._warmer = Reconciler(around.mounts, key.path, selection, self._lane, self._following)
        self._renewed_at = -_NEVER if around.setup.mode == "verify" else time.monotonic()
        if like is not None:
            self._warmer.ledger, self._renewed_at = like._warmer.ledger.copy(), like._renewed_at
        self._spread = random.uniform(0.9, 1)  # so that tables do not all refresh at once
        self._lock = threading.Lock()
        self.running = self._stopped = self._dirty = self._rejudged = False
        self._home: Mount | None = None
        self._working: Snapshot | None = None  # what the pass under way is warming
        self._takeovers, self._started_at, self._expires_at = 0, 0.0, _NEVER
        self._speed = Speedometer()
        self._counted, self._read_at_failure = (0, 0), 0

    def wake(self) -> None:
        with self._lock:
            self._dirty = True
            if not self.running and not self._stopped:
                self._lane.alive()
                self.running = True
                threading.Thread(target=self._run, name="job", daemon=True).start()
                self._around.notify(None)

    def ask(self) -> int:
        ticket = self.standing.take_ticket()
        self.wake()
        return ticket

    def outcome(self, ticket: int) -> TableStatus | PrefetchError | None:
        return None if self._is_void() else self.standing.outcome(ticket)

    def budget_changed(self) -> None:
        self._rejudged = True
        self.wake()

    def stop(self) -> None:
        self._stopped = True
        self._around.budget.leave(self)

    def tick(self, now: float) -> float:
        """Starts what is due. Returns when to call again."""
        failure = self.standing.failure
        due = failure.retry_at if failure else min(self._renew_at(), self._expires_at)
        if not self.running and (now >= due or self._is_void()):
            self.wake()
        return now + 0.2 if self.running else due

    def poll(self) -> None:
        if self._dirty or not self._following:
            return
        try:
            changed = self.watcher.changed()
        except PrefetchError:
            changed = True
        if changed:
            self.wake()

    def silent_seconds(self, now: float) -> float:
        """How long the job has been waiting for a mount without a sign of life."""
        if not self.running or (self._around.setup.paused and self._working):
            self._lane.beat = now
            return 0.0
        return self._lane.silent_seconds(now)

    def status(self) -> TableStatus:
        shown, failure, current = self.standing.shown, self.standing.failure, self._warmer.current
        if self._is_void():
            return TableStatus(shown.name, shown.path, "waiting", shown.target_version)
        if current and current.found_loss:
            shown = shown._replace(state="warming", warm_version=None, verified=False)
        if failure and not (current and self._warmer.tally.read > self._read_at_failure):
            return shown._replace(state=failure.state, error=failure.error, verified=False)
        if current is None or shown.state == "warm":
            self._speed.reset()
            return shown
        done, planned = self._warmer.ledger.progress()
        rate, left = self._speed.read(done, planned)
        return shown._replace(
            planned_bytes=planned, done_bytes=done, bytes_per_second=rate, seconds_left=left
        )

    def counts(self) -> list[Count]:
        """Bytes since the last call."""
        tally, before = self._warmer.tally, self._counted
        self._counted = read, refetched = tally.read, tally.refetched
        if self._counted == before:
            return []
        key = self.key
        return [
            Count(key, "read", read - before[0]),
            Count(key, "refetched", refetched - before[1]),
        ]

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._dirty or self._stopped:
                    self.running = False
                    return
            try:
                self._attempt()
            except Cancelled:
                self._dirty = True
            except PrefetchError as error:
                self._fail(error)
            except Exception as error:
                self._around.notify(Crash(traceback.format_exc()))
                self._fail(PrefetchError(f"a bug in prefetchd: {error!r}", self.key.path))
            self._working = None
            self._around.notify(None)

    def _attempt(self) -> None:
        standing = self.standing
        self._around.mounts.refresh()
        if self._is_void():
            self._drop_claims()
        before, rejudged, self._rejudged = standing.target, self._rejudged, False
        self._lane.alive()
        snapshot = self._look()
        standing.cover_tickets()
        if not rejudged and not self._needs_pass(snapshot):
            return
        self._working, self._started_at = snapshot, time.monotonic()
        was_warm = standing.shown.warm_version
        if snapshot != standing.settled:
            standing.unsettle()
        if snapshot != before and not self._takeovers:
            delay = random.uniform(0, self._around.setup.jitter)
            self._idle(delay, until=lambda: standing.is_waited_for)
        renewing = time.monotonic() >= self._renew_at()
        overseer = Overseer(
            lambda size: self._around.budget.has_room(self, size),
            self._admit,
            lambda: standing.is_waited_for,
            standing.disclaim,
        )
        finished = self._warmer.run(snapshot, overseer, renewing)
        if renewing:
            self._renewed_at = time.monotonic()
        standing.warmed(snapshot, self._warmer.ledger.is_verified(), finished.missing_bytes)
        if was_warm not in (None, snapshot.version):
            committed = max(file.mtime_ns for file in (snapshot.commit, *snapshot.pointers)) / 1e9
            self._around.notify(Count(self.key, "commit_to_warm", max(time.time() - committed, 0)))
        self._takeovers = 0
        self._dirty |= standing.target != snapshot

    def _needs_pass(self, snapshot: Snapshot) -> bool:
        standing, now = self.standing, time.monotonic()
        if standing.failure:
            return standing.is_waited_for or now >= standing.failure.retry_at
        moving = self._expires_at < _NEVER
        if snapshot != standing.settled or now >= self._expires_at:
            return True
        if standing.is_waited_for and moving:
            return True
        audit = standing.is_waited_for and self._warmer.can_audit()
        if (audit and not self._around.setup.paused) or now >= self._renew_at():
            return True
        standing.still_warm()
        return False

    def _look(self) -> Snapshot:
        self._dirty = False
        fresh = self.standing.start_look()
        self._looker.forget_places()
        snapshot = self.watcher.resolve(fresh)
        home = self._looker.place(snapshot.root)[1]
        if self._home not in (None, home):
            self._drop_claims()
        self._home = home
        self.standing.saw(snapshot)
        limit, capacity = self._around.setup.limits.budget, home.profile.capacity
        default = int(capacity * SHARE_OF_CACHE) if capacity else None
        self._around.budget.set_limit(default if limit is None else limit)
        return snapshot

    def _checkpoint(self) -> None:
        """Runs between the waits of a pass, and ends it if it is no longer the right one."""
        if self._stopped or self._rejudged or self._is_void():
            raise Cancelled
        if self._dirty and self._look() == self._working:
            self.standing.cover_tickets()
        if self._working is None:
            raise Cancelled
        if self.standing.target != self._working:
            old = time.monotonic() > self._started_at + _PROTECTED_SECONDS
            if self._takeovers < _TAKEOVERS or (old and not self.standing.is_waited_for):
                self._takeovers += 1
                raise Cancelled

    def _idle(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not until() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.02))
            self._lane.alive()
            self._checkpoint()

    def _admit(self, plan: Plan, claims: Sequence[Claim]) -> None:
        budget = self._around.budget
        self._idle(self._around.setup.limits.stall_after, until=lambda: budget.has_turn(self))
        size = sum(claim.cache_bytes for claim in claims)
        verdict = budget.ask(self, Demand(size, [(c.file.real_path, c.footprint) for c in claims]))
        self._expires_at = time.monotonic() + (plan.valid_seconds or _NEVER)
        self.standing.planned(plan, claims, verdict.shortfall)
        if not verdict.keeps_older:
            self._warmer.ledger.doubt()
            self.standing.disclaim()
        if verdict.shortfall:
            raise OverBudgetError(
                f"{plan.table} needs {format_size(size)} of cache, which is "
                f"{format_size(verdict.shortfall)} more than the budget of "
                f"{format_size(budget.limit or 0)} has room for; raise the budget or select less",
                plan.table,
            )

    def _fail(self, error: PrefetchError) -> None:
        standing, around = self.standing, self._around
        lag = self._home.profile.lag_seconds if self._home else 0.0
        failure = judge(error, standing.failure, standing.target, lag, around.setup)
        if failure.tries == 1 or failure.state == "failed":
            around.notify(Count(self.key, "error", 1, error.kind))
        around.budget.pass_turn(self)
        if failure.state == "waiting":
            self._drop_claims()
        elif self._working and standing.target != self._working:
            failure = failure._replace(final=False, retry_at=0.0)  # the newer version may be fine
        standing.failed(failure)
        self._takeovers, self._read_at_failure = 0, self._warmer.tally.read

    def _drop_claims(self) -> None:
        self.standing.disclaim()
        self._warmer.start_afresh()
        self._working = self._home = None
        if self.standing.target is not None:
            self._around.budget.ask(self, None)

    def _is_void(self) -> bool:
        home = self._home
        return (home is not None and not home.alive) or self._warmer.ledger.is_void()

    def _renew_at(self) -> float:
        setup = self._around.setup
        return _NEVER if setup.paused else self._renewed_at + setup.limits.refresh * self._spread
