"""Who warms a job's table: the daemon, or a worker of the job's own."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from ..control import client
from ..core.requests import Settled, Setup, Wait
from ..errors import PrefetchError
from ..model import Limits, Policy, Selection
from ..settings.options import parse_selection
from ..worker.messages import Query
from ..worker.oneshot import OwnWorker

Json = dict[str, Any]
Progress = Callable[[list[Json]], None]
_RETRY_SECONDS = 2.0
_POLL_SECONDS = 30.0  # its version is pinned, so a poll could only find it cleaned up


class Helper:
    """The job's own worker, which alone touches the mount. One that dies is replaced."""

    def __init__(self) -> None:
        self._setup = Setup(Limits(), {"/": Limits()}, mode="follow", poll=_POLL_SECONDS)
        self.worker = OwnWorker(self._setup)
        self._ids = itertools.count()

    def query(self, name: Any, subject: Policy, timeout: float | None, *details: object) -> Any:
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


def pinned(path: str, selection: Selection, settled: Settled) -> Policy:
    selection = replace(selection, version=settled.version, tag=None, branch=settled.branch)
    return Policy(path, path, selection, literal=True)


class Warmer(Protocol):
    subject: Policy  # at the settled version
    settled: Settled

    def wait(self, timeout: float | None, progress: Progress) -> list[Json]: ...
    def tables(self) -> list[Json]: ...
    def tend(self) -> None: ...
    def close(self) -> None: ...


class ByItself:
    def __init__(
        self,
        helper: Helper,
        path: str,
        choice: Mapping[str, Any],
        timeout: float | None,
        warms: bool = True,
    ) -> None:
        self._helper, selection = helper, parse_selection({**choice, "partial": True})
        self.settled: Settled = helper.query(
            "settle", Policy(path, path, selection, literal=True), timeout
        )
        self.subject = pinned(path, selection, self.settled)
        if warms:
            helper.warm(self.subject)

    def wait(self, timeout: float | None, progress: Progress) -> list[Json]:
        return self._helper.wait(timeout, progress)

    def tables(self) -> list[Json]:
        return [status.to_json() for status in self._helper.worker.statuses]

    def tend(self) -> None:
        pass

    def close(self) -> None:
        pass


class ByDaemon:
    """The version is held while the connection lasts."""

    def __init__(
        self, socket: str | None, table: str, choice: Mapping[str, Any], timeout: float | None
    ) -> None:
        self._socket, self._retry_at = socket, 0.0
        selection = {key: value for key, value in choice.items() if key != "version"}
        self._request = client.naming(table) | {"command": "use", "id": f"exec-{os.getpid()}"}
        self._details = {"selection": selection, "version": choice.get("version")}
        self._connection = client.Connection(socket, timeout)
        try:
            self._connection.open(self._request | self._details)
            reply = self._connection.result()
        except BaseException:
            self.close()
            raise
        self._connection.timeout = None
        self.settled = Settled(*(reply[key] for key in Settled._fields))
        self.subject = pinned(reply["path"], parse_selection(reply["selection"]), self.settled)
        self._details["version"] = self.settled.version
        if reply["is_own"]:  # so that a restart finds the very same
            self._request |= client.naming(reply["path"])
            self._details["selection"] = reply["selection"]

    def wait(self, timeout: float | None, progress: Progress) -> list[Json]:
        def tending(tables: list[Json]) -> None:
            self.tend()
            progress(tables)

        request = self._request | self._details | {"command": "wait"}
        return list(client.call(self._socket, request, timeout, tending, 0)["tables"])

    def tables(self) -> list[Json]:
        return self._connection.tables

    def tend(self) -> None:
        try:
            self._connection.listen()
        except (PrefetchError, OSError):
            if time.monotonic() > self._retry_at:
                with contextlib.suppress(PrefetchError):
                    self._connection.open(self._request | self._details)
                    self._retry_at = time.monotonic() + _RETRY_SECONDS  # should it refuse

    def close(self) -> None:
        self._connection.close()
