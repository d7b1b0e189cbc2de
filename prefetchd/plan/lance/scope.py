"""A selection, applied to one version's schema, indices and bases."""

from collections.abc import Iterable
from dataclasses import dataclass

from ...model import Selection, Snapshot
from ...system.source import Source
from ..columns import Column, select_leaves
from ..parts import refuse_options
from .fragments import FragmentReader
from .locations import Locations
from .manifest import Index, Manifest
from .rowfilter import RowFilter
from .schema import ROW_ID, VIRTUAL_COLUMNS, Projection, Schema


@dataclass(frozen=True, slots=True)
class Scope:
    """What is read of the fragments. It lasts until the schema, the bases or the indices change."""

    key: object
    schema: Schema
    selected: list[Column]
    warnings: list[str]
    tested_ids: set[int]  # the fields that the filter looks at
    matching: FragmentReader
    unmatched: FragmentReader  # for fragments in which the filter finds no row
    widened_ids: set[int]  # the top-level columns of which only a part was asked for


@dataclass(frozen=True, slots=True)
class Version:
    snapshot: Snapshot
    manifest: Manifest
    locations: Locations
    scope: Scope
    indices: list[Index]  # those to plan
    testable: bool  # whether pylance can reach the indices, to tell what a filter reads


class Opener:
    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        refuse_options(selection, ("since", "until"), table, "a Lance table")
        self._source, self._table, self._selection = source, table, selection
        self.filter = RowFilter(source, table, selection.where) if selection.where else None
        self._scope: Scope | None = None

    def open(self, snapshot: Snapshot) -> Version:
        selection = self._selection
        manifest = Manifest(self._source, snapshot.commit, snapshot.version)
        known = self._source.mapped_bases(self._table)
        locations = Locations(self._source, snapshot.root, manifest, selection.map_bases, known)
        by_query = bool(selection.indices or self.filter)
        indices = manifest.indices() if by_query or selection.for_view else []
        indexed = {id_ for index in indices for id_ in index.field_ids if selection.indices}
        key = (snapshot.root, manifest.fields, manifest.bases, manifest.counts_rows, indices)
        testable = by_query and all(locations.reaches(index.base_id) for index in indices)
        if self.filter:
            self.filter.turn_to(snapshot, manifest, locations)
        if self._scope is None or self._scope.key != key:
            self._scope = self._make_scope(key, manifest, indexed, testable and bool(indices))
        if selection.manifest_only or not selection.indices:
            # Any use of an index may read Lance's own, and a view has to hold them.
            tested = set() if selection.manifest_only else self._scope.tested_ids
            indices = [i for i in indices if i.is_internal or not tested.isdisjoint(i.field_ids)]
        return Version(snapshot, manifest, locations, self._scope, indices, testable)

    def _make_scope(
        self, key: object, manifest: Manifest, indexed: set[int], by_index: bool
    ) -> Scope:
        selection, schema = self._selection, Schema(manifest.fields, manifest.path)
        selected, warnings = select_leaves(
            schema.columns, selection, self._table, [*VIRTUAL_COLUMNS]
        )
        named = " ".join([*(selection.columns or VIRTUAL_COLUMNS), selection.where or ""])
        # A filtered scan reads spilled row ids unasked. The two version columns go together.
        hidden = {ROW_ID, *(VIRTUAL_COLUMNS.values() if "_row_" in named else ())}
        # A query reads the indexed column itself, to refine and where the index is behind.
        everywhere = [schema.by_id[id_] for id_ in sorted(indexed) if id_ in schema.by_id]
        tested_ids: set[int] = set()
        if self.filter and not manifest.unknown_flags:
            shape = self.filter.shape(schema, selected, by_index)
            everywhere += shape.everywhere
            tested_ids = {c.id for t in shape.tested for c in (*t.lineage(), *t.family())}
        widened_ids: set[int] = set()
        if selection.for_view:
            asked = {column for own in (*selected, *everywhere) for column in own.family()}
            selected, everywhere = _widened(selected), _widened(everywhere)
            widened_ids = {c.lineage()[0].id for c in (*selected, *everywhere) if c not in asked}
        matching = Projection(schema, [*selected, *everywhere], hidden, selection.blobs)
        unmatched = Projection(schema, everywhere, hidden, payloads=False)
        of_matching, of_others = (
            FragmentReader(p, selection.for_view) for p in (matching, unmatched)
        )
        return Scope(
            key, schema, selected, warnings, tested_ids, of_matching, of_others, widened_ids
        )


def _widened(columns: Iterable[Column]) -> list[Column]:
    """Lance opens a struct's other file for the siblings, so a child alone is never local."""
    tops = dict.fromkeys(column.lineage()[0] for column in columns)
    return [column for top in tops for column in top.family() if not column.children]
