"""How much the cache holds, known to all its processes without a walk and without a shared lock.

Each process writes only an account of its own: what it and the account's earlier holders have
added and removed, by shard. The total is the sum of the accounts. A shard is in doubt, until it is
counted again, after a kill in the middle of a change to it, a restart of the machine, or a copy.
"""

import contextlib
import errno
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from zlib_ng.zlib_ng import crc32

from ..errors import os_error
from . import locks
from .layout import SHARDS
from .record import boot, write_all

_MOST_ACCOUNTS = 1024
_SUM = struct.Struct("<qq")  # bytes and blocks
_ROW = struct.Struct("<qqqq")  # those of one shard, the changes under way, and all changes
_NEWS_BYTES = 8
_CLEARED_AT, _CLEARED_BYTES = _NEWS_BYTES, 6  # which any reader of JSON takes as an integer
_COUNTED_AT, _SUMS_AT = 1024, 4096
_ROWS_AT, _ROWS_BYTES = _SUMS_AT + _MOST_ACCOUNTS * _SUM.size, SHARDS * _ROW.size
_ACCOUNT_LOCKS, _SHARD_LOCKS, _ADMISSION_LOCK = 0, _MOST_ACCOUNTS, _MOST_ACCOUNTS + SHARDS
_COUNTING_LOCK = _ADMISSION_LOCK + 1
# Each account has a range of this length, and locks a byte of it for each that it has yet to
# write. So that number dies with its process.
_UNWRITTEN_LOCKS = 1 << 44
_COUNTING_PAUSE = 0.05


class Accounting(Protocol):
    """What it takes to remove blocks."""

    def changing(self, shard: int) -> contextlib.AbstractContextManager[None]: ...
    def add(self, shard: int, size: int, blocks: int) -> bool: ...


def mark_cleared(path: str) -> None:
    """Changes `Ledger.clear_mark`. It needs no account, and so no room on the disk."""
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW)
        try:
            write_all(fd, os.urandom(_CLEARED_BYTES), _CLEARED_AT)
        finally:
            os.close(fd)


