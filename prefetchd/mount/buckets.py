"""The origin of a job's own mount: each bucket is a directory, since a table may use several."""

import contextlib
import errno
import os
import re
import threading
from collections.abc import Sequence

from ..errors import MountError, os_error
from ..settings.urls import on_a_jobs_mount, scheme_of, split_url
from ..system.source import is_under
from .objects import Objects, Owner, directory_of
from .origin import Entry, Listing, Path


class Buckets:
    is_bucket = True

    def __init__(self, tables: Sequence[str], owner: Owner) -> None:
        self.name, self._owner, self._top = (
            split_url(tables[0])[0] or "/",
            owner,
            directory_of(owner),
        )
        self._schemes = set(map(scheme_of, tables))
        starts: dict[str, list[str]] = {}
        for bucket, key in map(split_url, tables):
            starts.setdefault(bucket, []).append(key)
        self._buckets = {
            on_a_jobs_mount(bucket).encode(): Objects(bucket or "/", owner, keys)
            for bucket, keys in starts.items()
        }
        self._first = next(iter(self._buckets.values()))
        self._fetched, self._counting = dict.fromkeys(tables, 0), threading.Lock()

    def connect(self) -> None:
        """Ahead of the first lookup."""
        for bucket in list(self._buckets.values()):
            with contextlib.suppress(MountError):
                bucket.connect()

    def _of(self, path: Path) -> Objects:
        if (found := self._buckets.get(path[0])) is None:
            scheme, _, name = os.fsdecode(path[0]).partition(".")
            if not scheme or scheme not in self._schemes or not re.fullmatch(r"\w[\w.@-]*", name):
                raise os_error(errno.ENOENT)
            found = self._buckets.setdefault(
                path[0], Objects(f"{scheme}://{name}", self._owner, [])
            )
        return found

    def look(self, path: Path, known: Entry | None, is_file: bool = False) -> Entry:
        return self._of(path).look(path[1:], known, is_file) if path else self._top

    def ping(self, directory: Path) -> None:
        self._first.ping(())

    def listing(self, path: Path, known: dict[bytes, bool], is_first: bool) -> Listing:
        if path:
            return self._of(path).listing(path[1:], known, is_first)
        return Listing({name: self.look((name,), None) for name in list(self._buckets)})

    def sample(self, path: Path, pages: float, seconds: float) -> Listing:
        return self._of(path).sample(path[1:], pages, seconds) if path else Listing({})

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        data, name = self._of(path).read(path[1:], entry, start, stop), self.name_of(path)
        holders = (own for own in self._fetched if is_under(name, own))
        table = next(holders, next(iter(self._fetched)))  # which gets those in other bases too
        with self._counting:
            self._fetched[table] += stop - start
        return data

    def identity(self, path: Path, entry: Entry, block_size: int) -> object:
        return self._of(path).identity(path[1:], entry, block_size)

    def name_of(self, path: Path) -> str:
        return self._of(path).name_of(path[1:]) if path else self.name

    def facts(self) -> dict[str, object]:
        found = [own.facts() for own in list(self._buckets.values())]
        worst = next((own for own in found if own["last_fault"]), found[0])
        return worst | {"bytes_by_table": dict(self._fetched)}
