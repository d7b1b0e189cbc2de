"""Plans the selected columns of files that no manifest lists yet, each from its own footer."""

from dataclasses import replace
from operator import attrgetter

from ...errors import BadFileError, ColumnError, UnreachableError
from ...model import File, Plan, Selection, Snapshot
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


class StagedPlanner(LancePlanner):
    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        super().__init__(source, table, replace(selection, where=None))
        self._asked = selection
        self._unlisted: dict[str, Unlisted] = {}  # of the one root that it follows
        self._staged: dict[File, Part | None] = {}  # None if it is not whole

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
        files, pause = unlisted.look(snapshot)
        known = self._staged = {file: self._staged[file] for file in files if file in self._staged}
        if new := [file for file in files if file not in known]:
            manifest = Manifest(self._source, snapshot.commit, snapshot.version)
            locations = Locations(self._source, snapshot.root, manifest, self._asked.map_bases)

            def plan(file: File) -> None:
                known[file] = self._plan_file(file, locations)

            self._source.each(plan, new, attrgetter("path"))
        for file in files:
            if known[file] is None:
                unlisted.doubt(file)
        parts = [part for file in files if (part := known[file])]
        steps = steps_of(Part(), ((0, [part]) for part in parts))
        return Plan(
            self._table, snapshot.version, merged_files(parts), 0, valid_seconds=pause, steps=steps
        )

    def _plan_file(self, file: File, locations: Locations) -> Part | None:
        """What is in any doubt is left for the commit, and never warmed whole."""
        try:
            footer = Footer(self._source, file, self._asked.reader_block_size)
            if (columns := self._columns_in(file, footer)) is None:
                return Part()
            part = plan_file(
                self._source, Need(file.path, file.size, columns), locations, self._asked
            )
        except (ColumnError, UnreachableError):
            return Part()
        except BadFileError:
            return None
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
