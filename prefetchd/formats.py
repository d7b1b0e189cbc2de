"""The table formats. Nothing above this module knows one from another."""

import contextlib
import functools
import importlib
import os
import re
from collections.abc import Callable, Collection, Container, Mapping
from typing import NamedTuple, Protocol

from .errors import (
    BadFileError,
    DeniedError,
    FileMissingError,
    NotYetError,
    PrefetchError,
    RefusedError,
)
from .model import File, Plan, Policy, Reference, Selection, Snapshot
from .plan.views import Mounted, ViewPlanner
from .settings.urls import is_url
from .system.source import Reads, Source, exists
from .watch.discovery import expand
from .watch.lance import LanceWatcher
from .watch.timeseries import TimeSeriesWatcher

Found = Mapping[Reference, Snapshot | PrefetchError]
_CATALOG = "__manifest"
# The name of a file that only a table has, with the table's directory as its group.
_IN_A_TABLE = re.compile(
    r"(.+)/(?:(?:_versions|_transactions|_deletions|_indices|_refs|_timeseries_log)/.+"
    r"|data/[^/]+\.lance)",
    re.DOTALL,
)


class _Watcher(Protocol):
    def changed(self) -> bool: ...
    def directories(self) -> list[str]: ...
    def resolve(self, references: Collection[Reference], fresh: bool) -> Found: ...


class _Planner(Protocol):
    def plan(self, snapshot: Snapshot) -> Plan: ...
    def check(self, snapshot: Snapshot) -> tuple[list[str], list[str]]: ...
    def unselected(self, snapshot: Snapshot, reads: Reads) -> list[str]: ...


class Format(NamedTuple):
    marker: str  # the name in a table's directory that tells its format
    watcher: Callable[[Source, str], _Watcher]
    planner: Callable[[Source, str, Selection], _Planner]


class _LanceInDatabase:
    """A job that opens a table by name first reads its database's own table, `__manifest`."""

    def __init__(self, source: Source, table: str, own: LanceWatcher) -> None:
        self._source, self._own = source, own
        database, name = os.path.split(table)
        has_none = name == _CATALOG or database.endswith(":")  # it is a whole bucket
        self._path = None if has_none else os.path.join(database, _CATALOG)
        self._catalog: LanceWatcher | None = None
        self._files: tuple[File, ...] = ()

    def changed(self) -> bool:
        catalog = self._catalog
        return self._own.changed() or bool(catalog and catalog.changed())

    def directories(self) -> list[str]:
        return self._own.directories()

    def resolve(self, references: Collection[Reference], fresh: bool) -> Found:
        found, more = self._own.resolve(references, fresh), self._catalog_files(fresh)
        for reference, seen in found.items() if more else ():
            if isinstance(seen, Snapshot):
                found[reference] = seen._replace(pointers=(*seen.pointers, *more))
        return found

    def _catalog_files(self, fresh: bool) -> tuple[File, ...]:
        catalog, self._catalog = self._catalog, None
        try:
            if not catalog and fresh and self._path and exists(self._source, self._path):
                catalog = LanceWatcher(self._source, self._path)
            if catalog is None:
                return ()
            if isinstance(seen := catalog.resolve([Reference()], fresh)[Reference()], Exception):
                raise seen
            if self._files[:1] != (seen.commit,):
                from .plan.lance.whole import files_of

                self._files = files_of(self._source, seen)
        except FileMissingError:
            raise  # the mount lags
        except (NotYetError, BadFileError, DeniedError):
            return ()  # then it cannot be opened by name, and still can by path
        self._catalog = catalog
        return self._files


# The planners are imported on first use, to start quickly.
def _lance_planner(source: Source, table: str, selection: Selection) -> _Planner:
    from .plan.lance.planner import LancePlanner

    if selection.staged:
        from .plan.lance.staged import StagedPlanner

        return StagedPlanner(source, table, selection)
    return LancePlanner(source, table, selection)


def _time_series_planner(source: Source, table: str, selection: Selection) -> _Planner:
    from .plan.timeseries.planner import TimeSeriesPlanner

    return TimeSeriesPlanner(source, table, selection)


def load_planner(of_views: bool = False) -> None:
    """Of the commonest format, for a caller with nothing to do while the mount is asked."""
    importlib.import_module(f"{__package__}.plan.lance.planner")
    if of_views:
        importlib.import_module(f"{__package__}.plan.lance.view")


FORMATS = {
    "lance": Format("_versions", LanceWatcher, _lance_planner),
    "timeseries": Format("_timeseries_log", TimeSeriesWatcher, _time_series_planner),
}


def view_planner(
    source: Source, table: str, selection: Selection, snapshot: Snapshot, mounted: Mounted
) -> ViewPlanner | None:
    """None if this version can have no view."""
    if snapshot.format != "lance" or selection.staged:
        return None
    from .plan.lance.view import planner_of

    return planner_of(source, table, selection, snapshot, mounted)


def opened_by_lance(url: str, reference: Reference) -> tuple[int, str | None]:
    """The version and branch that pylance finds, with its own client."""
    from .plan.lance.pylance import version_at

    return version_at(url, reference)


def format_at(source: Source, path: str) -> Format:
    names = source.names(path)
    if names is None:
        what = (
            "nothing lies there"
            if is_url(path)
            else "no such directory; is its filesystem mounted?"
        )
        raise NotYetError(f"{path}: {what}", path)
    for known in FORMATS.values():
        if known.marker in names:
            return known
    markers = " nor ".join(known.marker for known in FORMATS.values())
    raise NotYetError(f"{path} is not a table: it has neither {markers}", path)


