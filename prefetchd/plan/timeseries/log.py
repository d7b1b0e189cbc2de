"""Replays a table's commits into its schema and its live segments."""

from typing import Any, NamedTuple

from ...errors import CorruptError, UnsupportedError
from ...model import File, FilePlan
from ...settings.times import parse_time
from ...system.source import Source, inside, read_json_object

MAX_COMMIT_BYTES = 64 << 20
_PROTOCOL = 7
_READER_FEATURES = {"schema_add_columns"}
_BATCH = 512


class Segment(NamedTuple):
    path: str
    size: int  # 0 if the log does not say
    first: int  # the least and greatest index value; times are nanoseconds since 1970
    last: int


class Layout(NamedTuple):
    index_column: str
    is_time: bool
    entities: tuple[str, ...]
    columns: list[dict[str, Any]]  # none until the first append


def _checked(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{str(value)[:40]} is no {kind.__name__}")
    return value


def _index_value(bound: dict[str, Any]) -> int:
    value = bound["value"]
    return parse_time(value) if bound["type"] == "timestamp" else int(_checked(value, int))


class Log:
    def __init__(self, source: Source, table: str) -> None:
        self._source, self._table = source, table
        self._start_over()

    def _start_over(self) -> None:
        self.commits: list[FilePlan] = []
        self.segments: dict[str, Segment] = {}
        self.layout: Layout | None = None
        self.layout_path = ""  # the commit that `layout` is from

    def advance(self, version: int) -> Layout:
        """Reads only the commits that are new, and none past `version`."""
        if version < len(self.commits):
            self._start_over()
        while len(self.commits) < version:
            first = len(self.commits) + 1
            for file, commit in self._read(range(first, min(first + _BATCH, version + 1))):
                self._apply(file, commit)
        if self.layout is None:
            path = self.commits[0].path
            raise CorruptError(f"{path}: no commit describes the table", path)
        return self.layout

    def _read(self, versions: range) -> list[tuple[File, dict[str, Any]]]:
        paths = [f"{self._table}/_timeseries_log/{version:010}.json" for version in versions]
        found = {}

        def read(path: str) -> None:
            file = self._source.stat(path)
            found[path] = file, read_json_object(self._source, file, MAX_COMMIT_BYTES, "commit")

        self._source.each(read, paths, str)
        return [found[path] for path in paths]

    def _apply(self, file: File, commit: dict[str, Any]) -> None:
        """All of a commit takes effect, or none."""
        layout, changes = None, []
        try:
            if commit["version"] != len(self.commits) + 1:
                raise ValueError(f"it holds version {str(commit['version'])[:40]}")
            for action in _checked(commit["actions"], list):
                ((name, body),) = action.items()
                if name == "UpdateTableMeta":
                    layout = _layout(body, file.path)
                elif name in ("AddSegment", "RemoveSegment"):
                    path = inside(self._table, _checked(body["path"], str), file.path)
                    changes.append((path, _segment(path, body) if name == "AddSegment" else None))
                elif name != "UpdateTableCoverage":
                    raise _unsupported(file.path, f'the action "{name[:40]}"')
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise CorruptError(f"{file.path}: damaged commit: {error!r}", file.path) from None
        for path, segment in changes:
            self.segments.pop(path, None)
            if segment:
                self.segments[path] = segment
        if layout:
            self.layout, self.layout_path = layout, file.path
        self.commits.append(FilePlan.whole(file))


def _segment(path: str, body: dict[str, Any]) -> Segment:
    size = _checked(body.get("file_size") or 0, int)
    # Times are parsed to the microsecond below, and the log may have nanoseconds.
    slack = 999 if body["index_max"]["type"] == "timestamp" else 0
    return Segment(
        path, size, _index_value(body["index_min"]), _index_value(body["index_max"]) + slack
    )


def _layout(body: dict[str, Any], path: str) -> Layout:
    if body["protocol_version"] != _PROTOCOL:
        raise _unsupported(path, f"protocol version {str(body['protocol_version'])[:40]}")
    if unknown := set(body["required_reader_features"]) - _READER_FEATURES:
        raise _unsupported(path, f'the reader feature "{min(unknown)}"')
    series = body["kind"]["TimeSeries"]
    return Layout(
        _checked(series["column"], str),
        series["kind"]["type"] == "timestamp",
        tuple(_checked(name, str) for name in _checked(series["entity_columns"], list)),
        _checked((body["logical_schema"] or {"columns": []})["columns"], list),
    )


def _unsupported(path: str, what: str) -> UnsupportedError:
    return UnsupportedError(f"{path}: {what} is unknown to this prefetchd; upgrade it", path)
