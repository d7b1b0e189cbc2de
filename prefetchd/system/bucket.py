"""Blocking calls on one bucket, through obstore. Every failure is an OSError with no secret.

Bytes are tied to an object's version by the headers of the very GET that brings them. A listing or
a HEAD tells that version more cheaply, but on some stores tells another, and is then not believed.
"""

import contextlib
import errno
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..errors import os_error
from .faults import Outlook, StoreFault
from .retrying import Requests

PAGE = 1000  # keys in one answer to a listing
HEADS_A_LISTING = 12.5  # which is what one costs on S3
UNTOLD = "?"  # in place of a listing's ETag that cannot be believed
_PIECE = 256 << 10  # small enough to stay in the processor's cache until it is written
_SAMPLES = 4  # of one listing's ETags


class Object(NamedTuple):
    size: int
    mtime_ns: int
    etag: str

    @property
    def version(self) -> str | int:
        return self.etag or self.mtime_ns

    def is_same(self, other: "Object") -> bool:
        return (self.size, self.version) == (other.size, other.version)


Names = dict[str, Object | None]  # None for a directory


def _object(meta: Mapping[str, Any]) -> Object:
    etag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    # Only listings give fractions of a second. The ETag takes their place, so that readers who go
    # by size and time can tell apart two writes within one second.
    mtime_ns = int(meta["last_modified"].timestamp()) * 10**9 + zlib.crc32(etag.encode()) % 10**6
    return Object(meta["size"], mtime_ns, etag)


def _shape(etag: str) -> str:
    """A store may list only one kind wrongly, such as those of uploads in parts."""
    return re.sub(r"\w+", "x", etag) + "0" * (not etag.partition("-")[0].strip("0"))


