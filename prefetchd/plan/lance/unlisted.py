"""Finds the data files of a table that no manifest lists, and that have stopped growing."""

import contextlib
import time

from ...errors import BadFileError
from ...model import File, Snapshot
from ...system.manifests import manifests_in
from ...system.source import Source
from .manifest import Manifest
from .proto import decode

_LEAST_PAUSE = 2.0
_NAMES_A_SECOND = 500
_GROWING_PAUSE = 1.0
_CLOCK_SKEW_NS = 10 * 10**9  # between the writer of a file and that of the manifest


class Unlisted:
    def __init__(self, source: Source, root: str, lifetime: float) -> None:
        self._source, self._root, self._lifetime_ns = source, root, int(lifetime * 1e9)
        self._data = f"{root}/data"
        self._ruled_out: set[str] = set()  # some manifest lists them, or they are too old
        self._read_versions: set[int] = set()
        self._last_fragments: set[bytes] = set()
        self._names: set[str] = set()
        self._signatures: tuple[object, object] = (None, None)  # at the last two listings
        self._list_at = 0.0
        self._growing: dict[str, File] = {}
        self._still: dict[str, File] = {}

    def look(self, snapshot: Snapshot) -> tuple[list[File], float]:
        """The files, oldest first, and how long until the next look."""
        self._rule_out(snapshot.version, snapshot.commit)
        if time.monotonic() >= self._list_at:
            self._list()
        seen = {**self._growing, **self._still}
        names = [name for name in self._names - self._ruled_out if name not in self._still]
        growing, newly_still = dict[str, File](), dict[str, File]()

        def stat(name: str) -> None:
            with contextlib.suppress(BadFileError):
                file = self._source.stat(f"{self._data}/{name}")
                (newly_still if seen.get(name) == file else growing)[name] = file

        self._source.each(stat, names, lambda name: f"{self._data}/{name}")
        oldest_ns = time.time_ns() - self._lifetime_ns
        found = {**self._still, **newly_still, **growing}
        self._ruled_out |= {name for name, file in found.items() if file.mtime_ns < oldest_ns}
        if new := [f.mtime_ns for name, f in newly_still.items() if name not in self._ruled_out]:
            self._read_history(min(new) - _CLOCK_SKEW_NS)
        left = self._names - self._ruled_out
        self._growing = {name: file for name, file in growing.items() if name in left}
        self._still = {
            name: file for name, file in (self._still | newly_still).items() if name in left
        }
        pause = _GROWING_PAUSE if self._growing else max(self._list_at - time.monotonic(), 0.1)
        return sorted(self._still.values(), key=lambda file: (file.mtime_ns, file.path)), pause

    def doubt(self, file: File) -> None:
        """It only seemed to have stopped, so it is looked at again."""
        name = file.path.rpartition("/")[2]
        self._growing[name] = self._still.pop(name)

    def _list(self) -> None:
        has_times = self._source.polling(self._root).directory_times
        signature = self._source.signature(self._data) if has_times else object()
        if self._signatures != (signature, signature):  # twice, since those times are coarse
            self._names = {n for n in self._source.names(self._data) or () if n.endswith(".lance")}
            self._signatures = self._signatures[1], signature
        self._list_at = time.monotonic() + max(len(self._names) / _NAMES_A_SECOND, _LEAST_PAUSE)
        if len(self._ruled_out) > 2 * len(self._names) + 1024:
            self._ruled_out &= self._names
            self._read_versions, self._last_fragments = set(), set()

    def _rule_out(self, version: int, commit: File) -> None:
        if version not in self._read_versions:
            fragments = set(Manifest(self._source, commit, version).fragments)
            for raw in fragments - self._last_fragments:
                fragment = decode("Fragment", raw, commit.path)
                files = (*fragment.files, *(overlay.file for overlay in fragment.overlays))
                self._ruled_out |= {file.path.decode(errors="replace") for file in files}
            self._last_fragments = fragments
            self._read_versions.add(version)

    def _read_history(self, since_ns: int) -> None:
        """A file of an old version is listed by a manifest that is younger than the file."""
        directory = f"{self._root}/_versions"
        for version, name in sorted(manifests_in(self._source, directory).items(), reverse=True):
            if version not in self._read_versions:
                with contextlib.suppress(BadFileError):  # cleaned up meanwhile
                    if (commit := self._source.stat(f"{directory}/{name}")).mtime_ns < since_ns:
                        return
                    self._rule_out(version, commit)
