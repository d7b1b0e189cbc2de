"""Finds the data files of a table that no manifest lists, and that have stopped growing."""

import time

from ...errors import BadFileError, ReadError, UnreachableError
from ...model import File, Snapshot
from ...system.source import Source
from .history import History

_LEAST_PAUSE = 2.0
_NAMES_A_SECOND = 500
_GROWING_PAUSE = 1.0
_ASIDE_FACTOR = 10  # a `stat` costs so much more than a name in a listing


class Unlisted:
    def __init__(self, source: Source, root: str, lifetime: float) -> None:
        self._source, self._root, self._lifetime_ns = source, root, int(lifetime * 1e9)
        self._data = f"{root}/data"
        self._history = History(source, root)
        self._names: set[str] = set()
        self._signatures: tuple[object, object] = (None, None)  # at the last two listings
        self._list_at = self._reviewed_at = 0.0
        self._ruled_out: set[str] = set()  # too old, or of an old version
        self._growing: dict[str, File] = {}
        self._still: dict[str, File] = {}
        self._aside: dict[str, File | None] = {}  # of no use until they change

    def look(self, snapshot: Snapshot, most_bytes: float) -> list[File]:
        """The files, oldest first. It reads up to `most_bytes` of older manifests."""
        self._history.follow(snapshot.version, snapshot.commit)
        if time.monotonic() >= self._list_at:
            self._list()
        left = self._names - self._ruled_out - self._history.listed
        growing, newly_still = dict[str, File](), dict[str, File]()
        aside = {name: file for name, file in self._aside.items() if name in left}

        def stat(name: str) -> None:
            try:
                file = self._source.stat(f"{self._data}/{name}")
            except (BadFileError, ReadError, UnreachableError):
                aside[name] = None
                return
            if not file.size or aside.pop(name, None) == file:
                aside[name] = file
            else:
                (newly_still if self._growing.get(name) == file else growing)[name] = file

        names = left - self._still.keys()
        pause = max(_ASIDE_FACTOR * len(aside) / _NAMES_A_SECOND, _LEAST_PAUSE / 2)
        if (now := time.monotonic()) >= self._reviewed_at + pause or not aside:
            self._reviewed_at = now
        else:
            names -= aside.keys()
        self._source.each(stat, list(names), lambda name: f"{self._data}/{name}")
        oldest_ns = time.time_ns() - self._lifetime_ns
        found = {**aside, **self._still, **newly_still, **growing}
        self._ruled_out |= {n for n, file in found.items() if file and file.mtime_ns < oldest_ns}
        new = {name: file for name, file in newly_still.items() if name not in self._ruled_out}
        self._ruled_out |= new.keys() - self._history.unlisted(new, snapshot.version, most_bytes)
        left -= self._ruled_out | self._history.listed
        self._aside = aside
        self._growing = {name: file for name, file in growing.items() if name in left}
        self._still = {name: file for name, file in (self._still | new).items() if name in left}
        return sorted(self._still.values(), key=lambda file: (file.mtime_ns, file.path))

    @property
    def pause(self) -> float:
        """Until the next look."""
        return _GROWING_PAUSE if self._growing else max(self._list_at - time.monotonic(), 0.1)

    def set_aside(self, file: File, may_pass: bool = False) -> None:
        """Until it changes, as one will whose writer has only paused, or else for a while."""
        name = file.path.rpartition("/")[2]
        del self._still[name]
        self._aside[name] = None if may_pass else file

    def _list(self) -> None:
        has_times = self._source.polling(self._root).directory_times
        signature = self._source.signature(self._data) if has_times else object()
        if self._signatures != (signature, signature):  # twice, since those times are coarse
            self._names = {n for n in self._source.names(self._data) or () if n.endswith(".lance")}
            self._signatures = self._signatures[1], signature
            self._ruled_out = (self._ruled_out | self._history.listed) & self._names
            self._history.keep_only(self._names)
        self._list_at = time.monotonic() + max(len(self._names) / _NAMES_A_SECOND, _LEAST_PAUSE)
