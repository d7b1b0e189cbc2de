"""One rate and one concurrency for all that a job's worker fetches."""

import contextlib
import threading
import time

from ..model import Limits


class Throttle:
    def __init__(self, limits: Limits) -> None:
        self._rate, self._paid_at, self._lock = limits.rate, 0.0, threading.Lock()
        self.slot = (
            threading.Semaphore(n) if (n := limits.concurrency) else contextlib.nullcontext()
        )

    def pay(self, size: int) -> None:
        if self._rate:
            with self._lock:
                self._paid_at = until = max(self._paid_at, time.monotonic()) + size / self._rate
            time.sleep(max(until - time.monotonic(), 0))
