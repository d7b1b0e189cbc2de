"""The worker that a job has for its tables on mounts."""

import contextlib
import itertools
import time
from math import inf
from typing import Any

from ..core.requests import Setup, Wait
from ..errors import PrefetchError
from ..model import Limits, Policy, Selection
from ..worker.messages import Query
from ..worker.oneshot import OwnWorker
from .ask import REPORT_SECONDS, Json, Progress, Warn
from .report import Account

_OUTAGE_SECONDS, _OUTAGE_REST_SECONDS = 5.0, 60.0
_POLL_SECONDS = 30.0  # its versions are pinned, so a poll could only find one cleaned up


class Helper:
    """The job's own worker, which alone touches the mounts. One that dies is replaced."""

    def __init__(self, limits: Limits, warn: Warn) -> None:
        self._warn, self._outage_due = warn, 0.0
        self._setup = Setup(limits, {"/": limits}, mode="follow", poll=_POLL_SECONDS)
        self._worker, self._ids = OwnWorker(self._setup), itertools.count()
        self._fetched_before: dict[str, int | None] = {}  # by each table's mount, if that tells
        self._since = time.time()

    def query(self, name: str, subject: Policy, timeout: float | None, *details: object) -> Any:
        return self._worker.ask(Query(next(self._ids), name, subject, details), timeout)

    def warm(self, policy: Policy) -> None:
        others = (own for own in self._setup.policies if own.name != policy.name)
        self._setup = self._setup._replace(policies=(*others, policy))
        self._worker.send(self._setup)

    def statuses(self, policy: Policy) -> list[Json]:
        return [own.to_json() for own in self._worker.statuses if own.name == policy.name]

    def wait(self, policy: Policy, timeout: float | None, progress: Progress) -> list[Json]:
        wait = Wait(next(self._ids), policy.name)
        statuses = self._worker.ask(wait, timeout, lambda _: progress(self.statuses(policy)))
        return [status.to_json() for status in statuses]

    def tend(self) -> None:
        try:
            self._worker.listen()
        except PrefetchError:
            self._worker.close()
            self._worker = OwnWorker(self._setup)
        self._tell_of_outages()

    def _tell_of_outages(self) -> None:
        """A job that reads through a mount just waits meanwhile."""
        if (now := time.monotonic()) > self._outage_due:
            self._outage_due = now + _OUTAGE_REST_SECONDS  # also if a mount hangs
            told = {self.query("outage", _whole(path), 1) for path in self._fetched_before}
            for outage in filter(None, told):
                self._warn(outage)
            if not any(told):
                self._outage_due = now + _OUTAGE_SECONDS if "" in told else inf

    def start_counting(self, path: str, seconds_left: float | None) -> None:
        self._fetched_before[path] = None
        with contextlib.suppress(PrefetchError):
            timeout = min(REPORT_SECONDS, seconds_left or REPORT_SECONDS)
            self._fetched_before[path] = self.query("fetched", _whole(path), timeout)

    def account(self, subject: Policy, lacked_bytes: int | None) -> Account:
        """`lacked_bytes` is what the warm found absent."""
        before, after, unselected = self._fetched_before.get(subject.path), None, []
        if before is not None:
            with contextlib.suppress(PrefetchError, OSError):
                after = self.query("fetched", subject, REPORT_SECONDS)
                unselected = self.query("unselected", subject, REPORT_SECONDS, self._since)
        if before is None or after is None or after < before:  # which is of a new mounting
            return Account(lacked_bytes, None, unselected)
        own = None if lacked_bytes is None else min(lacked_bytes, after - before)
        return Account(own, after - before, unselected)

    def close(self) -> None:
        self._worker.close()


def _whole(path: str) -> Policy:
    return Policy(path, path, Selection())
