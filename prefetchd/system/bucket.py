"""Blocking calls on one bucket, through obstore. Every failure is an OSError with no secret."""

import errno
import itertools
import logging
import os
import queue
import random
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..errors import MountError, os_error
from .aws import profile_settings

log = logging.getLogger(__name__)
T = TypeVar("T")
PAGE = 1000  # keys in one answer to a listing
_PIECE = 256 << 10  # small enough to stay in the processor's cache until it is written
_LONGEST_PAUSE = 5.0
_COMPLAINT_SECONDS = 60.0
_PROBE_TRIES = 3
_PROBE_SECONDS = 8
_VARIABLES = {"s3": "AWS_", "az": "AZURE_", "gs": "GOOGLE_"}
_WAITS = {
    "READ_TIMEOUT": "30s",
    "TIMEOUT": "1h",
}  # for silence, and for a large block on a slow link
_FIXES = {
    401: "check the keys",
    403: "check the keys, and that they may list and read it",
    404: "check the bucket's name, and the endpoint",
}


class Object(NamedTuple):
    size: int
    mtime_ns: int
    etag: str


class StoreFault(OSError):
    """`status` is the store's HTTP status, or 0 if it gave none."""

    def __init__(self, cause: str, status: int) -> None:
        super().__init__(errno.EIO, cause)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


def _object(meta: Mapping[str, Any]) -> Object:
    etag = (meta["e_tag"] or "").strip('"')
    # Only listings give fractions of a second. The ETag takes their place, so that readers who go
    # by size and time can tell apart two writes within one second.
    mtime_ns = int(meta["last_modified"].timestamp()) * 10**9 + zlib.crc32(etag.encode()) % 10**6
    return Object(meta["size"], mtime_ns, etag)


def _fault(error: Exception) -> StoreFault:
    """The library's messages quote URLs and answers, either of which may hold a key."""
    text = str(error)
    if answer := re.search(r"status code: (\d{3}) ([A-Za-z ]*)", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return StoreFault(
            f"the store answers {answer[1]} {code[1] if code else answer[2]}", int(answer[1])
        )
    if "redirect" in text.lower():
        return StoreFault("the store says that it is in another region; set AWS_REGION", 301)
    if "BadScheme" in text:
        return StoreFault("its endpoint is plain HTTP; set AWS_ALLOW_HTTP=true to allow that", 400)
    if "builder error" in text:
        return StoreFault("no HTTP client can be made; is ca-certificates installed?", 400)
    cause = re.sub(r"\w+://\S+( in \S+)?", "", text.partition("\n")[0]).rpartition(" - ")[2]
    cause += "".join(f" ({reason})" for reason in re.findall(r'message: "([^"]+)"', text)[-1:])
    if re.search(r"169\.254\.|metadata\.google", text):
        cause = "no keys are set, and no cloud metadata service gives any"
    for name, value in os.environ.items():
        if len(value) > 5 and re.search("KEY|SECRET|TOKEN|PASSWORD", name):
            cause = cause.replace(value, f"${name}")
    return StoreFault(cause[:300], 0)


def _connect(url: str) -> Any:
    from obstore.store import from_url

    prefix = _VARIABLES[url[:2]]
    # As variables, since `client_options` would replace all that the user's variables say.
    for name, value in [
        *((prefix + key, wait) for key, wait in _WAITS.items()),
        *os.environ.items(),
    ]:
        if name.startswith(prefix):
            os.environ[name] = value.strip()  # a line end from a key file would go into a header
    # The library's retries reuse a request's signature, so they cannot go on for long.
    options: dict[str, Any] = {"retry_config": {"max_retries": 0}}
    options |= profile_settings() if url.startswith("s3:") else {}
    try:
        return from_url(url, **options)
    except Exception as error:
        raise MountError(f"cannot use {url}: {_fault(error).strerror}", url) from None


class Bucket:
    def __init__(self, url: str, tries: int | None = None) -> None:
        """`url` is the bucket's own. Without `tries`, a fault that may pass is retried for good."""
        self.url, self.tries = url, tries
        self.last_fault = ""
        self._complained_at = -_COMPLAINT_SECONDS
        self._store = _connect(url)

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
            answer = StoreFault(f"no answer within {_PROBE_SECONDS} s", 0)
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
            try:
                return request()
            except InvalidPathError as error:
                fault = StoreFault(
                    f"a key there is not a valid path: {str(error).splitlines()[0][-200:]}", 400
                )
            except (BaseError, ValueError) as error:
                if "Could not parse path" in str(error):  # so no listing could show it either
                    raise os_error(errno.ENOENT) from None
                fault = _fault(error)
            except FileNotFoundError:
                raise os_error(errno.ENOENT) from None
            if fault.status in (412, 416):
                raise os_error(errno.ESTALE)
            self.last_fault = fault.strerror or ""
            if tries is None and time.monotonic() > self._complained_at + _COMPLAINT_SECONDS:
                self._complained_at = time.monotonic()
                log.warning("%s: %s%s", self.url, fault.strerror, "; trying again" * fault.may_pass)
            if not fault.may_pass or tried == tries:
                raise fault
            time.sleep(min(0.05 * 2 ** min(tried, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1))
        raise AssertionError("unreachable")
