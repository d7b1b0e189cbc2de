"""A job's table in its bucket, with the cache in front."""

import contextlib
import threading
import time
from collections.abc import Iterator

from ..cache import Cache, Entry, NoRoom, bucket_key
from ..errors import NotCachedError, PrefetchError
from ..model import File, FilePlan
from ..ranges import Range, align, split, total
from ..settings.urls import on_a_jobs_mount, scheme_of, split_url
from ..system.bucket import Bucket, Object
from ..system.folder import Folder
from .blame import store_failure
from .bucket import BucketReader
from .throttle import Throttle

LONGEST_FETCH = 16 << 20


class CachedBucket(BucketReader):
    """What a planner reads is stored, so that it is fetched once."""

    def __init__(
        self, table: str, cache: Cache | None, throttle: Throttle, is_patient: bool = False
    ) -> None:
        self._table, self._cache = table, cache
        self._lock = threading.Lock()
        self._room = cache.room() if cache else 0  # for a planner's reads, which nobody has claimed
        self.mount_point: str | None = None  # of the job's own mount, which shows every bucket
        self.fetched_bytes = 0
        self._throttle = throttle
        self._asking = 0
        self._answered_at = 0.0
        super().__init__(table, is_patient)

    @contextlib.contextmanager
    def _at(self, path: str) -> Iterator[tuple[Bucket | Folder, str]]:
        with self._throttle.slot:
            self._count(asking=1)
            try:
                with super()._at(path) as place:
                    yield place
            finally:
                self._count(asking=-1)

    def silent_seconds(self) -> float:
        """For how long the store has been asked, and has sent nothing."""
        return time.monotonic() - self._answered_at if self._asking else 0

    def outlast_outages(self) -> None:
        """From now on a fault that may pass is retried for as long as it lasts."""
        self._is_patient = True
        for bucket in list(self._buckets.values()):
            bucket.outlast_outages()

    def last_fault(self) -> str:
        return max(bucket.last_fault() for bucket in list(self._buckets.values()))

    def for_lance(self, path: str) -> str:
        is_shown = self.mount_point and scheme_of(path) == scheme_of(self._table)
        return f"{self.mount_point}/{on_a_jobs_mount(path)}" if is_shown else path

    def store_failure(self, path: str, since: float) -> PrefetchError | None:
        return store_failure(self.mount_point, since) if self.mount_point else None

    def entry(self, file: File) -> Entry:
        return self._entry(file.path, self._object(file.path))

    def _entry(self, path: str, found: Object) -> Entry:
        assert self._cache is not None
        key = bucket_key(*split_url(path), found.size, found.version)
        return self._cache.entry(key, found.size, path, self._table)

    def fill(self, file: File, span: Range) -> None:
        """Gets these whole blocks into the cache."""

        def fetch(start: int, stop: int) -> Iterator[memoryview]:
            with self._at(file.path) as (bucket, key):
                for piece in bucket.stream(key, expected, start, stop):
                    self._count(len(piece))
                    self._used.add(file.path)
                    yield piece

        self._throttle.pay(span[1] - span[0])
        expected = self._object(file.path)
        try:
            self._entry(file.path, expected).fill(span, fetch)
        except OSError as error:
            why = "has no room for it" if isinstance(error, NoRoom) else f"fails ({error.strerror})"
            problem = f"{file.path}: the cache {why}; free its disk, or give another --cache-dir"
            raise NotCachedError(problem, file.path) from None

    def check(self, plan: FilePlan) -> None:
        """Reads what is cached of it. A block that fails its checksums counts as absent."""
        entry = self.entry(plan.file)
        entry.cached(entry.shape.numbers(plan.ranges), None, trusting=False)

    def _read(self, file: File, start: int, stop: int) -> bytes:
        with contextlib.suppress(NotCachedError, OSError):
            if self._cache and (data := self._through(self._cache, file, start, stop)) is not None:
                return data
        self._count(stop - start)
        return super()._read(file, start, stop)

    def _through(self, cache: Cache, file: File, start: int, stop: int) -> bytes | None:
        entry, blocks = self.entry(file), align([(start, stop)], cache.block_size, file.size)
        if (data := entry.read(start, stop)) is not None:
            return data
        with self._lock:
            if total(blocks) > self._room:
                return None
            self._room -= total(blocks)
        for span in split(entry.missing(blocks), LONGEST_FETCH):
            self.fill(file, span)
        return entry.read(start, stop)

    def _count(self, size: int = 0, asking: int = 0) -> None:
        with self._lock:
            if asking <= 0 or not self._asking:
                self._answered_at = time.monotonic()
            self.fetched_bytes += size
            self._asking += asking
