"""The `Source` for a table that is named by its URL, or for a directory that is read like one."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TypeVar

from ..errors import FileMissingError, PrefetchError, ReadError, UnreachableError
from ..model import File
from ..settings.urls import is_url, split_url
from ..system.bucket import PAGE, Bucket, Object
from ..system.folder import Folder
from ..system.source import Polling, Source
from .pool import alive

T = TypeVar("T")
Listing = dict[str, Object | None] | None

_AT_ONCE = 32
_HEADS_A_LISTING = 12  # which is what one costs on S3
_TRIES = 6


class BucketReader(Source):
    """A table may keep files in other buckets. It asks about each object once."""

    def __init__(self, table: str) -> None:
        url, prefix = split_url(table)
        self._tries: int | None = _TRIES
        self._at_once = _AT_ONCE
        self._is_remote = is_url(table)
        self._buckets: dict[str, Bucket | Folder] = {url: Bucket(url, _TRIES) if url else Folder()}
        self._objects: dict[str, Object] = {}
        # Asked along with the probe, since each round trip delays a job's start.
        self._early = {path: self._listing_soon(path) for path in (table, f"{table}/_versions")}
        self._buckets[url].probe(prefix)

    def _listing_soon(self, directory: str) -> "Future[Listing]":
        future: Future[Listing] = Future()

        def ask() -> None:
            try:
                future.set_result(self._listing(directory))
            except PrefetchError as error:
                future.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        return future

    def _listing(self, directory: str) -> Listing:
        with self._at(directory) as (bucket, key):
            found = bucket.children(key)
        self._objects |= {f"{directory}/{n}": own for n, own in (found or {}).items() if own}
        return found

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[Bucket | Folder, str]]:
        if is_url(path) != self._is_remote:
            raise UnreachableError(f"{path} is not where its table is, so it is not fetched", path)
        url, key = split_url(path)
        if url not in self._buckets:
            self._buckets[url] = Bucket(url, self._tries)
        try:
            yield self._buckets[url], key
        except FileNotFoundError:
            raise FileMissingError(f"{path}: no such object; was it removed?", path) from None
        except OSError as error:
            raise ReadError(f"{path}: {error.strerror}", path) from None
        alive()

    def _object(self, path: str) -> Object:
        if path not in self._objects:
            with self._at(path) as (bucket, key):
                self._objects[path] = bucket.head(key)
        return self._objects[path]

    def stat(self, path: str) -> File:
        found = self._object(path)
        return File(path, found.size, found.mtime_ns, self.for_lance(path))

    def signature(self, path: str) -> object | None:
        if path in self._early:
            return self.names(path)
        if self._is_remote and not is_url(path):
            return os.path.exists(path) or None
        try:
            return self._object(path) if split_url(path)[1] else True
        except FileMissingError:
            with self._at(path) as (bucket, key):
                return bucket.is_prefix(key) or None

    def names(self, directory: str) -> list[str] | None:
        early = self._early.get(directory)
        found = early.result() if early else self._listing(directory)
        return None if found is None else list(found)

    def walk(self, directory: str) -> list[File]:
        if (found := self._listing(directory)) is None:
            raise FileMissingError(f"{directory}: no such object; was it removed?", directory)
        files = [self.stat(f"{directory}/{name}") for name, own in found.items() if own]
        inner = (self.walk(f"{directory}/{name}") for name, own in found.items() if not own)
        return [*files, *(file for own in inner for file in own)]

    def polling(self, directory: str) -> Polling:
        return Polling(may_probe=True, directory_times=False)

    def read(self, file: File, start: int, stop: int) -> bytes:
        etag = self._object(file.path).etag
        with self._at(file.path) as (bucket, key):
            return bytes(bucket.read(key, etag, start, stop)) if stop > start else b""

    def each(self, work: Callable[[T], None], items: Sequence[T], path: Callable[[T], str]) -> None:
        unknown = {own for own in map(path, items) if own not in self._objects}
        for directory, count in Counter(own.rpartition("/")[0] for own in unknown).items():
            if count >= _HEADS_A_LISTING:
                self._sample(directory, count // _HEADS_A_LISTING)
        with ThreadPoolExecutor(self._at_once) as pool:
            for _ in pool.map(work, items):
                alive()

    def _sample(self, directory: str, pages: int) -> None:
        """Learns of many objects at once. Those that it does not reach are asked for singly."""
        with suppress(PrefetchError), self._at(directory) as (bucket, key):
            for page in islice(bucket.pages(key), pages):
                found = {f"{directory}/{name}": own for name, own in page.items() if own.size}
                self._objects |= {p: own for p, own in found.items() if p not in self._objects}
                if len(page) < PAGE:
                    break

    def fetches_whole_files(self, directory: str) -> bool:
        return False
