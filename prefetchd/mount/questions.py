"""Questions to the origin about names: one for all who want it, and not waited for if it hangs."""

import errno
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from ..errors import os_error

log = logging.getLogger(__name__)
T = TypeVar("T")
PATIENCE_SECONDS = 1.0
ANSWERS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)  # not faults
_HURRY_SECONDS = 0.01  # in place of that patience, once the origin has shown that it is hung
_THREADS = 32


@dataclass(slots=True)
class _Question:
    asked_at: float
    done: trio.Event = field(default_factory=trio.Event)
    error: int = 0


class Questions:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._limiter = trio.CapacityLimiter(_THREADS)
        self._open: dict[Hashable, _Question] = {}  # oldest first
        self._answered_at = 0.0
        self.stale_answers = 0

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(
            function, *arguments, limiter=self._limiter, abandon_on_cancel=True
        )

    async def put(self, about: Hashable, ask: Callable[[], Awaitable[None]], known: bool) -> None:
        """Runs `ask`, once for all who want it. If an answer is `known`, waits only so long."""
        patience = self._patience()
        question = self._open.get(about)
        if question is None and (patience or not known):
            question = self._open[about] = _Question(trio.current_time())
            self._nursery.start_soon(self._ask, about, question, ask)
        if question is not None:
            with trio.move_on_at(question.asked_at + patience if known else float("inf")):
                await question.done.wait()
            if question.error and (not known or question.error in ANSWERS):
                raise os_error(question.error)
        self.stale_answers += question is None or not question.done.is_set() or bool(question.error)

    def _patience(self) -> float:
        oldest = next(iter(self._open.values()), None)
        long_ago = trio.current_time() - PATIENCE_SECONDS
        if oldest is None or oldest.asked_at > long_ago or self._answered_at > long_ago:
            return PATIENCE_SECONDS
        return _HURRY_SECONDS if self._limiter.available_tokens else 0

    async def _ask(
        self, about: Hashable, question: _Question, ask: Callable[[], Awaitable[None]]
    ) -> None:
        try:
            await ask()
        except OSError as error:
            question.error = error.errno or errno.EIO
        except Exception as error:  # such as no memory for a thread: it must not end the mount
            log.error("cannot ask the origin: %r", error)
            question.error = errno.EIO
        del self._open[about]
        # The kernel may answer for the origin from its own cache, so a quick answer counts for
        # nothing while an older question is open.
        if not self._open or next(iter(self._open.values())).asked_at > question.asked_at:
            self._answered_at = trio.current_time()
        question.done.set()
