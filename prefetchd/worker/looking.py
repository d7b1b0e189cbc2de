"""Finds tables and their versions for the core, and tells it when one may have changed."""

import time
from collections import deque
from collections.abc import Callable, Collection

from ..core.commands import Discover, Look
from ..core.events import Changed, Discovered, Event, Looked, Sighting
from ..errors import PrefetchError
from ..formats import TableWatcher, discover
from ..io.mounts import Mounts
from ..io.pool import Call
from ..io.reader import Reader
from ..model import FilePlan, Reference, Snapshot
from .planning import want_of

_COMMITS_COUNTED = 16


def list_tables(mounts: Mounts, call: Call, command: Discover) -> Discovered:
    started = time.thread_time()
    paths = discover(Reader(mounts, command.policy.path), command.policy, command.known)
    return Discovered(call.id, paths, time.thread_time() - started)


class TableMonitor:
    """Of one table. The core has it look once at a time, and the poller's thread calls `poll`."""

    def __init__(self, mounts: Mounts, post: Callable[[Event], None], path: str) -> None:
        self.path, self._post = path, post
        self._reader = Reader(mounts, path)
        self._watcher = TableWatcher(self._reader, path)
        self._commits: deque[float] = deque(maxlen=_COMMITS_COUNTED)  # the times of the latest
        self.mount_id = 0

    def commit_rate(self, now: float) -> float:
        """Commits a second, lately. Until it sees a second one, the age of the first must tell."""
        commits = self._commits.copy()
        return len(commits) / (abs(now - commits[0]) + 1) if commits else 0

    def directories(self) -> Collection[str]:
        return self._watcher.directories()

    def poll(self) -> None:
        try:
            changed = self._watcher.changed()
        except PrefetchError:
            changed = True
        if changed:
            self._post(Changed(self.path))

    def look(self, call: Call, command: Look) -> Looked:
        self._reader.begin(call)
        found: dict[Reference, Sighting | PrefetchError] = {}
        for reference, seen in self._watcher.resolve(command.references, command.fresh).items():
            found[reference] = seen if isinstance(seen, PrefetchError) else self._sighting(seen)
        return Looked(call.id, found)

    def _sighting(self, snapshot: Snapshot) -> Sighting:
        pointers = tuple(
            want_of(self._reader.mount_of(file.real_path), FilePlan.whole(file), movable=True)
            for file in snapshot.pointers
        )
        committed = max(file.mtime_ns for file in (snapshot.commit, *snapshot.pointers)) / 1e9
        home = self._reader.place(snapshot.root)[1]
        if not self._commits or committed > self._commits[-1]:
            self._commits.append(committed)
        self.mount_id = home.id
        return Sighting(snapshot, home.id, pointers, max(time.time() - committed, 0))
