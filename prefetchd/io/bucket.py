"""The `Source` for a table that is named by its URL, or for a directory that is read like one."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TypeVar

from ..errors import (
    FileMissingError,
    PrefetchError,
    ReadError,
    RefusedError,
    ReplacedError,
    StoreDownError,
    StoreError,
    UnreachableError,
)
from ..model import File
from ..settings.urls import is_url, split_url
from ..system.bucket import HEADS_A_LISTING, PAGE, UNTOLD, Bucket, Names, Object
from ..system.faults import Outlook, StoreFault
from ..system.folder import Folder
from ..system.source import Polling, Source
from .pool import alive

T = TypeVar("T")

_AT_ONCE = 32


class MisledError(ReplacedError):
    """A listing or a HEAD gave another ETag than the GET. Asking again will mend that."""


def _failure(fault: StoreFault, path: str) -> PrefetchError:
    kind: type[PrefetchError] = StoreDownError if fault.outlook is Outlook.PASSING else StoreError
    kind = RefusedError if fault.is_refusal else kind
    return kind(f"cannot read {path}: {fault.cause}{fault.fix}", path)


class BucketReader(Source):
    """A table may keep files in other buckets. It asks about each object once."""

    def __init__(self, table: str, is_patient: bool = False) -> None:
        """With `is_patient`, it outlasts an outage of any length."""
        url, self._is_patient = split_url(table)[0], is_patient
        self._is_remote = is_url(table)
        self._buckets: dict[str, Bucket | Folder] = {
            url: Bucket(url, is_patient) if url else Folder()
        }
        self._objects: dict[str, Object] = {}
        self._used: set[str] = set()  # those of which a byte was read, and which must not change
        self._doubted: set[str] = set()

    def _learn(self, directory: str, names: Mapping[str, Object | None]) -> None:
        found = {f"{directory}/{n}": own for n, own in names.items() if own and own.etag != UNTOLD}
        self._objects |= {path: own for path, own in found.items() if path not in self._objects}

    def _listing(self, directory: str) -> Names | None:
        with self._at(directory) as (bucket, key):
            found = bucket.children(key)
        self._learn(directory, found or {})
        return found

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[Bucket | Folder, str]]:
        if is_url(path) != self._is_remote:
            raise UnreachableError(f"{path} is not where its table is, so it is not fetched", path)
        url, key = split_url(path)
        if url not in self._buckets:
            self._buckets[url] = Bucket(url, self._is_patient)
        try:
            yield self._buckets[url], key
        except FileNotFoundError:
            raise FileMissingError(f"{path}: no such object; was it removed?", path) from None
        except StoreFault as fault:
            raise _failure(fault, path) from None
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise ReadError(f"{path}: {error.strerror}", path) from None
            raise self._replaced(self._buckets[url], path) from None
        alive()

    def _replaced(self, bucket: Bucket | Folder, path: str) -> ReplacedError:
        problem = f"{path} was replaced while it was read; run the command again"
        if bucket.believes_listings or path in self._used or path in self._doubted:
            return ReplacedError(problem, path)
        self._doubted.add(path)
        self._objects = {
            own: self._objects[own] for own in self._used.copy() if own in self._objects
        }
        return MisledError(problem, path)

    def _object(self, path: str) -> Object:
        if (found := self._objects.get(path)) is None:
            with self._at(path) as (bucket, key):
                found = self._objects.setdefault(path, bucket.head(key))
        return found

    def stat(self, path: str) -> File:
        found = self._object(path)
        return File(path, found.size, found.mtime_ns, self.for_lance(path))

    def file_signature(self, path: str) -> object | None:
        with suppress(FileMissingError):
            return self._object(path)
        return None

    def signature(self, path: str) -> object | None:
        if self._is_remote and not is_url(path):
            return os.path.exists(path) or None
        with suppress(RefusedError):  # then reading what lies there will tell
            if found := not split_url(path)[1] or self.file_signature(path):
                return found
            with self._at(path) as (bucket, key):
                return bucket.is_prefix(key) or None
        return True

    def names(self, directory: str) -> list[str] | None:
        return None if (found := self._listing(directory)) is None else list(found)

    def first_names(self, directory: str) -> tuple[list[str] | None, bool]:
        with self._at(directory) as (bucket, key):
            found, is_all = bucket.first_children(key, checks=False)  # a job waits for this
        self._learn(directory, found or {})
        return None if found is None else list(found), is_all

    def walk(self, directory: str) -> list[File]:
        if (found := self._listing(directory)) is None:
            raise FileMissingError(f"{directory}: no such object; was it removed?", directory)
        files = [self.stat(f"{directory}/{name}") for name, own in found.items() if own]
        inner = (self.walk(f"{directory}/{name}") for name, own in found.items() if not own)
        return [*files, *(file for own in inner for file in own)]

    def polling(self, directory: str) -> Polling:
        return Polling(may_probe=True, directory_times=False, is_priced=self._is_remote)

    def read(self, file: File, start: int, stop: int) -> bytes:
        try:
            data = self._read(file, start, stop)
        except MisledError:
            data = self._read(file, start, stop)
        self._used.add(file.path)
        return data

    def _read(self, file: File, start: int, stop: int) -> bytes:
        expected = self._object(file.path)
        with self._at(file.path) as (bucket, key):
            return bytes(bucket.read(key, expected, start, stop)) if stop > start else b""

    def each(self, work: Callable[[T], None], items: Sequence[T], path: Callable[[T], str]) -> None:
        unknown = {own for own in map(path, items) if own not in self._objects}
        for directory, count in Counter(own.rpartition("/")[0] for own in unknown).items():
            if pages := int(count / HEADS_A_LISTING):
                self._sample(directory, pages)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for _ in pool.map(work, items):
                alive()

    def _sample(self, directory: str, pages: int) -> None:
        """Learns of many objects at once. Those that it does not reach are asked for singly."""
        with suppress(PrefetchError), self._at(directory) as (bucket, key):
            for page in islice(bucket.pages(key), pages):
                self._learn(directory, {name: own for name, own in page.items() if own.size})
                if len(page) < PAGE:
                    break

    def fetches_whole_files(self, directory: str) -> bool:
        return False
