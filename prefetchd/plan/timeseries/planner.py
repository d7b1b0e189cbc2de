"""Plans a version of a time-series table."""

from operator import attrgetter
from typing import Any

from ...errors import CorruptError
from ...model import File, FilePlan, Plan, Selection, Snapshot, Steps
from ...ranges import merge, subtract
from ...system.source import Reads, Source
from ..columns import MAX_NESTING, Column, select_leaves
from ..parts import (
    Part,
    few_warnings,
    merged_files,
    refuse_options,
    require_if_whole,
    sized_file,
    summed_costs,
    unstaged,
)
from ..steps import steps_of
from .log import Layout, Log, Segment
from .parquet import Footer, RowGroup, read_footer
from .window import Window, window_now

_LANCE_ONLY = ("blobs", "indices", "map_bases", "reader_block_size")
_LANCE_ONLY_SHARES = ("newest", "where", "shard")


class TimeSeriesPlanner:
    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        refuse_options(selection, _LANCE_ONLY + _LANCE_ONLY_SHARES, table, "a time-series table")
        self._source = source
        self._table = table
        self._selection = selection
        self._log = Log(source, table)
        self._columns: list[str] = []  # what the two memos below are for
        self._footers: dict[Segment, tuple[File, Footer | str]] = {}
        self._parts: dict[Segment, tuple[list[RowGroup], Part]] = {}

    def check(self, snapshot: Snapshot) -> tuple[list[str], list[str]]:
        layout = self._log.advance(snapshot.version)
        window_now(self._selection, self._table, layout.is_time)
        if not layout.columns:
            return [], []
        tops = [_column(field, None, 1, self._log.layout_path) for field in layout.columns]
        leaves, warnings = select_leaves(tops, self._selection, self._table)
        # The reader needs the index and entity columns, and reads a struct whole.
        names = {
            layout.index_column,
            *layout.entities,
            *(leaf.lineage()[0].name for leaf in leaves),
        }
        return [top.name for top in tops if top.name in names], warnings

    def plan(self, snapshot: Snapshot) -> Plan:
        if self._selection.staged:
            return unstaged(self._table, snapshot, "it is not a Lance table")
        columns, warnings = self.check(snapshot)
        log, layout = self._log, self._log.advance(snapshot.version)
        window = window_now(self._selection, self._table, layout.is_time)
        segments = [s for s in log.segments.values() if window.overlaps(s.first, s.last)]
        segments = [] if self._selection.manifest_only else segments
        self._read_footers(segments, layout, columns)
        self._parts = {segment: self._part(segment, window) for segment in segments}
        opening = Part((*map(FilePlan.whole, snapshot.pointers), *log.commits))
        parts = [opening, *(part for _, part in self._parts.values())]
        share = None
        if window.description and not self._selection.manifest_only:
            share = (
                f"of {len(log.segments)} segments, {len(segments)} have rows {window.description}"
            )
            if not segments:
                share = f"empty: {share}"
                warnings.append(f"this node's share is {share}")
        files, costs = merged_files(parts), summed_costs(parts)
        sizes = {s.path: s.size for s in log.segments.values()} | {f.path: f.size for f in files}
        return Plan(
            table=self._table,
            version=snapshot.version,
            files=files,
            table_bytes=sum(sizes.values()),
            warnings=few_warnings([*warnings, *(part.warning for part in parts)]),
            columns=tuple((name, costs[at]) for at, name in enumerate(columns)),
            share=share,
            valid_seconds=window.valid_seconds,
            steps=steps_of(opening, ((0, [p]) for p in parts[1:]))
            if self._selection.partial
            else Steps(),
        )

    def unselected(self, snapshot: Snapshot, reads: Reads) -> list[str]:
        return []  # only the selected columns' places are kept of a footer

    def _read_footers(self, segments: list[Segment], layout: Layout, columns: list[str]) -> None:
        if columns != self._columns:
            self._columns, self._footers, self._parts = columns, {}, {}
        known = self._footers = {s: self._footers[s] for s in segments if s in self._footers}

        def read(segment: Segment) -> None:
            file = sized_file(self._source, segment.path, segment.size)
            try:
                known[segment] = file, read_footer(self._source, file, layout.index_column, columns)
            except CorruptError as error:
                known[segment] = file, f"{error}; it is warmed whole"

        new = [segment for segment in segments if segment not in known]
        require_if_whole(self._source, self._table, [(s.path, s.size) for s in new])
        self._source.each(read, new, attrgetter("path"))

    def _part(self, segment: Segment, window: Window) -> tuple[list[RowGroup], Part]:
        file, footer = self._footers[segment]
        if isinstance(footer, str):
            return [], Part((FilePlan.whole(file),), warning=footer)
        groups = [group for group in footer.groups if window.overlaps(group.first, group.last)]
        if (known := self._parts.get(segment)) and known[0] == groups:
            return known
        chunks = [chunk for group in groups for chunk in group.chunks]
        ranges = merge([footer.tail, *(span for _, span in chunks)])
        costs = tuple((at, stop - start) for at, (start, stop) in chunks)
        owned = (
            (None, FilePlan(file, (footer.tail,))),
            (0, FilePlan(file, subtract(ranges, (footer.tail,)))),
        )
        return groups, Part((FilePlan(file, ranges),), costs, owned=owned)


def _column(field: Any, parent: Column | None, depth: int, path: str) -> Column:
    if not isinstance(field, dict) or not isinstance(field.get("name"), str) or depth > MAX_NESTING:
        raise CorruptError(f"{path}: its schema is damaged, or nested too deep", path)
    column, kind = Column(field["name"], 0, parent), field.get("data_type")
    struct = kind.get("Struct") if isinstance(kind, dict) else None
    children = struct.get("fields") if isinstance(struct, dict) else None
    for child in children if isinstance(children, list) else ():
        column.children.append(_column(child, column, depth + 1, path))
    return column
