"""A version and a selection in, byte ranges out."""

from ..model import Plan, Selection, Snapshot
from ..system.source import Source

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .lance.planner import LancePlanner
    from .timeseries.planner import TimeSeriesPlanner


class Planner:
    """Plans the versions of one table in turn. What it has learnt of a file, it keeps."""

    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        self._source = source
        self._table = table
        self._selection = selection
        self._planner: LancePlanner | TimeSeriesPlanner | None = None
        self._last: Snapshot | None = None

    def forget(self) -> None:
        self._planner = None

    def plan(self, snapshot: Snapshot) -> Plan:
        return self._for(snapshot).plan(snapshot)

    def check(self, snapshot: Snapshot) -> tuple[list[str], list[str]]:
        """The columns that the selection matches, and warnings. Reads no data file."""
        return self._for(snapshot).check(snapshot)

    def _for(self, snapshot: Snapshot) -> "LancePlanner | TimeSeriesPlanner":
        if self._planner is None or not self._same_table(snapshot):
            if snapshot.format == "lance":
                from .lance.planner import LancePlanner

                self._planner = LancePlanner(self._source, self._table, self._selection)
            else:
                from .timeseries.planner import TimeSeriesPlanner

                self._planner = TimeSeriesPlanner(self._source, self._table, self._selection)
        self._last = snapshot
        return self._planner

    def _same_table(self, snapshot: Snapshot) -> bool:
        """A table's files never change, unless it was made anew: then its commits did too."""
        if self._last is None or self._last.format != snapshot.format:
            return False
        commit = self._last.commit
        if snapshot.commit.path == commit.path:
            return snapshot.commit == commit
        directory, _, name = commit.path.rpartition("/")
        if self._source.polling(directory).may_probe:
            present = self._source.signature(commit.path) is not None
        else:
            present = name in (self._source.names(directory) or [])
        return present and self._source.stat(commit.path) == commit
