"""Blocking calls on one bucket, through obstore. Every failure is an OSError with no secret."""

import errno
import itertools
import logging
import queue
import random
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..errors import MountError, os_error
from .client import Client
from .faults import Outlook, StoreFault, is_bad_name

log = logging.getLogger(__name__)
T = TypeVar("T")
PAGE = 1000  # keys in one answer to a listing
_PIECE = 256 << 10  # small enough to stay in the processor's cache until it is written
_LONGEST_PAUSE = 5.0
_COMPLAINT_SECONDS = 60.0
_PROBE_TRIES = 3
_PROBE_SECONDS = 8
_FIXES = {
    401: "check the keys",
    403: "check the keys, and that they may list and read it",
    404: "check the bucket's name, and the endpoint",
}


class Object(NamedTuple):
    size: int
    mtime_ns: int
    etag: str


def _object(meta: Mapping[str, Any]) -> Object:
    etag = (meta["e_tag"] or "").strip('"')
    # Only listings give fractions of a second. The ETag takes their place, so that readers who go
    # by size and time can tell apart two writes within one second.
    mtime_ns = int(meta["last_modified"].timestamp()) * 10**9 + zlib.crc32(etag.encode()) % 10**6
    return Object(meta["size"], mtime_ns, etag)


class Bucket:
    def __init__(self, url: str, tries: int | None = None) -> None:
        """`url` is the bucket's own. Without `tries`, a fault that may pass is retried for good."""
        self.url, self.tries = url, tries
        self.last_fault = ""
        self._complained_at = -_COMPLAINT_SECONDS
        self._client = Client(url)

    @property
    def _store(self) -> Any:
        return self._client.store

    def probe(self, prefix: str) -> bool:
        """Whether anything lies under `prefix`. Failing that, a MountError within seconds."""
        answers: queue.SimpleQueue[bool | OSError] = queue.SimpleQueue()

        def ask() -> None:
            try:
                answers.put(self._call(lambda: self._has_any(prefix), _PROBE_TRIES))
            except OSError as error:
                answers.put(error)

        threading.Thread(target=ask, daemon=True).start()
        try:
            answer = answers.get(timeout=_PROBE_SECONDS)
        except queue.Empty:
            answer = StoreFault(f"no answer within {_PROBE_SECONDS} s", Outlook.PASSING)
        if isinstance(answer, bool):
            return answer
        fix = _FIXES.get(
            getattr(answer, "status", 404), "check the endpoint, the region and the keys"
        )
        place = f"{self.url}/{prefix}".rstrip("/")
        raise MountError(f"cannot list {place}: {answer.strerror}; {fix}", place)

    def head(self, key: str) -> Object:
        return _object(self._call(lambda: self._store.head(key), self.tries))

    def is_prefix(self, key: str) -> bool:
        return self._call(lambda: self._has_any(key), self.tries)

    def _has_any(self, prefix: str) -> bool:
        from obstore.exceptions import InvalidPathError

        try:
            return next(self._store.list(prefix or None, chunk_size=1), None) is not None
        except InvalidPathError:
            return True

    def children(self, prefix: str) -> dict[str, Object | None] | None:
        """The names just under `prefix`, with None for a directory. None if there is nothing."""
        found = self._call(lambda: self._store.list_with_delimiter(prefix or None), self.tries)
        if not found["objects"] and not found["common_prefixes"]:
            return None
        skip = len(prefix) + bool(prefix)  # which leaves nothing of the directory's own marker
        names: dict[str, Object | None] = {m["path"][skip:]: _object(m) for m in found["objects"]}
        names |= dict.fromkeys(path[skip:] for path in found["common_prefixes"])
        names.pop("", None)
        return names

    def pages(self, prefix: str) -> Iterator[dict[str, Object]]:
        """All keys under `prefix`, at any depth, a request at a time. Nothing is retried."""
        stream, skip = self._store.list(prefix or None, chunk_size=PAGE), len(prefix) + bool(prefix)
        while page := self._call(lambda: next(stream, None), 1):
            yield {meta["path"][skip:]: _object(meta) for meta in page}

    def read(self, key: str, etag: str, start: int, stop: int) -> memoryview:
        """Raises ESTALE unless the bytes are those of the object with this ETag."""

        def get() -> memoryview:
            if len(data := memoryview(self._get(key, etag, start, stop).bytes())) != stop - start:
                raise ValueError("the store sent too few bytes")
            return data

        return self._call(get, self.tries)

    def stream(self, key: str, etag: str, start: int, stop: int) -> Iterator[memoryview]:
        """The same in pieces, as they arrive. After a fault it goes on where it was."""
        answers: list[Iterator[Any]] = []

        def more() -> memoryview:
            own = answers.pop() if answers else self._get(key, etag, start, stop).stream(_PIECE)
            if not 0 < len(data := memoryview(next(own, b""))) <= stop - start:
                raise ValueError("the store sent too few bytes, or too many")
            answers.append(own)
            return data

        while start < stop:
            yield (data := self._call(more, self.tries))
            start += len(data)

    def _get(self, key: str, etag: str, start: int, stop: int) -> Any:
        options = {"range": (start, stop), **({"if_match": f'"{etag}"'} if etag else {})}
        answer = self._store.get(key, options=options)
        if _object(answer.meta).etag != etag:  # not every store heeds If-Match
            raise os_error(errno.ESTALE)
        return answer

    def _call(self, request: Callable[[], T], tries: int | None) -> T:
        from obstore.exceptions import BaseError, InvalidPathError

        for tried in itertools.count(1):
            used = self._store
            try:
                return request()
            except InvalidPathError as error:
                cause = f"a key there is not a valid path: {str(error).splitlines()[0][-200:]}"
                fault = StoreFault(cause, Outlook.LASTING)
            except (BaseError, ValueError) as error:
                if is_bad_name(error):
                    raise os_error(errno.ENOENT) from None
                fault = self._client.fault(error)
            except FileNotFoundError:
                raise os_error(errno.ENOENT) from None
            if fault.status in (412, 416):
                raise os_error(errno.ESTALE)
            if self._client.recover(used, fault):
                continue
            may_pass = fault.outlook is not Outlook.LASTING
            self.last_fault = fault.strerror or ""
            if tries is None and time.monotonic() > self._complained_at + _COMPLAINT_SECONDS:
                self._complained_at = time.monotonic()
                log.warning("%s: %s%s", self.url, fault.strerror, "; trying again" * may_pass)
            if not may_pass or tried == tries:
                raise fault
            time.sleep(min(0.05 * 2 ** min(tried, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1))
        raise AssertionError("unreachable")