class Ledger:
    """Thread-safe."""

    def __init__(self, path: str, circumstances: object) -> None:
        """A count that was made in other `circumstances` is in doubt."""
        self._path, self._fd = path, -1
        self._circumstances = circumstances
        self._lock = threading.RLock()  # over every write too, so that none follows `close`
        self._counting, self._admitting = threading.Lock(), threading.Lock()
        self._unwritten = 0
        self.reopen()

    def reopen(self) -> None:
        with self._lock:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                free = (n for n in range(_MOST_ACCOUNTS) if locks.take(fd, locks.EXCLUSIVE, n))
                if (own := next(free, None)) is None:
                    raise os_error(errno.EUSERS)
                # So that a full disk cannot refuse a later write.
                os.posix_fallocate(fd, 0, _ROWS_AT + (own + 1) * _ROWS_BYTES)
                # Other threads may be using the number.
                self._fd = os.dup(fd) if self._fd < 0 else os.dup2(fd, self._fd, False)
            finally:
                os.close(fd)
            state = boot(), os.fstat(self._fd).st_ino, self._circumstances
            self._counted = (crc32(repr(state).encode()) | 1).to_bytes(4, "little")
            self._own, self._rows = own, self._settle(own)
            self._sum = [sum(row[at] for row in self._rows) for at in (0, 1)]
            self.expect(0)

    def close(self) -> None:
        with self._lock:
            fd, self._fd = self._fd, -1
            if fd >= 0:
                os.close(fd)

    @property
    def is_removed(self) -> bool:
        return not os.fstat(self._fd).st_nlink

    def disk(self) -> os.statvfs_result:
        return os.fstatvfs(self._fd)

    def expect(self, more: int) -> None:
        """Changes how many bytes this process has reserved and not yet written."""
        with self._lock:
            self._unwritten = size = self._unwritten + more
            start = (self._own + 1) * _UNWRITTEN_LOCKS
            if self._fd >= 0 and more < 0:
                locks.take(self._fd, locks.FREE, start + size, -more)
            elif self._fd >= 0 and size:
                locks.take(self._fd, locks.EXCLUSIVE, start, size)

    def unwritten(self) -> int:
        """Of all live processes."""
        with self._lock:
            found = (locks.of_other(self._fd, (n + 1) * _UNWRITTEN_LOCKS) for n in self._accounts())
            return self._unwritten + sum(length for _, length in filter(None, found))

    def _accounts(self) -> range:
        return range((os.fstat(self._fd).st_size - _ROWS_AT) // _ROWS_BYTES)

    def _settle(self, account: int) -> list[list[int]]:
        """Of one whose lock we have just taken, and whose last holder may have been killed."""
        at = _ROWS_AT + account * _ROWS_BYTES
        rows = [list(row) for row in _ROW.iter_unpack(os.pread(self._fd, _ROWS_BYTES, at))]
        for shard, row in enumerate(rows):
            if row[2]:
                self.doubt(shard)
                row[2] = 0
                write_all(self._fd, _ROW.pack(*row), at + shard * _ROW.size)
        total = _SUM.pack(sum(row[0] for row in rows), sum(row[1] for row in rows))
        write_all(self._fd, total, _SUMS_AT + account * _SUM.size)
        return rows

    def doubt(self, shard: int) -> None:
        with self._lock:
            write_all(self._fd, bytes(4), _COUNTED_AT + 4 * shard)

    def in_doubt(self) -> list[int]:
        with self._lock:
            for account in self._accounts():
                if account != self._own and locks.take(self._fd, locks.EXCLUSIVE, account):
                    self._settle(account)
                    locks.take(self._fd, locks.FREE, account)
            return self._uncounted()

    def _uncounted(self) -> list[int]:
        raw = os.pread(self._fd, 4 * SHARDS, _COUNTED_AT)
        return [n for n in range(SHARDS) if raw[4 * n : 4 * n + 4] != self._counted]

    def _take(self, kind: int, at: int) -> bool:
        with self._lock:
            if self._fd < 0:
                raise os_error(errno.EBADF)
            return locks.take(self._fd, kind, at)

    @contextlib.contextmanager
    def counting(self) -> Iterator[list[int]]:
        """The shards that are in doubt, once no other process is getting on with them."""
        left, changed_at = self._uncounted(), time.monotonic()
        while left and not self._take(locks.EXCLUSIVE, _COUNTING_LOCK):
            time.sleep(_COUNTING_PAUSE)
            if left != (left := self._uncounted()):
                changed_at = time.monotonic()
            elif time.monotonic() > changed_at + locks.PATIENCE_SECONDS:
                break
        try:
            yield self._uncounted()
        finally:
            self._take(locks.FREE, _COUNTING_LOCK)

    def _totals(self) -> tuple[int, int]:
        raw = os.pread(self._fd, len(self._accounts()) * _SUM.size, _SUMS_AT)
        words = struct.unpack(f"<{len(raw) // 8}q", raw)
        return max(sum(words[::2]), 0), max(sum(words[1::2]), 0)

    def totals(self) -> tuple[int, int]:
        """Bytes and blocks."""
        with self._lock:
            return self._totals()

    def _add(self, shard: int, size: int, blocks: int, under_way: int = 0) -> None:
        row = self._rows[shard]
        row[:] = row[0] + size, row[1] + blocks, max(row[2] + under_way, 0), row[3] + 1
        write_all(self._fd, _ROW.pack(*row), _ROWS_AT + self._own * _ROWS_BYTES + shard * _ROW.size)
        if size or blocks:
            self._sum = [self._sum[0] + size, self._sum[1] + blocks]
            write_all(self._fd, _SUM.pack(*self._sum), _SUMS_AT + self._own * _SUM.size)

    def add(self, shard: int, size: int, blocks: int, limit: int | None = None) -> bool:
        """Inside `changing`. Of two that add at once, at least one sees what the other added."""
        with self._lock:
            if limit is not None and self._totals()[0] + size > limit:
                return False
            self._add(shard, size, blocks)
            if limit is not None and self._totals()[0] > limit:
                self._add(shard, -size, -blocks)
                return False
            return True

    @contextlib.contextmanager
    def changing(self, shard: int) -> Iterator[None]:
        """Around the time in which the files and the ledger differ."""
        with self._lock:
            self._add(shard, 0, 0, 1)
        try:
            yield
        except BaseException:
            self.doubt(shard)
            raise
        finally:
            with self._lock:
                self._add(shard, 0, 0, -1)

    def _shard(self, shard: int) -> list[int]:
        places = (_ROWS_AT + n * _ROWS_BYTES + shard * _ROW.size for n in self._accounts())
        rows = [_ROW.unpack(os.pread(self._fd, _ROW.size, at)) for at in places]
        return [sum(column) for column in zip(*rows, strict=True)]

    def recount(self, shard: int, count: Callable[[int], tuple[int, int]], forced: bool) -> bool:
        """False if it changed meanwhile. If `forced`, a higher count is taken all the same."""
        with self._counting:
            if not self._take(locks.EXCLUSIVE, _SHARD_LOCKS + shard):
                return False
            try:
                before = self._shard(shard)
                size, blocks = count(shard)
                with self._lock:
                    after = self._shard(shard)
                    is_exact, most = not before[2] and before == after, max(before, after)
                    is_wrong = [size, blocks] != most[:2]
                    if is_wrong and (is_exact or (forced and size > most[0])):
                        self._add(shard, size - most[0], blocks - most[1])
                    if is_exact:
                        write_all(self._fd, self._counted, _COUNTED_AT + 4 * shard)
                    elif is_wrong:
                        self.doubt(shard)
                return is_exact
            finally:
                self._take(locks.FREE, _SHARD_LOCKS + shard)

    def news(self) -> bytes:
        """Changes whenever a claim does."""
        return os.pread(self._fd, _NEWS_BYTES, 0)

    def clear_mark(self) -> int:
        """Changes whenever `cache clear` takes a block."""
        return int.from_bytes(os.pread(self._fd, _CLEARED_BYTES, _CLEARED_AT), "little")

    def announce(self) -> None:
        with self._lock:
            write_all(self._fd, os.urandom(_NEWS_BYTES), 0)

    @contextlib.contextmanager
    def admitting(self) -> Iterator[None]:
        """One at a time, unless that one is suspended. Both may then be promised the same room."""
        with self._admitting:
            locks.wait(
                lambda: locks.take(self._fd, locks.EXCLUSIVE, _ADMISSION_LOCK),
                locks.PATIENCE_SECONDS,
            )
            try:
                yield
            finally:
                locks.take(self._fd, locks.FREE, _ADMISSION_LOCK)
