"""What a job asks for, and what each of those who may warm its table must do."""

import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..core.requests import Settled
from ..model import Limits, Policy, Selection
from ..settings.urls import as_written
from ..system.launch import Variables
from ..worker.messages import Opened
from .report import Account

Json = dict[str, Any]
Progress = Callable[[list[Json]], None]
Warn = Callable[[str], None]
REPORT_SECONDS = 5.0  # for each question that is asked only for the last line


@dataclass(frozen=True, slots=True)
class Ask:
    table: str
    choice: Mapping[str, Any]  # the selection options that were given
    wait: bool | None  # None: only where the job could not profit from a warm beside it
    timeout: float | None  # for all that comes before the job starts
    socket_path: str | None
    cache_dir: str | None
    cache_size: int | None
    variables: Variables = field(default_factory=dict)  # that its storage options come to
    # For the job's own mount, which ends when the first of these is closed in every process.
    lifeline: tuple[socket.socket, socket.socket] | None = None
    limits: Limits = field(default_factory=Limits)
    index: int = 0  # among the job's tables
    # Given the version and branch that were found, it says which the job is to have.
    agree: Callable[[int, str | None], tuple[int, str | None]] | None = None
    began: float = field(default_factory=time.monotonic)

    def variable(self, what: str) -> str:
        return f"PREFETCHD_{what}" + f"_{self.index + 1}" * bool(self.index)

    def policy(self, path: str, selection: Selection) -> Policy:
        """A job may name one table twice."""
        return Policy(f"{self.index}:{path}", path, selection, -self.index, literal=True)

    def seconds_left(self) -> float | None:
        timeout = self.timeout
        return None if timeout is None else max(self.began + timeout - time.monotonic(), 0)


class Warmer(Protocol):
    subject: Policy  # at the settled version
    settled: Settled
    waited: list[Json]  # the statuses that were waited for

    @property
    def is_warming(self) -> bool: ...

    def open(self, progress: Progress) -> Opened:
        """It holds the lock of what it returns until `close`."""

    def wait(self, progress: Progress) -> None:
        """As long as was asked, unless `open` had to."""

    def tables(self) -> list[Json]: ...

    def tend(self) -> None: ...

    def account(self) -> Account: ...

    def close(self) -> None: ...


def pinned(selection: Selection, settled: Settled) -> Selection:
    return replace(selection, version=settled.version, tag=None, branch=settled.branch)


def unviewed(path: str, settled: Settled) -> Opened:
    return Opened(as_written(f"{path}/tree/{settled.branch}" if settled.branch else path), None)
