"""Keeps one mount's worker alive, and passes messages to and from it."""

import logging
from collections.abc import Callable, Mapping

import trio

from ..core.requests import Answer, Count, Forget, Key, Log, Setup, Wait
from ..errors import PrefetchError, StalledError
from ..model import TableStatus
from ..worker.messages import Crash, Frames, Query, Report, Request, Update, frame
from ..worker.process import WorkerProcess

log = logging.getLogger(__name__)

# A killed worker lingers for as long as a hung mount holds one of its threads.
_MOST_LINGERING = 2
_LONGEST_DELAY = 30.0
_GRACE_SECONDS = 10.0  # a heartbeat can be late while a huge manifest is decoded


class Supervisor:
    def __init__(
        self,
        label: str,
        on_status: Callable[[Key, TableStatus | None], None],
        on_count: Callable[[Count], None],
        on_answer: Callable[[Answer], None],
    ) -> None:
        self._label = label
        self._on_status, self._on_count, self._on_answer = on_status, on_count, on_answer
        self.statuses: dict[Key, TableStatus] = {}
        self.mounts: Mapping[str, Mapping[str, int]] = {}  # the built-in ones' counters
        self.trouble: PrefetchError | None = None  # why there is no worker just now
        self.waits: dict[int, Wait | Query] = {}
        self.setup: Setup | None = None
        self._outbox, self._unread = trio.open_memory_channel[Request](float("inf"))
        self._lingering: list[WorkerProcess] = []
        self._instance: object = None
        self._attempt = trio.CancelScope()
        self._lifetime = trio.CancelScope()

    def configure(self, setup: Setup, instance: object) -> None:
        """A new `instance` of the mount gets a new worker: the old one may be stuck in the old."""
        if self.setup is not None and instance != self._instance:
            log.info("%s was mounted or unmounted; checking its tables again", self._label)
            self.statuses, self._lingering = {}, []
            self._attempt.cancel()
        if setup != self.setup:
            self._outbox.send_nowait(setup)
        self.setup, self._instance = setup, instance

    def start_wait(self, wait: Wait | Query) -> None:
        self.waits[wait.id] = wait
        self._outbox.send_nowait(wait)

    def forget_wait(self, wait_id: int) -> None:
        if self.waits.pop(wait_id, None):
            self._outbox.send_nowait(Forget(wait_id))

    def stop(self) -> None:
        self._lifetime.cancel()

    async def run(self) -> None:
        delay = 0.1
        with self._lifetime:
            while True:
                self._attempt = trio.CancelScope()
                with self._attempt:
                    while len(self._lingering) >= _MOST_LINGERING:
                        await trio.sleep(0.5)
                        self._reap()
                    started = trio.current_time()
                    self.trouble = await self._serve()
                    log.error("%s: %s; starting another", self._label, self.trouble)
                    for key in self.statuses:
                        self._on_count(Count(key, "error", 1, self.trouble.kind))
                    lasted = trio.current_time() - started > 2 * _LONGEST_DELAY
                    delay = 0.1 if lasted else min(2 * delay, _LONGEST_DELAY)
                    await trio.sleep(delay)

    def _reap(self) -> None:
        self._lingering = [worker for worker in self._lingering if not worker.is_gone()]

    async def _serve(self) -> PrefetchError:
        """Runs one worker until it fails, and says how it did."""
        assert self.setup is not None
        try:
            worker = WorkerProcess()
        except OSError as error:
            return PrefetchError(f"cannot start a worker process: {error.strerror}")
        self._outbox, queued = trio.open_memory_channel[Request](float("inf"))
        self._outbox.send_nowait(self.setup)
        for wait in self.waits.values():
            self._outbox.send_nowait(wait)

        async def send() -> None:
            async for message in queued:
                try:
                    await stream.send_all(frame(message))
                except trio.BrokenResourceError:
                    return  # the receiving side says why

        stream = trio.SocketStream(trio.socket.from_stdlib_socket(worker.socket.dup()))
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send)
                stalled = await self._receive(stream)
                nursery.cancel_scope.cancel()
            return stalled or worker.death()
        finally:
            stream.socket.close()
            worker.end()
            self._lingering.append(worker)

    async def _receive(self, stream: trio.SocketStream) -> StalledError | None:
        frames, first = Frames(), True
        while True:
            assert self.setup is not None
            try:
                with trio.fail_after(self.setup.limits.stall_after + _GRACE_SECONDS):
                    data = await stream.receive_some(1 << 18)
            except trio.TooSlowError:
                return StalledError("the worker process has stopped answering")
            except trio.BrokenResourceError:
                return None
            if not data:
                return None
            self._reap()
            for message in frames.feed(data):
                if first:
                    first, self.statuses, self.trouble = False, {}, None
                self._handle(message)

    def _handle(self, message: Report) -> None:
        if isinstance(message, Answer):
            self._on_answer(message)
        elif isinstance(message, Log):
            getattr(log, message.level)("%s", message.message)
        elif isinstance(message, Crash):
            log.error("%s: a bug in prefetchd", self._label, extra={"trace": message.traceback})
        elif isinstance(message, Update):
            for key, status in message.statuses.items():
                if status is None:
                    self.statuses.pop(key, None)
                else:
                    self.statuses[key] = status
                self._on_status(key, status)
            for count in message.counts:
                self._on_count(count)
            self.mounts = message.mounts
