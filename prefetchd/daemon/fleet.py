"""Deals the config's policies to one worker for each mount, and gathers what they report."""

import contextlib
import itertools
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple

import trio

from ..core.requests import Answer, Count, Key, Pin, Setup, Wait
from ..errors import StalledError, UsageError, suggestion
from ..model import Limits, Policy, TableStatus
from ..settings.config import Config
from ..system.mountinfo import MountTable
from ..watch.discovery import matches
from ..worker.messages import Query
from .holds import Hold
from .journal import Journal
from .supervisor import Supervisor


class Target(NamedTuple):
    """What a client named: all the tables of a policy, or one."""

    policy: Policy
    path: str | None = None


def covers(policy: Policy, path: str) -> bool:
    return path == policy.path or (policy.is_glob and matches(path, policy.path))


class Fleet:
    def __init__(self, nursery: trio.Nursery, config: Config) -> None:
        self._nursery = nursery
        self.config = config
        self.paused = False
        self.on_count: Callable[[Count], None] = lambda _: None
        self._holds: Sequence[Hold] = ()
        self._jobs: list[Policy] = []  # of the requests under way
        self._awaited: list[Key] = []  # the versions that those requests are for
        self.job_ages: dict[Key, float] = {}  # since when jobs have wanted each, without a break
        self.policies: tuple[Policy, ...] = ()  # the config's, and then the jobs' own
        self._table = MountTable()
        self._journal = Journal()
        self._supervisors: dict[str, Supervisor] = {}  # by mount
        self._by_policy: dict[str, Supervisor] = {}
        self._ids = itertools.count()
        self._answers: dict[int, Answer] = {}
        self._news = trio.Event()

    def follow_mounts(self) -> None:
        if self._table.refresh():
            self.apply(self._holds)

    def apply(self, holds: Sequence[Hold]) -> None:
        """Makes the workers do what the config, the mount table and `holds` now call for."""
        self._holds, config, table = holds, self.config, self._table
        asked = dict.fromkeys([*(hold.job for hold in holds if hold.job), *self._jobs])
        self.policies = (*config.policies, *(job for job in asked if self.takes_jobs(job.path)))
        ages = {key: self.job_ages.get(key, time.time()) for key in self._awaited}
        for hold in (hold for hold in holds if hold.job):
            ages[hold.key] = min(ages.get(hold.key, hold.since), hold.since)
        self.job_ages = dict(sorted(ages.items(), key=lambda entry: entry[1]))
        # A worker stands by for jobs, since starting one would delay each.
        groups: dict[str, list[Policy]] = {
            m: [] for m, own in config.mounts.items() if own.job_budget
        }
        for policy in self.policies:
            listed = table.innermost(policy.path, config.mounts)
            mount = listed or table.holding(table.resolve_locally(policy.path)).point
            groups.setdefault(mount, []).append(policy)
        for mount in self._supervisors.keys() - groups.keys():
            self._supervisors.pop(mount).stop()
        self._by_policy = {}
        for mount, policies in groups.items():
            if mount not in self._supervisors:
                new = Supervisor(mount, self._journal.note, self._count, self._answered)
                self._supervisors[mount] = new
                self._nursery.start_soon(new.run)
            supervisor, named = self._supervisors[mount], {p.name: p for p in policies}
            self._by_policy |= dict.fromkeys(named, supervisor)
            own = (h.key for h in holds if h.name in named and covers(named[h.name], h.path))
            setup = Setup(
                config.mounts.get(mount, Limits()),
                config.mounts,
                tuple(policies),
                tuple(dict.fromkeys(own)),
                "follow",
                config.daemon.poll,
                config.daemon.jitter,
                self.paused,
                tuple(key for key in self.job_ages if key.name in named),
                bool(config.daemon.metrics),
            )
            supervisor.configure(setup, table.holding(table.resolve_locally(mount)))
        self._announce()

    def takes_jobs(self, path: str) -> bool:
        mount = self._table.innermost(path, self.config.mounts)
        return bool(mount and self.config.mounts[mount].job_budget)

    def is_built_in(self, path: str) -> bool:
        return self._table.holding(self._table.resolve_locally(path)).type == "fuse.prefetchd"

    @contextlib.contextmanager
    def serving(self, policy: Policy, pin: Pin | None = None) -> Iterator[None]:
        """Gives a job's own policy to a worker meanwhile."""
        if not self.takes_jobs(policy.path):
            raise UsageError(
                f"the daemon watches no such selection of {policy.path}, and warms a job's "
                "own only on a mount that has job_budget under [mounts]; ask its admin to set that"
            )
        self._jobs.append(policy)
        self._awaited.append(key := Key(policy.name, policy.path, pin))
        try:
            self.apply(self._holds)
            yield
        finally:
            self._jobs.remove(policy)
            self._awaited.remove(key)
            self.apply(self._holds)

    def find(self, name: str, path: str) -> list[Target]:
        """The policy called `name`, or else each one that watches the table at `path`."""
        policies, resolve = self.config.policies, self._table.resolve_locally
        if named := [Target(policy) for policy in policies if policy.name == name]:
            return named
        real, targets = resolve(path), []
        for policy in policies:
            if path == policy.path or real == resolve(policy.path):
                targets.append(Target(policy))
            elif covers(policy, path):
                targets.append(Target(policy, path))
            elif policy.is_glob:
                listed = (status.path for status in self.statuses([Target(policy)]))
                targets += [Target(policy, own) for own in listed if resolve(own) == real]
        return targets

    def unknown(self, name: str) -> UsageError:
        names = [policy.name for policy in self.config.policies]
        return UsageError(f'the daemon watches no "{name[:200]}"; {suggestion(name, names)}')

    def jobs_on(self, paths: Iterable[str] | None) -> list[Target]:
        resolve = self._table.resolve_locally
        real = None if paths is None else set(map(resolve, paths))
        jobs = (policy for policy in self.policies if policy.is_job)
        return [Target(job) for job in jobs if real is None or resolve(job.path) in real]

    def statuses(self, targets: Sequence[Target] | None = None) -> list[TableStatus]:
        known: dict[str, list[Key]] = {}
        for supervisor in self._supervisors.values():
            for key in supervisor.statuses:
                if self._by_policy.get(key.name) is supervisor:
                    known.setdefault(key.name, []).append(key)
        found: list[TableStatus] = []
        for policy, path in map(Target, self.config.policies) if targets is None else targets:
            keys = [k for k in known.get(policy.name, ()) if covers(policy, k.path)]
            keys = [k for k in keys if path in (None, k.path) and bool(k.pin) == policy.is_job]
            if policy.is_job:  # it shows as its newest version
                keys = sorted(keys, key=lambda key: key.pin.version if key.pin else 0)[-1:]
            found += map(self.status, sorted(keys) or [Key(policy.name, path or policy.path)])
        return found

    def mount_counters(self) -> dict[str, Mapping[str, int]]:
        return {point: own for s in self._supervisors.values() for point, own in s.mounts.items()}

    def status(self, key: Key) -> TableStatus:
        supervisor = self._by_policy.get(key.name)
        status = TableStatus(key.name, key.path)
        if supervisor and (error := supervisor.trouble):
            stalled = isinstance(error, StalledError)
            return status._replace(state="stalled" if stalled else "failed", error=error)
        status = supervisor.statuses.get(key, status) if supervisor else status
        pausable = self.paused and status.state in ("warm", "partial", "warming")
        return status._replace(state="paused", seconds_left=None) if pausable else status

    async def wait(
        self,
        targets: Sequence[Target],
        version: int | None,
        held: bool,
        progress: Callable[[], Awaitable[None]],
        finish: Callable[[list[TableStatus]], None],
    ) -> list[TableStatus]:
        """Calls `finish` while the version is still pinned, so that a hold can take over."""
        waits = [Wait(next(self._ids), t.policy.name, t.path, version, held) for t in targets]
        async with self._answered_to(waits, progress) as values:
            finish(statuses := [status for value in values for status in value])
        return statuses

    async def ask(
        self, name: str, policy: Policy, progress: Callable[[], Awaitable[None]], *details: object
    ) -> Any:
        """The answer of the policy's worker to a query."""
        query = Query(next(self._ids), name, policy, details)
        async with self._answered_to([query], progress) as values:
            return values[0]

    @contextlib.asynccontextmanager
    async def _answered_to(
        self, waits: Sequence[Wait | Query], progress: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[list[Any]]:
        asked: dict[Wait | Query, Supervisor] = {}
        report_at = trio.current_time() + 0.1
        try:
            while True:
                self.follow_mounts()
                self._route(waits, asked)
                answers = [self._answers[wait.id] for wait in waits if wait.id in self._answers]
                if error := next((answer.error for answer in answers if answer.error), None):
                    raise error
                if len(answers) == len(waits):
                    yield [answer.value for answer in answers]
                    return
                with trio.move_on_at(report_at):
                    await self._news.wait()
                if trio.current_time() >= report_at:
                    await progress()
                    report_at = trio.current_time() + 0.5
        finally:
            for wait, supervisor in asked.items():
                supervisor.forget_wait(wait.id)
                self._answers.pop(wait.id, None)

    def _route(self, waits: Sequence[Wait | Query], asked: dict[Wait | Query, Supervisor]) -> None:
        """A reload or a new mount may have given a table to another worker."""
        for wait in waits:
            name = wait.subject.name if isinstance(wait, Query) else wait.name
            if (supervisor := self._by_policy.get(name)) is None:
                raise UsageError(f'"{name}" is no longer in the daemon\'s config')
            if asked.get(wait) is not supervisor:
                if wait in asked:
                    asked[wait].forget_wait(wait.id)
                    self._answers.pop(wait.id, None)
                asked[wait] = supervisor
                supervisor.start_wait(wait)

    def _count(self, count: Count) -> None:
        """Anyone can read the metrics, and a job's table is its user's business."""
        if count.key.staged and count.what != "read":
            return
        if any(policy.name == count.key.name for policy in self.config.policies):
            self.on_count(count)

    def _answered(self, answer: Answer) -> None:
        if any(answer.id in supervisor.waits for supervisor in self._supervisors.values()):
            self._answers[answer.id] = answer
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = trio.Event()
