"""Plans one version, claims as much of it as fits, and fetches that into the cache."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from math import inf
from operator import attrgetter
from typing import NamedTuple, NoReturn

from ...cache import Cache, Claim, sweep
from ...core.speed import Speedometer
from ...core.status import share_of, stall
from ...errors import NotCachedError, OverBudgetError, PrefetchError, StalledError
from ...formats import Planner
from ...io.bucket import MisledError
from ...io.cached import LONGEST_FETCH, CachedBucket
from ...model import File, FilePlan, Limits, Plan, Policy, Snapshot, State, TableStatus
from ...plan.parts import Part, merged_files
from ...ranges import Range, Ranges, align, intersect, merge, split, subtract, total
from ...settings.units import format_size
from .courtesy import Courtesy
from .view import OwnView

_AT_ONCE = 16
_FETCH_BESIDE_A_JOB = 4 << 20  # a job that needs the last block of a request waits for all of it
_ROUNDS = 3
_RETRY_SECONDS = 30.0
_ROOM_SECONDS = 1.0
_ADVANCE_SECONDS = 0.05
_REST_FACTOR = 10


class Manner(NamedTuple):
    limits: Limits = Limits()
    verifying: bool = False  # what is cached must first pass its checksums
    is_beside_a_job: bool = False  # which reads through a mount meanwhile
    grows: bool = False  # a part that was cut is extended when another job ends
    earlier: Sequence["Fill"] = ()  # of the same job, which go first


def _within(
    steps: Sequence[Sequence[FilePlan]], budget: int | None, block_size: int
) -> Sequence[Sequence[FilePlan]]:
    if budget is None:
        return steps
    taken: dict[str, Ranges] = {}
    for count, step in enumerate(steps):
        for plan in step:
            before = taken.get(plan.path, ())
            taken[plan.path] = merge([*before, *align(plan.ranges, block_size, plan.size)])
            budget -= total(taken[plan.path]) - total(before)
        if budget < 0:
            return steps[:count]
    return steps


class Fill:
    """It runs in a thread of its own. Other threads may ask for its status, and advance it."""

    def __init__(
        self,
        source: CachedBucket,
        cache: Cache,
        claim: Claim,
        policy: Policy,
        snapshot: Snapshot,
        view: OwnView | None,
        on_end: Callable[[], None],
    ) -> None:
        self._source, self._cache, self._claim, self._view = source, cache, claim, view
        self._planner = Planner(source, policy.path, policy.selection)
        self._snapshot, self._on_end = snapshot, on_end
        self._status = TableStatus(
            policy.name, policy.path, "warming", snapshot.version, branch=snapshot.branch
        )
        self._lock = threading.Lock()
        self._wanted: dict[str, FilePlan] = {}
        self._held: dict[str, Ranges] = {}  # whole blocks, by path
        self._speed = Speedometer()
        self._ended = threading.Event()
        self._manner, self._courtesy = Manner(), Courtesy(None)

    @property
    def is_over(self) -> bool:
        return self._ended.is_set()

    @property
    def is_admitted(self) -> bool:
        return self._status.missing_bytes is not None or self.is_over

    def _follow(self, is_through: Callable[["Fill"], bool]) -> None:
        """A store that is down for one table does not hold up the next."""
        for own in self._manner.earlier:
            while not is_through(own) and own.status().state != "stalled":
                time.sleep(_ADVANCE_SECONDS)

    def start(self, manner: Manner) -> None:
        self._manner = manner
        self._courtesy = Courtesy(self._source.mount_point if manner.is_beside_a_job else None)
        threading.Thread(target=self._run, name="fill", daemon=True).start()

    def status(self) -> TableStatus:
        status, now, limit = self._status, time.monotonic(), self._manner.limits.stall_after
        if status.state != "warming":
            return status
        if self._source.silent_seconds() > limit:
            return status._replace(state="stalled", error=stall(status.path, limit))
        rate, left = self._speed.read(now, status.done_bytes, status.admitted_bytes)
        return status._replace(bytes_per_second=rate, seconds_left=left)

    def wait(self, outlasts_stalls: bool) -> TableStatus:
        while True:
            self._ended.wait(0.5)
            status = self.status()
            if status.error and not (outlasts_stalls and isinstance(status.error, StalledError)):
                raise status.error
            if status.state in ("warm", "partial"):
                return status

    def advance(self) -> None:
        if self._view:
            with self._lock:
                held = dict(self._held)
            self._view.advance(held)

    def _run(self) -> None:
        while True:
            self._ended.clear()
            others = set(sweep(self._cache.directory))
            try:
                pause = self._fill()
            except MisledError:
                continue
            except (PrefetchError, OSError) as fault:
                error = fault if isinstance(fault, PrefetchError) else self._unwritable(fault)
                state: State = "over_budget" if isinstance(error, OverBudgetError) else "failed"
                self._status = self._status._replace(state=state, error=error, verified=False)
                pause = _RETRY_SECONDS if error.retryable or self._manner.grows else inf
            self._ended.set()
            self._on_end()
            if self._manner.grows and self._status.shortfall_bytes:
                self._await_room(others, pause)
                while any(own.status().shortfall_bytes for own in self._manner.earlier):
                    time.sleep(_ROOM_SECONDS)
            elif pause == inf:
                return
            else:
                time.sleep(pause)

    def _await_room(self, others: set[str], most_seconds: float) -> None:
        """Until one of the `others` ends, or one that has come since, or the disk is freed."""
        deadline, was_low = time.monotonic() + most_seconds, self._cache.is_disk_low
        while time.monotonic() < deadline and not (was_low and not self._cache.is_disk_low):
            time.sleep(_ROOM_SECONDS)
            if others - (live := set(sweep(self._cache.directory))):
                return
            others = live

    def _unwritable(self, fault: OSError) -> PrefetchError:
        return NotCachedError(f"cannot write to {self._cache.directory}: {fault.strerror}")

    def _fill(self) -> float:
        """Returns how long its work stays valid."""
        plan = self._planner.plan(self._snapshot)
        self._follow(lambda own: own.is_admitted)
        pieces = self._admit(plan)
        if pieces:
            self._follow(lambda own: own.is_over)
        try:
            for _ in range(_ROUNDS):
                self._fetch(pieces)
                self.advance()
                if not (pieces := self._survey(list(self._wanted.values()))):
                    break
            else:
                problem = f"{self._cache.directory} does not keep what is written; check its disk"
                raise NotCachedError(problem, pieces[0][0].path)
        finally:
            self.advance()
        if plan.unreachable:
            raise plan.unreachable
        self._conclude(plan)
        return inf if plan.valid_seconds is None else plan.valid_seconds

    def _blocks(self, plan: FilePlan) -> Ranges:
        return align(plan.ranges, self._cache.block_size, plan.size)

    def _admit(self, plan: Plan) -> list[tuple[File, Range]]:
        steps, entry = plan.steps.files or (plan.files,), self._source.entry
        affordable = _within(steps, self._manner.limits.budget, self._cache.block_size)
        count = self._claim.admit([[(entry(p.file), p.ranges) for p in s] for s in affordable])
        wanted: Sequence[FilePlan] = merged_files(map(Part, steps[:count]))
        whole, taken = (sum(total(self._blocks(p)) for p in own) for own in (plan.files, wanted))
        if taken < whole and not plan.steps.files:
            self._refuse(plan, whole)
        if self._view:
            blocks = {own.path: self._blocks(own) for own in wanted}
            wanted = self._view.admit(wanted, blocks, is_cut=taken < whole)
        self._wanted = {own.path: own for own in wanted}
        self._status = self._status._replace(
            state="warming",
            error=None,
            warnings=plan.warnings,
            share=plan.share,
            planned_bytes=plan.bytes,
            admitted_bytes=sum(total(own.ranges) for own in wanted)
            if taken < whole
            else plan.bytes,
            cache_bytes=sum(total(self._blocks(own)) for own in wanted),
            shortfall_bytes=whole - taken,
        )
        if self._manner.verifying:
            self._source.each(self._source.check, wanted, attrgetter("path"))
        pieces = self._survey(wanted)
        absent = total(span for _, span in pieces) + self._source.fetched_bytes
        self._status = self._status._replace(missing_bytes=absent)
        return pieces

    def _refuse(self, plan: Plan, size: int) -> NoReturn:
        room = min(self._cache.room(), self._manner.limits.budget or size)
        self._status = self._status._replace(
            planned_bytes=plan.bytes, cache_bytes=size, shortfall_bytes=max(size - room, 1)
        )
        raise OverBudgetError(
            f"{plan.table} needs {format_size(size)} of cache, and there is room for "
            f"{format_size(room)}; raise --cache-size, select less, or add --partial",
            plan.table,
        )

    def _survey(self, wanted: Sequence[FilePlan]) -> list[tuple[File, Range]]:
        """The fetches that are still needed, a file after another."""
        absent = {own: self._source.entry(own.file).missing(self._blocks(own)) for own in wanted}
        with self._lock:
            self._held = {own.path: subtract(self._blocks(own), absent[own]) for own in wanted}
            done = sum(total(intersect(own.ranges, self._held[own.path])) for own in wanted)
            self._status = self._status._replace(done_bytes=done)
        # Short enough for a small plan to use every connection.
        block, size = self._cache.block_size, sum(map(total, absent.values()))
        longest = _FETCH_BESIDE_A_JOB if self._manner.is_beside_a_job else LONGEST_FETCH
        longest = block if self._manner.limits.rate else longest
        length = min(max(size // (2 * _AT_ONCE) // block, 1) * block, longest)
        return [(own.file, span) for own in wanted for span in split(absent[own], length)]

    def _fetch(self, pieces: Sequence[tuple[File, Range]]) -> None:
        def work(number: int) -> None:
            try:
                while left:
                    self._courtesy.give_way(number)
                    try:
                        self._fetch_piece(*left.pop())
                    except NotCachedError as error:  # such as of one file that a stopped job has
                        refusals[:] = [error]
            except IndexError:
                return  # another thread took the last
            finally:
                left.clear()
                self._courtesy.end()

        left, rest = list(reversed(pieces)), _ADVANCE_SECONDS
        refusals: list[NotCachedError] = []
        with ThreadPoolExecutor(width := self._manner.limits.concurrency or _AT_ONCE) as pool:
            workers = [pool.submit(work, number) for number in range(min(width, len(pieces)))]
            while wait(workers, rest).not_done:
                started = time.thread_time()
                self.advance()
                rest = max(_REST_FACTOR * (time.thread_time() - started), _ADVANCE_SECONDS)
        for worker in workers:
            worker.result()
        if refusals:
            raise refusals[0]

    def _fetch_piece(self, file: File, span: Range) -> None:
        self._source.fill(file, span)
        with self._lock:
            self._held[file.path] = merge([*self._held[file.path], span])
            done = total(intersect((span,), self._wanted[file.path].ranges))
            self._status = self._status._replace(done_bytes=self._status.done_bytes + done)

    def _conclude(self, plan: Plan) -> None:
        status = self._status._replace(done_bytes=self._status.admitted_bytes)
        if status.shortfall_bytes:
            self._status = status._replace(
                state="partial",
                warnings=(*status.warnings, share_of(status)),
                why_unverified="only a part of it fits",
            )
            return
        doubt = None
        if not plan.complete:
            doubt = "the job may read what the plan does not cover; see the warnings"
        elif self._view and not self._view.is_complete:
            doubt = "some of its files could not be linked into the job's view"
        self._status = status._replace(
            state="warm", warm_version=plan.version, verified=not doubt, why_unverified=doubt
        )
