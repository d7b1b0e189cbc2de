"""What a worker and its parent say to each other. Both ends are ours, so frames are pickles."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ..core.requests import Answer, Count, Forget, Key, Log, Setup, Wait
from ..errors import PrefetchError
from ..model import Policy, TableStatus


class Query(NamedTuple):
    """Answered by the function of this name in `queries.py`, or in `bucket/main.py`."""

    id: int
    name: str
    subject: Policy
    details: tuple[object, ...] = ()  # its further arguments


class Opened(NamedTuple):
    """What a job is to open."""

    path: str
    directory: str | None  # whose lock keeps that path and its blocks
    warnings: tuple[str, ...] = ()
    most_bytes: int = 0  # what all of its columns come to, if that is known already


class Update(NamedTuple):
    """Sent at least once a second, so that silence means trouble."""

    statuses: Mapping[Key, TableStatus | None]  # those that changed; None if gone
    counts: tuple[Count, ...] = ()
    mounts: Mapping[str, Mapping[str, int]] = {}  # the built-in ones' counters, by mount point


class Outage(NamedTuple):
    """Of a store that the worker itself reads."""

    text: str
    is_over: bool


class Crash(NamedTuple):
    traceback: str


Request = Setup | Wait | Forget | Query
Report = Answer | Update | Log | Outage | Crash


def answered(query: Query, work: Callable[..., object]) -> list[Answer | Crash]:
    """What to send once `work` has been given the query's details."""
    try:
        return [Answer(query.id, work(*query.details))]
    except PrefetchError as error:
        return [Answer(query.id, error=error)]
    except Exception as error:
        bug = PrefetchError(f"a bug in prefetchd: {error!r}")
        return [Crash(traceback.format_exc()), Answer(query.id, error=bug)]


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
