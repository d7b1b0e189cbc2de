"""A built-in mount of a bucket, for the jobs of one user. It ends when the last has gone."""

import contextlib
import hashlib
import os
import socket
import subprocess
import time
from typing import Any

from ..errors import MountError, PrefetchError, TimedOutError, UsageError
from ..mount import mountpoint
from ..settings.urls import split_url
from ..system import attributes
from ..system.launch import last_words, python_running

_ENDING_SECONDS = 8.0
# A job's version never changes, so names are asked for again less often than by default.
_OPTIONS = ["--revalidate", "1m", "--keep-for", "5s"]


def _default_cache(bucket: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "prefetchd", bucket.replace("://", "-"))


class PrivateMount:
    def __init__(self, url: str, cache_dir: str | None, cache_size: int | None) -> None:
        bucket, prefix = split_url(url)
        cache = os.path.realpath(cache_dir or _default_cache(bucket))
        places = sorted(
            item
            for item in os.environ.items()
            if "_ENDPOINT" in item[0] or "ACCOUNT_NAME" in item[0]
        )
        self._point = (
            f"{cache}/mount-{hashlib.sha256(repr((bucket, places)).encode()).hexdigest()[:8]}"
        )
        self.path = f"{self._point}/{prefix}".rstrip("/")
        self._words = [
            "mount",
            bucket,
            self._point,
            "--cache-dir",
            cache,
            f"--private-for={prefix}",
        ]
        self._words += [
            *_OPTIONS,
            *([] if cache_size is None else ["--cache-size", str(cache_size)]),
        ]
        self._lease: socket.socket | None = None
        self._server: subprocess.Popen[bytes] | None = None

    def stats(self) -> dict[str, Any]:
        """Empty if it is not mounted, or has died."""
        with contextlib.suppress(OSError):
            return attributes.stats(self._point)
        return {}

    def open(self, timeout: float | None) -> None:
        """Joins the mount that another job has made, or else makes it."""
        started = time.monotonic()
        while not self._join():
            try:
                self._start(started, timeout)
            except MountError as error:
                # Another job's mount may be just starting, or just ending.
                patience = _ENDING_SECONDS if os.path.lexists(self._point) else 1
                is_taken = "in use" in str(error) or "already mounted" in str(error)
                if not is_taken or time.monotonic() > started + patience:
                    raise

    def keep_open(self) -> None:
        """Mounts it again if its server has died."""
        with contextlib.suppress(BlockingIOError):
            if not (self._lease and self._lease.recv(1, socket.MSG_DONTWAIT)):
                self.open(None)

    def close(self) -> None:
        is_last = self._lease is not None and self.stats().get("leases", 1) == 1
        if self._lease:
            with self._lease, contextlib.suppress(OSError):
                self._lease.shutdown(socket.SHUT_RDWR)  # for forked children too
        elif self._server:
            self._server.kill()
        deadline = time.monotonic() + _ENDING_SECONDS
        while is_last and time.monotonic() < deadline and self.stats().get("leases") == 0:
            time.sleep(0.01)
        with contextlib.suppress(MountError):
            mountpoint.clear(self._point, quietly=True)
        if self._server and is_last:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._server.wait(0.1)

    def _join(self) -> bool:
        lease = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        with contextlib.suppress(OSError, KeyError):
            lease.connect(f"\0{self.stats()['keep_socket']}")
            lease.sendall(b"{}\n")
            if lease.recv(1):
                self._lease = lease
                return True
        lease.close()
        return False

    def _start(self, started: float, timeout: float | None) -> None:
        self._server = server = subprocess.Popen(
            [*python_running("prefetchd.cli", "main"), *self._words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd="/",
            start_new_session=True,
        )
        while not self.stats() and server.poll() is None:
            if timeout is not None and time.monotonic() > started + timeout:
                raise TimedOutError(f"{self._words[1]} was not mounted after {timeout:g}s")
            time.sleep(0.01)
        said = last_words(server).replace("prefetchd: error: ", "").splitlines()
        if server.returncode is not None:
            kind = {2: UsageError, 5: MountError}.get(server.returncode, PrefetchError)
            raise kind(" ".join(said[-3:]) or "the mount ended as it started")
