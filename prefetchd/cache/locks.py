"""Locks on bytes of a file. They belong to a descriptor, so threads exclude each other too."""

import fcntl
import os
import struct
import time
from collections.abc import Callable

SHARED, EXCLUSIVE, FREE = fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK
PATIENCE_SECONDS = 2.0  # a holder that does nothing for this long is taken to be suspended
_MOST_SECONDS = 30.0
_LONGEST_PAUSE = 0.025
_FLOCK = struct.Struct("hhqqi4x")


def take(fd: int, kind: int, start: int, count: int = 1) -> bool:
    """Never waits."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, count, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def of_other(fd: int, start: int, count: int = 1) -> tuple[int, int] | None:
    """The start and length of a lock that another descriptor has on any of these bytes."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(EXCLUSIVE, os.SEEK_SET, start, count, 0))
    kind, _, first, length, _ = _FLOCK.unpack(found)
    return None if kind == FREE else (first, length)


def start_of_other(fd: int, start: int, count: int = 1) -> int | None:
    found = of_other(fd, start, count)
    return found[0] if found else None


def is_held(fd: int, start: int, count: int = 1) -> bool:
    return start_of_other(fd, start, count) is not None


def wait(
    is_ready: Callable[[], bool], seconds: float, progress: Callable[[], object] = lambda: None
) -> bool:
    """False after `seconds`. Those start anew, up to a limit, whenever `progress` changes."""
    if is_ready():
        return True
    started = changed_at = time.monotonic()
    pause, seen = 0.0005, progress()
    while True:
        time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))
        if is_ready():
            return True
        now = time.monotonic()
        if seen != (seen := progress()):
            changed_at = now
        if now > changed_at + seconds or now > started + _MOST_SECONDS:
            return False
