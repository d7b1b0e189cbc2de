"""A directory as the origin."""

import contextlib
import errno
import mmap
import os
import stat
import threading
import time
from collections.abc import Iterator

from ..errors import os_error
from ..system.mountinfo import current_mount
from .origin import ACL, Entry, Listing, Path, unused_name


def _entry(found: os.stat_result) -> Entry:
    owners = found.st_mode, found.st_nlink, found.st_uid, found.st_gid
    times = found.st_atime_ns, found.st_mtime_ns, found.st_ctime_ns
    return Entry(*owners, found.st_size, *times, found.st_ino)


def _is_unchanged(old: Entry, new: os.stat_result) -> bool:
    """A new link or mode changes only the ctime. Some mounts number their inodes anew."""
    unmoved = old.serial == new.st_ino or old.ctime_ns == new.st_ctime_ns
    return (old.size, old.mtime_ns) == (new.st_size, new.st_mtime_ns) and unmoved


class _PerThread(threading.local):
    # Kept, since new memory costs more than the rest of a fetch. Whole pages, since the kernel
    # splits a direct read into any other buffer in two.
    buffer: mmap.mmap | None = None


class Directory:
    is_bucket = False

    def __init__(self, root: str, with_acls: bool) -> None:
        self.name = root
        self._own = _PerThread()
        self._with_acls = with_acls
        # The kernel sends a buffered read to FUSE as small requests in any order, and a bucket
        # mount starts a download for each jump. On rclone that doubled the bytes fetched.
        self.direct = current_mount(root).is_fuse

    @contextlib.contextmanager
    def _directory(self, path: Path) -> Iterator[int]:
        """Follows no link: a user could swap one in, and have us read what they may not."""
        fd = os.open(self.name, os.O_PATH | os.O_DIRECTORY)
        try:
            for name in path:
                inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(fd)
                fd = inner
            yield fd
        finally:
            os.close(fd)

    def _look_in(self, directory: int, name: bytes) -> Entry:
        found = os.lstat(name, dir_fd=directory)
        if stat.S_ISLNK(found.st_mode):
            return _entry(found)._replace(link=os.readlink(name, dir_fd=directory))
        if self._with_acls:
            try:
                path = b"/proc/self/fd/%d/%s" % (directory, name)
                return _entry(found)._replace(acl=os.getxattr(path, ACL, follow_symlinks=False))
            except OSError as error:
                if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
        return _entry(found)

    def look(self, path: Path, known: Entry | None, is_file: bool = False) -> Entry:
        with self._directory(path[:-1]) as directory:
            return self._look_in(directory, path[-1] if path else b".")

    def ping(self, directory: Path) -> None:
        self.look((*directory, unused_name().encode()), None)

    def listing(self, path: Path, known: dict[bytes, bool], is_first: bool) -> Listing:
        entries: dict[bytes, Entry | None] = {}
        with self._directory(path) as directory, contextlib.ExitStack() as stack:
            fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
            stack.callback(os.close, fd)
            for item in stack.enter_context(os.scandir(fd)):
                name = os.fsencode(item.name)
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    same = known.get(name) == item.is_dir(follow_symlinks=False)
                    entries[name] = None if same else self._look_in(directory, name)
        return Listing(entries)

    def sample(self, path: Path, pages: float, seconds: float) -> Listing:
        return Listing({})

    def identity(self, path: Path, entry: Entry, block_size: int) -> object:
        # The ctime tells a file from a copy put in its place with the same size and mtime.
        return (self.name, block_size), path, entry.size, entry.mtime_ns, entry.ctime_ns

    def name_of(self, path: Path) -> str:
        return os.path.join(self.name, *map(os.fsdecode, path))

    def facts(self) -> dict[str, object]:
        return {"last_fault": ""}

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        if self._own.buffer is None or len(self._own.buffer) < stop - start:
            self._own.buffer = mmap.mmap(-1, stop - start, mmap.MAP_PRIVATE)
        into = memoryview(self._own.buffer)[: stop - start]
        if self.direct:
            try:
                return self._read(path, entry, start, into, os.O_DIRECT)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self.direct = False
        return self._read(path, entry, start, into, 0)

    def _read(
        self, path: Path, expected: Entry, start: int, into: memoryview, flags: int
    ) -> memoryview:
        flags |= os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with self._directory(path[:-1]) as directory:
            fd = os.open(path[-1], flags, dir_fd=directory)
        try:
            filled = 0
            if _is_unchanged(expected, os.fstat(fd)):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # nothing past the block
                while filled < len(into) and (
                    more := os.preadv(fd, [into[filled:]], start + filled)
                ):
                    filled += more
                # We keep the block ourselves, and the kernel keeps it again for our readers.
                os.posix_fadvise(fd, start, len(into), os.POSIX_FADV_DONTNEED)
            if filled < len(into) or not _is_unchanged(expected, os.fstat(fd)):
                raise os_error(errno.ESTALE)
            return into
        finally:
            os.close(fd)


class SlowedDirectory(Directory):
    """Stands in for an object store, for `prefetchd demo`."""

    def __init__(self, root: str, with_acls: bool, latency: float, rate: int) -> None:
        super().__init__(root, with_acls)
        self._latency, self._rate = latency, rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        time.sleep(self._latency)
        with self._lock:
            self._free_at = done_at = (
                max(self._free_at, time.monotonic()) + (stop - start) / self._rate
            )
        time.sleep(max(done_at - time.monotonic(), 0))
        return super().read(path, entry, start, stop)
