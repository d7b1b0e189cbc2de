"""A worker's main thread. It alone runs the core, and it never touches a mount."""

import queue
import random
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from math import inf
from typing import NoReturn

from ..core.events import Event, Silent
from ..core.machine import Core
from ..core.requests import Answer, Count, Key, Log, Setup
from ..core.status import stall
from ..errors import StalledError
from ..io.pool import Call
from ..model import Limits, TableStatus
from ..settings.urls import is_url
from .counters import MountCounters
from .dispatcher import Dispatcher
from .messages import Crash, Query, Report, Update, answered

_HEARTBEAT_SECONDS = 1.0
_REPORT_SECONDS = 0.1


class Loop:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send
        self.inbox: queue.SimpleQueue[Event | Query | Answer | Crash] = queue.SimpleQueue()
        self._core, self._dispatcher = Core(random.Random()), Dispatcher(self.inbox.put)
        self._limits = Limits()
        self._queries: dict[int, Query] = {}  # by call; negative, unlike the core's
        self._silent = Silent(frozenset(), frozenset())
        self._statuses: dict[Key, TableStatus] = {}
        self._counts: list[Count] = []
        self._sums: Counter[Count] = Counter()  # of bytes, each with an amount of 0
        self._revision = -1
        self._counters: MountCounters | None = None
        self._beat_at, self._reported_at = 0.0, -inf

    def receive(self, message: Event | Query) -> None:
        self.inbox.put(message)

    def run(self) -> NoReturn:
        while True:
            unreported = self._revision != self._core.revision
            report_at = self._reported_at + _REPORT_SECONDS if unreported else inf
            self._step(self._receive(min(self._core.due, self._beat_at, report_at)))

    def _receive(self, deadline: float) -> list[Event]:
        events: list[Event] = []
        try:
            message = self.inbox.get(timeout=max(deadline - time.monotonic(), 0))
            while True:
                if isinstance(message, Query):
                    self._start_query(message)
                elif isinstance(message, Answer | Crash):
                    self._send(message)
                    if isinstance(message, Answer):
                        self._queries.pop(-1 - message.id, None)
                else:
                    events.append(message)
                if isinstance(message, Setup):
                    self._limits = message.limits
                    self._dispatcher.configure(message)
                    if message.reports_mounts:
                        self._counters = self._counters or MountCounters(self._dispatcher.mounts)
                message = self.inbox.get_nowait()
        except queue.Empty:
            return events

    def _step(self, events: list[Event]) -> None:
        now, answers = time.monotonic(), []
        if beats := now >= self._beat_at:
            self._beat_at = now + min(_HEARTBEAT_SECONDS, max(self._limits.stall_after / 4, 0.05))
        if beats or self._silent.calls:
            events += self._listen_for_silence(now)
        # Mounts first: a remount voids what the other events say, and any answer.
        for command in self._core.handle([*self._dispatcher.mount_events(), *events], now):
            if isinstance(command, Answer | Log):
                answers.append(command)  # these follow the statuses that they speak of
            elif not isinstance(command, Count):
                self._dispatcher.carry_out(command)
            elif command.what == "commit_to_warm":
                self._counts.append(command)
            else:
                self._sums[command._replace(amount=0)] += int(command.amount)
        due = self._revision != self._core.revision and now >= self._reported_at + _REPORT_SECONDS
        if beats or due or answers:
            self._report(now)
        for answer in answers:
            self._send(answer)

    def _listen_for_silence(self, now: float) -> list[Event]:
        before, limit = self._silent, self._limits.stall_after
        self._silent = self._dispatcher.silent(now, limit)
        for call in self._silent.calls & self._queries.keys():
            if not is_url(path := self._queries[call].subject.path):  # which has its own limits
                self._send(Answer(self._queries.pop(call).id, error=stall(path, limit)))
        return [self._silent] if self._silent != before else []

    def _report(self, now: float) -> None:
        changed: dict[Key, TableStatus | None] = {}
        counts = [*self._counts, *(c._replace(amount=size) for c, size in self._sums.items())]
        moving = any(status.bytes_per_second for status in self._statuses.values())
        if self._revision != self._core.revision or moving:
            self._revision, self._reported_at = self._core.revision, now
            before, self._statuses = self._statuses, self._core.statuses()
            changed = dict.fromkeys(before.keys() - self._statuses.keys())
            for key, status in self._statuses.items():
                if (last := before.get(key)) != status:
                    changed[key] = status
                    if status.state == "stalled" and not (last and last.state == "stalled"):
                        counts.append(Count(key, "error", 1, StalledError.kind))
            self._dispatcher.renew_hints()
        self._counts, self._sums = [], Counter()
        self._send(Update(changed, tuple(counts), self._counters.latest if self._counters else {}))

    def _start_query(self, query: Query) -> None:
        def answer() -> None:
            from . import queries

            ask, mounts = getattr(queries, query.name), self._dispatcher.mounts
            for message in answered(query, partial(ask, mounts, query.subject, call)):
                self.inbox.put(message)

        call = Call(-1 - query.id)
        self._queries[call.id] = query
        self._dispatcher.planners.submit(call, answer)
