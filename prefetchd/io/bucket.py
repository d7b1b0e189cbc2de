"""The `Source` for a table that is named by its URL, with nothing mounted."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from ..errors import FileMissingError, ReadError
from ..model import File
from ..settings.urls import split_url
from ..system.bucket import Bucket, Object
from ..system.source import Polling, Source
from .pool import alive

T = TypeVar("T")
_AT_ONCE = 32
_TRIES = 6


class BucketReader(Source):
    """Paths are URLs. A table may keep files in other buckets."""

    def __init__(self, table: str) -> None:
        url, prefix = split_url(table)
        self._buckets = {url: Bucket(url, _TRIES)}
        self._buckets[url].probe(prefix)
        self._etags: dict[str, str] = {}

    @contextmanager
    def _at(self, path: str) -> Iterator[tuple[Bucket, str]]:
        url, key = split_url(path)
        if url not in self._buckets:
            self._buckets[url] = Bucket(url, _TRIES)
        try:
            yield self._buckets[url], key
        except FileNotFoundError:
            raise FileMissingError(f"{path}: no such object; was it removed?", path) from None
        except OSError as error:
            raise ReadError(f"{path}: {error.strerror}", path) from None
        alive()

    def _file(self, path: str, found: Object) -> File:
        self._etags[path] = found.etag
        return File(path, found.size, found.mtime_ns, path)

    def stat(self, path: str) -> File:
        with self._at(path) as (bucket, key):
            return self._file(path, bucket.head(key))

    def signature(self, path: str) -> object | None:
        with self._at(path) as (bucket, key):
            try:
                return bucket.head(key) if key else True
            except FileNotFoundError:
                return bucket.is_prefix(key) or None

    def names(self, directory: str) -> list[str] | None:
        with self._at(directory) as (bucket, key):
            found = bucket.children(key)
        return None if found is None else list(found)

    def walk(self, directory: str) -> list[File]:
        with self._at(directory) as (bucket, key):
            if (found := bucket.children(key)) is None:
                raise FileNotFoundError
        files = [self._file(f"{directory}/{name}", own) for name, own in found.items() if own]
        inner = (self.walk(f"{directory}/{name}") for name, own in found.items() if not own)
        return [*files, *(file for own in inner for file in own)]

    def polling(self, directory: str) -> Polling:
        return Polling(may_probe=True, directory_times=False)

    def read(self, file: File, start: int, stop: int) -> bytes:
        with self._at(file.path) as (bucket, key):
            return (
                bytes(bucket.read(key, self._etags[file.path], start, stop))
                if stop > start
                else b""
            )

    def each(self, work: Callable[[T], None], items: Sequence[T], path: Callable[[T], str]) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for _ in pool.map(work, items):
                alive()

    def fetches_whole_files(self, directory: str) -> bool:
        return False