class Bucket:
    def __init__(self, url: str, is_patient: bool) -> None:
        """`url` is the bucket's own. With `is_patient`, it outlasts an outage of any length."""
        self._requests = Requests(url, is_patient)
        self.believes_listings = self._believes_heads = True
        self._right_shapes: set[str] = set()

    def outlast_outages(self) -> None:
        self._requests.is_patient = True

    def last_fault(self) -> str:
        return self._requests.last_fault

    def outage(self) -> str:
        """Why requests are waiting just now, if they are."""
        return self._requests.outages.current()

    def head(self, key: str) -> Object:
        try:
            found = self._head(key) if self._believes_heads else self._peek(key)
        except StoreFault as fault:
            if fault.outlook is not Outlook.LASTING:
                raise
            if fault.is_refusal:  # which under narrow keys is also the answer for an absent name
                with contextlib.suppress(StoreFault):
                    if self._listed(key) is None:
                        raise os_error(errno.ENOENT) from None
            found = self._peek(key)  # whose answer has a body, with the reason
        return found if found.version else self._peek(key)

    def _head(self, key: str) -> Object:
        return _object(self._requests.make(lambda store: store.head(key)))

    def _peek(self, key: str) -> Object:
        """What a GET tells of it."""
        try:
            options = {"range": (0, 1)}
            found = _object(self._requests.make(lambda store: store.get(key, options=options).meta))
        except StoreFault as fault:
            if fault.status != 416:
                raise
            return Object(0, 0, "empty")
        if not found.version:
            cause = "the store gives neither ETags nor times, so no cache can tell what has changed"
            raise StoreFault(cause, Outlook.LASTING)
        return found

    def _listed(self, key: str) -> Object | None:
        is_ordered = self._requests.client.lists_in_order

        def find(store: Any) -> Object | None:
            after = key[:-1].rstrip("/.") if is_ordered else None
            for (meta,) in store.list(key.rpartition("/")[0] or None, offset=after, chunk_size=1):
                if meta["path"] == key:
                    return _object(meta)
                if is_ordered and meta["path"] > key:
                    break
            return None

        return self._requests.make(find, may_take_long=True)

    def is_prefix(self, key: str) -> bool:
        from obstore.exceptions import InvalidPathError

        def has_any(store: Any) -> bool:
            try:
                return next(store.list(key or None, chunk_size=1), None) is not None
            except InvalidPathError:
                return True

        return self._requests.make(has_any)

    def children(self, prefix: str) -> Names | None:
        """The names just under `prefix`. None if there is nothing."""
        found = self._requests.make(
            lambda store: store.list_with_delimiter(prefix or None), may_take_long=True
        )
        if not found["objects"] and not found["common_prefixes"]:
            return None
        skip = len(prefix) + bool(prefix)
        names: Names = {**self._objects(prefix, found["objects"])}
        names |= dict.fromkeys(path[skip:] for path in found["common_prefixes"])
        names.pop("", None)
        return names

    def first_children(self, prefix: str, checks: bool = True) -> tuple[Names | None, bool]:
        """Those that sort first, in one request if the store has an order, and if that is all.

        Unless it `checks` their ETags, only the next GET will.
        """
        if not self._requests.client.lists_in_order:
            return self.children(prefix), True
        page: list[Any] = self._requests.make(
            lambda store: next(store.list(prefix, chunk_size=PAGE), [])
        )
        keys = [meta["path"] for meta in page]
        if len(page) == PAGE and keys != sorted(keys):
            return self.children(prefix), True
        found = self._objects(prefix, page, _SAMPLES * checks)
        names: Names = {name: own for name, own in found.items() if name and "/" not in name}
        names |= dict.fromkeys(name.partition("/")[0] for name in found if "/" in name)
        return names if page else None, len(page) < PAGE

    def pages(self, prefix: str) -> Iterator[dict[str, Object]]:
        """All keys under `prefix`, at any depth, a request at a time. Nothing is retried."""
        streams: list[Any] = []

        def more(store: Any) -> Any:
            stream = streams.pop() if streams else store.list(prefix or None, chunk_size=PAGE)
            page = next(stream, None)
            streams.append(stream)
            return page

        while self.believes_listings and (page := self._requests.once(more)):
            if (found := self._objects(prefix, page)) and self.believes_listings:
                yield found

    def _objects(
        self, prefix: str, listed: Iterable[Mapping[str, Any]], samples: int = _SAMPLES
    ) -> dict[str, Object]:
        """By their names under `prefix`, which leaves nothing of a directory's own marker."""
        found = {meta["path"]: _object(meta) for meta in listed}
        files = reversed([(key, own) for key, own in found.items() if own.size])
        kinds = {_shape(own.etag): (key, own) for key, own in files}
        for shape in list(kinds.keys() - self._right_shapes)[:samples]:
            key, own = kinds[shape]
            with contextlib.suppress(OSError):  # a GET checks it in any case
                if self.believes_listings and self.head(key).is_same(own):
                    self._right_shapes.add(shape)
                elif self.believes_listings:
                    self._doubt(key, own)
        skip, told = len(prefix) + bool(prefix), self.believes_listings
        return {k[skip:]: own if told else own._replace(etag=UNTOLD) for k, own in found.items()}

    def _doubt(self, key: str, expected: Object) -> None:
        """The object is not as expected. Whatever still says that it is, is wrong."""
        with contextlib.suppress(OSError):
            if self._believes_heads and self._head(key).is_same(expected):
                self.believes_listings = self._believes_heads = False
            elif self.believes_listings and (listed := self._listed(key)):
                self.believes_listings &= not listed.is_same(expected)

    def read(self, key: str, expected: Object, start: int, stop: int) -> memoryview:
        """Raises ESTALE unless the bytes are those of the `expected` object."""

        def get(store: Any) -> memoryview | None:
            if (answer := self._get(store, key, expected, start, stop)) is None:
                return None
            if len(data := memoryview(answer.bytes())) != stop - start:
                raise StoreFault("the store sent too few bytes, or too many", Outlook.UNKNOWN)
            return data

        return self._of(key, expected, self._requests.make(get))

    def stream(self, key: str, expected: Object, start: int, stop: int) -> Iterator[memoryview]:
        """The same in pieces, as they arrive. After a fault it goes on where it was."""
        answers: list[Iterator[Any]] = []

        def more(store: Any) -> memoryview | None:
            if not answers:
                if (answer := self._get(store, key, expected, start, stop)) is None:
                    return None
                answers.append(answer.stream(_PIECE))
            if not 0 < len(data := memoryview(next(own := answers.pop(), b""))) <= stop - start:
                raise StoreFault("the store sent too few bytes, or too many", Outlook.UNKNOWN)
            answers.append(own)
            return data

        while start < stop:
            yield (data := self._of(key, expected, self._requests.make(more)))
            start += len(data)

    def _get(self, store: Any, key: str, expected: Object, start: int, stop: int) -> Any:
        """None if it is another object. Stores differ too much over If-Match to rely on that."""
        try:
            answer = store.get(key, options={"range": (start, stop)})
        except Exception as error:
            if self._requests.client.fault(error).status == 416:
                return None
            raise
        found = _object(answer.meta)
        if expected.etag and not found.etag:  # if it is the same now, it was for that GET
            found = _object(store.head(key))
        return answer if found.is_same(expected) else None

    def _of(self, key: str, expected: Object, data: memoryview | None) -> memoryview:
        if data is None:
            self._doubt(key, expected)
            raise os_error(errno.ESTALE)
        return data
