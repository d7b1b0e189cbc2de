"""What a worker and its parent say to each other. Both ends are ours, so frames are pickles."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..core.requests import Answer, Count, Forget, Key, Log, Setup, Wait
from ..model import Policy, TableStatus


class Query(NamedTuple):
    """Answered by the function of this name in `queries.py`."""

    id: int
    name: Literal["plan", "check", "doctor", "latest", "settle", "traffic", "unselected"]
    subject: Policy
    details: tuple[object, ...] = ()  # its further arguments


class Update(NamedTuple):
    """Sent at least once a second, so that silence means trouble."""

    statuses: Mapping[Key, TableStatus | None]  # those that changed; None if gone
    counts: tuple[Count, ...] = ()


class Crash(NamedTuple):
    traceback: str


Request = Setup | Wait | Forget | Query
Report = Answer | Update | Log | Crash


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
