"""Plans a version of a Lance table."""

from collections.abc import Sequence
from operator import attrgetter

from ...errors import FileMissingError, UnreachableError
from ...model import FilePlan, Plan, Selection, Snapshot, Steps
from ...ranges import total
from ...system.source import Reads, Source
from ..parts import Part, few_warnings, merged_files, require_if_whole, summed_costs
from ..steps import steps_of
from . import share
from .datafile import plan_file
from .fragments import Fragment, Need, required_of
from .locations import Locations, bypassed
from .manifest import Index
from .scope import Opener, Version


class LancePlanner:
    def __init__(self, source: Source, table: str, selection: Selection) -> None:
        self._source = source
        self._table = table
        self._selection = selection
        self._opener = Opener(source, table, selection)
        self._filter = self._opener.filter
        self._newest = 0
        self._parts: dict[Need, Part] = {}
        self._index_parts: dict[str, Part] = {}
        self._sizes: dict[str, int] = {}  # of files that the manifest gives none for

    def check(self, snapshot: Snapshot) -> tuple[list[str], list[str]]:
        scope = self._opener.open(snapshot).scope
        return [unit.path for unit in scope.schema.units(scope.selected)], scope.warnings

    def unselected(self, snapshot: Snapshot, reads: Reads) -> list[str]:
        from .strays import stray_columns

        return stray_columns(self._source, self._opener.open(snapshot), reads)

    def plan(self, snapshot: Snapshot) -> Plan:
        version = self._opener.open(snapshot)
        manifest, scope = version.manifest, version.scope
        parts = [Part(tuple(map(FilePlan.whole, (snapshot.commit, *snapshot.pointers))))]
        fragments = [
            scope.matching.read(f, manifest, version.locations) for f in manifest.fragments
        ]
        description, chosen, others = None, list[Fragment](), list[Part]()
        if self._selection.for_view and not manifest.unknown_flags:
            parts = [Part(merged_files([*parts, *self._required(version)]))]
        if manifest.unknown_flags and not self._selection.manifest_only:
            others = [self._everything(version)]
        elif not self._selection.manifest_only:
            chosen, description, notes = self._choose(version, fragments)
            parts += [*notes, *self._plan_fragments(version, chosen, announce=True)]
            others = [self._plan_index(index, version.locations) for index in version.indices]
            self._tidy(version, chosen)
        parts += others
        files = merged_files(parts)
        if not self._selection.for_view:  # a view names each base where we found it
            parts += map(bypassed, version.locations.remote_bases_of(plan.path for plan in files))
        unreachable = next((part.unreachable for part in parts if part.unreachable), None)
        warnings = [str(unreachable or ""), *scope.warnings, *(p.warning for p in parts)]
        costs = summed_costs(parts)
        tops = {column.lineage()[0] for column in scope.selected}
        return Plan(
            table=self._table,
            version=snapshot.version,
            files=files,
            table_bytes=self._table_bytes(fragments, files),
            warnings=few_warnings(warnings),
            columns=tuple(
                (top.name, costs[top.id])
                for top in scope.schema.columns
                if top in tops or top.id in costs
            ),
            share=description,
            complete=not unreachable and all(part.complete for part in parts),
            unreachable=unreachable,
            steps=self._steps(parts[0], chosen, others) if self._selection.partial else Steps(),
        )

    def _required(self, version: Version) -> list[Part]:
        """What a view holds whatever is selected, so it is admitted with the manifest."""
        manifest, locations = version.manifest, version.locations
        paths = [
            path for raw in manifest.fragments for path in required_of(raw, manifest, locations)
        ]
        own = [Fragment(0, tuple(map(Need, paths)), (), True, None)]
        internal = [index for index in version.indices if index.is_internal]
        return [
            *self._plan_fragments(version, own, announce=False),
            *(self._plan_index(index, locations) for index in internal),
        ]

    def _steps(self, opening: Part, fragments: list[Fragment], others: list[Part]) -> Steps:
        """A query needs an index before any row, so `others` go before the wide columns."""
        singly = [(0, [Part((plan,))]) for part in others for plan in part.files]
        by_age = sorted(fragments, key=attrgetter("id"))
        return steps_of(
            opening, [*singly, *((f.rows, [self._parts[n] for n in f.needs]) for f in by_age)]
        )

    def _choose(
        self, version: Version, fragments: list[Fragment]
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
            if not (version.testable and all(fragment.reachable for _, fragment in entries)):
                why = "Lance cannot test the filter on fragments in a base that it cannot reach"
                notes.append(Part(warning=f"{why}; they count as matching"))
        if not steps:
            return chosen, None, notes
        description = f"of {len(fragments)} fragments, {'; '.join(steps)}"
        if not matched:
            description = f"empty: {description}"
            notes.append(Part(warning=f"this node's share is {description}"))
        return chosen, description, notes

    def _filtered(
        self, version: Version, entries: Sequence[tuple[bytes, Fragment]]
    ) -> tuple[list[Fragment], int]:
        """The fragments, with those that the filter rules out narrowed, and how many it keeps."""
        if self._filter is None or not version.testable:
            return [fragment for _, fragment in entries], len(entries)
        testable = [(raw, fragment) for raw, fragment in entries if fragment.reachable]
        narrow = version.scope.unmatched.read

        def read_by_the_test() -> tuple[FilePlan, ...]:
            tested = [narrow(raw, version.manifest, version.locations) for raw in untested]
            parts = self._plan_fragments(version, tested, announce=False)
            parts += [self._plan_index(index, version.locations) for index in version.indices]
            return merged_files(parts)

        if untested := self._filter.untested([raw for raw, _ in testable]):
            self._source.require(read_by_the_test)
        ruled_out = {raw for raw, _ in testable} - self._filter.matching(testable)
        fragments = [
            narrow(raw, version.manifest, version.locations) if raw in ruled_out else fragment
            for raw, fragment in entries
        ]
        return fragments, len(entries) - len(ruled_out)

    def _plan_fragments(
        self, version: Version, fragments: Sequence[Fragment], announce: bool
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
            if index.is_internal:  # these often live in the manifest
                return Part()
            raise

    def _everything(self, version: Version) -> Part:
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

    def _tidy(self, version: Version, fragments: list[Fragment]) -> None:
        """Keeps memory in step with the newest version, not with the table's history."""
        if self._filter:
            self._filter.close()
        if version.snapshot.version < self._newest:
            return
        self._newest, entries = version.snapshot.version, version.manifest.fragments
        version.scope.matching.keep_only(entries)
        version.scope.unmatched.keep_only(entries)
        if self._filter:
            self._filter.keep_only(entries)
        needs = [need for fragment in fragments for need in fragment.needs]
        if len(self._parts) > 2 * len(needs) + 64:
            self._parts = {need: self._parts[need] for need in needs}
            self._index_parts.clear()
