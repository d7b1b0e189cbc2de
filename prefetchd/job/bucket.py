"""A table in a bucket or a slow directory, which the job's own crew caches."""

import contextlib
import os
from dataclasses import replace
from typing import Any

from ..cache.claims import sweep
from ..core.requests import Settled
from ..errors import CacheError, DeniedError, PrefetchError, TimedOutError
from ..settings.options import parse_selection, path_or_url
from ..worker.messages import Opened
from . import locks
from .ask import REPORT_SECONDS, Ask, Json, Progress, Warn, unviewed
from .crew import Crew
from .report import UNCACHED, Account

_RESTART_SECONDS = 20.0
_OPENING_SECONDS = 20.0  # with the version settled, a job is not failed over a moment more


class FromBucket:
    """Making one settles its version."""

    def __init__(self, ask: Ask, crew: Crew, warn: Warn) -> None:
        self._ask, self._crew, self._warn, url = ask, crew, warn, path_or_url(ask.table)
        selection = parse_selection({**ask.choice, "partial": True})
        self.subject = ask.policy(url, selection)
        self.waited: list[Json] = []
        self._opened: Opened = Opened(url, None)
        self._lock: int | None = None
        self._generation = crew.generation  # of the worker that knows this table
        left = ask.seconds_left()
        self.settled: Settled = self._query("settle", left, *crew.cache, ask.limits, bool(left))
        version, branch, tag = self.settled.version, self.settled.branch, self.settled.tag
        self.subject = ask.policy(url, replace(selection, version=version, branch=branch, tag=tag))

    def _query(self, name: str, timeout: float | None, *details: object, **more: Any) -> Any:
        return self._crew.query(name, self.subject, timeout, *details, **more)

    @property
    def is_warming(self) -> bool:
        return bool(self._opened.directory)

    def open(self, progress: Progress) -> Opened:
        ask, point = self._ask, self._crew.mount_point()
        left = None if ask.timeout is None else max(ask.seconds_left() or 0, _OPENING_SECONDS)
        try:
            opened: Opened = self._query("open", left, point, bool(ask.wait), None)
        except (CacheError, DeniedError) as error:
            if ask.wait or (isinstance(error, DeniedError) and self._crew.place.is_named):
                raise
            warning = f"running uncached: {error}"
            return unviewed(self.subject.path, self.settled)._replace(warnings=(warning,))
        self._opened = opened
        for warning in opened.warnings:
            self._warn(warning)
        if opened.directory:
            self._lock = locks.hold(opened.directory)
        return opened._replace(warnings=())

    def wait(self, progress: Progress) -> None:
        """Unless a wait was asked for, the job starts with what is there when this goes wrong."""
        must = bool(self._ask.wait)
        by_default = self._ask.wait is None and not self._crew.mount_point()
        if not (self._opened.directory and (must or by_default)):
            return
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
        return [s.to_json() for s in self._crew.worker.statuses if s.name == self.subject.name]

    def tend(self) -> None:
        """A new worker goes on with the view that a dead one left."""
        crew = self._crew
        if self._opened.directory and self._generation != crew.generation:
            self._query("settle", _RESTART_SECONDS, *crew.cache, self._ask.limits, True)
            self._generation = crew.generation
            self._query("open", _RESTART_SECONDS, crew.mount_point(), False, self._opened.directory)

    def account(self) -> Account:
        if not self._opened.directory:
            return UNCACHED
        stats, unselected, fault = self._crew.mount_stats(), list[str](), ""
        with contextlib.suppress(PrefetchError):
            fault = self._query("fault", REPORT_SECONDS) or (stats or {}).get("last_fault", "")
            unselected = self._query("unselected", REPORT_SECONDS) if stats else []
        notes = [f"the last fault at the store: {fault}"] if fault else []
        if self._crew.mount_died or stats == {}:
            notes.append("the job's mount died, so reads of files that were still cold failed")
        fetched = self._crew.worker.read_bytes[self.subject.name]
        fetched += (stats or {}).get("bytes_by_table", {}).get(self.subject.path, 0)
        return Account(fetched, None, unselected, notes)

    def close(self) -> None:
        """After the crew's."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
        if self._opened.directory:
            with contextlib.suppress(OSError):
                sweep(self._crew.place.directory)
