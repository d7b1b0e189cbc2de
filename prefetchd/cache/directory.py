"""Opens a cache's directory: checks that it is ours, of a known format, and free to be used."""

import contextlib
import fcntl
import json
import os
import re

from ..errors import DeniedError, MountError, UsageError
from . import format1

FORMAT = 2
MARKER = "prefetchd-cache.json"
OF_A_BUCKET = re.compile(r"(s3|gs|az)-[\w.-]+")  # where `exec` used to keep each bucket's cache
_OLD_MOUNT_POINT = re.compile(r"mount-[0-9a-f]{8}")
# Ours may be there without the marker, if the cache was cleared while it was in use.
_HARMLESS = re.compile(rf"lost\+found|objects|views|{MARKER}\.\w*new|{OF_A_BUCKET.pattern}")


def format_of(directory: str) -> object:
    try:
        with open(os.open(f"{directory}/{MARKER}", os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return json.loads(file.read(4096))["format"]
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        return "unknown"


def checked_format(path: str, shown: str, fix: str) -> object:
    """None if it is no cache yet. Raises UsageError, with the `fix`, if it cannot be one."""
    others = [name for name in os.listdir(path) if not _HARMLESS.fullmatch(name)]
    if (found := format_of(path)) is None and others:
        problem = f'it holds other files, such as "{min(others)}"'
        raise UsageError(f"{shown} is not a prefetchd cache: {problem}; {fix}")
    if found not in (None, 1, FORMAT):
        raise UsageError(
            f"the cache in {shown} has format {found}, and this prefetchd knows {FORMAT}; "
            "upgrade prefetchd, or empty the directory"
        )
    return found


def _write_marker(directory: str) -> None:
    staged = f"{directory}/{MARKER}.{os.urandom(4).hex()}new"
    try:
        with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump({"format": FORMAT}, file)
            file.flush()
            os.fsync(file.fileno())
        os.rename(staged, f"{directory}/{MARKER}")
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(staged)
        raise


class Directory:
    """Earlier releases' mounts lock a directory as a standalone one does, and so stay out."""

    def __init__(self, path: str, alone: bool, mode: int) -> None:
        self.path, self.is_alone, self._mode = path, alone, mode
        self._locks: list[int] = []
        self.old_roots: list[str] = []  # the directories of format 1's blocks that are ours to use
        self.old_times: list[int] = []  # which change if an earlier release uses them again
        try:
            self.prepare()
            self._find_old_roots()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def _lock(self, path: str, alone: bool) -> int:
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not any(os.path.sameopenfile(fd, own) for own in self._locks):
                fcntl.flock(fd, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                self._locks.append(os.dup(fd))
            return os.fstat(fd).st_uid
        finally:
            os.close(fd)

    def prepare(self) -> None:
        """Also makes it anew after it was cleared."""
        path = self.path
        os.makedirs(path, mode=0o700, exist_ok=True)
        try:
            owner = self._lock(path, self.is_alone)
        except BlockingIOError:
            raise MountError(f"{path} is in use by {self._user()}", path) from None
        # Its owner could put anything in the place of our files, whoever owns those.
        if not self.is_alone and owner not in (0, os.geteuid()):
            raise DeniedError(f"{path} belongs to another user; use a cache directory of your own")
        found = checked_format(path, path, "use an empty one")
        for name in ("blocks", "objects", "views"):
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(f"{path}/{name}").st_uid != os.geteuid():
                    raise DeniedError(f"{path} is another user's cache; use one of your own")
        if found != FORMAT:
            _write_marker(path)
        for name, mode in (("objects", 0o700), ("views", 0o711)):
            os.makedirs(f"{path}/{name}", mode=0o700, exist_ok=True)
            os.chmod(f"{path}/{name}", mode)
        if owner == os.geteuid():
            os.chmod(path, self._mode)

    def _user(self) -> str:
        if format_of(self.path) == 1:
            return "a mount of an older prefetchd; let that end, or give another --cache-dir"
        if self.is_alone:
            return "another prefetchd mount, or by a job; give each mount its own --cache-dir"
        return "a `prefetchd mount`; read through that mount, or give another --cache-dir"

    def _find_old_roots(self) -> None:
        if not format1.remove_if_empty(own := f"{self.path}/blocks"):
            self.old_roots.append(own)
        for name in sorted(filter(OF_A_BUCKET.fullmatch, os.listdir(self.path))):
            inner = f"{self.path}/{name}"
            with contextlib.suppress(OSError):  # above all, an older mount has locked it
                if format_of(inner) == 1 and self._lock(inner, False) == os.geteuid():
                    if format1.remove_if_empty(f"{inner}/blocks"):
                        _remove_old_cache(inner)
                    else:
                        self.old_roots.append(f"{inner}/blocks")
                        self.old_times.append(os.stat(inner).st_mtime_ns)


def _remove_old_cache(path: str) -> None:
    for name in filter(_OLD_MOUNT_POINT.fullmatch, os.listdir(path)):
        os.rmdir(f"{path}/{name}")
    os.unlink(f"{path}/{MARKER}")
    os.rmdir(path)
