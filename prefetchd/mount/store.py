"""The blocks on disk, kept within a size by evicting the least recently used. Thread-safe."""

import contextlib
import errno
import logging
import os
import re
import threading
import time
from collections import OrderedDict

from . import blockfile

log = logging.getLogger(__name__)
_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+(\.new)?")
_PAGE = 4096
_THREAD_SECONDS = 0.0005


def _cost(file_size: int) -> int:
    return -(-file_size // _PAGE) * _PAGE


class Store:
    def __init__(self, directory: str, capacity: int) -> None:
        self._root = f"{directory}/blocks"
        self.capacity = capacity
        self.used = self.evictions = self.damaged = self.write_errors = 0
        self._costs: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._used_at: dict[str, int] = {}  # uses that the disk does not know of yet
        self._lock = threading.Lock()  # never held over a call to the disk
        self._can_skip_waiting = True
        self._read_seconds = 0.0
        self._complained_at = -3600.0
        self._load()

    def __contains__(self, name: str) -> bool:
        return name in self._costs

    def __len__(self) -> int:
        return len(self._costs)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def _load(self) -> None:
        found = []
        for directory, _, names in os.walk(self._root):
            for name in filter(_NAME.fullmatch, names):
                with contextlib.suppress(OSError):
                    if name.endswith(".new"):
                        os.unlink(f"{directory}/{name}")
                    else:
                        file = os.lstat(self._path(name))
                        found.append((file.st_atime_ns, name, _cost(file.st_size)))
        self._costs.update((name, cost) for _, name, cost in sorted(found))
        self.used = sum(self._costs.values())
        self._make_room(0)

    def _make_room(self, cost: int) -> bool:
        """Reserves `cost` bytes, unless writes under way leave no room for them."""
        victims = []
        with self._lock:
            while self.used + cost > self.capacity and self._costs:
                name, freed = self._costs.popitem(last=False)
                self.used -= freed
                victims.append(name)
            self.evictions += len(victims)
            fits = self.used + cost <= self.capacity
            self.used += cost if fits else 0
        for name in victims:
            with contextlib.suppress(OSError):
                os.unlink(self._path(name))
        return fits

    def put(self, name: str, data: memoryview) -> bool:
        """False if the disk will not take it."""
        cost, path = _cost(blockfile.file_size(len(data))), self._path(name)
        if cost > self.capacity or not self._make_room(cost):
            return False
        try:
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            blockfile.write(path, name, data, time.time_ns())
        except OSError as error:
            with self._lock:
                self.used -= cost
                self.write_errors += 1
            if time.monotonic() > self._complained_at + 600:
                self._complained_at = time.monotonic()
                log.warning("cannot write to %s (%s); reading through", self._root, error.strerror)
            return False
        with self._lock:
            self.used -= self._costs.pop(name, 0)
            self._costs[name] = cost
        return True

    def get(self, name: str, length: int, start: int, stop: int, wait: bool) -> memoryview | None:
        """None if absent or damaged. Without `wait`, raises BlockingIOError for the disk."""
        if name not in self._costs:
            return None
        if not wait and not self._can_skip_waiting:
            wait = True  # tmpfs, which has no disk to wait for, and a few others
        started = time.monotonic()
        try:
            data = blockfile.read(self._path(name), name, length, start, stop, wait)
        except BlockingIOError:
            raise
        except (OSError, blockfile.DamagedBlock) as error:
            if not wait:
                self._can_skip_waiting = getattr(error, "errno", None) != errno.EOPNOTSUPP
                raise BlockingIOError from error
            if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                self._discard(name)
            return None
        if wait:
            self._read_seconds += (time.monotonic() - started - self._read_seconds) / 32
        self._use(name)
        return data

    @property
    def is_quick(self) -> bool:
        """Whether waiting for the disk has lately cost less than handing the read to a thread."""
        return self._read_seconds < _THREAD_SECONDS

    def holds(self, name: str, length: int) -> bool:
        """Looks at the disk, and reads the block only if something has written to it."""
        if name not in self._costs:
            return False
        try:
            file = os.lstat(self._path(name))
            if (file.st_size, file.st_mtime_ns) == (
                blockfile.file_size(length),
                blockfile.SEALED_NS,
            ):
                self._use(name)
                return True
        except OSError:
            pass
        return self.get(name, length, 0, length, wait=True) is not None

    def _use(self, name: str) -> None:
        with self._lock:
            if name in self._costs:
                self._costs.move_to_end(name)
                self._used_at[name] = time.time_ns()

    def _discard(self, name: str) -> None:
        with self._lock:
            cost = self._costs.pop(name, 0)
            self.used -= cost
            self.damaged += bool(cost)
        with contextlib.suppress(OSError):
            os.unlink(self._path(name))

    def save_order(self) -> None:
        """Writes recent uses into access times, from which the next start takes its order."""
        with self._lock:
            uses, self._used_at = self._used_at, {}
        for name, used_ns in uses.items():
            with contextlib.suppress(OSError):
                path = self._path(name)
                os.utime(path, ns=(used_ns, os.lstat(path).st_mtime_ns))
