"""Runs one of our functions in a new Python process."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping

Variables = Mapping[str, str | None]  # changes to the environment; None removes one
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

LOGGED = "logged: "  # starts a line on such a process's stderr that is meant for the user


def python_running(module: str, function: str) -> list[str]:
    """The process finds this copy of prefetchd, and nothing in its working directory."""
    path = "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]"
    start = f"{path}; from {module} import {function} as f; sys.exit(f())"
    return [sys.executable, "-c", start, _HOME]


def environment(changes: Variables) -> dict[str, str]:
    return {name: own for name, own in {**os.environ, **changes}.items() if own is not None}


def ignore_notices() -> None:
    """A scheduler signals all of a job's processes, and the job may go on, or need time to end."""
    names = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
    numbers = [signal.Signals[f"SIG{name}"] for name in names]
    for number in (*numbers, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)):
        signal.signal(number, signal.SIG_IGN)


def news(process: "subprocess.Popen[bytes]") -> str:
    """What it has written to its stderr since the last call. That is a pipe."""
    if process.stderr is None or process.stderr.closed:
        return ""
    os.set_blocking(process.stderr.fileno(), False)
    return (process.stderr.read() or b"").decode(errors="replace").strip()


def last_words(process: "subprocess.Popen[bytes]") -> str:
    """The same, and closes the pipe."""
    said = news(process)
    if process.stderr:
        process.stderr.close()
    return said
