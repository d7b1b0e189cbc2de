"""Runs one of our functions in a new Python process."""

import os
import signal
import subprocess
import sys

_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_running(module: str, function: str) -> list[str]:
    """The process finds this copy of prefetchd, and nothing in its working directory."""
    path = "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]"
    start = f"{path}; from {module} import {function} as f; sys.exit(f())"
    return [sys.executable, "-c", start, _HOME]


def ignore_notices() -> None:
    """A scheduler signals all of a job's processes, and the job may go on, or need time to end."""
    names = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
    numbers = [signal.Signals[f"SIG{name}"] for name in names]
    for number in (*numbers, *range(signal.SIGRTMIN, signal.SIGRTMAX + 1)):
        signal.signal(number, signal.SIG_IGN)


def last_words(process: "subprocess.Popen[bytes]") -> str:
    """What it has written to its stderr so far, which is a pipe, and is then closed."""
    if process.stderr is None or process.stderr.closed:
        return ""
    with process.stderr as pipe:
        os.set_blocking(pipe.fileno(), False)
        return (pipe.read() or b"").decode(errors="replace").strip()
