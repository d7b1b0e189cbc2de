"""Talks to the daemon: one JSON line there, and lines back until one is the result or an error.

`status` must start quickly, so this imports next to nothing.
"""

from __future__ import annotations

import _socket
import json
import os
import time

from ..errors import DaemonError, NoDaemonError, PrefetchError, TimedOutError, UsageError
from ..settings.sockets import socket_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Progress = Callable[[list[dict[str, Any]]], None]

# The daemon answers at once, or sends progress twice a second.
_SILENCE_SECONDS = 15.0
_RESTART_SECONDS = 30.0


def naming(name: str) -> dict[str, str]:
    """A policy's name or a table's path. Only the client knows what a relative path is from."""
    return {"name": name, "path": os.path.abspath(os.path.expanduser(name))}


def unverified(table: dict[str, Any]) -> str:
    if table["state"] == "partial":
        return "; ".join(table["warnings"])
    why = table.get("why_unverified") or "see prefetchd doctor"
    return f"{table['path']} was read, but may not all be cached: {why}"


def version_of(table: dict[str, Any]) -> int:
    """For a job to open, once a wait has been answered with this status."""
    return int(table["target_version" if table["state"] == "partial" else "warm_version"])


def call(
    path: str | None,
    request: dict[str, Any],
    timeout: float | None = None,
    progress: Progress | None = None,
    connect_timeout: float | None = None,
) -> dict[str, Any]:
    """With `connect_timeout`, waits so long for a daemon, and asks again after it restarts."""
    connection = Connection(path, timeout)
    give_up_at = time.monotonic() + (connect_timeout or 0)
    try:
        while True:
            try:
                connection.open(request)
                return connection.result(progress)
            except DaemonError:
                if connect_timeout is not None and connection.was_lost:
                    give_up_at = time.monotonic() + max(connect_timeout, _RESTART_SECONDS)
                elif not connection.was_absent or time.monotonic() >= give_up_at:
                    raise
            time.sleep(min(connection.patience(), 0.2))
    finally:
        connection.close()


def policy_named(path: str | None, name: str, timeout: float | None) -> dict[str, Any] | None:
    """The path of that policy's one table, with the version, tag or branch that it follows."""
    try:
        tables = (
            []
            if "/" in name
            else call(path, {"command": "status", **naming(name)}, timeout)["tables"]
        )
    except (DaemonError, UsageError):
        return None
    if len(own := [table for table in tables if table["name"] == name]) != 1:
        return None
    chosen = own[0].get("selection", {})
    return {"path": own[0]["path"]} | {
        k: chosen[k] for k in ("version", "tag", "branch") if k in chosen
    }


class Connection:
    def __init__(self, path: str | None, timeout: float | None = None) -> None:
        self._path, self.timeout, self._started = socket_path(path), timeout, time.monotonic()
        self._socket: _socket.socket | None = None
        self._buffer = b""
        self.tables: list[dict[str, Any]] = []  # as of the last line of progress
        self.was_absent = self.was_lost = False

    def patience(self) -> float:
        if self.timeout is None:
            return _SILENCE_SECONDS
        # Even `--timeout 0` gives the daemon a moment to say that the table is warm.
        left = self._started + max(self.timeout, 0.25) - time.monotonic()
        if left <= 0:
            cause = (
                f"; no daemon answers at {self._path}" if self.was_absent else _causes(self.tables)
            )
            raise TimedOutError(f"not warm after {self.timeout:g}s{cause}")
        return min(left, _SILENCE_SECONDS)

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection:
            try:  # noqa: SIM105 (contextlib is slow to import)
                connection.shutdown(_socket.SHUT_RDWR)  # for forked children too
            except OSError:
                pass
            connection.close()

    def open(self, request: dict[str, Any]) -> None:
        self.close()
        self._socket, self._buffer = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM), b""
        try:
            _connect(self._socket, self._path, self.patience)
            self.was_absent = self.was_lost = False
            self._socket.sendall(json.dumps(request).encode() + b"\n")
        except TimeoutError:
            raise self._silent() from None
        except OSError as error:
            self.was_absent, self.was_lost = True, False
            fix = "start it with `prefetchd run`, or name its socket with --socket"
            problem = f"no daemon at {self._path}: {error.strerror or error}"
            raise NoDaemonError(f"{problem}; {fix}", self._path) from None

    def result(self, progress: Progress | None = None) -> dict[str, Any]:
        while (result := self._receive(self.patience())) is None:
            if progress and self.tables:
                progress(self.tables)
        return result

    def listen(self) -> None:
        """Takes in what has come since the result, without waiting. Raises if it has ended."""
        try:
            while True:
                self._receive(0)
        except BlockingIOError:
            pass

    def _silent(self) -> DaemonError:
        self.patience()
        return DaemonError(f"the daemon at {self._path} does not answer", self._path)

    def _receive(self, seconds: float) -> dict[str, Any] | None:
        data, result = b"", None
        try:
            if self._socket:
                self._socket.settimeout(seconds)
                data = self._socket.recv(1 << 20)
        except TimeoutError:
            raise self._silent() from None
        except ConnectionError:
            pass
        if not data:
            self.was_lost = True
            raise DaemonError(
                f"the daemon at {self._path} went away; is it restarting?", self._path
            )
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        try:
            for reply in map(json.loads, lines):
                if "error" in reply:
                    raise PrefetchError.from_json(reply["error"])
                if "result" in reply:
                    result = dict(reply["result"])
                else:
                    self.tables = reply["progress"]
        except (ValueError, LookupError, TypeError):
            raise DaemonError(
                f"what answers at {self._path} is not prefetchd", self._path
            ) from None
        return result


def _connect(connection: _socket.socket, path: str, patience: Callable[[], float]) -> None:
    connection.settimeout(seconds := patience())
    deadline = time.monotonic() + seconds
    while True:
        try:
            return connection.connect(path)
        except BlockingIOError:  # its backlog is full
            if time.monotonic() > deadline:
                raise TimeoutError from None
            time.sleep(0.05)


def _causes(tables: list[dict[str, Any]]) -> str:
    return "".join(
        f"; {table['path']} is {table['state']}"
        + (f" ({table['error']['message']})" if table["error"] else "")
        for table in tables[:3]
    )
