"""Requests to the origin about names, and when a remembered answer may stand in for one.

A slow request says nothing of the origin, since a listing can be long. So beside each that is
overdue, the origin is pinged. It is down while a ping goes unanswered.
"""

import contextlib
import errno
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from math import inf
from typing import TypeVar

import trio

from ..errors import os_error
from .origin import Origin, Path

log = logging.getLogger(__name__)
T = TypeVar("T")
ANSWERS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)  # not faults
_OVERDUE_SECONDS = 0.25
_DOWN_SECONDS = 3.0
_PING_REST_SECONDS = 1.0
_HURRY_SECONDS = 0.01  # in place of any patience but STRICT's, while the origin is down
_THREADS = 32


class Patience(Enum):
    """How many seconds a request is waited for, before the remembered answer is given."""

    KNOWN_NAME = 1.0
    KNOWN_LISTING = 60.0  # a reader takes its version from it
    STRICT = inf


@dataclass(slots=True)
class _Request:
    sent_at: float = field(default_factory=trio.current_time)
    done: trio.Event = field(default_factory=trio.Event)
    error: int = 0


class MetadataRequests:
    def __init__(self, origin: Origin, nursery: trio.Nursery) -> None:
        self._origin, self._nursery = origin, nursery
        self._lookups, self._listings, self._pinging = (
            trio.CapacityLimiter(_THREADS) for _ in range(3)
        )
        self._open: dict[Hashable, _Request] = {}
        self._pings: dict[Path, _Request] = {}  # by directory, with those that rest
        self._answered_at = -inf
        self.stale_answers = 0

    async def look_up(self, function: Callable[..., T], *arguments: object) -> T:
        return await _in_thread(self._lookups, function, *arguments)

    async def list(self, function: Callable[..., T], *arguments: object) -> T:
        """With threads of its own, so that long listings hold up no lookup."""
        return await _in_thread(self._listings, function, *arguments)

    async def run(
        self,
        about: Hashable,
        directory: Path,
        ask: Callable[[], Awaitable[None]],
        patience: Patience,
    ) -> None:
        """Runs `ask`, once for all who want it. Returns early if the remembered answer must do."""
        # One that was sent before we came may have missed a commit.
        earlier = None if patience is Patience.KNOWN_NAME else self._open.get(about)
        if earlier and not await self._wait(earlier, directory, patience):
            self.stale_answers += 1
            return
        if (request := self._open.get(about)) is None:
            is_futile = not self._lookups.available_tokens and self._is_down(directory)
            if is_futile and patience is not Patience.STRICT:
                self.stale_answers += 1
                return
            request = self._open[about] = _Request()
            self._nursery.start_soon(self._send, about, request, ask)
        is_done = await self._wait(request, directory, patience)
        if request.error and (patience is Patience.STRICT or request.error in ANSWERS):
            raise os_error(request.error)
        self.stale_answers += not is_done or bool(request.error)

    async def _wait(self, request: _Request, directory: Path, patience: Patience) -> bool:
        if patience is Patience.STRICT:
            await request.done.wait()
        while not request.done.is_set():
            waited = trio.current_time() - request.sent_at
            if waited >= _OVERDUE_SECONDS:
                self._ping(directory)
            left = (_HURRY_SECONDS if self._is_down(directory) else patience.value) - waited
            if left <= 0:
                return False
            with trio.move_on_after(min(left, _OVERDUE_SECONDS)):
                await request.done.wait()
        return True

    async def _send(
        self, about: Hashable, request: _Request, ask: Callable[[], Awaitable[None]]
    ) -> None:
        try:
            await ask()
        except OSError as error:
            request.error = error.errno or errno.EIO
        except Exception as error:  # such as no memory for a thread: it must not end the mount
            log.error("cannot ask the origin: %r", error)
            request.error = errno.EIO
        del self._open[about]
        if self._origin.is_bucket:  # for a directory, the kernel may answer from its own cache
            self._answered_at = trio.current_time()
        request.done.set()

    def _is_down(self, directory: Path) -> bool:
        long_ago = trio.current_time() - _DOWN_SECONDS
        pings = filter(None, map(self._pings.get, ((), directory)))
        is_silent = any(ping.sent_at < long_ago and not ping.done.is_set() for ping in pings)
        return is_silent and self._answered_at < long_ago

    def _ping(self, directory: Path) -> None:
        """A filesystem can hang in one directory alone."""

        async def send(path: Path, ping: _Request) -> None:
            with contextlib.suppress(Exception):  # a refusal is a sign of life too
                await _in_thread(self._pinging, self._origin.ping, path)
            ping.done.set()
            await trio.sleep(_PING_REST_SECONDS)
            del self._pings[path]

        for path in {(), () if self._origin.is_bucket else directory} - self._pings.keys():
            self._pings[path] = _Request()
            self._nursery.start_soon(send, path, self._pings[path])


async def _in_thread(
    limiter: trio.CapacityLimiter, function: Callable[..., T], *arguments: object
) -> T:
    return await trio.to_thread.run_sync(
        function, *arguments, limiter=limiter, abandon_on_cancel=True
    )
