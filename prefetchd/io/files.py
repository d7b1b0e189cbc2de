"""The system calls through which tables are read."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable, Iterator

from ..errors import CorruptError, os_error
from ..model import File
from ..ranges import Range, split

# One FUSE request. The kernel splits a larger read into several and sends them all at once,
# which would take the mount's few request slots from the trainer.
REQUEST_BYTES = 128 << 10
Advance = Callable[[Range], None]

_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = -100, 0x2000, 0x7FF
_statx = getattr(ctypes.CDLL(None, use_errno=True), "statx", None)
_StatxBuffer = ctypes.c_char * 256


def open_for_reading(file: File, direct: bool) -> int:
    """A new descriptor on which the kernel reads no further ahead than it is asked to."""
    # O_NONBLOCK and O_NOFOLLOW, in case a FIFO or a link has taken the file's place.
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
    if direct:
        return os.open(file.real_path, flags | os.O_DIRECT)
    fd = os.open(file.real_path, flags)
    with contextlib.suppress(OSError):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    return fd


def chunks(file: File, span: Range, direct: bool, step: int) -> Iterator[tuple[Range, bytes]]:
    """Reads `span` in order, one request at a time, on a descriptor of its own."""
    fd = open_for_reading(file, direct)
    try:
        for start, stop in split([span], step):
            data = os.pread(fd, stop - start, start)
            while len(data) < stop - start:
                if not (more := os.pread(fd, stop - start - len(data), start + len(data))):
                    problem = f"it ends at byte {start + len(data)}, not {file.size}"
                    raise CorruptError(f"{file.path}: {problem}; was it replaced?", file.path)
                data += more
            yield (start, stop), data
    finally:
        os.close(fd)


def touch(file: File, start: int, length: int = 1) -> None:
    """Makes the mount serve a few bytes, whatever the page cache holds."""
    for _ in chunks(file, (start, min(start + length, file.size)), True, REQUEST_BYTES):
        pass


def fresh_signature(path: str) -> object:
    """Size, times and inode of `path`, asked of the filesystem and not the kernel's cache."""
    if _statx is not None:
        buffer = _StatxBuffer()
        flags = _AT_STATX_FORCE_SYNC
        if _statx(_AT_FDCWD, os.fsencode(path), flags, _STATX_BASIC_STATS, buffer) == 0:
            raw = buffer.raw
            return raw[32:48] + raw[96:128]  # inode and size; ctime and mtime
        number = ctypes.get_errno()
        if number not in (errno.ENOSYS, errno.EPERM):  # old kernels and old seccomp filters
            raise os_error(number)
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_ctime_ns, found.st_mtime_ns
