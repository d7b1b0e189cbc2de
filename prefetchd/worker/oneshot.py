"""A worker of one's own, for plain synchronous callers."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ..core.requests import Answer, Forget, Setup, Wait
from ..errors import PrefetchError, StalledError, TimedOutError
from ..model import Limits, TableStatus
from ..settings.units import format_duration
from ..system.launch import Variables
from .messages import Crash, Frames, Outage, Query, Request, Update, frame
from .process import WorkerProcess

Progress = Callable[[list[TableStatus]], None]
_FOR_A_BUCKET = "prefetchd.worker.bucket.main"


def ask_worker(
    setup: Setup,
    request: Wait | Query,
    timeout: float | None = None,
    progress: Progress | None = None,
    variables: Variables | None = None,
    warn: Callable[[str], None] | None = None,
) -> Any:
    with contextlib.closing(OwnWorker(setup, variables, warn)) as worker:
        return worker.ask(request, timeout, progress)


class OwnWorker:
    """It reports once a second, so a caller that keeps it must `listen` now and then."""

    def __init__(
        self,
        setup: Setup | None,
        variables: Variables | None = None,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        """Without a `setup`, it is a worker for a bucket. `warn` is told of a store's outages."""
        self._process = (
            WorkerProcess.obtain(variables or {})
            if setup
            else WorkerProcess(_FOR_A_BUCKET, variables)
        )
        self._warn, self._outage = warn, ""
        self._frames = Frames()
        self._silence = (setup.limits if setup else Limits()).stall_after + 10
        self._statuses: dict[object, TableStatus] = {}
        self.read_bytes = Counter[str]()  # by policy
        if setup:
            self.send(setup)

    def close(self, patience: float = 0.2) -> None:
        self._process.end()
        self._process.is_gone(within=patience)

    @property
    def statuses(self) -> list[TableStatus]:
        return list(self._statuses.values())

    def send(self, request: Request) -> None:
        with contextlib.suppress(ConnectionError):  # the next read tells why
            self._process.socket.settimeout(self._silence)
            self._process.socket.sendall(frame(request))

    def ask(
        self, request: Wait | Query, timeout: float | None = None, progress: Progress | None = None
    ) -> Any:
        """The answer's value. Raises its error."""
        self.send(request)
        started = time.monotonic()
        while True:
            left = self._silence if timeout is None else started + timeout - time.monotonic()
            if timeout is not None and left <= 0:
                cause = "".join(f"; {status.error}" for status in self.statuses if status.error)
                cause += f"; {self._outage}" * bool(self._outage)
                raise TimedOutError(f"not done after {format_duration(timeout)}{cause}")
            try:
                answers = [a for a in self._receive(min(left, self._silence)) if a.id == request.id]
            except TimeoutError:
                if left >= self._silence:
                    raise StalledError(
                        "the worker has stopped answering; is the mount hung?"
                    ) from None
                continue
            if progress:
                progress(self.statuses)
            for answer in answers:
                self.send(Forget(request.id))
                if answer.error:
                    raise answer.error
                return answer.value

    def listen(self) -> None:
        """Takes in what it has reported, without waiting. Raises if it has died."""
        with contextlib.suppress(BlockingIOError):
            while True:
                list(self._receive(0))

    def _receive(self, seconds: float) -> Iterator[Answer]:
        self._process.socket.settimeout(seconds)
        try:
            data = self._process.socket.recv(1 << 20)
        except ConnectionError:
            data = b""
        if not data:
            raise self._process.death()
        for message in self._frames.feed(data):
            if isinstance(message, Update):
                changed = self._statuses | dict(message.statuses.items())
                self._statuses = {key: status for key, status in changed.items() if status}
                for count in (own for own in message.counts if own.what == "read"):
                    self.read_bytes[count.key.name] += int(count.amount)
            elif isinstance(message, Outage):
                self._outage = message.text * (not message.is_over)
                if self._warn:
                    self._warn(message.text)
            elif isinstance(message, Crash):
                raise PrefetchError(f"this is a bug in prefetchd:\n{message.traceback}")
            elif isinstance(message, Answer):
                yield message
