"""Has a worker of its own answer one request, for plain synchronous callers."""

import time
from collections.abc import Callable
from typing import Any

from ..core.requests import Answer, Setup, Wait
from ..errors import PrefetchError, StalledError, TimedOutError
from ..model import TableStatus
from ..settings.units import format_duration
from .messages import Crash, Frames, Query, Update, frame
from .process import WorkerProcess

Progress = Callable[[list[TableStatus]], None]


def ask_worker(
    setup: Setup,
    request: Wait | Query,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Any:
    """The answer's value. Raises its error."""
    worker = WorkerProcess.obtain()
    try:
        worker.socket.sendall(frame(setup) + frame(request))
        return _await_answer(worker, setup, timeout, progress)
    except (ConnectionError, EOFError):
        raise worker.death() from None
    finally:
        worker.end()
        worker.is_gone(within=0.2)


def _await_answer(
    worker: WorkerProcess, setup: Setup, timeout: float | None, progress: Progress | None
) -> Any:
    started, frames = time.monotonic(), Frames()
    silence = setup.limits.stall_after + 10
    statuses: dict[object, TableStatus] = {}
    while True:
        left = silence if timeout is None else started + timeout - time.monotonic()
        if timeout is not None and left <= 0:
            cause = "".join(f"; {status.error}" for status in statuses.values() if status.error)
            raise TimedOutError(f"not done after {format_duration(timeout)}{cause}")
        worker.socket.settimeout(min(left, silence))
        try:
            data = worker.socket.recv(1 << 20)
        except TimeoutError:
            if left >= silence:
                raise StalledError("the worker has stopped answering; is the mount hung?") from None
            continue
        if not data:
            raise EOFError
        for message in frames.feed(data):
            if isinstance(message, Update) and message.statuses:
                changed = statuses | dict(message.statuses.items())
                statuses = {key: status for key, status in changed.items() if status}
                if progress:
                    progress(list(statuses.values()))
            elif isinstance(message, Crash):
                raise PrefetchError(f"this is a bug in prefetchd:\n{message.traceback}")
            elif isinstance(message, Answer):
                if message.error:
                    raise message.error
                return message.value
