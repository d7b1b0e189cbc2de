"""From a table's name to a version that stays warm until the job ends."""

import time
from collections.abc import Callable
from dataclasses import replace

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
from ..settings.options import absolute_path
from ..settings.sockets import socket_path
from ..settings.units import format_size
from ..settings.urls import as_written, is_url
from .ask import Ask, Json, Progress, Warmer, Warn
from .bucket import FromBucket
from .crew import Crew
from .helper import Helper
from .opening import OpeningWatch
from .progress import say
from .report import Account, Report
from .uncached import Uncached, ask_lance
from .warmers import ByDaemon, ByItself

_SHOWING_SECONDS = 60.0  # without a timeout, how long a mount may lag behind a given version


class Use:
    """One table of a job. Making one settles its version."""

    def __init__(self, ask: Ask, staff: Crew | Helper | None, warn: Warn) -> None:
        self.ask, self._warn, self._watch = ask, warn, OpeningWatch()
        self._warmer = self._settle(staff)
        settled = self._warmer.settled
        own = settled.version, settled.branch
        if ask.agree and settled.version and (agreed := ask.agree(*own)) != own:
            self._warmer.close()
            choice = {key: value for key, value in ask.choice.items() if key != "tag"}
            choice |= {"version": agreed[0], **({"branch": agreed[1]} if agreed[1] else {})}
            self.ask = replace(ask, choice=choice)
            self._warmer = self._settle(staff)
        selection = self._warmer.subject.selection
        self._owes_size = not (
            selection.columns or selection.exclude_columns or selection.manifest_only
        )
        self._warm_seconds: float | None = None
        self.locked: str | None = None  # the directory whose lock keeps what the job opens

    @property
    def origin(self) -> str:
        """The table's own URL or path."""
        path = self._warmer.subject.path
        return path if isinstance(self._warmer, Uncached) else as_written(path)

    @property
    def waited(self) -> list[Json]:
        return self._warmer.waited

    def _settle(self, staff: Crew | Helper | None) -> Warmer:
        ask = self.ask
        if isinstance(staff, Helper):
            return self._once_shown(lambda: self._choose(staff))
        if staff is None:
            why = f"prefetchd cannot cache {ask.table.strip().partition(':')[0]}:// URLs"
            if ask.wait:
                raise CacheError(f"{why}; drop --wait to run the job on the URL")
            return Uncached(ask, why)
        try:
            return self._once_shown(lambda: FromBucket(ask, staff, self._warn))
        except (MountError, RefusedError) as error:
            if ask.wait or isinstance(error, StoreDownError) or not is_url(ask.table):
                raise
            try:  # wherever Lance can open a URL and we cannot, the job runs uncached
                return Uncached(ask, str(error), ask_lance(ask, is_a_trial=True))
            except PrefetchError:
                raise error from None

    def _once_shown(self, attempt: Callable[[], Warmer]) -> Warmer:
        ask = self.ask
        while not_yet := (warmer := attempt()).settled.not_yet:
            warmer.close()
            if ask.seconds_left() == 0:
                raise TimedOutError(not_yet)
            if ask.timeout is None and time.monotonic() > ask.began + _SHOWING_SECONDS:
                raise NotYetError(not_yet)
            time.sleep(0.5)
        return warmer

    def _choose(self, helper: Helper) -> Warmer:
        ask = self.ask
        try:
            return ByDaemon(ask, helper, self._warn)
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

    def open(self, progress: Progress) -> Table:
        opened, settled = self._warmer.open(self._noting(progress)), self._warmer.settled
        self.locked = opened.directory
        for warning in opened.warnings:
            self._warn(warning)
        self._tell_size(opened.most_bytes)
        self._warmer.wait(self._noting(progress))
        self._note(self.waited)
        if self.locked and opened.path.startswith(f"{self.locked}/"):  # which is a view
            self._watch.start(opened.path)
        return Table(opened.path, settled.version or None, settled.branch)

    def _noting(self, progress: Progress) -> Progress:
        def note(tables: list[Json]) -> None:
            self._note(tables)
            progress(tables)

        return note

    def _note(self, tables: list[Json]) -> None:
        for table in tables:
            is_warm = table["state"] in ("warm", "partial")
            if is_warm and self._warm_seconds is None:
                self._warm_seconds = time.monotonic() - self.ask.began
            if is_warm or table["admitted_bytes"]:
                self._tell_size(table["planned_bytes"])

    def _tell_size(self, size: int) -> None:
        if self._owes_size and size:
            self._owes_size = False
            say(
                f"all columns of {self.origin} are fetched, about {format_size(size)}; "
                "name those that the job reads with -c, or with columns= in Python"
            )

    @property
    def owes_size(self) -> bool:
        """Whether it has yet to say how much all columns come to, and soon could."""
        has_failed = any(table["error"] for table in self._warmer.tables())
        return self._owes_size and self._warmer.is_warming and not has_failed

    def statuses(self) -> list[Json]:
        self._note(tables := self._warmer.tables() or self.waited)
        return tables

    def tend(self) -> None:
        self._warmer.tend()

    def report(self, may_ask: bool = True) -> Report:
        warmer, selection = self._warmer, self._warmer.subject.selection
        account, statuses = warmer.account() if may_ask else Account(), self.statuses()
        is_plain = selection.columns and not selection.exclude_columns
        return Report(
            table=self.origin,
            version=warmer.settled.version or None,
            variable=self.ask.variable("PATH"),
            opened=self._watch.is_opened(),
            account=account,
            selected=selection.columns if is_plain else warmer.settled.columns,
            status=statuses[0] if statuses else None,
            warm_seconds=self._warm_seconds,
        )

    def close(self) -> None:
        self._watch.close()
        self._warmer.close()
