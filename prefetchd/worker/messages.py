"""What a worker and its parent say to each other. Both ends are ours, so frames are pickles."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..errors import PrefetchError
from ..model import Limits, Policy, TableStatus


class Pin(NamedTuple):
    version: int
    branch: str | None = None


class Key(NamedTuple):
    """One thing kept warm: what a policy follows in one table, or one pinned version of it."""

    name: str
    path: str
    pin: Pin | None = None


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


class Wait(NamedTuple):
    """Answered with a status for each table, once all are warm. Stays until `Forget`."""

    id: int
    name: str
    path: str | None = None  # one of a glob's tables; None for all
    version: int | None = None
    held: bool = False  # a hold will follow, so the version ranks as one


class Forget(NamedTuple):
    id: int


class Query(NamedTuple):
    """Answered by the function of this name in `queries.py`."""

    id: int
    name: Literal["plan", "check", "doctor"]
    subject: Policy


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


class Update(NamedTuple):
    """Sent at least once a second, so that silence means trouble."""

    statuses: Mapping[Key, TableStatus | None]  # those that changed; None if gone
    counts: tuple[Count, ...] = ()


class Crash(NamedTuple):
    traceback: str


Request = Setup | Wait | Forget | Query
Report = Answer | Update | Crash


def frame(message: Request | Report) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(8, "little") + data


class Frames:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 8 and len(buffer) >= (end := 8 + int.from_bytes(buffer[:8], "little")):
            message = pickle.loads(buffer[8:end])
            del buffer[:end]
            yield message
