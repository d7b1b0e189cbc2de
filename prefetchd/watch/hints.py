"""watchdog, which makes commits from this node show before the next poll."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable
from itertools import islice

from watchdog.events import (
    DirDeletedEvent,
    FileCreatedEvent,
    FileDeletedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers.api import ObservedWatch
from watchdog.observers.inotify import InotifyObserver

Watch = tuple[str, int]  # a directory, and which mounting it is on
_MOST_WATCHES = 4  # each costs a thread
# A manifest's final name is a link, which is only ever "created".
_EVENTS: list[type[FileSystemEvent]] = [FileCreatedEvent, FileMovedEvent, DirDeletedEvent]


class Hints(FileSystemEventHandler):
    """Calls `hint(directory)` when a watched directory gains a commit. Never depend on it."""

    def __init__(self, hint: Callable[[str], None]) -> None:
        self._hint = hint
        self._wanted: frozenset[Watch] = frozenset()
        self._updates: queue.SimpleQueue[frozenset[Watch]] = queue.SimpleQueue()
        # Adding a watch blocks on a hung mount, so it gets a thread that nobody waits for.
        threading.Thread(target=self._keep_watches, name="hints", daemon=True).start()

    def watch(self, directories: Iterable[Watch]) -> None:
        """Only the first few."""
        if (wanted := frozenset(islice(directories, _MOST_WATCHES))) != self._wanted:
            self._wanted = wanted
            self._updates.put(wanted)

    def on_deleted(self, event: DirDeletedEvent | FileDeletedEvent) -> None:
        """A table that is made anew needs a new watch."""
        self._wanted = frozenset(own for own in self._wanted if own[0] != event.src_path)
        self._updates.put(self._wanted)

    def on_any_event(self, event: FileSystemEvent) -> None:
        directory, name = os.path.split(os.fsdecode(event.dest_path or event.src_path))
        if name.endswith((".manifest", ".json", "CURRENT")) and "version_hint" not in name:
            self._hint(directory)

    def _keep_watches(self) -> None:
        observer = InotifyObserver()
        observer.start()
        watches: dict[Watch, ObservedWatch] = {}
        while True:
            wanted = self._updates.get()
            for key in watches.keys() - wanted:
                with contextlib.suppress(KeyError):
                    observer.unschedule(watches.pop(key))
            for key in wanted - watches.keys():
                with contextlib.suppress(OSError):  # such as the user's limit, so polling must do
                    watches[key] = observer.schedule(self, key[0], event_filter=_EVENTS)