def tables_of(files: Collection[str], tables: Collection[str]) -> dict[str, str]:
    """The table of each of these paths or URLs, judged by the names alone.

    A branch is part of its table, and a file of no table goes under its directory.
    """
    roots = {found[1] for found in map(_IN_A_TABLE.fullmatch, files) if found}
    roots.update(filter(None, tables))

    def is_table(path: str) -> bool:
        return path in roots or (
            path.endswith(".lance") and not path.rpartition("/")[0].endswith(":/")
        )

    def main_of(root: str) -> str:
        parents = (root[: found.start()] for found in re.finditer("/tree(?=/)", root))
        return next(filter(is_table, parents), root)

    @functools.cache
    def table_above(directory: str) -> str:
        path = directory
        while path and not is_table(path):
            path = path.rpartition("/")[0]
        return main_of(path) or directory or "/"

    found = {name: table_above(name.rpartition("/")[0]) for name in files}
    return found | {table: main_of(table) for table in tables if table}


def discover(source: Source, policy: Policy, known: Container[str] = ()) -> list[str]:
    """A plain path stands for itself, table or not. `known` tables are not looked into again."""
    if not policy.is_glob:
        return [policy.path]
    return [
        path for path in expand(source, policy.path) if path in known or _is_table(source, path)
    ]


def _is_table(source: Source, path: str) -> bool:
    try:
        format_at(source, path)
    except NotYetError:
        return False
    except BadFileError:
        pass  # listed, so that `status` says why it cannot be read
    return True


class TableWatcher:
    """Finds versions of one table. `changed` may run in one thread and `resolve` in another."""

    def __init__(self, source: Source, path: str, catalog: bool = True) -> None:
        """Without `catalog` it saves a request, and its snapshots are not fit for a plan."""
        self._source, self._path, self._catalog = source, path, catalog
        self._watcher: _Watcher | None = None

    def changed(self) -> bool:
        """Whether `resolve` may have a new answer. Opens no file."""
        watcher = self._watcher
        return watcher is not None and watcher.changed()

    def directories(self) -> list[str]:
        """Where a local commit would show."""
        watcher = self._watcher
        return watcher.directories() if watcher else []

    def resolve(self, references: Collection[Reference], fresh: bool) -> Found:
        """With `fresh`, it leans on no earlier look."""
        watcher, self._watcher = self._watcher, None
        if watcher is None:
            watcher, found = self._start(references)
        else:
            found = watcher.resolve(references, fresh)
        # If nothing was found the table may be another one, so start again from its layout.
        if any(isinstance(seen, Snapshot) for seen in found.values()):
            self._watcher = watcher
        return found

    def _start(self, references: Collection[Reference]) -> tuple[_Watcher, Found]:
        """A URL is first taken for Lance's, which spares a listing that its keys may not allow."""
        lance = FORMATS["lance"]
        guess = lance if is_url(self._path) else format_at(self._source, self._path)
        found = (watcher := self._watch(guess)).resolve(references, fresh=True)
        if is_url(self._path) and all(isinstance(seen, NotYetError) for seen in found.values()):
            with contextlib.suppress(RefusedError):
                if (actual := format_at(self._source, self._path)) is not lance:
                    found = (watcher := self._watch(actual)).resolve(references, fresh=True)
        return watcher, found

    def _watch(self, kind: Format) -> _Watcher:
        watcher = kind.watcher(self._source, self._path)
        if self._catalog and isinstance(watcher, LanceWatcher):
            return _LanceInDatabase(self._source, self._path, watcher)
        return watcher

    def find(self, reference: Reference, fresh: bool = True) -> Snapshot:
        if isinstance(found := self.resolve([reference], fresh)[reference], PrefetchError):
            raise found
        return found


class Planner:
    """Plans the versions of one table in turn. What it has learnt of a file, it keeps."""

    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        self._source, self._table, self._selection = source, table, selection
        self._planner: _Planner | None = None
        self._newest: Snapshot | None = None

    def forget(self) -> None:
        self._planner = None

    def plan(self, snapshot: Snapshot) -> Plan:
        return self._for(snapshot).plan(snapshot)

    def check(self, snapshot: Snapshot) -> tuple[list[str], list[str]]:
        """The columns that the selection matches, and warnings. Reads no data file."""
        return self._for(snapshot).check(snapshot)

    def unselected(self, snapshot: Snapshot, reads: Reads) -> list[str]:
        """The columns that `reads` fell in, outside the selection."""
        return self._for(snapshot).unselected(snapshot, reads)

    def _for(self, snapshot: Snapshot) -> _Planner:
        newest = self._newest
        if self._planner is None or newest is None or not self._same_table(newest, snapshot):
            make = FORMATS[snapshot.format].planner
            self._planner, newest = make(self._source, self._table, self._selection), snapshot
        self._newest = max(newest, snapshot, key=lambda own: own.version)
        return self._planner

    def _same_table(self, known: Snapshot, snapshot: Snapshot) -> bool:
        """A table's files never change, unless it was made anew: then its commits did too."""
        commit = known.commit
        if known.format != snapshot.format or snapshot.commit.path == commit.path:
            return snapshot.commit == commit
        return exists(self._source, commit.path) and self._source.stat(commit.path) == commit
