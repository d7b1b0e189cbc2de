"""From a table's name to a version that stays warm until the job ends."""

import contextlib
import os
import threading
import time
from collections.abc import Callable

from ..control import client
from ..errors import (
    CacheError,
    MountError,
    NoDaemonError,
    NotYetError,
    PrefetchError,
    RefusedError,
    StoreDownError,
    TimedOutError,
)
from ..model import Table
from ..settings.options import absolute_path, has_own_cache
from ..settings.sockets import socket_path
from ..settings.urls import is_cacheable, is_url
from .ask import Ask, Json, Progress, Warmer, Warn
from .bucket import FromBucket
from .report import Account, Report
from .uncached import Uncached, ask_lance
from .warmers import ByDaemon, ByItself, Helper

_TEND_SECONDS = 0.3
_SHOWING_SECONDS = 60.0  # without a timeout, how long a mount may lag behind a given version


class Use:
    """Once `start` has returned, nothing here raises."""

    def __init__(self, ask: Ask, warn: Warn) -> None:
        self._ask, self._warn = ask, warn
        self._has_own_cache = has_own_cache(ask.table, ask.cache_dir, ask.cache_size)
        self._cleanup = contextlib.ExitStack()
        self._ended = threading.Event()
        self._tender = threading.Thread(target=self._tend, name="prefetchd", daemon=True)
        self._warm_seconds: float | None = None
        self.tables: list[Json] = []  # their statuses, if it waited
        self.locked: str | None = None  # the directory whose lock keeps what the job opens

    def start(self, progress: Progress) -> Table:
        """Call `close` even if this fails."""
        if self._has_own_cache:
            self._warmer = warmer = self._from_its_origin()
        else:
            helper = Helper(self._warn)
            self._cleanup.callback(lambda: helper.worker.close())
            self._warmer = warmer = self._settle(lambda: self._choose(helper), lambda w: w.close())
            self._cleanup.callback(warmer.close)
        path, self.locked, warnings = warmer.open(progress)
        for warning in warnings:
            self._warn(warning)
        self.tables = warmer.waited
        self._note(self.tables)
        self._tender.start()
        return Table(path, warmer.settled.version or None, warmer.settled.branch)

    def _from_its_origin(self) -> Warmer:
        """Wherever Lance can open a URL and we cannot, the job runs uncached."""
        ask = self._ask
        if is_url(ask.table) and not is_cacheable(ask.table):
            why = f"prefetchd cannot cache {ask.table.strip().partition(':')[0]}:// URLs"
            if ask.wait:
                raise CacheError(f"{why}; drop --wait to run the job on the URL")
            return Uncached(ask, why)
        with contextlib.ExitStack() as attempt:
            bucket = attempt.enter_context(contextlib.closing(FromBucket(ask, self._warn)))
            try:
                self._settle(bucket.settle, lambda _: None)
            except (MountError, RefusedError) as error:
                if ask.wait or isinstance(error, StoreDownError) or not is_url(ask.table):
                    raise
                try:
                    return Uncached(ask, str(error), ask_lance(ask, is_a_trial=True))
                except PrefetchError:
                    raise error from None
            self._cleanup.push(attempt.pop_all())
        return bucket

    @property
    def variables(self) -> dict[str, str]:
        """For the job's Lance, which would read 8 files of a view at once, and 64 of a bucket."""
        is_unset = "LANCE_IO_THREADS" not in os.environ
        return {"LANCE_IO_THREADS": "64"} if self.locked and is_unset else {}

    def _settle(self, attempt: Callable[[], Warmer], drop: Callable[[Warmer], None]) -> Warmer:
        ask = self._ask
        while not_yet := (warmer := attempt()).settled.not_yet:
            drop(warmer)
            if ask.seconds_left() == 0:
                raise TimedOutError(not_yet)
            if ask.timeout is None and time.monotonic() > ask.began + _SHOWING_SECONDS:
                raise NotYetError(not_yet)
            time.sleep(0.5)
        return warmer

    def _choose(self, helper: Helper) -> Warmer:
        ask = self._ask
        try:
            return ByDaemon(ask, helper)
        except TimedOutError:
            raise
        except PrefetchError as error:
            is_absent = isinstance(error, NoDaemonError)
            if ask.wait and not is_absent:
                raise
            refusal = None if is_absent else error
        path, choice = absolute_path(ask.table), ask.choice
        if refusal and (
            policy := client.policy_named(ask.socket_path, ask.table, ask.seconds_left())
        ):
            path = policy.pop("path")
            choice = (
                choice if choice.keys() & {"version", "tag", "branch"} else {**policy, **choice}
            )
        try:
            own = ByItself(ask, helper, path, choice, warms=refusal is None)
        except NotYetError as error:
            if "/" not in ask.table and refusal is None:
                hint = (
                    f"if it is a policy's name, no daemon answers at {socket_path(ask.socket_path)}"
                )
                raise NotYetError(f"{error}; {hint}") from None
            raise refusal or error from None
        if refusal and not own.settled.not_yet:
            self._warn(f"running unwarmed: {refusal}")
        return own

    def _note(self, tables: list[Json]) -> None:
        if self._warm_seconds is None and any(t["state"] in ("warm", "partial") for t in tables):
            self._warm_seconds = time.monotonic() - self._ask.began

    def _tend(self) -> None:
        while not self._ended.wait(_TEND_SECONDS):
            with contextlib.suppress(PrefetchError, OSError, ValueError, Warning):
                self._warmer.tend()
            self._note(self._warmer.tables())

    def _stop_tending(self) -> bool:
        self._ended.set()
        if self._tender.is_alive():
            self._tender.join(2)
        return not self._tender.is_alive()

    def report(self) -> Report:
        warmer, selection = self._warmer, self._warmer.subject.selection
        account = warmer.account() if self._stop_tending() else Account()
        self._note(tables := warmer.tables() or self.tables)
        is_plain = selection.columns and not selection.exclude_columns
        named = selection.columns if is_plain else warmer.settled.columns
        return Report(account, named, tables[0] if tables else None, self._warm_seconds)

    def close(self) -> None:
        self._stop_tending()
        self._cleanup.close()
