"""Talks to the daemon: one JSON line there, and lines back until one is the result or an error.

`status` must start quickly, so this imports next to nothing.
"""

from __future__ import annotations

import _socket
import json
import os
import time

from ..errors import DaemonError, PrefetchError, TimedOutError
from ..settings.sockets import socket_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The daemon answers at once, or sends progress twice a second.
_SILENCE_SECONDS = 15.0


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
    progress: Callable[[list[dict[str, Any]]], None] | None = None,
) -> dict[str, Any]:
    path, started = socket_path(path), time.monotonic()
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    tables: list[dict[str, Any]] = []

    def patience() -> float:
        if timeout is None:
            return _SILENCE_SECONDS
        # Even `--timeout 0` gives the daemon a moment to say that the table is warm.
        left = started + max(timeout, 0.25) - time.monotonic()
        if left <= 0:
            raise TimedOutError(f"not warm after {timeout:g}s{_causes(tables)}")
        return min(left, _SILENCE_SECONDS)

    try:
        _connect(connection, path, patience)
        connection.sendall(json.dumps(request).encode() + b"\n")
        buffer = b""
        while True:
            connection.settimeout(patience())
            if not (data := connection.recv(1 << 20)):
                raise DaemonError(f"the daemon at {path} went away; is it restarting?", path)
            *lines, buffer = (buffer + data).split(b"\n")
            for reply in map(json.loads, lines):
                if "error" in reply:
                    raise PrefetchError.from_json(reply["error"])
                if "result" in reply:
                    return dict(reply["result"])
                tables = reply["progress"]
                if progress:
                    progress(tables)
    except TimeoutError:
        patience()
        raise DaemonError(f"the daemon at {path} does not answer", path) from None
    except OSError as error:
        fix = "start it with `prefetchd run`, or name its socket with --socket"
        raise DaemonError(f"no daemon at {path}: {error.strerror or error}; {fix}", path) from None
    except (ValueError, LookupError, TypeError):
        raise DaemonError(f"what answers at {path} is not prefetchd", path) from None
    finally:
        connection.close()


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
