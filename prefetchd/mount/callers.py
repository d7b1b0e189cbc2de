"""Lets a reader be killed while it waits for the origin.

Once a server has taken a request, the kernel keeps even a killed caller until the answer comes, and
pyfuse3 does not pass on the kernel's interrupts. So we look in /proc for callers that are dying.
"""

import contextlib
import errno
import glob
import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass

import trio

_LOOK_SECONDS = 0.25
_SEARCH_SECONDS = 2.0


@dataclass(slots=True, eq=False)
class _Wait:
    thread: int
    session: int | None
    scope: trio.CancelScope
    since: float
    process: str | None = None  # the directory in /proc that lists all its threads


def _dying(pattern: str) -> set[tuple[int, int]]:
    """The threads that any fatal signal has marked, each with its session."""
    found = set()
    for path in glob.iglob(f"{pattern}/*/stat"):
        with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if int(fields[28]) >> signal.SIGKILL - 1 & 1 and fields[0] == b"D":
                found.add((int(path.split("/")[-2]), int(fields[3])))
    return found


def _process_of(thread: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{thread}/status", "rb") as file:
        return next(f"/proc/{int(line[5:])}/task" for line in file if line.startswith(b"Tgid:"))
    return ""


def session_of(thread: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(thread) if thread else None
    return None


class Callers:
    def __init__(self) -> None:
        self._waits: set[_Wait] = set()
        self._some = trio.Event()

    @contextlib.contextmanager
    def waiting(self, thread: int, session: int | None = None) -> Iterator[None]:
        """Raises EINTR if that thread's process is killed.

        A read does not tell who asks, so it is put down to whoever opened the file. With their
        `session`, it also ends for a dying process in it that no other request accounts for.
        """
        with trio.CancelScope() as scope:
            self._waits.add(wait := _Wait(thread, session, scope, trio.current_time()))
            self._some.set()
            try:
                yield
            finally:
                self._waits.remove(wait)
        if scope.cancelled_caught:
            raise InterruptedError(errno.EINTR, "")

    async def watch(self) -> None:
        search_at, suspects, tried = 0.0, set[tuple[int, int]](), set[tuple[int, int]]()
        while True:
            if not self._waits:
                self._some = trio.Event()
                await self._some.wait()
            await trio.sleep(_LOOK_SECONDS)
            now = trio.current_time()
            slow = [wait for wait in self._waits if now > wait.since + _LOOK_SECONDS]
            for wait in slow:
                wait.process = _process_of(wait.thread) if wait.process is None else wait.process
            killed = {own for own in {wait.process for wait in slow} if own and _dying(own)}
            for wait in slow:
                if wait.process in killed:
                    wait.scope.cancel()
            heirs = [wait for wait in slow if wait.session is not None]
            if now > search_at and any(now > wait.since + _SEARCH_SECONDS for wait in heirs):
                before, suspects, search_at = (
                    suspects,
                    _dying("/proc/[0-9]*/task"),
                    now + _SEARCH_SECONDS,
                )
                stuck, tried = (before & suspects) - tried, before & suspects
                for wait in heirs:
                    if any(session == wait.session for _, session in stuck):
                        wait.scope.cancel()
