"""An object's data file and record, opened together, and the locks that order their users.

The locks are on the data file, so they follow its inode whatever happens to the names.

- The gate is shared by whoever opens the pair, and exclusive for whoever takes bytes away.
- A block's writing lock is shared by all who write it, who then leave the gate. It is taken only
  inside the gate, and a block is not taken away while it is held.
- A block's fetching lock only saves work: after a wait, others go on without it. They write the
  same bytes.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator

from ..errors import os_error
from ..ranges import Ranges
from . import locks
from .layout import RECORD, Shape, checksums, runs
from .record import TORN, Head, Record, read_head

GATE, _RENEWING = 0, 1
WRITING, FETCHING = 1 << 40, 2 << 40  # plus the block's number
LINKED_MODE = 0o644
_FS_IOC_GETVERSION = 0x80087601
_OPENING_TRIES = 8
_FLAGS = os.O_RDWR | os.O_NOFOLLOW


def _generation(fd: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8)), "little")
    except OSError:  # such as on tmpfs, which does not reuse numbers
        return 0


def unlink(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


class Files:
    def __init__(self, path: str, fd: int, record: Record) -> None:
        self.path, self.fd, self.record, self.shape = path, fd, record, record.shape
        self.head = self._valid_head() or self._renew()

    def _valid_head(self) -> Head | None:
        """If it describes this inode, and nobody else has written to that."""
        head, found, shape = read_head(self.record.fd), os.fstat(self.fd), self.shape
        if head is None or head[:3] != (shape.size, found.st_ino, _generation(self.fd)):
            return None
        if found.st_mtime_ns == head.sealed_ns or self.is_being_written():
            return head
        return None

    def _renew(self) -> Head:
        """Puts all blocks in doubt. The lock only keeps two from doing so one after the other."""
        fd, shape = self.fd, self.shape
        locks.wait(lambda: locks.take(fd, locks.EXCLUSIVE, _RENEWING), locks.PATIENCE_SECONDS)
        if (head := self._valid_head() or self._valid_head()) is None:  # a writer may end between
            past = time.time_ns() - 2 * 10**9  # which no later write can be given
            os.utime(fd, ns=(past, past))
            found, epoch = os.fstat(fd), int.from_bytes(os.urandom(7), "little") << 1 | 1 << 62
            identity = shape.size, found.st_ino, _generation(fd), found.st_mtime_ns
            self.record.write_head(head := Head(*identity, epoch, shape.block_size))
        locks.take(fd, locks.FREE, _RENEWING)
        return head

    def seal(self) -> None:
        """After writing, so that a write by anyone else shows."""
        sealed_ns = (read_head(self.record.fd) or self.head).sealed_ns
        os.utime(self.fd, ns=(sealed_ns, sealed_ns))

    def is_being_written(self, number: int | None = None) -> bool:
        if number is None:
            return locks.is_held(self.fd, WRITING, FETCHING - WRITING)
        return locks.is_held(self.fd, WRITING + number)

    def was_linked(self) -> bool:
        """The mode and the count are the inode's own, so they outlast the record and a crash."""
        found = os.fstat(self.fd)
        if found.st_nlink > 1 or found.st_mode & 0o044:
            return True
        return self.record.linked_inode() == found.st_ino

    def is_hole(self, number: int) -> bool:
        start, stop = self.shape.span(range(number, number + 1))
        try:
            return os.lseek(self.fd, start, os.SEEK_DATA) >= stop
        except OSError as error:
            return error.errno == errno.ENXIO

    def _has_hole(self, run: range) -> bool:
        start, stop = self.shape.span(run)
        return os.lseek(self.fd, start, os.SEEK_HOLE) < stop

    def passes(self, number: int) -> bool:
        shape, length = self.shape, self.shape.length(number)
        try:
            data = os.pread(self.fd, length, number * shape.block_size)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return False
        sums = checksums(shape.seed(number), memoryview(data))
        return len(data) == length and self.record.sums(number).startswith(sums)

    def vouches_for(self, ranges: Ranges) -> bool:
        """They are whole blocks."""
        marks, size, hole = self.record.marks(), self.shape.block_size, 0
        good = {self.head.synced, self.head.written}
        for start, stop in ranges:
            hole = hole if stop <= hole else os.lseek(self.fd, start, os.SEEK_HOLE)
            if hole < stop or not good.issuperset(marks[start // size : -(-stop // size)]):
                return False
        return True

    def check(
        self, numbers: Iterable[int], for_good: bool, trusting: bool = True
    ) -> tuple[set[int], int]:
        """Which of these blocks are right, and how many others were thought to be.

        Those that no mark vouches for are read. `for_good` also has them synced.
        """
        head = self.head
        marks = {number: mark for number, mark, _ in self.record.slots(numbers) if mark > TORN}
        vouching = (
            () if not trusting else (head.synced,) if for_good else (head.synced, head.written)
        )
        right = {number for number, mark in marks.items() if mark in vouching}
        # A backup that was put back in place has the inode and the mtime, and may have holes.
        right -= {n for run in runs(sorted(right)) if self._has_hole(run) for n in run}
        passed = [number for number in marks if number not in right and self.passes(number)]
        right.update(passed)
        self.record.mark(damaged := marks.keys() - right, TORN)
        if for_good and passed:
            self.sync(passed)
        else:
            self.record.mark((n for n in passed if marks[n] != head.synced), head.written)
        return right, len(damaged)

    def sync(self, numbers: Iterable[int]) -> None:
        try:
            os.fdatasync(self.fd)
        except OSError:  # their pages may still read right, and a second sync would succeed
            self.record.mark(numbers, TORN)
            raise
        self.record.mark(numbers, self.head.synced)


def _enter(path: str, shape: Shape, creating: bool, kind: int, seconds: float) -> int | None:
    """The data file, with its gate held. None if it lost its name meanwhile."""

    def progress() -> int:
        """Of whoever has shut the gate to copy the file."""
        return os.fstat(fd).st_ctime_ns if kind == locks.SHARED else 0

    fd = os.open(path, _FLAGS | (os.O_CREAT if creating else 0), 0o600)
    try:
        if not locks.wait(lambda: locks.take(fd, kind, GATE), seconds, progress):
            raise os_error(errno.EBUSY)
        found = os.fstat(fd)
        if found.st_nlink and found.st_size == shape.size:
            return os.dup(fd)
        is_private = found.st_nlink == 1 and not found.st_mode & 0o044
        if is_private and found.st_size < shape.size:
            os.ftruncate(fd, shape.size)
            return os.dup(fd)
        if found.st_nlink:  # cut by someone else: to lengthen it would give its readers zeros
            unlink(path)
        return None
    finally:
        os.close(fd)


@contextlib.contextmanager
def opened(
    path: str,
    shape: Shape,
    creating: bool = False,
    kind: int = locks.SHARED,
    seconds: float = locks.PATIENCE_SECONDS,
) -> Iterator[Files]:
    """Inside the gate. Raises ENOENT if there is no such file, and EBUSY if the gate stays shut."""
    for _ in range(_OPENING_TRIES):
        if (fd := _enter(path, shape, creating, kind, seconds)) is not None:
            break
    else:
        raise os_error(errno.EBUSY)
    try:
        record = os.open(path + RECORD, _FLAGS | os.O_CREAT, 0o600)
        try:
            yield Files(path, fd, Record(record, shape))
        finally:
            os.close(record)
    finally:
        os.close(fd)
