"""The thread that looks for new commits and new tables, and its understudies."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from ..errors import PrefetchError
from ..io.mounts import Mounts
from ..io.pool import Lane
from ..io.reader import Reader
from ..model import Policy
from ..watch.discovery import discover, is_glob

_STUCK_SECONDS = 2.0
_MOST_STUCK = 8
_DISCOVERY_SHARE = 1 / 1000  # of a core
_LONGEST_DISCOVERY_PAUSE = 30.0


class Pollable(Protocol):
    def poll(self) -> None: ...


class Poller:
    """One thread polls everything, which is what makes a hundred idle tables cheap."""

    def __init__(self) -> None:
        self.items: Sequence[Pollable] = ()
        self.interval = 1.0
        self._poked = threading.Event()
        self._busy: dict[Pollable, float] = {}
        self._current: Pollable | None = None
        self._finished_at = time.monotonic()
        self._start()

    def poke(self) -> None:
        self._poked.set()

    def unstick(self, now: float) -> None:
        """If one table hangs its poll, leaves that thread to it and polls the rest in a new one."""
        since = self._busy.get(self._current, now) if self._current else now
        if now - since > _STUCK_SECONDS and len(self._busy) < _MOST_STUCK:
            self._start()

    def silent_seconds(self, item: Pollable, now: float) -> float:
        if not self._busy:
            return 0.0
        oldest = min(list(self._busy.values()), default=now)
        # When no poll at all comes back, the tables that were not reached are hung too.
        unreached = max(oldest, self._finished_at + self.interval + _STUCK_SECONDS)
        return now - self._busy.get(item, unreached)

    def _start(self) -> None:
        self._current = None
        self._thread = threading.Thread(target=self._run, name="poller", daemon=True)
        self._poked.set()
        self._thread.start()

    def _run(self) -> None:
        started = time.monotonic()
        while True:
            self._poked.wait(max(started + self.interval - time.monotonic(), self.interval / 4))
            self._poked.clear()
            started = time.monotonic()
            for item in self.items:
                if item not in self._busy:
                    self._current, self._busy[item] = item, time.monotonic()
                    item.poll()
                    del self._busy[item]
                    self._finished_at = time.monotonic()
                    if self._thread is not threading.current_thread():
                        return


class Finder:
    """The tables of one policy."""

    def __init__(self, policy: Policy, mounts: Mounts, notify: Callable[[None], None]) -> None:
        self.policy = policy
        self.is_glob = is_glob(policy)
        self.tables: list[str] = [] if self.is_glob else [policy.path]
        self.error: PrefetchError | None = None
        self.asked, self.answered = 1, 0 if self.is_glob else 1
        self._reader = Reader(mounts, policy.path, Lane())
        self._notify = notify
        self._due_at = 0.0

    def ask(self) -> int:
        self.asked += self.is_glob
        return self.asked

    def poll(self) -> None:
        asked = self.asked
        if not self.is_glob or (asked == self.answered and time.monotonic() < self._due_at):
            return
        before, started = (self.tables, self.error, self.answered), time.thread_time()
        try:
            self.tables, self.error = discover(self._reader, self.policy, set(self.tables)), None
        except PrefetchError as error:
            self.error = error
        pause = (time.thread_time() - started) / _DISCOVERY_SHARE
        self._due_at = time.monotonic() + min(pause, _LONGEST_DISCOVERY_PAUSE) - 0.5
        self.answered = asked
        if before != (self.tables, self.error, self.answered):
            self._notify(None)
