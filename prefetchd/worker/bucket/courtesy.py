"""Lets a job's first reads go ahead of the fill, so that its first batch comes soon.

Each of those reads waits for a whole block. Held back for longer, the fill would leave most of a
fast link idle for all of the first epoch.
"""

import contextlib
import threading
import time

from ...system import attributes

_FETCHES_MEANWHILE = 2
_SECONDS = 1.0
_LOOK_SECONDS = 0.03


class Courtesy:
    def __init__(self, mount_point: str | None) -> None:
        self._until = 0.0
        self._is_over = threading.Event()
        if mount_point:  # in a thread of its own, since the mount may be stopped
            threading.Thread(target=self._watch, args=(mount_point,), daemon=True).start()

    def _watch(self, point: str) -> None:
        with contextlib.suppress(OSError):
            while not attributes.stats(point)["misses"]:
                if self._is_over.wait(_LOOK_SECONDS):
                    return
            self._until = time.monotonic() + _SECONDS

    def give_way(self, fetcher: int) -> None:
        """Called by each of the numbered fetchers before each request."""
        if fetcher >= _FETCHES_MEANWHILE:
            self._is_over.wait(max(self._until - time.monotonic(), 0))

    def end(self) -> None:
        self._is_over.set()
