"""The blocks on disk, kept within a size. Thread-safe."""

import contextlib
import errno
import logging
import os
import re
import shutil
import threading
import time

from . import blockfile
from .eviction import WARMED_NS, Claim, Eviction
from .index import PAGE, Block, Index, block_of, number_of
from .keeping import Keeping

log = logging.getLogger(__name__)
_NAME = re.compile(r"([0-9a-f]{32})-([0-9]{1,9})(\.new)?")
_THREAD_SECONDS = 0.0005
_SHARE_OF_DISK = 0.8


def _cost(file_size: int) -> int:
    return -(-file_size // PAGE) * PAGE


def _name(block: Block) -> str:
    return f"{block[:16].hex()}-{number_of(block)}"


class Store:
    """It serves from the start. Until `load` has got to a block, the disk is asked for it."""

    def __init__(self, directory: str, size: int | None, keeping: Keeping, idle: float) -> None:
        self._root, self._size, self.keeping = f"{directory}/blocks", size, keeping
        self.capacity = size or int(shutil.disk_usage(directory).total * _SHARE_OF_DISK)
        self.used = self.evictions = self.damaged = self.write_errors = 0
        self._index = Index(self.capacity // keeping.block_size)
        self._eviction = Eviction(self._index, keeping, idle)
        self._unloaded = set(range(256))  # the directories, by the first byte of their keys
        self._lock = threading.Lock()  # never held over a call to the disk
        self._started_ns = time.time_ns()
        self._unasked = (0, 0)  # a revision of the keeping, and what misses have stored since
        self._can_skip_waiting = True
        self._read_seconds = 0.0
        self._complained_at = -3600.0

    def __contains__(self, block: Block) -> bool:
        return block in self._index or (block[0] in self._unloaded and self._adopt(block))

    def __len__(self) -> int:
        return self._index.count

    @property
    def is_loading(self) -> bool:
        return bool(self._unloaded)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def load(self) -> None:
        for first in range(256):
            with contextlib.suppress(OSError), os.scandir(f"{self._root}/{first:02x}") as entries:
                for entry in entries:
                    if (name := _NAME.fullmatch(entry.name)) and not name[3]:
                        self._adopt(block_of(bytes.fromhex(name[1]), int(name[2])))
                    elif name:  # torn by an earlier mount's end, unless it is being written
                        with contextlib.suppress(OSError):
                            if entry.stat().st_ctime_ns < self._started_ns:
                                os.unlink(entry.path)
            if first < 255:
                self._unloaded.discard(first)
        if self._size is None:
            room = shutil.disk_usage(self._root).free + self.used
            self.capacity = max(int(room * _SHARE_OF_DISK), self.used)
        self._make_room(0, Claim.KEEPER)
        self._unloaded.clear()

    def _adopt(self, block: Block) -> bool:
        try:
            file = os.lstat(self._path(_name(block)))
        except OSError:
            return False
        with self._lock:
            if block not in self._index:
                self._index.add(block, cost := _cost(file.st_size), file.st_atime_ns)
                self._eviction.note(block)
                self.used += cost
        return True

    def _claim(self, block: Block, claim: Claim) -> Claim:
        return Claim.KEEPER if self.keeping.is_kept(block) else claim

    def _stored_unasked(self) -> int:
        return self._unasked[1] if self._unasked[0] == self.keeping.revision else 0

    def has_room(self, block: Block, length: int, claim: Claim) -> bool:
        cost, claim = _cost(blockfile.file_size(length)), self._claim(block, claim)
        with self._lock:
            if self.used + cost > self.capacity:
                return self._eviction.victim(claim, time.time_ns()) is not None
            # Room that a keeper has yet to fill is not to spare.
            promised = self.keeping.bytes + self._stored_unasked()
            return claim is not Claim.RANDOM or promised + cost <= self.capacity

    def _make_room(self, cost: int, claim: Claim) -> bool:
        """Reserves `cost` bytes, if that claim can have them."""
        while True:
            with self._lock:
                if self.used + cost <= self.capacity:
                    self.used += cost
                    return True
                if (victim := self._eviction.victim(claim, time.time_ns())) is None:
                    return False
                self.used -= self._index.remove(victim) or 0
                self.evictions += 1
            with contextlib.suppress(OSError):
                os.unlink(self._path(_name(victim)))

    def put(self, block: Block, data: memoryview, claim: Claim) -> bool:
        """False if there is no room for it, or the disk will not take it."""
        cost, name, claim = (
            _cost(blockfile.file_size(len(data))),
            _name(block),
            self._claim(block, claim),
        )
        if cost > self.capacity or not self._make_room(cost, claim):
            return False
        used_ns = time.time_ns() + WARMED_NS * (claim is Claim.WARMER)
        try:
            os.makedirs(f"{self._root}/{name[:2]}", mode=0o700, exist_ok=True)
            blockfile.write(self._path(name), name, data, used_ns)
        except OSError as error:
            with self._lock:
                self.used -= cost
                self.write_errors += 1
            if time.monotonic() > self._complained_at + 600:
                self._complained_at = time.monotonic()
                log.warning("cannot write to %s (%s); reading through", self._root, error.strerror)
            return False
        with self._lock:
            self.used -= self._index.remove(block) or 0
            self._index.add(block, cost, used_ns)
            self._eviction.note(block)
            if claim is Claim.RANDOM:
                self._unasked = self.keeping.revision, self._stored_unasked() + cost
        return True

    def get(
        self, block: Block, length: int, start: int, stop: int, wait: bool
    ) -> memoryview | None:
        """None if absent or damaged. Without `wait`, raises BlockingIOError for the disk."""
        if block not in self:
            return None
        if not wait and not self._can_skip_waiting:
            wait = True  # tmpfs, which has no disk to wait for, and a few others
        started, name = time.monotonic(), _name(block)
        try:
            data = blockfile.read(self._path(name), name, length, start, stop, wait)
        except BlockingIOError:
            raise
        except (OSError, blockfile.DamagedBlock) as error:
            if not wait:
                self._can_skip_waiting = getattr(error, "errno", None) != errno.EOPNOTSUPP
                raise BlockingIOError from error
            if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                self._discard(block)
            return None
        if wait:
            self._read_seconds += (time.monotonic() - started - self._read_seconds) / 32
        with self._lock:
            self._index.use(block, time.time_ns(), False)
        return data

    @property
    def is_quick(self) -> bool:
        """Whether waiting for the disk has lately cost less than handing the read to a thread."""
        return self._read_seconds < _THREAD_SECONDS

    def holds(self, block: Block, length: int) -> bool:
        """For a warmer. Looks at the disk, and reads the block only if it was written to."""
        if block not in self:
            return False
        sealed = False
        with contextlib.suppress(OSError):
            file = os.lstat(self._path(_name(block)))
            sealed = (file.st_size, file.st_mtime_ns) == (
                blockfile.file_size(length),
                blockfile.SEALED_NS,
            )
        if not sealed and self.get(block, length, 0, length, wait=True) is None:
            return False
        with self._lock:
            # A kept block gets no head start, or it would linger once it is released.
            kept = self.keeping.is_kept(block)
            self._index.use(block, time.time_ns() + WARMED_NS * (not kept), may_go_back=kept)
        return True

    def _discard(self, block: Block) -> None:
        with self._lock:
            cost = self._index.remove(block)
            self.used -= cost or 0
            self.damaged += cost is not None
        with contextlib.suppress(OSError):
            os.unlink(self._path(_name(block)))

    def save_order(self, seconds: float) -> None:
        """Writes recent uses into access times, from which the next start takes its order."""
        deadline = time.monotonic() + seconds
        for _ in range(self._index.unsaved_bins()):
            with self._lock:
                if not self._index.unsaved_bins() or time.monotonic() > deadline:
                    return
                uses = self._index.take_unsaved()
            for block, used_ns in uses:
                with contextlib.suppress(OSError):
                    path = self._path(_name(block))
                    os.utime(path, ns=(used_ns, os.lstat(path).st_mtime_ns))
