"""Who warms a job's table on a mount: the daemon, or a worker of the job's own."""

import contextlib
import itertools
import os
import time
from collections.abc import Mapping
from math import inf
from typing import Any

from ..control import client
from ..core.requests import Settled, Setup, Wait
from ..errors import PrefetchError, TimedOutError
from ..model import Limits, Policy, Selection
from ..settings.options import parse_selection
from ..worker.messages import Opened, Query
from ..worker.oneshot import OwnWorker
from . import locks
from .ask import REPORT_SECONDS, Ask, Json, Progress, Warn, pinned, unviewed
from .report import Account

_RETRY_SECONDS = 2.0
_OUTAGE_SECONDS, _OUTAGE_REST_SECONDS = 5.0, 60.0
_POLL_SECONDS = 30.0  # its version is pinned, so a poll could only find it cleaned up


class Helper:
    """The job's own worker, which alone touches the mount. One that dies is replaced."""

    def __init__(self, warn: Warn) -> None:
        self._warn, self._outage_due = warn, 0.0
        self._watched: Policy | None = None  # the table whose mount is asked about outages
        self._setup = Setup(Limits(), {"/": Limits()}, mode="follow", poll=_POLL_SECONDS)
        self.worker = OwnWorker(self._setup)
        self._ids = itertools.count()
        self._fetched_before: int | None = None
        self._since = time.time()

    def query(self, name: str, subject: Policy, timeout: float | None, *details: object) -> Any:
        return self.worker.ask(Query(next(self._ids), name, subject, details), timeout)

    def warm(self, policy: Policy) -> None:
        self._setup = self._setup._replace(policies=(policy,))
        self.worker.send(self._setup)

    def wait(self, timeout: float | None, progress: Progress) -> list[Json]:
        wait = Wait(next(self._ids), self._setup.policies[0].name)
        statuses = self.worker.ask(wait, timeout, lambda own: progress([s.to_json() for s in own]))
        return [status.to_json() for status in statuses]

    def tend(self) -> None:
        try:
            self.worker.listen()
        except PrefetchError:
            self.worker.close()
            self.worker = OwnWorker(self._setup)

    def tell_of_outages(self) -> None:
        """A job that reads through the mount just waits meanwhile."""
        if self._watched and (now := time.monotonic()) > self._outage_due:
            self._outage_due = now + _OUTAGE_REST_SECONDS  # also if the mount hangs
            if outage := self.query("outage", self._watched, 1):
                self._warn(outage)
            else:
                self._outage_due = inf if outage is None else now + _OUTAGE_SECONDS

    def start_counting(self, path: str, seconds_left: float | None) -> None:
        self._watched = Policy(path, path, Selection())
        with contextlib.suppress(PrefetchError):
            timeout = min(REPORT_SECONDS, seconds_left or REPORT_SECONDS)
            self._fetched_before = self.query("fetched", self._watched, timeout)

    def account(self, subject: Policy) -> Account:
        before, after, unselected = self._fetched_before, None, []
        if before is None:
            return Account()
        with contextlib.suppress(PrefetchError, OSError):
            after = self.query("fetched", subject, REPORT_SECONDS)
            unselected = self.query("unselected", subject, REPORT_SECONDS, self._since)
        # A count that has fallen is of a new mounting.
        return Account(
            None if after is None or after < before else after - before, True, unselected
        )


class ByItself:
    def __init__(
        self, ask: Ask, helper: Helper, path: str, choice: Mapping[str, Any], warms: bool
    ) -> None:
        self._ask, self._helper = ask, helper
        selection = parse_selection({**choice, "partial": True})
        helper.start_counting(path, ask.seconds_left())
        self.settled: Settled = helper.query(
            "settle", Policy(path, path, selection, literal=True), ask.seconds_left()
        )
        self.subject = pinned(path, selection, self.settled)
        self.waited: list[Json] = []
        if warms:
            helper.warm(self.subject)

    def open(self, progress: Progress) -> Opened:
        if self._ask.wait:
            self.waited = self._helper.wait(self._ask.seconds_left(), progress)
        return unviewed(self.subject.path, self.settled)

    def tables(self) -> list[Json]:
        return [status.to_json() for status in self._helper.worker.statuses]

    def tend(self) -> None:
        self._helper.tend()
        self._helper.tell_of_outages()

    def account(self) -> Account:
        return self._helper.account(self.subject)

    def close(self) -> None:
        pass


class ByDaemon:
    """The version is held while the connection lasts."""

    def __init__(self, ask: Ask, helper: Helper) -> None:
        self._ask, self._helper, self._retry_at = ask, helper, 0.0
        self._lock: int | None = None
        self.waited: list[Json] = []
        self._request: Json = {
            **client.naming(ask.table),
            "command": "use",
            "id": f"exec-{os.getpid()}",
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
        self.subject = pinned(reply["path"], parse_selection(reply["selection"]), self.settled)
        self._request["version"] = self.settled.version
        # So that each further request, also after a restart, finds the very same.
        self._request["covered_by"] = reply.get("covered_by")
        if reply["is_own"]:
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

    def _wait(self, progress: Progress) -> None:
        def tending(tables: list[Json]) -> None:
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
        return known or self.waited or self._connection.tables

    def tend(self) -> None:
        self._helper.tend()
        try:
            self._connection.listen()
        except (PrefetchError, OSError):
            if time.monotonic() > self._retry_at:
                with contextlib.suppress(PrefetchError):
                    self._connection.open(self._request)
                    self._retry_at = time.monotonic() + _RETRY_SECONDS  # should it refuse
        with contextlib.suppress(PrefetchError):
            self._helper.tell_of_outages()

    def account(self) -> Account:
        account = self._helper.account(self.subject)
        with contextlib.suppress(PrefetchError, OSError):
            self._connection.listen()
        return account

    def close(self) -> None:
        self._connection.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
