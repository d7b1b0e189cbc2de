"""Runs a planner's work on many files at once, in the pools of the mounts that hold them."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar

from .mounts import Mount
from .pool import Call, Cancelled

T = TypeVar("T")
_SLICE_SECONDS = 0.02  # how long a thread keeps its slot before other work gets a turn
# Threads only fight over the interpreter when each file takes less than this.
_QUICK_FILE_SECONDS = 0.0004


class Spread(Generic[T]):
    """The first error cancels the call."""

    def __init__(self, call: Call, work: Callable[[T], None]) -> None:
        self._call, self._work = call, work
        self._lock = threading.Lock()
        self._tasks = 0
        self._error: BaseException | None = None

    def run(self, items: Mapping[Mount, Sequence[T]]) -> None:
        """Returns only when no thread works on them any longer."""
        for mount, own in items.items():
            narrow = mount.entry.is_local
            self._start(mount, list(reversed(own)), 1 if narrow else mount.slots.count, narrow)
        self._call.wait_for(lambda: not self._tasks)
        if self._error is not None:
            raise self._error

    def _start(self, mount: Mount, left: list[T], width: int, narrow: bool) -> None:
        width = min(width, len(left))
        with self._lock:
            self._tasks += width
        for _ in range(width):
            mount.pool.submit(self._call, partial(self._slice, mount, left, narrow), first=True)

    def _slice(self, mount: Mount, left: list[T], narrow: bool) -> None:
        try:
            done = self._drain(mount, left) if left else 0
            widen = narrow and done * _QUICK_FILE_SECONDS < _SLICE_SECONDS
            self._start(mount, left, mount.slots.count if widen else 1, narrow and not widen)
        except BaseException as error:
            with self._lock:
                if self._error is None or isinstance(self._error, Cancelled):
                    self._error = error
            self._call.cancel()
        with self._lock:
            self._tasks -= 1
        if not self._tasks:
            self._call.wake()

    def _drain(self, mount: Mount, left: list[T]) -> int:
        with mount.slots.taken(self._call):
            until, done = time.monotonic() + _SLICE_SECONDS, 0
            while time.monotonic() < until:
                self._call.go_on()
                try:
                    item = left.pop()
                except IndexError:
                    break
                self._work(item)
                done += 1
            return done
