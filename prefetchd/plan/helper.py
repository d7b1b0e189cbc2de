"""A process that runs native code for a worker, so that its crash or its greed ends only itself.

It runs any number of calls at once, and the kernel kills it when its worker ends.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from ..errors import PrefetchError
from ..system.launch import python_running

T = TypeVar("T")
# A process brings these on itself. Any other end, such as the OOM killer's, says nothing of a call.
CRASHES = {-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE}
_STACK_BYTES = 8 << 20  # whatever `ulimit -s` says, since stacks count against a cap on memory


class HelperLost(Exception):
    """It has ended, or did not answer in time."""


class Pending(Generic[T]):
    """A call under way, on a socket of its own."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def is_over(self, within: float) -> bool:
        self._link.settimeout(within)
        try:
            self._link.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, TimeoutError)
        return True

    def result(self, seconds: float | None = None) -> T:
        self._link.settimeout(seconds)
        try:
            with self._link, self._link.makefile("rb") as answer:
                result = pickle.load(answer)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise HelperLost from None
        if isinstance(result, PrefetchError):
            raise result
        return cast(T, result)

    def drop(self) -> None:
        self._link.close()


class Helper:
    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._socket, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        with theirs, open(watched, "rb"):
            self._process = subprocess.Popen(
                python_running(__name__, "serve"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **(variables or {})},
                pass_fds=[watched],
            )
            # The end of a pipe signals it even while native code holds its interpreter.
            fcntl.fcntl(watched, fcntl.F_SETOWN, self._process.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)

    def start(
        self, function: Callable[..., T], *arguments: Any, seconds: float | None = None
    ) -> Pending[T]:
        """If the helper is lost, the result says so."""
        ours, theirs = socket.socketpair()
        ours.settimeout(seconds)
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            theirs.close()
            ours.sendall(pickle.dumps((function, arguments)))
        return Pending(ours)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def cpu_seconds(self) -> float:
        with open(f"/proc/{self._process.pid}/stat", "rb") as file:
            ticks = file.read().rpartition(b")")[2].split()[11:13]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def end(self, patience: float = 0.5) -> int | None:
        """Its exit code, if it had ended by itself. One that a hung mount holds is left to it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        code = self._process.returncode
        self._process.kill()
        self._socket.close()
        os.close(self._lifeline)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        return code


def serve() -> None:
    def answer(descriptor: int) -> None:
        link = socket.socket(fileno=descriptor)
        link.setblocking(True)
        with link, link.makefile("rb") as request:
            function, arguments = pickle.load(request)
            try:
                result = function(*arguments)
            except PrefetchError as error:
                result = error
            link.sendall(pickle.dumps(result))

    parent = socket.socket(fileno=0)
    parent.setblocking(True)
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda _: os._exit(1)
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        threading.Thread(target=answer, args=descriptors, daemon=True).start()
    os._exit(0)
