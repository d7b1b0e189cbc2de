"""The rate of one mount, and its pause. What waits here takes no read slot."""

from collections import deque
from typing import NamedTuple

from .commands import Fetch, Permit
from .context import Context

_CREDIT_SECONDS = 0.05  # makes up for waking late


class _Waiting(NamedTuple):
    call: int
    cost: int
    command: Fetch | Permit


class RateLimiter:
    """Bytes are paid for in advance, first come first served."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue: deque[_Waiting] = deque()
        self._paid_until = context.now

    @property
    def has_waiting_fetch(self) -> bool:
        return any(isinstance(waiting.command, Fetch) for waiting in self._queue)

    def request(self, call: int, cost: int, command: Fetch | Permit, rate: int | None) -> None:
        if cost or self._context.setup.paused:
            if not self._queue:  # or an idle hour would pay for a burst
                self._paid_until = max(self._paid_until, self._context.now - _CREDIT_SECONDS)
            self._queue.append(_Waiting(call, cost, command))
            self.release(rate)
        else:
            self._context.emit(command)

    def withdraw(self, call: int) -> bool:
        """Tells whether the call itself was still waiting, and so never began."""
        own = [waiting for waiting in self._queue if waiting.call == call]
        for waiting in own:
            self._queue.remove(waiting)
        return any(isinstance(waiting.command, Fetch) for waiting in own)

    def release(self, rate: int | None) -> None:
        context, queue = self._context, self._queue
        while queue and not context.setup.paused:
            if rate:
                paid_at = self._paid_until + queue[0].cost / rate
                if not context.reached(paid_at):
                    return
                self._paid_until = max(paid_at, context.now - _CREDIT_SECONDS)
            context.emit(queue.popleft().command)
