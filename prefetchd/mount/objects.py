"""A bucket as the origin: keys are files, and their prefixes are directories."""

import errno
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..errors import os_error
from ..settings.urls import split_url
from ..system.bucket import PAGE, Bucket, Object, StoreFault
from .origin import Entry, Path


class Owner(NamedTuple):
    """A bucket has no owners or modes of its own."""

    uid: int
    gid: int
    umask: int


class Objects:
    vouches = True

    def __init__(self, url: str, owner: Owner, start: str = "") -> None:
        """The directory `start`, and those above it, are taken to exist without asking."""
        self.name, self._owner = url, owner
        bucket, self._prefix = split_url(url)
        self._bucket = Bucket(bucket)
        self._start = tuple(name.encode() for name in start.split("/") if name)
        self.is_empty = not self._bucket.probe(self._key(self._start))
        now, mode = time.time_ns(), stat.S_IFDIR | 0o555 & ~owner.umask
        self._directory = Entry(mode, 1, owner.uid, owner.gid, 0, now, now, now, 0)
        self._helpers = ThreadPoolExecutor(32)

    def _key(self, path: Path) -> str:
        try:
            return "/".join(filter(None, [self._prefix, *(name.decode() for name in path)]))
        except UnicodeError:
            raise os_error(errno.ENOENT) from None

    def _entry(self, found: Object | None) -> Entry:
        if found is None:
            return self._directory
        (uid, gid, umask), (size, ns, etag) = self._owner, found
        return Entry(stat.S_IFREG | 0o444 & ~umask, 1, uid, gid, size, ns, ns, ns, etag)

    def _is_given(self, path: Path) -> bool:
        return path == self._start[: len(path)]

    def look(self, path: Path, known: Entry | None) -> Entry:
        """A key that is also a prefix is a directory."""
        if self._is_given(path):
            return self._directory
        bucket, key = self._bucket, self._key(path)
        if known is self._directory:
            return self._entry(None if bucket.is_prefix(key) else bucket.head(key))
        if known is not None:
            try:
                return self._entry(bucket.head(key))
            except FileNotFoundError:
                if bucket.is_prefix(key):
                    return self._directory
                raise
        head = self._helpers.submit(bucket.head, key)
        try:
            return self._entry(None if bucket.is_prefix(key) else head.result())
        except StoreFault as fault:
            # Only for a new name: keys that expire must not take away what is known and cached.
            raise OSError(errno.EACCES, "") if fault.status == 403 else fault from None

    def listing(self, path: Path, known: dict[bytes, bool]) -> dict[bytes, Entry | None]:
        found = self._bucket.children(self._key(path))
        if found is None and not self._is_given(path):
            raise os_error(errno.ENOENT)
        return {name.encode(): self._entry(own) for name, own in (found or {}).items()}

    def sample(self, path: Path, pages: int, seconds: float) -> tuple[dict[bytes, Entry], bool]:
        found: dict[str, Object] = {}
        deadline, is_all = time.monotonic() + seconds, True
        for page in self._bucket.pages(self._key(path)):
            found |= page
            if len(page) < PAGE:
                break
            if len(found) >= pages * PAGE or time.monotonic() > deadline:
                is_all = False
                break
        directories = {key.partition("/")[0] for key in found if "/" in key}
        # Here a directory's marker looks just like an empty file.
        files = (
            n for n, own in found.items() if own.size and "/" not in n and n not in directories
        )
        return {name.encode(): self._entry(found[name]) for name in files if name}, is_all

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        return self._bucket.read(self._key(path), str(entry.serial), start, stop)

    def identity(self, path: Path, entry: Entry, block_size: int) -> object:
        version = entry.serial or entry.mtime_ns
        return self._bucket.url, block_size, self._key(path), entry.size, version

    def trouble(self) -> str:
        return self._bucket.last_fault
