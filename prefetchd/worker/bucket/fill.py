"""Plans one version, claims as much of it as fits, and fetches that into the cache."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from math import inf

from ...cache import Cache, Claim
from ...core.speed import Speedometer
from ...core.status import share_of, stall
from ...errors import NotCachedError, PrefetchError, StalledError
from ...formats import Planner
from ...io.cached import LONGEST_FETCH, CachedBucket
from ...model import File, FilePlan, Limits, Plan, Policy, Snapshot, TableStatus
from ...plan.parts import Part, merged_files
from ...ranges import Range, Ranges, align, intersect, merge, split, subtract, total
from .courtesy import Courtesy
from .view import OwnView

_AT_ONCE = 16
_FETCH_BESIDE_A_JOB = 4 << 20  # a job that needs the last block of a request waits for all of it
_ROUNDS = 3
_RETRY_SECONDS = 30.0
_ADVANCE_SECONDS = 0.05
_REST_FACTOR = 10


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
        self._longest, self._courtesy = LONGEST_FETCH, Courtesy(None)

    @property
    def is_over(self) -> bool:
        return self._ended.is_set()

    def start(self, is_alone: bool, is_new: bool) -> None:
        """Returns once the view can be opened. `is_alone`: no job waits for its blocks."""
        self._longest = LONGEST_FETCH if is_alone else _FETCH_BESIDE_A_JOB
        self._courtesy = Courtesy(None if is_alone else self._source.mount_point)
        room = self._cache.room()
        threading.Thread(target=self._run, name="fill", daemon=True).start()
        if self._view and is_new:
            self._view.open(room, self._cache.block_size)

    def status(self) -> TableStatus:
        status, now, limit = self._status, time.monotonic(), Limits().stall_after
        if status.state != "warming":
            return status
        if self._source.silent_seconds() > limit:
            return status._replace(state="stalled", error=stall(status.path, limit))
        rate, left = self._speed.read(now, status.done_bytes, status.admitted_bytes)
        return status._replace(bytes_per_second=rate, seconds_left=left)

    def wait(self, outlasts_stalls: bool) -> TableStatus:
        while True:
            has_ended, status = self._ended.wait(0.5), self.status()
            if status.error and not (outlasts_stalls and isinstance(status.error, StalledError)):
                raise status.error
            if has_ended and status.state != "warming":
                return status

    def advance(self) -> None:
        if self._view:
            with self._lock:
                held = dict(self._held)
            self._view.advance(held)

    def _run(self) -> None:
        while True:
            try:
                pause = self._fill()
            except (PrefetchError, OSError) as fault:
                error = fault if isinstance(fault, PrefetchError) else self._unwritable(fault)
                self._status = self._status._replace(state="failed", error=error, verified=False)
                pause = _RETRY_SECONDS if error.retryable else inf
            self._ended.set()
            self._on_end()
            if pause == inf:
                return
            time.sleep(pause)

    def _unwritable(self, fault: OSError) -> PrefetchError:
        return NotCachedError(f"cannot write to {self._cache.directory}: {fault.strerror}")

    def _fill(self) -> float:
        """Returns how long its work stays valid."""
        plan = self._planner.plan(self._snapshot)
        pieces = self._admit(plan)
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
        count = self._claim.admit([[(entry(p.file), self._blocks(p)) for p in s] for s in steps])
        wanted: Sequence[FilePlan] = merged_files(map(Part, steps[:count]))
        whole, taken = (sum(total(self._blocks(p)) for p in own) for own in (plan.files, wanted))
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
        pieces = self._survey(wanted)
        if self._status.missing_bytes is None:
            absent = total(span for _, span in pieces) + self._source.fetched_bytes
            self._status = self._status._replace(missing_bytes=absent)
        return pieces

    def _survey(self, wanted: Sequence[FilePlan]) -> list[tuple[File, Range]]:
        """The fetches that are still needed, a file after another."""
        absent = {own: self._source.entry(own.file).missing(self._blocks(own)) for own in wanted}
        with self._lock:
            self._held = {own.path: subtract(self._blocks(own), absent[own]) for own in wanted}
            done = sum(total(intersect(own.ranges, self._held[own.path])) for own in wanted)
            self._status = self._status._replace(done_bytes=done)
        # Short enough for a small plan to use every connection.
        block, size = self._cache.block_size, sum(map(total, absent.values()))
        length = min(max(size // (2 * _AT_ONCE) // block, 1) * block, self._longest)
        return [(own.file, span) for own in wanted for span in split(absent[own], length)]

    def _fetch(self, pieces: Sequence[tuple[File, Range]]) -> None:
        def work(number: int) -> None:
            try:
                while left:
                    self._courtesy.give_way(number)
                    self._fetch_piece(*left.pop())
            except IndexError:
                return  # another thread took the last
            finally:
                left.clear()
                self._courtesy.end()

        left, rest = list(reversed(pieces)), _ADVANCE_SECONDS
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            workers = [pool.submit(work, number) for number in range(_AT_ONCE)]
            while wait(workers, rest, FIRST_EXCEPTION).not_done and left:
                started = time.thread_time()
                self.advance()
                rest = max(_REST_FACTOR * (time.thread_time() - started), _ADVANCE_SECONDS)
        for worker in workers:
            worker.result()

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
