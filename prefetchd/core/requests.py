"""What the daemon and the commands ask of the core, and what it tells them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ..errors import PrefetchError
from ..model import Limits, Policy


class Pin(NamedTuple):
    version: int
    branch: str | None = None


class Key(NamedTuple):
    """Names a demand: what a policy follows in one table, a pinned version, or staged files."""

    name: str
    path: str
    pin: Pin | None = None
    staged: bool = False  # the table's files that no manifest lists yet

    def __str__(self) -> str:
        pinned = f" pin={self.pin.version}" if self.pin else ""
        return f"table={self.name} path={self.path}{pinned}{' staged' * self.staged}"


class Setup(NamedTuple):
    """All that a worker is to do. Each replaces the last."""

    limits: Limits  # of the worker's own mount
    mounts: Mapping[str, Limits]  # of every configured mount, by path
    policies: tuple[Policy, ...] = ()
    holds: tuple[Key, ...] = ()
    mode: Literal["follow", "warm", "verify"] = "warm"
    poll: float = 1.0
    jitter: float = 0.0
    paused: bool = False
    job_order: tuple[Key, ...] = ()  # the versions that jobs hold or wait for, oldest first
    reports_mounts: bool = False  # whether their own counters are wanted


class Wait(NamedTuple):
    """Answered with a status for each table, once all are warm. Stays until `Forget`."""

    id: int
    name: str
    path: str | None = None  # one of a glob's tables; None for all
    version: int | None = None
    held: bool = False  # a hold will follow, so the version ranks as one


class Settled(NamedTuple):
    """The version that a job is to open."""

    version: int
    branch: str | None
    columns: tuple[str, ...]  # what its selection comes to
    not_yet: str | None = None  # why it cannot be opened, if the mount does not show it yet
    tag: str | None = None  # the one that was asked for, if it names this version


class Forget(NamedTuple):
    id: int


class Answer(NamedTuple):
    id: int
    value: Any = None
    error: PrefetchError | None = None


class Count(NamedTuple):
    """Something to add to a table's metrics."""

    key: Key
    what: Literal["read", "refetched", "error", "commit_to_warm"]
    amount: float
    kind: str = ""


class Log(NamedTuple):
    level: Literal["info", "warning", "error"]
    message: str
