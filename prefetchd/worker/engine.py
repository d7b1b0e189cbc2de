"""A worker's main loop. It owns the jobs, reports on them, and never touches a mount itself."""

import queue
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..budget import Budget, Rank
from ..errors import MountError, NotYetError, PrefetchError, StalledError
from ..io.mounts import Mounts
from ..io.pool import Lane
from ..model import Limits, TableStatus
from ..settings.units import format_duration
from ..watch.hints import Hints
from .job import Job, Surroundings
from .messages import Answer, Count, Crash, Forget, Key, Query, Report, Request, Setup, Update, Wait
from .poller import Finder, Poller
from .waiter import Waiter

_HEARTBEAT_SECONDS = 1.0


class Engine:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send
        self.inbox: queue.SimpleQueue[Request | Report | Count | None] = queue.SimpleQueue()
        self._around = Surroundings(Setup(Limits(), {}), Mounts(), Budget(), self.inbox.put)
        self._poller = Poller()
        self._hints = Hints(self._hinted)
        self._finders: dict[str, Finder] = {}
        self._jobs: dict[Key, Job] = {}
        self._wanted: object = None  # what `_jobs` was last made from
        self._watched: dict[str, list[Job]] = {}
        self._waiters: dict[int, Waiter] = {}
        self._queries: dict[int, tuple[Query, Lane]] = {}
        self._statuses: dict[Key, TableStatus] = {}
        self._counts: list[Count] = []

    def run(self) -> NoReturn:
        due = 0.0
        while True:
            eventful = False
            try:
                message = self.inbox.get(timeout=max(due - time.monotonic(), 0.01))
                while True:
                    eventful = True
                    self._handle(message)
                    message = self.inbox.get_nowait()
            except queue.Empty:
                due = self._step(eventful)

    def _handle(self, message: Request | Report | Count | None) -> None:
        if isinstance(message, Setup):
            self._configure(message)
        elif isinstance(message, Wait):
            self._waiters[message.id] = Waiter(message)
        elif isinstance(message, Forget):
            self._waiters.pop(message.id, None)
        elif isinstance(message, Query):
            self._start_query(message)
        elif isinstance(message, Count):
            self._counts.append(message)
        elif message is not None:
            if isinstance(message, Answer):
                self._queries.pop(message.id, None)
            self._send(message)

    def _configure(self, setup: Setup) -> None:
        around, old = self._around, self._finders
        rebudgeted = setup.limits.budget != around.setup.limits.budget
        around.setup = setup
        around.mounts.configure(setup.mounts, setup.paused)
        self._finders = {}
        for policy in setup.policies:
            finder = old.get(policy.name)
            if finder is None or finder.policy != policy:
                same_path = finder and finder.policy.path == policy.path
                tables = finder.tables if finder and same_path else None
                finder = Finder(policy, around.mounts, self.inbox.put)
                finder.tables = tables or finder.tables
            self._finders[policy.name] = finder
        self._poller.interval = setup.poll
        for job in self._jobs.values() if rebudgeted else ():
            job.wake()

    def _step(self, eventful: bool) -> float:
        """Brings everything up to date. Returns when to do so again."""
        now, around = time.monotonic(), self._around
        around.mounts.refresh()  # before any answer, which a remount may have voided
        self._poller.unstick(now)
        if eventful:
            for waiter in self._waiters.values():
                waiter.choose(self._finders.get(waiter.request.name), self._jobs, self._poller.poke)
            self._sync_jobs()
            self._sync_hints()
        due = min([now + _HEARTBEAT_SECONDS, *(job.tick(now) for job in self._jobs.values())])
        patient = around.setup.mode == "follow"
        answers = [
            waiter.answer(
                self._finders.get(waiter.request.name), self._jobs, self._statuses, patient
            )
            for waiter in self._waiters.values()
        ]
        self._report(now)
        for answer in filter(None, answers):
            self._send(answer)
        for query, lane in list(self._queries.values()):
            if lane.silent_seconds(now) > around.setup.limits.stall_after:
                self._handle(Answer(query.id, error=self._stall(query.subject.path)))
        return due

    def _ranks(self) -> dict[Key, Rank]:
        """What to keep warm. A hold goes before its table, and a caller's pin after all tables."""
        ranks: dict[Key, Rank] = {}
        setup = self._around.setup
        held = [
            *setup.holds,
            *(k for w in self._waiters.values() if w.request.held for k in w.keys),
        ]
        for waiter in self._waiters.values():
            ranks |= dict.fromkeys(waiter.keys, (2**62,))
        for place, (name, finder) in enumerate(self._finders.items()):
            pins = [key for key in held if key.name == name and key.pin]
            for order, path in enumerate(dict.fromkeys([*finder.tables, *(k.path for k in pins)])):
                rank = (-finder.policy.priority, place, order)
                ranks |= {key: (*rank, 0) for key in pins if key.path == path}
                if path in finder.tables:
                    ranks[Key(name, path)] = (*rank, 1)
        return {key: rank for key, rank in ranks.items() if key.name in self._finders}

    def _sync_jobs(self) -> None:
        finders = [(finder, finder.tables) for finder in self._finders.values()]
        pins = [(w.request.held, w.keys) for w in self._waiters.values()]
        if (wanted := (finders, self._around.setup.holds, pins)) == self._wanted:
            return
        self._wanted, old, self._jobs = wanted, self._jobs, {}
        for key, rank in self._ranks().items():
            policy, job = self._finders[key.name].policy, old.get(key)
            if job is None or job.policy != policy:
                job = Job(key, policy, self._around, job or old.get(key._replace(pin=None)))
            self._jobs[key] = job
            self._around.budget.join(job, rank, job.budget_changed)
        for key, job in old.items():
            if self._jobs.get(key) is not job:
                job.stop()
        for key, job in self._jobs.items():
            if old.get(key) is not job:
                job.wake()
        globs = [finder for finder in self._finders.values() if finder.is_glob]
        self._poller.items = [*globs, *self._jobs.values()]
        if any(finder.asked > finder.answered for finder in globs):
            self._poller.poke()

    def _sync_hints(self) -> None:
        if self._around.setup.mode == "follow":
            watched: dict[str, list[Job]] = {}
            for job in self._jobs.values():
                for directory in job.watcher.directories():
                    watched.setdefault(directory, []).append(job)
            self._watched = watched
            self._hints.watch(watched)

    def _hinted(self, directory: str) -> None:
        for job in self._watched.get(directory, ()):
            job.wake()

    def _report(self, now: float) -> None:
        setup, statuses, counts = self._around.setup, {}, self._counts
        for key, job in self._jobs.items():
            counts += job.counts()
            statuses[key] = job.status()
            silent = max(job.silent_seconds(now), self._poller.silent_seconds(job, now))
            if silent > setup.limits.stall_after:
                self._around.budget.pass_turn(job)
                statuses[key] = self._stalled(statuses[key])
        for name, finder in self._finders.items():
            if not finder.tables:
                status = _without_tables(finder)
                hung = self._poller.silent_seconds(finder, now) > setup.limits.stall_after
                statuses[Key(name, status.path)] = self._stalled(status) if hung else status
        changed: dict[Key, TableStatus | None] = dict.fromkeys(self._statuses.keys() - statuses)
        for key, status in statuses.items():
            if (before := self._statuses.get(key)) != status:
                changed[key] = status
                if status.state == "stalled" and (before is None or before.state != "stalled"):
                    counts.append(Count(key, "error", 1, StalledError.kind))
        self._statuses, self._counts = statuses, []
        self._send(Update(changed, tuple(counts)))

    def _stall(self, path: str) -> StalledError:
        limit = format_duration(self._around.setup.limits.stall_after)
        return StalledError(f"{path}: no answer for {limit}; the mount or its store is hung", path)

    def _stalled(self, status: TableStatus) -> TableStatus:
        error = self._stall(status.path)
        return status._replace(state="stalled", error=error, verified=False, seconds_left=None)

    def _start_query(self, query: Query) -> None:
        def answer() -> None:
            from . import queries

            try:
                value = getattr(queries, query.name)(self._around.mounts, query.subject, lane)
                self.inbox.put(Answer(query.id, value))
            except PrefetchError as error:
                self.inbox.put(Answer(query.id, error=error))
            except Exception:
                self.inbox.put(Crash(traceback.format_exc()))

        lane = Lane(beat=time.monotonic())
        self._queries[query.id] = query, lane
        threading.Thread(target=answer, name="query", daemon=True).start()


def _without_tables(finder: Finder) -> TableStatus:
    name, pattern = finder.policy.name, finder.policy.path
    error = finder.error or NotYetError(f"no table matches {pattern}", pattern)
    absent = isinstance(error, NotYetError | MountError)
    return TableStatus(name, pattern, "waiting" if absent else "failed", error=error)
