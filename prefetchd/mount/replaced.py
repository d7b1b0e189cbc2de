"""Notices that a file which a daemon has checked has become another, whose blocks are not cached.

In a directory a new mode or owner is enough for that, since it changes the ctime.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

import trio

from ..cache.layout import key_of
from .origin import Origin, Path

_LOOK_SECONDS = 2.0
_REST_FACTOR = 300
_UNKEPT_SECONDS = 7200.0  # longer than a daemon leaves a table unchecked by default


class ReplacedFiles:
    def __init__(self, origin: Origin, block_size: int, is_kept: Callable[[bytes], bool]) -> None:
        self._origin, self._block_size, self._is_kept = origin, block_size, is_kept
        self._checked: dict[Path, tuple[bytes, float]] = {}  # each file's key then, and when
        self._wanted = trio.Event()
        self._count = 0

    def count(self) -> int:
        """The origin is looked at only while somebody keeps asking for this."""
        self._wanted.set()
        return self._count

    def note_check(self, path: Path, key: bytes) -> None:
        self._checked[path] = key, time.monotonic()

    def note_key(self, path: Path, key: bytes) -> None:
        """Of the file that has that name now."""
        if self._checked.get(path, (key,))[0] != key:
            del self._checked[path]
            self._count += 1

    async def watch(self) -> NoReturn:
        """A bucket is not asked, since each request has a price, and its objects have no modes."""
        while True:
            await self._wanted.wait()
            self._wanted, long_ago = trio.Event(), time.monotonic() - _UNKEPT_SECONDS
            started = time.thread_time()
            self._checked = before = {
                path: (key, at)
                for path, (key, at) in self._checked.items()
                if at > long_ago or self._is_kept(key)
            }
            seconds = time.thread_time() - started
            if before and not self._origin.is_bucket:
                with contextlib.suppress(RuntimeError, MemoryError):  # no thread to be had just now
                    seconds += await trio.to_thread.run_sync(
                        self._look, dict(before), abandon_on_cancel=True
                    )
            await trio.sleep(max(_LOOK_SECONDS, _REST_FACTOR * seconds))

    def _look(self, checked: dict[Path, tuple[bytes, float]]) -> float:
        """In a thread. Returns the CPU time that it took."""
        origin, started = self._origin, time.thread_time()
        for path, known in checked.items():
            with contextlib.suppress(OSError):  # one that was removed may yet be put back
                key = key_of(origin.identity(path, origin.look(path, None), self._block_size))
                if key != known[0]:
                    trio.from_thread.run_sync(self.note_key, path, key)
        return time.thread_time() - started
