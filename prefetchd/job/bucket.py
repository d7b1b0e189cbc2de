"""A table in a bucket or a slow directory: the job's own worker, mount and view."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..cache.claims import sweep
from ..cache.places import cache_directory
from ..core.requests import Settled
from ..errors import CacheError, DeniedError, MountError, PrefetchError, TimedOutError
from ..model import Limits, Policy, TableStatus
from ..settings.options import parse_selection, path_or_url
from ..worker.messages import Opened, Query
from ..worker.oneshot import OwnWorker
from . import locks
from .ask import REPORT_SECONDS, Ask, Json, Progress, Warn, unviewed
from .mount import OwnMount, has_fuse
from .report import UNCACHED, Account

_RESTART_SECONDS = 20.0
_LONGEST_REST_SECONDS = 30.0
_ENDING_SECONDS = 3.0
_OPENING_SECONDS = 20.0  # with the version settled, a job is not failed over a moment more


class FromBucket:
    """Call `close` even if `settle` or `open` fails."""

    def __init__(self, ask: Ask, warn: Warn) -> None:
        self._ask, self._warn, url = ask, warn, path_or_url(ask.table)
        self.subject = Policy(
            url, url, parse_selection({**ask.choice, "partial": True}), literal=True
        )
        self.waited: list[Json] = []
        self._place = cache_directory(ask.cache_dir)
        self._cache = self._place.directory, ask.cache_size
        if self._place.note:
            warn(self._place.note)
        self._worker, self._ids = OwnWorker(None, ask.variables, warn), itertools.count()
        self._mount: OwnMount | None = None
        self._opened: Opened = Opened(url, None)
        self._lock: int | None = None
        self._earlier_bytes = 0  # that dead workers fetched
        self._must_resume = self._mount_died = False
        self._rest_until, self._rest_seconds = 0.0, 0.1
        if has_fuse():
            with contextlib.suppress(OSError):  # such as no directory to mount on
                self._mount = OwnMount(url, *self._cache, ask.variables, ask.lifeline)

    def _query(
        self,
        name: str,
        timeout: float | None,
        *details: object,
        progress: Callable[[list[TableStatus]], None] | None = None,
    ) -> Any:
        query = Query(next(self._ids), name, self.subject, details)
        return self._worker.ask(query, timeout, progress)

    def settle(self) -> "FromBucket":
        left = self._ask.seconds_left()
        self.settled: Settled = self._query(
            "settle", left, *self._cache, Limits(), left is not None
        )
        return self

    def open(self, progress: Progress) -> Opened:
        ask, (version, branch, *_) = self._ask, self.settled
        selection = replace(
            self.subject.selection, version=version, branch=branch, tag=self.settled.tag
        )
        self.subject, no_mount = replace(self.subject, selection=selection), self._await_mount()
        left = None if ask.timeout is None else max(ask.seconds_left() or 0, _OPENING_SECONDS)
        try:
            opened: Opened = self._query("open", left, self._point, bool(ask.wait), None)
        except (CacheError, DeniedError) as error:
            if ask.wait or (isinstance(error, DeniedError) and self._place.is_named):
                raise
            self._end_mount()
            warning = f"running uncached: {error}"
            return unviewed(self.subject.path, self.settled)._replace(warnings=(warning,))
        self._opened = opened
        for warning in (*no_mount, *opened.warnings):
            self._warn(warning)
        if self._opened.directory:
            self._lock = locks.hold(self._opened.directory)
            if ask.wait or (ask.wait is None and not self._mount):
                self._wait(progress)
        return opened._replace(warnings=())

    @property
    def _point(self) -> str | None:
        return self._mount.point if self._mount else None

    def _await_mount(self) -> list[str]:
        try:
            if self._mount:
                self._mount.await_mounting(self._ask.seconds_left())
        except MountError as error:
            self._end_mount()
            return [f"going on without FUSE: {error}"]
        return []

    def _end_mount(self) -> None:
        mount, self._mount = self._mount, None
        if mount:
            mount.close()

    def _wait(self, progress: Progress) -> None:
        """Unless a wait was asked for, the job starts with what is there when this goes wrong."""
        must = bool(self._ask.wait)
        try:
            left = self._ask.seconds_left()
            status = self._query("wait", left, must, progress=lambda _: progress(self.tables()))
            self.waited = [status.to_json()]
        except PrefetchError as error:
            if must:
                raise
            why = "the time is up" if isinstance(error, TimedOutError) else error
            self._warn(f"starting with what is cached so far: {why}")
            with contextlib.suppress(PrefetchError):
                self._query("show", REPORT_SECONDS)

    def tables(self) -> list[Json]:
        return [status.to_json() for status in self._worker.statuses]

    def tend(self) -> None:
        """A worker or a mount that has died is replaced, but ever later if they keep dying."""
        self._relay_warnings()
        if time.monotonic() < self._rest_until:
            return
        if has_died := bool(self._mount and self._mount.revive()):
            self._mount_died = True
        try:
            self._worker.listen()
        except PrefetchError:
            has_died, self._must_resume = True, bool(self._opened.directory)
            self._earlier_bytes += self._worker.read_bytes
            self._worker.close()
            self._worker = OwnWorker(None, self._ask.variables, self._warn)
        if has_died:
            self._rest_until = time.monotonic() + self._rest_seconds
            self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)
        if self._must_resume:
            self._query("settle", _RESTART_SECONDS, *self._cache, Limits(), True)
            self._must_resume = False
            self._query("open", _RESTART_SECONDS, self._point, False, self._opened.directory)

    def _relay_warnings(self) -> None:
        for warning in self._mount.warnings() if self._mount else ():
            self._warn(warning)

    def account(self) -> Account:
        if not self._opened.directory:
            return UNCACHED
        self._relay_warnings()
        stats, unselected, fault = self._mount.stats() if self._mount else {}, list[str](), ""
        with contextlib.suppress(PrefetchError):
            fault = self._query("fault", REPORT_SECONDS) or stats.get("last_fault", "")
            unselected = self._query("unselected", REPORT_SECONDS) if stats else []
        notes = [f"the last fault at the store: {fault}"] if fault else []
        if self._mount_died or (self._mount and not stats):
            notes.append("the job's mount died, so reads of files that were still cold failed")
        fetched = self._earlier_bytes + self._worker.read_bytes + stats.get("origin_bytes", 0)
        return Account(fetched, False, unselected, notes)

    def close(self) -> None:
        self._worker.close(_ENDING_SECONDS)  # it has the view's lock until it is gone
        self._end_mount()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
        if self._opened.directory:
            with contextlib.suppress(OSError):
                sweep(self._cache[0])
