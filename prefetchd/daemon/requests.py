"""What each request on the control socket does, and who may make it."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import trio

from ..control.server import Caller
from ..core.requests import Key, Pin
from ..errors import DeniedError, NotYetError, UsageError
from ..model import SCHEMA, TableStatus
from ..settings.options import options_of
from .fields import Json, optional, required
from .fleet import Fleet, Target
from .holds import Hold, Holds
from .subjects import Subject, named, only_table, subject_of

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 0.5
_Answer = Callable[[Json, Caller, Subject], Awaitable[Json]]


class Requests:
    def __init__(self, fleet: Fleet, holds: Holds, reload: Callable[[], list[str]]) -> None:
        self._fleet, self._holds, self._reload = fleet, holds, reload

    async def handle(self, request: Json, caller: Caller) -> Json:
        self._fleet.follow_mounts()
        command = required(request, "command", str)
        if command in ("reload", "pause", "resume") and not caller.is_admin:
            raise DeniedError(f"only root or the daemon's user may {command}")
        match command:
            case "status":
                return self._listing(self._fleet.statuses(self._shown(request, caller)))
            case "wait" | "hold" | "use" | "view":
                answer: _Answer = getattr(self, f"_{command}")
                for_a_run = command in ("use", "view")
                async with subject_of(self._fleet, request, caller, for_a_run) as subject:
                    return await answer(request, caller, subject)
            case "release":
                id_ = required(request, "id", str)
                released = self._holds.release(id_, caller.uid, caller.is_admin)
                self._fleet.apply(self._holds.all)
                return {"released": released}
            case "reload":
                return {"warnings": self._reload()}
            case "pause" | "resume":
                log.info("%sd by uid %d", command, caller.uid)
                self._fleet.paused = command == "pause"
                self._fleet.apply(self._holds.all)
                return {}
        raise UsageError(f'unknown command "{command[:40]}"')

    def _shown(self, request: Json, caller: Caller) -> list[Target]:
        """A job's own selection shows only to its user, and to the admin."""
        fleet, name, paths = self._fleet, optional(request, "name", str), None
        targets = list(map(Target, fleet.config.policies))
        if name is not None:
            targets = fleet.find(*named(request))
            paths = [status.path for status in fleet.statuses(targets)] or [named(request)[1]]
        for job in fleet.jobs_on(paths):
            if (user := job.policy.selection.user) and (caller.is_admin or user.uid == caller.uid):
                targets.append(job)
        if name is not None and not targets:
            raise fleet.unknown(name)
        return targets

    def _listing(self, statuses: list[TableStatus]) -> Json:
        selections = {policy.name: policy.selection for policy in self._fleet.policies}
        tables: dict[tuple[str, str], Json] = {
            (s.name, s.path): s.to_json() | {"selection": options_of(selections[s.name])}
            for s in statuses
        }
        for hold in self._holds.all:
            if table := tables.get((hold.name, hold.path)):
                held = self._fleet.status(hold.key)
                error = held.error and held.error.to_json()
                entry = hold.to_json() | {"state": held.state, "error": error}
                table.setdefault("holds", []).append(entry)
        return {"schema": SCHEMA, "paused": self._fleet.paused, "tables": list(tables.values())}

    async def _wait(self, request: Json, caller: Caller, subject: Subject) -> Json:
        fleet, (targets, version, _) = self._fleet, subject
        hold_id = optional(request, "hold", str)
        if request.get("single"):
            only_table(targets)
        if hold_id is not None:  # refuse now, not after an hour of warming
            trial = self._new_holds(request, hold_id, caller, fleet.statuses(targets))
            self._holds.with_added(trial, fleet.config.daemon)

        async def progress() -> None:
            statuses = fleet.statuses(targets)
            if version is not None:
                keys = [Key(s.name, s.path, Pin(version, s.branch)) for s in statuses]
                statuses = list(map(fleet.status, keys))
            await caller.send("progress", [status.to_json() for status in statuses])

        def finish(statuses: list[TableStatus]) -> None:
            if hold_id is not None:
                self._add(self._new_holds(request, hold_id, caller, statuses))

        is_held = bool(hold_id) or targets[0].policy.is_job  # so that it ranks as a job's
        return self._listing(await fleet.wait(targets, version, is_held, progress, finish))

    async def _hold(self, request: Json, caller: Caller, subject: Subject) -> Json:
        version, tables = required(request, "version", int), []
        for target in subject.targets:
            statuses, selection = self._fleet.statuses([target]), target.policy.selection
            unmatched = target.policy.is_glob and statuses[0].path == target.policy.path
            if len(statuses) > 1 or unmatched:
                raise UsageError(f'"{target.policy.name}" is a glob; name one table by its path')
            if selection.tag and statuses[0].target_version is None:
                raise NotYetError(f'the tag "{selection.tag}" is not seen yet; use wait --hold')
            branch = statuses[0].branch if selection.tag else selection.branch
            tables.append(statuses[0]._replace(state="warm", warm_version=version, branch=branch))
        holds = self._new_holds(request, required(request, "id", str), caller, tables)
        self._add(holds)
        return {"holds": [hold.to_json() for hold in holds]}

    async def _use(self, request: Json, caller: Caller, subject: Subject) -> NoReturn:
        """Answers at once, and then holds the version for as long as the client stays."""
        fleet, settled, (policy, path) = self._fleet, subject.settled, subject.targets[0]
        assert settled is not None
        warm = TableStatus("", path or "", "warm", None, settled.version, branch=settled.branch)
        tables = [warm._replace(name=target.policy.name) for target in subject.targets]
        holds = self._new_holds({}, required(request, "id", str), caller, tables)
        result = {"path": path, "selection": options_of(policy.selection), "is_own": policy.is_job}
        result["covered_by"] = "" if policy.is_job else policy.name
        result["may_view"] = fleet.is_built_in(path or "")
        try:
            with self._holds.living(holds, fleet.config.daemon):
                self._apply(holds)
                await caller.send("result", result | settled._asdict())
                while True:
                    await caller.send("progress", [fleet.status(holds[0].key).to_json()])
                    await trio.sleep(_PROGRESS_SECONDS)
        finally:
            fleet.apply(self._holds.all)

    async def _view(self, request: Json, caller: Caller, subject: Subject) -> Json:
        """It lasts while the job holds its lock, whatever becomes of the daemon."""
        settled, (policy, path) = subject.settled, subject.targets[0]
        assert settled is not None and path is not None
        selection = replace(
            policy.selection,
            version=settled.version,
            branch=settled.branch or "main",
            tag=optional(request, "tag", str),
            user=caller.user,
        )
        opened = await self._fleet.ask(
            "view",
            replace(policy, path=path, selection=selection),
            lambda: caller.send("progress", []),
            bool(optional(request, "is_warm", bool)),
        )
        return {"view": opened and opened._asdict()}

    def _new_holds(
        self, request: Json, id_: str, caller: Caller, tables: Sequence[TableStatus]
    ) -> list[Hold]:
        ttl = optional(request, "ttl", float)
        expires = time.time() + self._holds.checked_ttl(id_, ttl, self._fleet.config.daemon)
        jobs = {policy.name: policy for policy in self._fleet.policies if policy.is_job}
        holds = [
            Hold(
                id_, caller.uid, t.name, t.path, t.version or 0, t.branch, expires, jobs.get(t.name)
            )
            for t in tables
        ]
        return [h._replace(since=self._fleet.job_ages.get(h.key, time.time())) for h in holds]

    def _add(self, holds: list[Hold]) -> None:
        self._holds.add(holds, self._fleet.config.daemon)
        self._apply(holds)

    def _apply(self, new: list[Hold]) -> None:
        self._fleet.apply(self._holds.all)
        for hold in new:
            log.info(
                "table=%s hold=%s version=%d uid=%d", hold.name, hold.id, hold.version, hold.uid
            )
