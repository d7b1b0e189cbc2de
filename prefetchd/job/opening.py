"""Whether anyone has opened a view."""

import contextlib

from inotify_simple import INotify, flags


class OpeningWatch:
    def __init__(self) -> None:
        """It takes some time to make, which a job can spend while its worker starts."""
        self._events: INotify | None = None
        self._is_opened: bool | None = None
        with contextlib.suppress(OSError):  # such as the user's limit
            self._events = INotify()

    def start(self, view: str) -> None:
        """Lance lists or reads `_versions` whenever it opens a table. Nothing of ours does."""
        with contextlib.suppress(OSError):
            if self._events:
                self._events.add_watch(f"{view}/_versions", flags.OPEN | flags.ONESHOT)
                self._is_opened = False

    def is_opened(self) -> bool | None:
        """None if there is no telling."""
        if self._events and self._is_opened is False and (events := self._events.read(0)):
            self._is_opened = any(event.mask & flags.OPEN for event in events) or None
        return self._is_opened

    def close(self) -> None:
        events, self._events = self._events, None
        if events:
            events.close()
