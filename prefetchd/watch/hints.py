"""inotify, which makes commits from this node show before the next poll."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable

from inotify_simple import INotify, flags


class Hints:
    """Calls `hint(directory)` when a watched directory gains an entry. Never depend on it."""

    def __init__(self, hint: Callable[[str], None]) -> None:
        self._hint = hint
        self._wanted: frozenset[str] = frozenset()
        self._watches: dict[str, int] = {}
        self._updates: queue.SimpleQueue[frozenset[str]] = queue.SimpleQueue()
        try:
            self._inotify = INotify()
        except OSError:  # the user's limit is reached, so polling must do
            return
        # Adding a watch blocks on a hung mount, so it gets a thread that nobody waits for.
        for work in (self._keep_watches, self._listen):
            threading.Thread(target=work, name="hints", daemon=True).start()

    def watch(self, directories: Iterable[str]) -> None:
        if (wanted := frozenset(directories)) != self._wanted:
            self._wanted = wanted
            self._updates.put(wanted)

    def _keep_watches(self) -> None:
        while True:
            wanted, before = self._updates.get(), self._watches
            watches = {directory: wd for directory, wd in before.items() if directory in wanted}
            for wd in set(before.values()) - set(watches.values()):
                with contextlib.suppress(OSError):
                    self._inotify.rm_watch(wd)
            for directory in wanted - watches.keys():
                with contextlib.suppress(OSError):
                    # A manifest's final name is a link, which is only ever "created".
                    gains = flags.CREATE | flags.MOVED_TO
                    watches[directory] = self._inotify.add_watch(directory, gains)
            self._watches = watches

    def _listen(self) -> None:
        while True:
            hinted = {event.wd for event in self._inotify.read() if _is_commit(event.name)}
            for directory, wd in self._watches.items() if hinted else ():
                if wd in hinted:
                    self._hint(directory)


def _is_commit(name: str) -> bool:
    return name.endswith((".manifest", ".json", "CURRENT")) and "version_hint" not in name
