"""Counts the files that vanish from a cache's directories, whoever removes them."""

import threading
import time

from inotify_simple import INotify, flags

_DEAF_SECONDS = 6


class Removals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inotify: INotify | None = None
        self._watched: dict[str, int] = {}
        self._count, self._made_at = 0, time.monotonic()
        self._deaf = False

    def watch(self, directory: str) -> None:
        """Call before looking in it."""
        if directory in self._watched:
            return
        with self._lock:
            try:
                self._inotify = self._inotify or INotify()
                gone = flags.DELETE | flags.DELETE_SELF | flags.MOVE_SELF
                self._watched[directory] = self._inotify.add_watch(directory, gone)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:  # the user's limit on watches is reached
                self.give_up()

    def give_up(self) -> None:
        """There are removals that no watch will tell of."""
        self._deaf = True

    def sign(self) -> object:
        """Changes when a file has gone, or every so often if that cannot be heard."""
        with self._lock:
            events = self._inotify.read(timeout=0) if self._inotify else []
            self._count += len(events)
            if ended := {event.wd for event in events if not event.mask & flags.DELETE}:
                self._watched = {d: wd for d, wd in self._watched.items() if wd not in ended}
            return self._count, (
                time.monotonic() - self._made_at
            ) // _DEAF_SECONDS if self._deaf else 0
