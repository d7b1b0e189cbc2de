"""When blocks were last used. A read must not wait for a write, so uses are saved later."""

import contextlib
import os
import threading
import time

from .layout import RECORD, data_path
from .record import ABSENT, reading

_MOST_UNSAVED = 1 << 17  # blocks; beyond that a use is forgotten, until the next save


class Uses:
    """Thread-safe."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._unsaved: dict[bytes, dict[int, int]] = {}
        self._count = 0

    def note(self, key: bytes, number: int) -> None:
        with self._lock:
            if self._count < _MOST_UNSAVED:
                own = self._unsaved.setdefault(key, {})
                self._count += number not in own
                own[number] = time.time_ns()

    def latest(self, key: bytes, number: int, saved_ns: int) -> int:
        own = self._unsaved.get(key)
        return max(saved_ns, own.get(number, 0)) if own else saved_ns

    def save(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for key in list(self._unsaved):
            if time.monotonic() > deadline:
                return
            with self._lock:
                own = self._unsaved.pop(key, {})
                self._count -= len(own)
            path = data_path(self._directory, key) + RECORD
            with contextlib.suppress(OSError), reading(path, key, os.O_RDWR) as record:
                if record:
                    for number, mark, used_ns in record.slots(sorted(own)):
                        if mark != ABSENT and used_ns < own[number]:
                            record.use(number, own[number])
                    os.utime(record.fd)  # the only trace of a use of a block that is dated ahead
