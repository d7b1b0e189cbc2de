"""Runs a native parser in a helper process, since damaged input can make one abort.

There is one helper for each worker, started on first use, and it ends when its pipe closes.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from ..errors import CorruptError, PrefetchError, ReadError
from ..system.launch import python_running

T = TypeVar("T")
# How long each try may take. A second one is for a helper that was stuck, not slow.
_TRIES_SECONDS = (20.0, 120.0)
# A parser brings these on itself. Any other end, such as the OOM killer's, says nothing of a file.
_CRASHES = {-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE}


class _Helper:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                python_running(__name__, "serve"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def ask(self, request: object, seconds: float) -> object:
        self._socket.settimeout(seconds)
        self._socket.sendall(pickle.dumps(request))
        with self._socket.makefile("rb") as answers:
            return pickle.load(answers)

    def end(self) -> int | None:
        """Its exit code, if it had ended by itself. One that a hung mount holds is left to it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0.5)
        code = self.process.returncode
        self.process.kill()
        self._socket.close()
        return code


_lock = threading.Lock()
_helpers: list[_Helper] = []


def isolated(
    path: str,
    function: Callable[..., T],
    *arguments: object,
    tries: Sequence[float] = _TRIES_SECONDS,
) -> T:
    """`function(*arguments)`, which parses the file at `path`.

    The file counts as damaged only if it crashes a new helper at every try.
    """
    endings = set()
    for seconds in tries:
        with _lock:
            helper = _helpers.pop() if _helpers else _Helper()
            try:
                result = helper.ask((function, arguments), seconds)
            except (OSError, EOFError, pickle.UnpicklingError):
                endings.add(helper.end())
                continue
            _helpers.append(helper)
        if isinstance(result, PrefetchError):
            raise result
        return cast(T, result)
    if endings <= _CRASHES:
        raise CorruptError(f"{path}: damaged: it crashed its parser", path)
    what = "did not answer; is the mount hung" if None in endings else "ended; was it out of memory"
    raise ReadError(f"{path}: the process that decodes it {what}?", path)


def serve() -> None:
    parent = socket.socket(fileno=0)
    parent.setblocking(True)
    with parent.makefile("rb") as requests:
        while requests.peek(1):
            function, arguments = pickle.load(requests)
            try:
                result = function(*arguments)
            except PrefetchError as error:
                result = error
            parent.sendall(pickle.dumps(result))
    os._exit(0)
