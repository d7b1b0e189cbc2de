"""One limit on a mount's reads, for all threads and all prefetchd processes on a node.

A shared slot is a name in the abstract socket namespace. Unlike a lock file it needs no directory
that every user may write to, leaves nothing behind, and is freed with its process. But any user
can take such a name, so the first slot of a daemon's or a job's worker is a private one.
"""

import errno
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from .pool import Call, alive

_RETRY_SECONDS = 0.003
_TURN_SECONDS = 0.25


class _PerThread(threading.local):
    slots: "Slots | None" = None
    name: socket.socket | None = None  # None for the private slot
    since = 0.0


_held = _PerThread()


class Slots:
    def __init__(self, device: str, count: int, private: bool) -> None:
        self._device, self.count = device, count
        self._private_is_free = private
        self._taken = 0
        self._line: deque[object] = deque()
        self._freed = threading.Condition(threading.Lock())

    @contextmanager
    def taken(self, call: Call) -> Iterator[None]:
        """A thread that has a slot already, of whichever mount, takes no other."""
        if _held.slots is not None:
            yield
            return
        self.take(call)
        try:
            yield
        finally:
            if _held.slots is not None:
                self.free()

    def take(self, call: Call) -> None:
        with self._freed:
            self._line.append(ticket := object())
            try:
                while not (self._line[0] is ticket and self._try()):
                    polls = self._line[0] is ticket and self._taken < self.count
                    if self._freed.wait(_RETRY_SECONDS if polls else _TURN_SECONDS):
                        alive()  # as long as those ahead are
                    if call.cancelled:
                        call.go_on()
            finally:
                self._line.remove(ticket)
                self._freed.notify_all()
        _held.slots, _held.since = self, time.monotonic()
        alive()

    def free(self) -> None:
        with self._freed:
            if _held.name is None:
                self._private_is_free = True
            else:
                _held.name.close()
            _held.slots = _held.name = None
            self._taken -= 1
            self._freed.notify_all()

    def _try(self) -> bool:
        if self._taken >= self.count:
            return False
        if self._private_is_free:
            self._private_is_free = False
        elif (name := self._bind()) is None:
            return False
        else:
            _held.name = name
        self._taken += 1
        return True

    def _bind(self) -> socket.socket | None:
        try:
            holder = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        except OSError:  # out of descriptors for now
            return None
        for step in range(self.count):
            try:
                holder.bind(f"\0prefetchd/{self._device}/{(self._taken + step) % self.count}")
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                # A sandbox forbids such names; the limit then holds within this process only.
            return holder
        holder.close()
        return None


@contextmanager
def without_slot(call: Call) -> Iterator[None]:
    """For a wait that is none of the mount's doing."""
    if slots := _held.slots:
        slots.free()
    yield
    if slots:
        slots.take(call)


def give_way(call: Call) -> None:
    """Lets others have this thread's slot, if it has had it for long."""
    if time.monotonic() > _held.since + _TURN_SECONDS:
        with without_slot(call):
            time.sleep(1.5 * _RETRY_SECONDS)
