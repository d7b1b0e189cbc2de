"""Plans a version of a Lance table."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from ...errors import FileMissingError, UnreachableError
from ...model import FilePlan, Plan, Selection, Snapshot, Steps
from ...ranges import total
from ...system.source import Reads, Source
from ..columns import Column, select_leaves
from ..parts import Part, few_warnings, merged_files, refuse_options, require_if_whole, summed_costs
from ..steps import steps_of
from . import share
from .datafile import plan_file
from .fragments import Fragment, FragmentReader, Need
from .locations import Locations, bypassed
from .manifest import Index, Manifest
from .rowfilter import RowFilter
from .schema import ROW_ID, VIRTUAL_COLUMNS, Projection, Schema


@dataclass(frozen=True, slots=True)
class _View:
    """The selection, applied to one schema and set of bases."""

    key: object
    schema: Schema
    selected: list[Column]
    warnings: list[str]
    tested_ids: set[int]  # the fields that the filter looks at
    matching: FragmentReader
    unmatched: FragmentReader  # for fragments in which the filter finds no row


@dataclass(frozen=True, slots=True)
class _Version:
    snapshot: Snapshot
    manifest: Manifest
    locations: Locations
    view: _View
    indices: list[Index]
    testable: bool  # whether pylance can reach the indices, to tell what a filter reads


class LancePlanner:
    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        refuse_options(selection, ("since", "until"), table, "a Lance table")
        self._source = source
        self._table = table
        self._selection = selection
        self._filter = RowFilter(source, table, selection.where) if selection.where else None
        self._view: _View | None = None
        self._newest = 0
        self._parts: dict[Need, Part] = {}
        self._index_parts: dict[str, Part] = {}
        self._sizes: dict[str, int] = {}  # of files that the manifest gives none for

    def check(self, snapshot: Snapshot) -> tuple[list[str], list[str]]:
        view = self._open(snapshot).view
        return [unit.path for unit in view.schema.units(view.selected)], view.warnings

    def unselected(self, snapshot: Snapshot, reads: Reads) -> list[str]:
        from .strays import stray_columns

        data = f"{snapshot.root}/data"
        if not (by_path := {f"{data}/{name}": own for name, own in reads(data).items()}):
            return []
        version = self._open(snapshot)
        known = version.manifest, version.locations, version.view.schema, version.view.matching
        return stray_columns(self._source, *known, by_path)

    def plan(self, snapshot: Snapshot) -> Plan:
        version = self._open(snapshot)
        manifest, view = version.manifest, version.view
        parts = [Part(tuple(map(FilePlan.whole, (snapshot.commit, *snapshot.pointers))))]
        fragments = [view.matching.read(f, manifest, version.locations) for f in manifest.fragments]
        description, chosen, others = None, list[Fragment](), list[Part]()
        if manifest.unknown_flags and not self._selection.manifest_only:
            others = [self._everything(version)]
        elif not self._selection.manifest_only:
            chosen, description, notes = self._choose(version, fragments)
            parts += [*notes, *self._plan_fragments(version, chosen, announce=True)]
            others = [self._plan_index(index, version.locations) for index in version.indices]
            self._tidy(version, chosen)
        parts += others
        files = merged_files(parts)
        parts += map(bypassed, version.locations.remote_bases_of(plan.path for plan in files))
        unreachable = next((part.unreachable for part in parts if part.unreachable), None)
        warnings = [str(unreachable or ""), *view.warnings, *(p.warning for p in parts)]
        costs = summed_costs(parts)
        tops = {column.lineage()[0] for column in view.selected}
        return Plan(
            table=self._table,
            version=snapshot.version,
            files=files,
            table_bytes=self._table_bytes(fragments, files),
            warnings=few_warnings(warnings),
            columns=tuple(
                (top.name, costs[top.id])
                for top in view.schema.columns
                if top in tops or top.id in costs
            ),
            share=description,
            complete=not unreachable and all(part.complete for part in parts),
            unreachable=unreachable,
            steps=self._steps(parts[0], chosen, others) if self._selection.partial else Steps(),
        )

    def _steps(self, opening: Part, fragments: list[Fragment], others: list[Part]) -> Steps:
        """A query needs an index before any row, so `others` go before the wide columns."""
        singly = [(0, [Part((plan,))]) for part in others for plan in part.files]
        by_age = sorted(fragments, key=attrgetter("id"))
        return steps_of(
            opening, [*singly, *((f.rows, [self._parts[n] for n in f.needs]) for f in by_age)]
        )

    def _open(self, snapshot: Snapshot) -> _Version:
        manifest = Manifest(self._source, snapshot.commit, snapshot.version)
        locations = Locations(self._source, snapshot.root, manifest, self._selection.map_bases)
        indices = manifest.indices() if self._selection.indices or self._filter else []
        indexed = {id_ for index in indices for id_ in index.field_ids if self._selection.indices}
        key = (snapshot.root, manifest.fields, manifest.bases, manifest.counts_rows, indices)
        testable = all(locations.is_as_written(index.base_id) for index in indices)
        if self._view is None or self._view.key != key:
            self._view = self._make_view(
                key, snapshot, manifest, indexed, testable and bool(indices)
            )
        if not self._selection.indices:
            # An index of no field is one of Lance's own, which any use of an index may read.
            tested = self._view.tested_ids
            indices = [i for i in indices if not i.field_ids or not tested.isdisjoint(i.field_ids)]
        return _Version(snapshot, manifest, locations, self._view, indices, testable)

    def _make_view(
        self, key: object, snapshot: Snapshot, manifest: Manifest, indexed: set[int], by_index: bool
    ) -> _View:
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
        if self._filter and not manifest.unknown_flags:
            shape = self._filter.shape(snapshot, schema, selected, by_index)
            everywhere += shape.everywhere
            tested_ids = {c.id for t in shape.tested for c in (*t.lineage(), *t.family())}
        matching = Projection(schema, [*selected, *everywhere], hidden, selection.blobs)
        unmatched = Projection(schema, everywhere, hidden, payloads=False)
        readers = FragmentReader(matching), FragmentReader(unmatched)
        return _View(key, schema, selected, warnings, tested_ids, *readers)

    def _choose(
        self, version: _Version, fragments: list[Fragment]
    ) -> tuple[list[Fragment], str | None, list[Part]]:
        """Applies the shard, then the filter, then the size limit."""
        selection, steps, notes = self._selection, [], []
        entries = list(zip(version.manifest.fragments, fragments, strict=True))
        if selection.shard:
            entries, step = share.shard(entries, selection)
            steps.append(step)

        def measure(batch: Sequence[tuple[bytes, Fragment]]) -> list[int]:
            narrowed, _ = self._filtered(version, batch)
            self._plan_fragments(version, narrowed, announce=False)
            parts = ([self._parts[need] for need in fragment.needs] for fragment in narrowed)
            return [sum(total(plan.ranges) for plan in merged_files(own)) for own in parts]

        if selection.newest is not None:
            entries.sort(key=lambda entry: entry[1].id)
            entries, step = share.newest(entries, selection.newest, measure)
            steps.append(step)
        chosen, matched = self._filtered(version, entries)
        if self._filter:
            steps.append(f"{matched} may match the filter")
            if not (version.testable and all(fragment.as_written for _, fragment in entries)):
                why = "Lance cannot test the filter on fragments in a mapped base"
                notes.append(Part(warning=f"{why}; they count as matching"))
        if not steps:
            return chosen, None, notes
        description = f"of {len(fragments)} fragments, {'; '.join(steps)}"
        if not matched:
            description = f"empty: {description}"
            notes.append(Part(warning=f"this node's share is {description}"))
        return chosen, description, notes

    def _filtered(
        self, version: _Version, entries: Sequence[tuple[bytes, Fragment]]
    ) -> tuple[list[Fragment], int]:
        """The fragments, with those that the filter rules out narrowed, and how many it keeps."""
        if self._filter is None or not version.testable:
            return [fragment for _, fragment in entries], len(entries)
        testable = [(raw, fragment) for raw, fragment in entries if fragment.as_written]
        narrow = version.view.unmatched.read

        def read_by_the_test() -> tuple[FilePlan, ...]:
            tested = [narrow(raw, version.manifest, version.locations) for raw in untested]
            parts = self._plan_fragments(version, tested, announce=False)
            parts += [self._plan_index(index, version.locations) for index in version.indices]
            return merged_files(parts)

        if untested := self._filter.untested([raw for raw, _ in testable]):
            self._source.require(read_by_the_test)
        ruled_out = {raw for raw, _ in testable} - self._filter.matching(version.snapshot, testable)
        fragments = [
            narrow(raw, version.manifest, version.locations) if raw in ruled_out else fragment
            for raw, fragment in entries
        ]
        return fragments, len(entries) - len(ruled_out)

    def _plan_fragments(
        self, version: _Version, fragments: Sequence[Fragment], announce: bool
    ) -> list[Part]:
        needs = [need for fragment in fragments for need in fragment.needs]
        known = self._parts
        new = [need for need in needs if need not in known or known[need].unreachable]
        require_if_whole(self._source, self._table, [need[:2] for need in new])
        # Reading can start before planning ends only if the plan's size has a bound.
        unbounded = (
            (n.columns and n.columns.described_blobs) or ((n.columns or n.warning) and not n.size)
            for n in new
        )
        if announce and not version.indices and not any(unbounded):
            self._source.expect(sum(need.size for need in new))

        def plan(need: Need) -> None:
            try:
                part = known[need] = plan_file(
                    self._source, need, version.locations, self._selection
                )
            except UnreachableError as error:
                part = known[need] = Part(unreachable=error)
            if announce:
                self._source.planned(part.files)

        self._source.each(plan, new, attrgetter("path"))
        lost = [Part(unreachable=f.unreachable) for f in fragments if f.unreachable]
        return [*lost, *map(known.__getitem__, needs)]

    def _plan_index(self, index: Index, locations: Locations) -> Part:
        try:
            directory = locations.path(index.base_id, "_indices", index.uuid)
            if directory not in self._index_parts:
                files = self._source.walk(directory)
                self._index_parts[directory] = Part(tuple(map(FilePlan.whole, files)))
            return self._index_parts[directory]
        except UnreachableError as error:
            return Part(unreachable=error)
        except FileMissingError:
            if index.name.startswith("__"):  # Lance's own indices often live in the manifest
                return Part()
            raise

    def _everything(self, version: _Version) -> Part:
        """All files of the table and its bases, for a manifest that we may misunderstand."""
        files, unreachable = self._source.walk(self._table), None
        for base_id in version.manifest.bases:
            try:
                files += self._source.walk(version.locations.base(base_id))
            except UnreachableError as error:
                unreachable = error
        bits = ", ".join(map(str, version.manifest.unknown_flags))
        warning = (
            f"{version.manifest.path} uses unknown reader flags (bit {bits}), so every file of "
            "the table is warmed whole and the plan may still be incomplete; upgrade prefetchd"
        )
        return Part(tuple(map(FilePlan.whole, files)), (), warning, False, unreachable)

    def _table_bytes(self, fragments: list[Fragment], files: tuple[FilePlan, ...]) -> int:
        sizes = {path: size for fragment in fragments for path, size in fragment.sizes}
        sizes |= {plan.file.path: plan.file.size for plan in files}
        unsized = [path for path, size in sizes.items() if not size]

        def measure(path: str) -> None:
            try:
                self._sizes[path] = self._source.stat(path).size
            except (FileMissingError, UnreachableError):
                self._sizes[path] = 0  # not planned, so no reason to fail

        self._source.each(measure, [path for path in unsized if path not in self._sizes], str)
        return sum(sizes.values()) + sum(self._sizes[path] for path in unsized)

    def _tidy(self, version: _Version, fragments: list[Fragment]) -> None:
        """Keeps memory in step with the newest version, not with the table's history."""
        if self._filter:
            self._filter.close()
        if version.snapshot.version < self._newest:
            return
        self._newest, entries = version.snapshot.version, version.manifest.fragments
        version.view.matching.keep_only(entries)
        version.view.unmatched.keep_only(entries)
        if self._filter:
            self._filter.keep_only(entries)
        needs = [need for fragment in fragments for need in fragment.needs]
        if len(self._parts) > 2 * len(needs) + 64:
            self._parts = {need: self._parts[need] for need in needs}
            self._index_parts.clear()
