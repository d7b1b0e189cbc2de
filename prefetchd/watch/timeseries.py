"""The wanted versions of a timeseries-table-format table: the one in CURRENT, or a number."""

from collections.abc import Collection

from ..errors import CorruptError, NotYetError, PrefetchError, UsageError, VersionGoneError
from ..model import File, Reference, Snapshot
from ..system.source import Source, check_size


class TimeSeriesWatcher:
    def __init__(self, source: Source, table: str) -> None:
        self._source = source
        self._table = table
        self._log = f"{table}/_timeseries_log"
        self._current = f"{self._log}/CURRENT"
        self._signature: object = None

    def directories(self) -> list[str]:
        return [self._log]

    def changed(self) -> bool:
        return self._source.signature(self._current) != self._signature

    def resolve(
        self, references: Collection[Reference], fresh: bool
    ) -> dict[Reference, Snapshot | PrefetchError]:
        # The listing also makes the kernel drop a CURRENT that another node has just replaced.
        if fresh and "CURRENT" not in (self._source.names(self._log) or []):
            raise NotYetError(f"{self._log} holds no version yet", self._current)
        self._signature = self._source.signature(self._current)
        current = self._source.stat(self._current)
        check_size(current, 64, "version number")
        digits = self._source.read(current, 0, current.size).strip()
        if not digits.isdigit():
            raise CorruptError(f"{current.path}: this is not a version number", current.path)
        found: dict[Reference, Snapshot | PrefetchError] = {}
        for reference in references:
            try:
                found[reference] = self._snapshot(reference, current, int(digits))
            except PrefetchError as error:
                found[reference] = error
        return found

    def _snapshot(self, reference: Reference, current: File, latest: int) -> Snapshot:
        if reference.tag is not None or reference.branch is not None:
            problem = f'to which "{"branch" if reference.tag is None else "tag"}" does not apply'
            raise UsageError(
                f"{self._table} is a time-series table, {problem}; drop it", self._table
            )
        version = latest if reference.version is None else reference.version
        if version > latest or latest == 0:
            problem = f"has no version {version or 1} yet; the latest is {latest}"
            raise NotYetError(f"{self._table} {problem}", self._table)
        if version == 0:
            raise VersionGoneError(f"{self._table}: versions start at 1", self._table)
        commit = self._source.stat(f"{self._log}/{version:010}.json")
        return Snapshot("timeseries", self._table, version, commit, (current,))
