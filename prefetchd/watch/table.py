"""Recognises a table by its layout and follows it, whatever its format."""

from ..errors import NotYetError
from ..model import Selection, Snapshot
from ..system.source import Source
from .lance import LanceWatcher
from .timeseries import TimeSeriesWatcher

_Watcher = LanceWatcher | TimeSeriesWatcher
_WATCHERS: tuple[type[_Watcher], ...] = (LanceWatcher, TimeSeriesWatcher)


def watcher_type(source: Source, path: str) -> type[_Watcher]:
    names = source.names(path)
    if names is None:
        raise NotYetError(f"{path}: no such directory; is its filesystem mounted?", path)
    for watcher in _WATCHERS:
        if watcher.marker in names:
            return watcher
    markers = " nor ".join(watcher.marker for watcher in _WATCHERS)
    raise NotYetError(f"{path} is not a table: it has neither {markers}", path)


class TableWatcher:
    """`changed` may run in one thread while `resolve` runs in another."""

    def __init__(self, source: Source, path: str, selection: Selection) -> None:
        self._source = source
        self._path = path
        self._selection = selection
        self._watcher: _Watcher | None = None

    def changed(self) -> bool:
        """Whether `resolve` may have a new answer. Opens no file."""
        watcher = self._watcher
        return watcher is not None and watcher.changed()

    def directories(self) -> list[str]:
        watcher = self._watcher
        return watcher.directories() if watcher else []

    def resolve(self, fresh: bool) -> Snapshot:
        """The wanted version. With `fresh`, found without leaning on earlier looks."""
        # After any failure the table may be another one, so start again from its layout.
        watcher, self._watcher = self._watcher, None
        if watcher is None:
            watcher = watcher_type(self._source, self._path)(
                self._source, self._path, self._selection
            )
            fresh = True
        snapshot = watcher.resolve(fresh)
        self._watcher = watcher
        return snapshot
