"""Who warms a job's table on a mount: the daemon, or a worker of the job's own."""

import contextlib
import itertools
import os
import time
from collections.abc import Mapping
from typing import Any

from ..control import client
from ..core.requests import Settled
from ..errors import PrefetchError, TimedOutError
from ..model import Limits
from ..settings.options import parse_selection
from ..worker.messages import Opened
from . import locks
from .ask import Ask, Json, Progress, Warn, pinned, unviewed
from .helper import Helper
from .report import Account

_HOLDS = itertools.count(1)
_RETRY_SECONDS = 2.0


def _fetched(tables: list[Json]) -> int | None:
    """What a warm has fetched by now, as far as its status tells."""
    for table in tables:
        if table["missing_bytes"] is not None:
            left = max(table["admitted_bytes"] - table["done_bytes"], 0)
            return max(int(table["missing_bytes"] - left), 0)
    return None


class ByItself:
    def __init__(
        self, ask: Ask, helper: Helper, path: str, choice: Mapping[str, Any], warms: bool
    ) -> None:
        self._ask, self._helper, self.is_warming = ask, helper, warms
        selection = parse_selection({**choice, "partial": True})
        helper.start_counting(path, ask.seconds_left())
        self.settled: Settled = helper.query(
            "settle", ask.policy(path, selection), ask.seconds_left()
        )
        self.subject = ask.policy(path, pinned(selection, self.settled))
        self.waited: list[Json] = []
        if warms:
            helper.warm(self.subject)

    def open(self, progress: Progress) -> Opened:
        return unviewed(self.subject.path, self.settled)

    def wait(self, progress: Progress) -> None:
        if self._ask.wait:
            self.waited = self._helper.wait(self.subject, self._ask.seconds_left(), progress)

    def tables(self) -> list[Json]:
        return self._helper.statuses(self.subject)

    def tend(self) -> None:
        pass

    def account(self) -> Account:
        return self._helper.account(self.subject, _fetched(self.tables()))

    def close(self) -> None:
        pass


class ByDaemon:
    """The version is held while the connection lasts."""

    is_warming = True

    def __init__(self, ask: Ask, helper: Helper, warn: Warn) -> None:
        self._ask, self._helper, self._warn, self._retry_at = ask, helper, warn, 0.0
        self._lock: int | None = None
        self._was_warm: bool | None = None  # when the daemon first told of it
        number = next(_HOLDS)
        self.waited: list[Json] = []
        self._request: Json = {
            **client.naming(ask.table),
            "command": "use",
            "id": f"exec-{os.getpid()}" + f"-{number}" * (number > 1),
            "selection": {key: value for key, value in ask.choice.items() if key != "version"},
            "version": ask.choice.get("version"),
            "for_view": True,
        }
        self._connection = client.Connection(ask.socket_path, ask.seconds_left())
        try:
            self._connection.open(self._request)
            reply = self._connection.result()
        except BaseException:
            self.close()
            raise
        self._connection.timeout, self._may_view = None, reply.get("may_view")
        self.settled = Settled(**{key: reply[key] for key in Settled._fields if key in reply})
        self.subject = ask.policy(
            reply["path"], pinned(parse_selection(reply["selection"]), self.settled)
        )
        self._request["version"] = self.settled.version
        # So that each further request, also after a restart, finds the very same.
        self._request["covered_by"] = reply.get("covered_by")
        if reply["is_own"]:
            self._was_warm = False
            self._request |= client.naming(reply["path"]) | {"selection": reply["selection"]}
        elif self._request["selection"]:
            self._request["selection"]["partial"] = True
        helper.start_counting(self.subject.path, ask.seconds_left())

    def open(self, progress: Progress) -> Opened:
        self._wait(progress)
        opened, warnings = self._view() if self._may_view else None, tuple[str, ...]()
        if opened and opened.directory:
            if (lock := locks.hold(opened.directory)) is not None:
                self._lock = lock
                return opened
        elif opened:
            warnings = opened.warnings
        if self._may_view and not self._request["covered_by"]:
            # A plan for a view counts on its manifest, which keeps Lance away from the store.
            self._request["for_view"] = False
            with contextlib.suppress(PrefetchError):
                self._connection.open(self._request)
            self._wait(progress)
        return unviewed(self.subject.path, self.settled)._replace(warnings=warnings)

    def _view(self) -> Opened | None:
        request = {"command": "view", "tag": self.settled.tag, "is_warm": bool(self._ask.wait)}
        try:
            reply = client.call(
                self._ask.socket_path, self._request | request, self._ask.seconds_left()
            )
        except TimedOutError:
            return None
        except PrefetchError as error:
            return Opened("", None, (f"the job reads through the mount: {error}",))
        return Opened(**reply["view"]) if reply["view"] else None

    def wait(self, progress: Progress) -> None:
        if self._ask.limits != Limits():
            self._warn("the daemon warms this table, within its own rate and concurrency")

    def _wait(self, progress: Progress) -> None:
        def tending(tables: list[Json]) -> None:
            with contextlib.suppress(PrefetchError):
                self._helper.tend()
            self.tend()
            progress(tables)

        if self._ask.wait:
            request, left = self._request | {"command": "wait"}, self._ask.seconds_left()
            self.waited = client.call(self._ask.socket_path, request, left, tending, 0)["tables"]

    def tables(self) -> list[Json]:
        """A short job can end before the daemon's first word on its hold."""
        known = [
            table for table in self._connection.tables if table["planned_bytes"] or table["error"]
        ]
        if self._was_warm is None and known:
            self._was_warm = known[0]["done_bytes"] >= known[0]["planned_bytes"]
        return known or self.waited or self._connection.tables

    def tend(self) -> None:
        try:
            self._connection.listen()
            self.tables()
        except (PrefetchError, OSError):
            if time.monotonic() > self._retry_at:
                with contextlib.suppress(PrefetchError):
                    self._connection.open(self._request)
                    self._retry_at = time.monotonic() + _RETRY_SECONDS  # should it refuse

    def account(self) -> Account:
        with contextlib.suppress(PrefetchError, OSError):
            self._connection.listen()
        fetched = _fetched(self.tables())
        # A policy's own figure may be of a warm from before this job.
        return self._helper.account(self.subject, 0 if self._was_warm else fetched)

    def close(self) -> None:
        self._connection.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
