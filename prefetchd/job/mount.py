"""A job's own mount, through which it reads what is not in its view yet."""

import contextlib
import errno
import fcntl
import glob
import importlib.util
import os
import select
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

from ..errors import MountError, os_error
from ..mount import mountpoint
from ..system import attributes
from ..system.launch import LOGGED, Variables, environment, last_words, news, python_running
from . import locks

_PREFIX, _POINT = "prefetchd-job-", "mnt"
_STARTING_SECONDS = 30.0
_ENDING_SECONDS = 5.0


def require_fuse() -> None:
    """Raises MountError if it is plain beforehand that there will be no mount."""
    mountpoint.require_fuse()
    if importlib.util.find_spec("pyfuse3") is None:
        raise MountError("pyfuse3 is not installed; install prefetchd with its `mount` extra")


def has_fuse() -> bool:
    with contextlib.suppress(MountError):
        require_fuse()
        return True
    return False


def _clear(directory: str) -> None:
    """Unless its job or its mount still has its lock. Never touches what is mounted."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, lock)
        if os.fstat(lock).st_uid == os.geteuid():
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if mountpoint.mounted_at(point := f"{directory}/{_POINT}"):
                mountpoint.detach(point)
            with contextlib.suppress(FileNotFoundError):
                os.rmdir(point)
            os.rmdir(directory)


class OwnMount:
    """It ends when our end of its `lifeline` closes. Raises OSError if it cannot be started."""

    def __init__(
        self,
        tables: Sequence[str],
        cache_dir: str,
        cache_size: int | None,
        variables: Variables,
        lifeline: tuple[socket.socket, socket.socket] | None = None,
    ) -> None:
        runtime = locks.runtime_directory()
        leftovers = glob.glob(f"{glob.escape(runtime)}/{_PREFIX}*")  # of jobs that were killed
        for _ in range(3):  # another job may clear it away before it is locked
            directory = tempfile.mkdtemp(prefix=_PREFIX, dir=runtime)
            if (lock := locks.hold(directory)) is not None:
                break
        else:
            raise os_error(errno.ENOLCK)
        self._lock, self.point = lock, f"{directory}/{_POINT}"
        self._words = [self.point, cache_dir, str(cache_size or 0), *tables]
        self._environment = environment(variables)
        self._link, self._theirs = lifeline or socket.socketpair()
        os.mkdir(self.point)
        self._start()
        for leftover in leftovers:
            _clear(leftover)

    def _start(self) -> None:
        self._server = subprocess.Popen(
            [*python_running("prefetchd.mount.job", "main"), *self._words],
            stdin=self._theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[self._lock],
            env=self._environment,
            cwd="/",
            start_new_session=True,
        )

    def await_mounting(self, timeout: float | None) -> None:
        """Raises MountError with the reason why there will be none."""
        seconds = _STARTING_SECONDS if timeout is None else min(max(timeout, 1), _STARTING_SECONDS)
        deadline, link = time.monotonic() + seconds, select.poll()
        link.register(self._link, select.POLLIN)
        while not link.poll(20):
            if self._server.poll() is not None or time.monotonic() > deadline:
                self._server.kill()
                said = last_words(self._server).splitlines()
                raise MountError("; ".join(said[-2:]) or "the mount did not start in time")
        self._link.recv(1)

    def warnings(self) -> list[str]:
        """Those that it has logged since the last call."""
        lines = news(self._server).splitlines()
        return [line.removeprefix(LOGGED) for line in lines if line.startswith(LOGGED)]

    def stats(self) -> dict[str, Any]:
        """Empty if it has died, or does not answer."""
        found: dict[str, Any] = {}

        def ask() -> None:
            with contextlib.suppress(OSError):
                found.update(attributes.stats(self.point))

        (asker := threading.Thread(target=ask, daemon=True)).start()
        asker.join(_ENDING_SECONDS)
        return dict(found)

    def revive(self) -> bool:
        """Mounts it again if its server has died. Tells whether that was so."""
        if has_died := self._server.poll() is not None:
            last_words(self._server)
            mountpoint.detach(self.point)
            os.makedirs(self.point, exist_ok=True)
            self._start()
            with contextlib.suppress(MountError):
                self.await_mounting(None)
        return has_died

    def close(self) -> None:
        with self._link, self._theirs, contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)  # for forked children too
        try:
            self._server.wait(_ENDING_SECONDS)
        except subprocess.TimeoutExpired:
            self._server.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(1)
        last_words(self._server)
        os.close(self._lock)
        _clear(os.path.dirname(self.point))
