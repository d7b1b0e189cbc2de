"""A bucket as the origin: keys are files, and their prefixes are directories."""

import contextlib
import errno
import logging
import os
import re
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..errors import MountError, os_error
from ..settings.urls import split_url
from ..system.bucket import PAGE, Bucket, Object
from ..system.faults import StoreFault
from ..system.folder import Folder
from .origin import Entry, Path, unused_name

log = logging.getLogger(__name__)


class Owner(NamedTuple):
    """A bucket has no owners or modes of its own."""

    uid: int
    gid: int
    umask: int


def _directory(owner: Owner) -> Entry:
    now, mode = time.time_ns(), stat.S_IFDIR | 0o555 & ~owner.umask
    return Entry(mode, 1, owner.uid, owner.gid, 0, now, now, now, 0)


class Objects:
    is_bucket = True

    def __init__(self, url: str, owner: Owner, start: str = "") -> None:
        """The directory `start`, and those above it, are taken to exist without asking."""
        self.name, self._owner = url, owner
        self._url, self._prefix = split_url(url)
        self._start = tuple(name.encode() for name in start.split("/") if name)
        self._directory = _directory(owner)
        self._helpers = ThreadPoolExecutor(32)
        self._client: Bucket | Folder | None = None if self._url else Folder()
        self._connecting = threading.Lock()

    def connect(self) -> Bucket | Folder:
        """Asks the store nothing. Raises MountError."""
        with self._connecting:
            self._client = self._client or Bucket(self._url)
            return self._client

    @property
    def _bucket(self) -> Bucket | Folder:
        try:
            return self._client or self.connect()
        except MountError as error:
            log.error("%s", error)
            raise os_error(errno.EIO) from None

    def probe(self) -> bool:
        """Whether anything lies there. Raises MountError."""
        return self.connect().probe(self._prefix)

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

    def ping(self, directory: Path) -> None:
        self._bucket.head(self._key((*(directory or self._start), unused_name().encode())))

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
        return self._url, block_size, self._key(path), entry.size, version

    def name_of(self, path: Path) -> str:
        return f"{self._url}/{self._key(path)}"

    def trouble(self) -> str:
        return self._client.last_fault if self._client else ""


class Buckets:
    """Every bucket of a table's kind, each a directory. A clone has files in other buckets."""

    is_bucket = True

    def __init__(self, table_url: str, owner: Owner) -> None:
        self.name, start = split_url(table_url)
        self._scheme, _, name = self.name.partition("://")
        self._owner, self._top = owner, _directory(owner)
        self._first = Objects(self.name, owner, start)
        self._buckets = {name.encode(): self._first}

    def connect(self) -> None:
        """Ahead of the first lookup."""
        with contextlib.suppress(MountError):
            self._first.connect()

    def _of(self, path: Path) -> Objects:
        if (found := self._buckets.get(path[0])) is None:
            if not re.fullmatch(rb"\w[\w.-]*", path[0]):
                raise os_error(errno.ENOENT)
            url = f"{self._scheme}://{os.fsdecode(path[0])}"
            found = self._buckets.setdefault(path[0], Objects(url, self._owner))
        return found

    def look(self, path: Path, known: Entry | None) -> Entry:
        return self._of(path).look(path[1:], known) if path else self._top

    def ping(self, directory: Path) -> None:
        self._first.ping(())

    def listing(self, path: Path, known: dict[bytes, bool]) -> dict[bytes, Entry | None]:
        if path:
            return self._of(path).listing(path[1:], known)
        return {name: self.look((name,), None) for name in list(self._buckets)}

    def sample(self, path: Path, pages: int, seconds: float) -> tuple[dict[bytes, Entry], bool]:
        return self._of(path).sample(path[1:], pages, seconds) if path else ({}, True)

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        return self._of(path).read(path[1:], entry, start, stop)

    def identity(self, path: Path, entry: Entry, block_size: int) -> object:
        return self._of(path).identity(path[1:], entry, block_size)

    def name_of(self, path: Path) -> str:
        return self._of(path).name_of(path[1:]) if path else self.name

    def trouble(self) -> str:
        return next(filter(None, (own.trouble() for own in list(self._buckets.values()))), "")
