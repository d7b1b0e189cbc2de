"""Plans the selected columns of files that no manifest lists yet, each from its own footer."""

import re
from dataclasses import replace
from math import inf
from operator import attrgetter
from typing import NamedTuple

from ...errors import BadFileError, ColumnError, NotCachedError, ReadError, UnreachableError
from ...model import File, FilePlan, Plan, Selection, Snapshot
from ...system.source import Source
from ..columns import select_leaves
from ..parts import Part, merged_files, unstaged
from ..steps import steps_of
from .datafile import plan_file
from .footer import Footer
from .fragments import Need
from .locations import Locations
from .manifest import Manifest
from .planner import LancePlanner
from .proto import decode
from .schema import VIRTUAL_COLUMNS, FileColumns, Projection, Schema
from .unlisted import Unlisted

_AS_WRITTEN = re.compile(r"/[-0-9a-f]{32,}\.lance$")  # how Lance names a data file
_MOST_WASTE = 64 << 20
_A_REQUEST = 64 << 10  # is as bad as so many bytes


class _Staged(NamedTuple):
    part: Part
    footer_cost: int


class StagedPlanner(LancePlanner):
    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        super().__init__(source, table, replace(selection, where=None))
        self._asked = selection
        self._unlisted: dict[str, Unlisted] = {}  # of the one root that it follows
        self._staged: dict[File, _Staged] = {}

    def _obstacle(self) -> str | None:
        asked = self._asked
        if asked.shard or asked.where or asked.newest is not None:
            return "only a manifest tells which fragments a shard, a filter or newest will choose"
        if asked.manifest_only:
            return "its policy follows a tag or a fixed version, or selects no data"
        if self._source.fetches_whole_files(self._table):
            return "on this mount, reading a footer fetches the whole file"
        return None

    def plan(self, snapshot: Snapshot) -> Plan:
        if obstacle := self._obstacle():
            return unstaged(self._table, snapshot, obstacle)
        if snapshot.root not in self._unlisted:
            self._unlisted = {
                snapshot.root: Unlisted(self._source, snapshot.root, self._asked.staged or 0)
            }
        unlisted = self._unlisted[snapshot.root]
        room = inf if (budget := self._source.budget(self._table)) is None else budget
        files = unlisted.look(snapshot, room / 4)
        known = self._staged = {file: self._staged[file] for file in files if file in self._staged}
        if new := [file for file in files if file not in known]:
            self._examine(new, snapshot, room)
        parts = [known[file].part for file in files if file in known]
        steps, pause = steps_of(Part(), ((0, [part]) for part in parts)), unlisted.pause
        return Plan(
            self._table, snapshot.version, merged_files(parts), 0, valid_seconds=pause, steps=steps
        )

    def _examine(self, files: list[File], snapshot: Snapshot, room: float) -> None:
        """A footer is fetched before anything is admitted, so this keeps to the budget itself.

        Those of staged files may take half of it. Once others have wasted their share, the rest of
        `files` is left for the commit, and files that come later start afresh.
        """
        unlisted, known = self._unlisted[snapshot.root], self._staged
        manifest = Manifest(self._source, snapshot.commit, snapshot.version)
        locations = Locations(self._source, snapshot.root, manifest, self._asked.map_bases)
        left = sorted(files, key=lambda file: (bool(_AS_WRITTEN.search(file.path)), file.mtime_ns))
        batch: dict[File, int] = {}  # with the cost of each footer
        wasted = 0

        def plan(file: File) -> None:
            try:
                if (part := self._plan_file(file, locations)).files:
                    known[file] = _Staged(part, batch[file])
                else:
                    unlisted.set_aside(file)
            except ReadError:
                unlisted.set_aside(file, may_pass=True)

        while left:
            held = sum(own.footer_cost for own in known.values())
            if (spare := min(room * 3 / 4 - held, room / 2, _MOST_WASTE) - wasted) <= 0 < wasted:
                for file in left:
                    unlisted.set_aside(file)
                return
            batch, size = {}, 0
            while left:
                size += (cost := self._footer_cost(left[-1]))
                if held + size > room / 2 or (batch and size > spare):
                    break
                batch[left.pop()] = cost
            if not batch:
                return
            self._source.each(plan, list(batch), attrgetter("path"))
            wasted += sum(max(batch[file], _A_REQUEST) for file in batch.keys() - known.keys())

    def _footer_cost(self, file: File) -> int:
        tail = max(file.size - self._asked.reader_block_size, 0), file.size
        try:
            return self._source.cost(FilePlan(file, (tail,)))
        except (BadFileError, ReadError):
            return 0  # and reading it fails too

    def _plan_file(self, file: File, locations: Locations) -> Part:
        """What is in any doubt is left for the commit, and never warmed whole."""
        try:
            footer = Footer(self._source, file, self._asked.reader_block_size)
            if (columns := self._columns_in(file, footer)) is None:
                return Part()
            part = plan_file(
                self._source, Need(file.path, file.size, columns), locations, self._asked
            )
        except (BadFileError, ColumnError, NotCachedError, UnreachableError):
            return Part()
        return Part() if part.warning else part

    def _columns_in(self, file: File, footer: Footer) -> FileColumns | None:
        # A blob's own children have no ids, and in a file it is marked as the older blobs are.
        fields = [raw for raw in footer.fields() if decode("Field", raw, file.path).id >= 0]
        schema = Schema(fields, file.path)
        schema.described_blobs |= schema.inline_blobs & schema.structs
        schema.inline_blobs -= schema.described_blobs
        if (stored := schema.stored(footer.column_count)) is None:
            return None
        selection = replace(self._asked, missing_columns="warn")
        selected, _ = select_leaves(schema.columns, selection, self._table, [*VIRTUAL_COLUMNS])
        projection = Projection(schema, selected, (), selection.blobs)
        return projection.in_file([column.id for column in stored], range(len(stored)))
