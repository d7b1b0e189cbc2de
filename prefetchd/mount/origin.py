"""Blocking calls on the origin directory. They run in threads."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..system.mountinfo import MountTable

Path = tuple[bytes, ...]  # names, from the origin's root
ACL = b"system.posix_acl_access"


class Entry(NamedTuple):
    stat: os.stat_result
    link: bytes | None = None
    acl: bytes | None = None


def same_contents(old: os.stat_result, new: os.stat_result) -> bool:
    """A new link or mode changes only the ctime. Some mounts number their inodes anew."""
    unmoved = old.st_ino == new.st_ino or old.st_ctime_ns == new.st_ctime_ns
    return (old.st_size, old.st_mtime_ns) == (new.st_size, new.st_mtime_ns) and unmoved


class Origin:
    def __init__(self, root: str, with_acls: bool) -> None:
        self.root = root
        self._with_acls = with_acls
        # The kernel sends a buffered read to FUSE as small requests in any order, and a bucket
        # mount starts a download for each jump. On rclone that doubled the bytes fetched.
        with contextlib.closing(MountTable()) as table:
            self.direct = table.holding(root).is_fuse

    @contextlib.contextmanager
    def _directory(self, path: Path) -> Iterator[int]:
        """Follows no link: a user could swap one in, and have us read what they may not."""
        fd = os.open(self.root, os.O_PATH | os.O_DIRECTORY)
        try:
            for name in path:
                inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                os.close(fd)
                fd = inner
            yield fd
        finally:
            os.close(fd)

    def _entry(self, directory: int, name: bytes) -> Entry:
        found = os.lstat(name, dir_fd=directory)
        if stat.S_ISLNK(found.st_mode):
            return Entry(found, link=os.readlink(name, dir_fd=directory))
        if self._with_acls:
            try:
                path = b"/proc/self/fd/%d/%s" % (directory, name)
                return Entry(found, acl=os.getxattr(path, ACL, follow_symlinks=False))
            except OSError as error:
                if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
        return Entry(found)

    def look(self, path: Path) -> Entry:
        with self._directory(path[:-1]) as directory:
            return self._entry(directory, path[-1] if path else b".")

    def listing(self, path: Path, known: dict[bytes, bool]) -> dict[bytes, Entry | None]:
        """`known` names, each with whether it is a directory, are not looked at again."""
        entries: dict[bytes, Entry | None] = {}
        with self._directory(path) as directory, contextlib.ExitStack() as stack:
            fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
            stack.callback(os.close, fd)
            for item in stack.enter_context(os.scandir(fd)):
                name = os.fsencode(item.name)
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    same = known.get(name) == item.is_dir(follow_symlinks=False)
                    entries[name] = None if same else self._entry(directory, name)
        return entries

    def read(self, path: Path, expected: os.stat_result, start: int, into: memoryview) -> None:
        """Fills `into`. Raises ESTALE if the file is not the expected one, before or after."""
        if self.direct:
            try:
                return self._read(path, expected, start, into, os.O_DIRECT)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self.direct = False
        return self._read(path, expected, start, into, 0)

    def _read(
        self, path: Path, expected: os.stat_result, start: int, into: memoryview, flags: int
    ) -> None:
        flags |= os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with self._directory(path[:-1]) as directory:
            fd = os.open(path[-1], flags, dir_fd=directory)
        try:
            filled = 0
            if same_contents(expected, os.fstat(fd)):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # nothing past the block
                while filled < len(into) and (
                    more := os.preadv(fd, [into[filled:]], start + filled)
                ):
                    filled += more
                # We keep the block ourselves, and the kernel keeps it again for our readers.
                os.posix_fadvise(fd, start, len(into), os.POSIX_FADV_DONTNEED)
            if filled < len(into) or not same_contents(expected, os.fstat(fd)):
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        finally:
            os.close(fd)


class SlowedOrigin(Origin):
    """Stands in for an object store, for `prefetchd demo`."""

    def __init__(self, root: str, with_acls: bool, latency: float, rate: int) -> None:
        super().__init__(root, with_acls)
        self._latency, self._rate = latency, rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def read(self, path: Path, expected: os.stat_result, start: int, into: memoryview) -> None:
        time.sleep(self._latency)
        with self._lock:
            self._free_at = done_at = max(self._free_at, time.monotonic()) + len(into) / self._rate
        time.sleep(max(done_at - time.monotonic(), 0))
        return super().read(path, expected, start, into)
