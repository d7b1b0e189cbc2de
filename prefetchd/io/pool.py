"""Bounded sets of threads for calls that may block, which notice when one does for too long."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf

_IDLE_SECONDS = 3.0
_STUCK_SECONDS = 2.0


class Cancelled(Exception):
    """The work is no longer wanted."""


class Call:
    """One piece of work that a mount may hold up. Several threads may share it."""

    def __init__(self, id_: int = 0, priority: int = 0) -> None:
        self.id, self.priority = id_, priority
        self.cancelled = False
        self._news = threading.Condition()

    def cancel(self) -> None:
        """Takes effect between system calls: one into a mount cannot be stopped."""
        self.cancelled = True
        self.wake()

    def go_on(self) -> None:
        """A sign of life, from a thread that works for this call."""
        alive()
        if self.cancelled:
            raise Cancelled

    def wait_for(self, condition: Callable[[], bool]) -> None:
        """Looks again at each `wake`. The time is not held against the mount."""
        _thread.pulse.beat = inf
        with self._news:
            self._news.wait_for(condition)
        alive()

    def wake(self) -> None:
        with self._news:
            self._news.notify_all()


class _Pulse:
    call: Call | None = None
    beat = inf  # when the thread last made progress


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.pulse = _Pulse()


_thread = _PerThread()


def alive() -> None:
    _thread.pulse.beat = time.monotonic()


@contextmanager
def working_for(call: Call) -> Iterator[None]:
    pulse = _thread.pulse
    pulse.call, pulse.beat = call, time.monotonic()
    try:
        yield
    finally:
        pulse.call, pulse.beat = None, inf


class Pool:
    """Threads start when there is work, and end when they have had none for a while."""

    def __init__(self, name: str, size: int, spare: int = 0) -> None:
        """Up to `spare` more threads stand in for those that hang."""
        self._name, self.size, self._spare = name, size, spare
        self._changed = threading.Condition(threading.Lock())
        self._queue: list[tuple[int, bool, int, Call, Callable[[], None]]] = []
        self._order = itertools.count()
        self._pulses: set[_Pulse] = set()
        self._threads = self._idle = self._stuck = 0

    def submit(self, call: Call, task: Callable[[], None], first: bool = False) -> None:
        """By priority. `first` goes ahead of its equals. The task must catch its own errors."""
        with self._changed:
            heapq.heappush(self._queue, (-call.priority, not first, next(self._order), call, task))
            self._changed.notify()
            self._staff()

    def silent(self, now: float, limit: float) -> set[Call]:
        """The calls with no sign of life for `limit` seconds, and those stuck behind them."""
        with self._changed:
            self._stuck = sum(now - pulse.beat > _STUCK_SECONDS for pulse in self._pulses)
            self._staff()
            hung = [pulse.call for pulse in self._pulses if now - pulse.beat > limit]
            if len(hung) >= self.size + self._spare:
                hung += [call for *_, call, _ in self._queue]
        return {call for call in hung if call}

    def _staff(self) -> None:
        room = self.size + min(self._stuck, self._spare) - self._threads
        for _ in range(min(len(self._queue) - self._idle, room)):
            self._threads += 1
            self._idle += 1
            threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        with self._changed:
            self._pulses.add(_thread.pulse)
            while self._changed.wait_for(lambda: self._queue, _IDLE_SECONDS):
                *_, call, task = heapq.heappop(self._queue)
                self._idle -= 1
                self._changed.release()
                try:
                    with working_for(call):
                        task()
                finally:
                    del call, task  # or an idle thread would keep a whole plan alive
                    self._changed.acquire()
                self._idle += 1
            self._pulses.remove(_thread.pulse)
            self._threads -= 1
            self._idle -= 1
