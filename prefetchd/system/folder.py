"""The filesystem with a bucket's calls, so that a slow directory can be cached like one."""

import errno
import os
import stat
from collections.abc import Iterator

from ..errors import os_error
from .bucket import Names, Object

_PIECE = 1 << 20  # network filesystems do best with large reads


def _object(found: os.stat_result) -> Object:
    # The ctime tells a file from a copy that was put in its place with the same size and mtime.
    return Object(found.st_size, found.st_mtime_ns, f"{found.st_mtime_ns}-{found.st_ctime_ns}")


class Folder:
    """A key is a path without its first slash. Symbolic links are followed, as the job would."""

    believes_listings = True

    def outlast_outages(self) -> None:
        """A call into a filesystem does so by itself."""

    def last_fault(self) -> str:
        return ""

    outage = last_fault

    def head(self, key: str) -> Object:
        try:
            found = os.stat(f"/{key}")
        except NotADirectoryError:
            raise os_error(errno.ENOENT) from None
        if not stat.S_ISREG(found.st_mode):
            raise os_error(errno.ENOENT)
        return _object(found)

    def is_prefix(self, key: str) -> bool:
        return os.path.isdir(f"/{key}")

    def children(self, prefix: str) -> Names | None:
        found: Names = {}
        try:
            with os.scandir(f"/{prefix}") as entries:
                for entry in entries:
                    try:
                        if entry.is_dir() or entry.is_file():
                            found[entry.name] = None if entry.is_dir() else _object(entry.stat())
                    except FileNotFoundError:
                        continue  # removed meanwhile
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found

    def first_children(self, prefix: str, checks: bool = True) -> tuple[Names | None, bool]:
        return self.children(prefix), True

    def pages(self, prefix: str) -> Iterator[dict[str, Object]]:
        """None, since a listing tells nothing of its files for free."""
        return iter(())

    def read(self, key: str, expected: Object, start: int, stop: int) -> memoryview:
        return memoryview(b"".join(self.stream(key, expected, start, stop)))

    def stream(self, key: str, expected: Object, start: int, stop: int) -> Iterator[memoryview]:
        """Raises ESTALE unless the bytes are those of the `expected` file."""
        fd = os.open(f"/{key}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # nothing past the range
            while start < stop:
                data = os.pread(fd, min(stop - start, _PIECE), start)
                if not data or _object(os.fstat(fd)).etag != expected.etag:
                    raise os_error(errno.ESTALE)
                os.posix_fadvise(fd, start, len(data), os.POSIX_FADV_DONTNEED)  # we keep our own
                yield memoryview(data)
                start += len(data)
        finally:
            os.close(fd)
