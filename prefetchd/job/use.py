"""From a table's name to a version that stays warm until the job ends."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..control import client
from ..errors import DaemonError, NotYetError, PrefetchError, TimedOutError, UsageError
from ..model import Policy, Selection, Traffic
from ..settings.options import absolute_path, path_or_url
from ..settings.sockets import socket_path
from ..settings.urls import is_url
from .private import PrivateMount
from .report import Report
from .warmers import ByDaemon, ByItself, Helper, Json, Progress, Warmer

_TEND_SECONDS = 0.3
_SHOWING_SECONDS = 60.0  # without a timeout, how long a mount may lag behind a given version
_REPORT_SECONDS = 5.0


class Ask(NamedTuple):
    table: str
    choice: Mapping[str, Any]  # the selection options that were given
    wait: bool
    timeout: float | None  # for all that comes before the job starts
    socket: str | None
    cache_dir: str | None
    cache_size: int | None


class Use:
    """Once `start` has returned, nothing here raises."""

    def __init__(self, ask: Ask, warn: Callable[[str], None]) -> None:
        if not is_url(ask.table) and (ask.cache_dir or ask.cache_size):
            raise UsageError(
                "a cache directory and size are for a bucket's URL; a path has its mount's"
            )
        self._ask, self._warn, self._began = ask, warn, time.monotonic()
        self._cleanup = contextlib.ExitStack()
        self._mount: PrivateMount | None = None
        self._ended = threading.Event()
        self._tender = threading.Thread(target=self._tend, name="prefetchd", daemon=True)
        self.tables: list[Json] = []  # their statuses, if it waited

    def _left(self) -> float | None:
        timeout = self._ask.timeout
        return None if timeout is None else max(self._began + timeout - time.monotonic(), 0)

    def start(self, progress: Progress) -> Warmer:
        """Call `close` even if this fails."""
        ask = self._ask
        if is_url(ask.table):
            self._mount = PrivateMount(path_or_url(ask.table), ask.cache_dir, ask.cache_size)
            self._cleanup.callback(self._mount.close)
        self._helper = helper = Helper()  # first, so that it starts while the mount does
        self._cleanup.callback(lambda: helper.worker.close())
        self._before: Traffic | None = None
        if self._mount:
            self._mount.open(self._left())
            self._leases = self._mount.stats()
        self._since = time.time()
        self._warmer = warmer = self._settle()
        self._cleanup.callback(warmer.close)
        if ask.wait:
            self.tables = warmer.wait(self._left(), progress)
        self._tender.start()
        return warmer

    def _settle(self) -> Warmer:
        while True:
            warmer = self._choose()
            if not warmer.settled.not_yet:
                return warmer
            warmer.close()
            if self._left() == 0:
                raise TimedOutError(warmer.settled.not_yet)
            if self._left() is None and time.monotonic() > self._began + _SHOWING_SECONDS:
                raise NotYetError(warmer.settled.not_yet)
            time.sleep(0.5)

    def _choose(self) -> Warmer:
        ask, refusal = self._ask, None
        path = self._mount.path if self._mount else absolute_path(ask.table)
        try:
            if self._mount is None:
                warmer = ByDaemon(ask.socket, ask.table, ask.choice, self._left())
                self._count(warmer.subject.path)
                return warmer
        except TimedOutError:
            raise
        except PrefetchError as error:
            is_absent = isinstance(error, DaemonError) and str(error).startswith("no daemon")
            if ask.wait and not is_absent:
                raise
            refusal = None if is_absent else error
        choice = ask.choice
        if refusal and (policy := client.policy_named(ask.socket, ask.table, self._left())):
            path = policy.pop("path")
            choice = (
                choice if choice.keys() & {"version", "tag", "branch"} else {**policy, **choice}
            )
        try:
            self._count(path)
            own = ByItself(self._helper, path, choice, self._left(), warms=refusal is None)
        except NotYetError as error:
            if self._mount:
                raise NotYetError(str(error).replace(path, path_or_url(ask.table))) from None
            if "/" not in ask.table and refusal is None:
                hint = f"if it is a policy's name, no daemon answers at {socket_path(ask.socket)}"
                raise NotYetError(f"{error}; {hint}") from None
            raise refusal or error from None
        if refusal and not own.settled.not_yet:
            self._warn(f"running unwarmed: {refusal}")
        return own

    def _count(self, path: str) -> None:
        with contextlib.suppress(PrefetchError):
            timeout = min(_REPORT_SECONDS, self._left() or _REPORT_SECONDS)
            self._before = self._helper.query("traffic", Policy(path, path, Selection()), timeout)

    def _tend(self) -> None:
        mount = [self._mount.keep_open] if self._mount else []
        while not self._ended.wait(_TEND_SECONDS):
            for tend in (*mount, self._helper.tend, self._warmer.tend):
                with contextlib.suppress(PrefetchError, OSError, ValueError):
                    tend()

    def _stop_tending(self) -> bool:
        self._ended.set()
        if self._tender.is_alive():
            self._tender.join(2)
        return not self._tender.is_alive()

    def report(self) -> Report:
        subject, mount = self._warmer.subject, self._mount.stats() if self._mount else {}
        after, unselected = None, []
        with contextlib.suppress(PrefetchError, OSError):
            if self._stop_tending() and self._before:
                after = self._helper.query("traffic", subject, _REPORT_SECONDS)
                unselected = self._helper.query("unselected", subject, _REPORT_SECONDS, self._since)
        traffic = None
        if after and self._before and all(a >= b for a, b in zip(after, self._before, strict=True)):
            traffic = Traffic(*(a - b for a, b in zip(after, self._before, strict=True)))
        is_alone = bool(mount) and (
            self._leases.get("leases"),
            self._leases.get("leases_ever"),
        ) == (1, mount["leases_ever"])
        selection = subject.selection
        named = (
            self._warmer.settled.columns
            if selection.exclude_columns or not selection.columns
            else selection.columns
        )
        return Report(
            traffic, is_alone, named, unselected, self._warmer.tables(), mount.get("last_fault")
        )

    def close(self) -> None:
        self._stop_tending()
        self._cleanup.close()
