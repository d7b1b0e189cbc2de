"""inotify, which makes commits from this node show before the next poll."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any


class Hints:
    """Calls `hint(directory)` when a watched directory gains an entry. Never depend on it."""

    def __init__(self, hint: Callable[[str], None]) -> None:
        self._hint = hint
        self._wanted: frozenset[str] = frozenset()
        self._updates: queue.SimpleQueue[frozenset[str]] = queue.SimpleQueue()
        # Adding a watch blocks on a hung mount, so it gets a thread that nobody waits for.
        threading.Thread(target=self._keep_watches, name="hints", daemon=True).start()

    def watch(self, directories: Iterable[str]) -> None:
        if (wanted := frozenset(directories)) != self._wanted:
            self._wanted = wanted
            self._updates.put(wanted)

    def _keep_watches(self) -> None:
        wanted = self._updates.get()
        from watchdog.events import FileCreatedEvent, FileMovedEvent, FileSystemEventHandler
        from watchdog.observers import Observer

        hint = self._hint

        class Handler(FileSystemEventHandler):
            def on_any_event(self, event: Any) -> None:
                directory, _, name = (event.dest_path or event.src_path).rpartition("/")
                if name.endswith((".manifest", ".json", "CURRENT")) and "version_hint" not in name:
                    hint(directory)

        observer = Observer(timeout=3600)
        observer.start()
        watches: dict[str, Any] = {}
        while True:
            for directory in watches.keys() - wanted:
                with contextlib.suppress(OSError, KeyError):
                    observer.unschedule(watches.pop(directory))
            for directory in wanted - watches.keys():
                with contextlib.suppress(OSError):
                    # A manifest's final name is a link, which is only ever "created".
                    watches[directory] = observer.schedule(
                        Handler(), directory, event_filter=[FileCreatedEvent, FileMovedEvent]
                    )
            wanted = self._updates.get()
