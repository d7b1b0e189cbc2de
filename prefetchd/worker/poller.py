"""The thread that polls for new commits, and those that take over when it hangs."""

import threading
import time
from collections.abc import Sequence

from .looking import TableMonitor

_STUCK_SECONDS = 2.0
_MOST_STUCK = 8


class Poller:
    """One thread polls everything, which is what makes a hundred idle tables cheap."""

    def __init__(self, interval: float) -> None:
        self.monitors: Sequence[TableMonitor] = ()
        self._interval = interval
        self._poked = threading.Event()
        self._busy: dict[TableMonitor, float] = {}
        self._current: TableMonitor | None = None
        self._finished_at = time.monotonic()
        self._start()

    def set_interval(self, interval: float) -> None:
        if interval != self._interval:
            self._interval = interval
            self._poked.set()

    def silent(self, now: float, limit: float) -> frozenset[str]:
        """The tables whose poll has hung for `limit` seconds. The rest get a new thread."""
        busy, current = self._busy.copy(), self._current
        if not busy:
            return frozenset()
        if current and now - busy.get(current, now) > _STUCK_SECONDS and len(busy) < _MOST_STUCK:
            self._start()
        # When no poll at all comes back, the tables that were not reached are hung too.
        unreached = max(min(busy.values()), self._finished_at + self._interval + _STUCK_SECONDS)
        return frozenset(
            own.path for own in self.monitors if now - busy.get(own, unreached) > limit
        )

    def _start(self) -> None:
        self._current = None
        self._thread = threading.Thread(target=self._run, name="poller", daemon=True)
        self._poked.set()
        self._thread.start()

    def _run(self) -> None:
        started = time.monotonic()
        while True:
            self._poked.wait(max(started + self._interval - time.monotonic(), self._interval / 4))
            self._poked.clear()
            started = time.monotonic()
            for monitor in self.monitors:
                if monitor not in self._busy:
                    self._current, self._busy[monitor] = monitor, time.monotonic()
                    monitor.poll()
                    del self._busy[monitor]
                    self._finished_at = time.monotonic()
                    if self._thread is not threading.current_thread():
                        return
