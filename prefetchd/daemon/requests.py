"""What each request on the control socket does, and who may make it."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..control.server import Caller
from ..core.requests import Key, Pin
from ..errors import DeniedError, NotYetError, UsageError
from ..model import SCHEMA, TableStatus
from .fleet import Fleet, Target
from .holds import Hold, Holds

log = logging.getLogger(__name__)
T = TypeVar("T")
Json = dict[str, Any]
_LONGEST_NAME = 4096


def _optional(request: Json, key: str, kind: type[T]) -> T | None:
    value = request.get(key)
    if kind is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    wrong = type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**64)
    if value is not None and (wrong or (isinstance(value, str) and "\0" in value)):
        raise UsageError(f'the request\'s "{key}" is not a valid {kind.__name__}')
    return value


def _required(request: Json, key: str, kind: type[T]) -> T:
    if (value := _optional(request, key, kind)) is None:
        raise UsageError(f'the request has no "{key}"')
    return value


class Requests:
    def __init__(self, fleet: Fleet, holds: Holds, reload: Callable[[], list[str]]) -> None:
        self._fleet, self._holds, self._reload = fleet, holds, reload

    async def handle(self, request: Json, caller: Caller) -> Json:
        self._fleet.follow_mounts()
        command = _required(request, "command", str)
        if command in ("reload", "pause", "resume") and not caller.is_admin:
            raise DeniedError(f"only root or the daemon's user may {command}")
        match command:
            case "status":
                named = _optional(request, "name", str) is not None
                statuses = self._fleet.statuses(self._targets(request) if named else None)
                return self._listing(statuses)
            case "wait":
                return await self._wait(request, caller)
            case "hold":
                return self._hold(request, caller)
            case "release":
                id_ = _required(request, "id", str)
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

    def _targets(self, request: Json) -> list[Target]:
        name = _required(request, "name", str)
        path = _optional(request, "path", str) or name
        if max(len(name), len(path)) > _LONGEST_NAME:
            raise UsageError(f"a table's name or path may have {_LONGEST_NAME} characters at most")
        return self._fleet.find(name, path)

    def _listing(self, statuses: list[TableStatus]) -> Json:
        tables = {(status.name, status.path): status.to_json() for status in statuses}
        for hold in self._holds.all:
            if table := tables.get((hold.name, hold.path)):
                held = self._fleet.status(hold.key)
                error = held.error and held.error.to_json()
                entry = hold.to_json() | {"state": held.state, "error": error}
                table.setdefault("holds", []).append(entry)
        return {"schema": SCHEMA, "paused": self._fleet.paused, "tables": list(tables.values())}

    async def _wait(self, request: Json, caller: Caller) -> Json:
        fleet, targets = self._fleet, self._targets(request)
        version, hold_id = _optional(request, "version", int), _optional(request, "hold", str)
        if request.get("single") and any(t.policy.is_glob and not t.path for t in targets):
            raise UsageError(f'"{targets[0].policy.name}" is a glob; name one table by its path')
        if hold_id is not None:  # refuse now, not after an hour of warming
            trial = self._new_holds(request, hold_id, caller, fleet.statuses(targets))
            self._holds.with_added(trial, fleet.config.daemon)

        async def progress() -> None:
            statuses = fleet.statuses(targets)
            if version is not None:
                keys = [Key(s.name, s.path, Pin(version, s.branch)) for s in statuses]
                statuses = list(map(fleet.status, keys))
            await caller.send_progress([status.to_json() for status in statuses])

        def finish(statuses: list[TableStatus]) -> None:
            if hold_id is not None:
                self._add(self._new_holds(request, hold_id, caller, statuses))

        return self._listing(await fleet.wait(targets, version, bool(hold_id), progress, finish))

    def _hold(self, request: Json, caller: Caller) -> Json:
        version, tables = _required(request, "version", int), []
        for target in self._targets(request):
            statuses, selection = self._fleet.statuses([target]), target.policy.selection
            unmatched = target.policy.is_glob and statuses[0].path == target.policy.path
            if len(statuses) > 1 or unmatched:
                raise UsageError(f'"{target.policy.name}" is a glob; name one table by its path')
            if selection.tag and statuses[0].target_version is None:
                raise NotYetError(f'the tag "{selection.tag}" is not seen yet; use wait --hold')
            branch = statuses[0].branch if selection.tag else selection.branch
            tables.append(statuses[0]._replace(state="warm", warm_version=version, branch=branch))
        holds = self._new_holds(request, _required(request, "id", str), caller, tables)
        self._add(holds)
        return {"holds": [hold.to_json() for hold in holds]}

    def _new_holds(
        self, request: Json, id_: str, caller: Caller, tables: list[TableStatus]
    ) -> list[Hold]:
        ttl = _optional(request, "ttl", float)
        expires = time.time() + self._holds.checked_ttl(id_, ttl, self._fleet.config.daemon)
        return [
            Hold(
                id_,
                caller.uid,
                table.name,
                table.path,
                table.version or 0,
                table.branch,
                expires,
            )
            for table in tables
        ]

    def _add(self, holds: list[Hold]) -> None:
        self._holds.add(holds, self._fleet.config.daemon)
        self._fleet.apply(self._holds.all)
        for hold in holds:
            log.info(
                "table=%s hold=%s version=%d uid=%d", hold.name, hold.id, hold.version, hold.uid
            )
