"""A bucket as the origin: keys are files, and their prefixes are directories."""

import contextlib
import errno
import logging
import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import NamedTuple

from ..errors import MountError, os_error
from ..settings.urls import split_url
from ..system.bucket import PAGE, UNTOLD, Bucket, Object
from ..system.faults import StoreFault
from ..system.folder import Folder
from .origin import Entry, Listing, Path, unused_name

log = logging.getLogger(__name__)
_COMPLAINT_SECONDS = 60.0


class Owner(NamedTuple):
    """A bucket has no owners or modes of its own."""

    uid: int
    gid: int
    umask: int


def directory_of(owner: Owner) -> Entry:
    now, mode = time.time_ns(), stat.S_IFDIR | 0o555 & ~owner.umask
    return Entry(mode, 1, owner.uid, owner.gid, 0, now, now, now, 0)


class Objects:
    is_bucket = True

    def __init__(self, url: str, owner: Owner, starts: Sequence[str] | None = None) -> None:
        """The directories `starts`, and those above them, are taken to exist without asking.

        They are given for a job, whose keys need not be allowed to list.
        """
        self.name, self._owner, self._may_guess = url, owner, starts is not None
        self._url, self._prefix = split_url(url)
        self._starts = [tuple(filter(None, os.fsencode(own).split(b"/"))) for own in starts or [""]]
        self._directory = directory_of(owner)
        self._helpers = ThreadPoolExecutor(32)
        self._client: Bucket | Folder | None = None if self._url else Folder()
        self._connecting = threading.Lock()
        self._failure: dict[str, object] = {}
        self._complained_at: dict[tuple[int, str], float] = {}  # by status and code

    def connect(self) -> Bucket | Folder:
        """Asks the store nothing. Raises MountError."""
        with self._connecting:
            self._client = self._client or Bucket(self._url, is_patient=self._may_guess)
            return self._client

    @property
    def _bucket(self) -> Bucket | Folder:
        try:
            return self._client or self.connect()
        except MountError as error:
            log.error("%s", error)
            raise os_error(errno.EIO) from None

    def probe(self) -> bool:
        """Whether anything lies there. Raises MountError. After it, outages are waited out."""
        bucket = self.connect()
        try:
            has_any = bucket.is_prefix(self._prefix)
        except StoreFault as fault:
            problem = f"cannot list {self.name}: {fault.cause}{fault.fix}"
            raise MountError(problem, self.name) from None
        except FileNotFoundError:
            problem = f"there is no {self._url}; check the bucket's name, and the endpoint"
            raise MountError(problem, self.name) from None
        bucket.outlast_outages()
        return has_any

    @contextlib.contextmanager
    def _explaining(self, path: Path, is_new: bool) -> Iterator[None]:
        """A reader gets only an errno, so the reason goes to the log and the statistics.

        A refusal is EACCES only if `is_new`: keys that expire must not take away what is known.
        """
        try:
            yield
        except StoreFault as fault:
            message = f"cannot read {self.name_of(path)}: {fault.cause}{fault.fix}"
            self._failure = {"message": message, "is_refusal": fault.is_refusal, "at": time.time()}
            now, kind = time.monotonic(), (fault.status, fault.code)
            if now > self._complained_at.get(kind, -inf) + _COMPLAINT_SECONDS:
                self._complained_at[kind] = now
                log.warning("%s", message)
            raise os_error(errno.EACCES if is_new and fault.is_refusal else errno.EIO) from None

    def _key(self, path: Path) -> str:
        try:
            return "/".join(filter(None, [self._prefix, *(name.decode() for name in path)]))
        except UnicodeError:
            raise os_error(errno.ENOENT) from None

    def _entry(self, found: Object | None) -> Entry:
        if found is None:
            return self._directory
        (uid, gid, umask), (size, ns, etag) = self._owner, found
        mode = stat.S_IFREG | 0o444 & ~umask
        return Entry(mode, 1, uid, gid, size, ns, ns, ns, etag, is_guess=etag == UNTOLD)

    def _is_given(self, path: Path) -> bool:
        return any(path == start[: len(path)] for start in self._starts)

    def look(self, path: Path, known: Entry | None, is_file: bool = False) -> Entry:
        """A key that is also a prefix is a directory."""
        if self._is_given(path):
            return self._directory
        bucket, key = self._bucket, self._key(path)
        is_known_file = known is not None and stat.S_ISREG(known.mode)
        with self._explaining(path, is_new=known is None):
            if not (is_file or is_known_file):
                return self._look_both_ways(bucket, key, is_directory=known is self._directory)
            try:
                return self._entry(bucket.head(key))
            except FileNotFoundError:
                if not is_file and bucket.is_prefix(key):
                    return self._directory
                raise

    def _look_both_ways(self, bucket: Bucket | Folder, key: str, is_directory: bool) -> Entry:
        head = None if is_directory else self._helpers.submit(bucket.head, key)
        try:
            if bucket.is_prefix(key):
                return self._directory
        except StoreFault as fault:
            if not (fault.is_refusal and head):
                raise
            if self._may_guess and isinstance(head.exception(), FileNotFoundError | StoreFault):
                return self._directory._replace(is_guess=True)  # what lies under it will tell
        return self._entry(head.result() if head else bucket.head(key))

    def ping(self, directory: Path) -> None:
        self._bucket.head(self._key((*(directory or self._starts[0]), unused_name().encode())))

    def listing(self, path: Path, known: dict[bytes, bool], is_first: bool) -> Listing:
        bucket, key = self._bucket, self._key(path)
        with self._explaining(path, is_new=not known):
            found, is_all = bucket.first_children(key) if is_first else (bucket.children(key), True)
        if found is None and not self._is_given(path):
            raise os_error(errno.ENOENT)
        entries = {name.encode(): self._entry(own) for name, own in (found or {}).items()}
        told = {n: None if e.is_guess and known.get(n) is False else e for n, e in entries.items()}
        return Listing(told, is_all)

    def sample(self, path: Path, pages: float, seconds: float) -> Listing:
        found: dict[str, Object] = {}
        deadline, is_all, count = time.monotonic() + seconds, True, 0
        for count, page in enumerate(self._bucket.pages(self._key(path)), 1):
            found |= page
            if len(page) < PAGE:
                break
            if count >= pages or time.monotonic() > deadline:
                is_all = False
                break
        directories = {key.partition("/")[0] for key in found if "/" in key}
        # Here a directory's marker looks just like an empty file.
        files = (
            n for n, own in found.items() if own.size and "/" not in n and n not in directories
        )
        return Listing({n.encode(): self._entry(found[n]) for n in files if n}, is_all, count)

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        expected = Object(entry.size, entry.mtime_ns, str(entry.serial))
        with self._explaining(path, is_new=True):
            return self._bucket.read(self._key(path), expected, start, stop)

    def identity(self, path: Path, entry: Entry, block_size: int) -> object:
        version = entry.serial or entry.mtime_ns
        return self._url, block_size, self._key(path), entry.size, version

    def name_of(self, path: Path) -> str:
        return f"{self._url}/{self._key(path)}"

    def facts(self) -> dict[str, object]:
        client, failure = self._client, self._failure
        return {
            "last_fault": failure.get("message") or (client.last_fault() if client else ""),
            "last_failure": failure,
            "outage": client.outage() if client else "",
        }
