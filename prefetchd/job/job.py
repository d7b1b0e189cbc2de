"""A job's tables together, with the processes that they share."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence

from ..errors import PrefetchError
from ..model import Table
from ..settings.options import has_own_cache, path_or_url
from ..settings.urls import is_cacheable, is_url
from . import ranks
from .ask import Ask, Json, Progress, Warn
from .crew import Crew
from .helper import Helper
from .progress import Bulletins
from .report import Report
from .use import Use

_TEND_SECONDS = 0.3
_TURN_SECONDS = 2.0  # for which a question waits for the tending, which a dead worker may hold up


class Job:
    """Call `close` even if `start` fails. Once that has returned, nothing here raises."""

    def __init__(self, asks: Sequence[Ask], warn: Warn, is_quiet: bool) -> None:
        self._asks, self._warn = asks, warn
        self._bulletins = None if is_quiet else Bulletins()
        self._crew: Crew | None = None
        self._helper: Helper | None = None
        self._turn, self._ended = threading.Lock(), threading.Event()
        self._last_reports: list[Report] | None = None
        self.uses: list[Use] = []

    def start(self, progress: Progress | None = None) -> list[Table]:
        """In their order, which is also that of their claims on the budget."""
        for ask in self._asks:
            self.uses.append(Use(ask, self._staff_for(ask), self._warn))
        ranks.sweep()
        tables = [use.open(progress or self._show) for use in self.uses]
        if self._crew and not any(use.locked for use in self.uses):
            self._crew.end_mount()
        if progress and self._bulletins:  # which has shown all so far
            self._bulletins = Bulletins()
        threading.Thread(target=self._tend, name="prefetchd", daemon=True).start()
        return tables

    def _staff_for(self, ask: Ask) -> Crew | Helper | None:
        def is_cached(own: Ask) -> bool:
            size = own.cache_size if has_only_paths else None  # or else it is for the URLs
            return (
                is_cacheable(own.table)
                if is_url(own.table)
                else has_own_cache(own.table, own.cache_dir, size)
            )

        has_only_paths = not any(is_url(own.table) for own in self._asks)
        if is_cached(ask):
            tables = [path_or_url(own.table) for own in self._asks if is_cached(own)]
            self._crew = self._crew or Crew(ask, tables, self._warn)
            return self._crew
        if is_url(ask.table):
            return None
        self._helper = self._helper or Helper(ask.limits, self._warn)
        return self._helper

    @property
    def variables(self) -> dict[str, str]:
        """For the job's Lance, which would read 8 files of a view at once, and 64 of a bucket."""
        is_unset = "LANCE_IO_THREADS" not in os.environ
        return {"LANCE_IO_THREADS": "64"} if is_unset and any(u.locked for u in self.uses) else {}

    def _show(self, tables: list[Json]) -> None:
        if self._bulletins:
            self._bulletins.show(tables)

    def _tend(self) -> None:
        while not self._ended.wait(_TEND_SECONDS):
            with self._turn, contextlib.suppress(Warning):  # which a caller may have made errors
                if not self._ended.is_set():
                    self._tend_once()
                    self._show([table for use in self.uses for table in use.statuses()])

    def _tend_once(self) -> None:
        for part in self._parts():
            with contextlib.suppress(PrefetchError, OSError, ValueError):
                part.tend()

    def _parts(self) -> list[Crew | Helper | Use]:
        return [own for own in (self._crew, self._helper, *self.uses) if own]

    def reports(self) -> list[Report]:
        """As things stand, or as they stood at `finish`."""
        if self._last_reports is not None:
            return self._last_reports
        has_turn = self._turn.acquire(timeout=_TURN_SECONDS)
        try:
            return [use.report(may_ask=has_turn) for use in self.uses]
        finally:
            if has_turn:
                self._turn.release()

    def finish(self) -> list[Report]:
        deadline = time.monotonic() + _TURN_SECONDS
        while any(use.owes_size for use in self.uses) and time.monotonic() < deadline:
            time.sleep(_TEND_SECONDS / 4)
        self._ended.set()
        self._last_reports = self.reports()
        return self._last_reports

    def close(self) -> None:
        self._ended.set()
        if self._turn.acquire(timeout=_TURN_SECONDS):
            self._turn.release()
        for part in self._parts():
            part.close()
