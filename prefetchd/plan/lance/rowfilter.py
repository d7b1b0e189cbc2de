"""What a filtered scan reads, as Lance itself tells it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import ReadError, UsageError
from ...model import Snapshot
from ...system.source import Source
from ..columns import Column
from .fragments import Fragment
from .locations import Locations, as_uri
from .manifest import Manifest
from .proto import copy_of
from .pylance import LanceRefusal, asking_lance, too_old
from .schema import Schema

_READ = re.compile(r"projection=\[(.*?)\], (source=stream|\w+=)", re.DOTALL)


class ScanShape(NamedTuple):
    tested: list[Column]  # what the filter looks at
    everywhere: list[Column]  # those, and the narrow columns that Lance reads along with them


class RowFilter:
    def __init__(self, source: Source, table: str, where: str) -> None:
        if problem := too_old("a filter (--where)"):
            raise UsageError(problem, table)
        self._source = source
        self._table = table
        self._where = where
        self._by_index = False
        self._version: tuple[Snapshot, Manifest, Locations] | None = None
        self._opened: Any = None
        self._matches: dict[bytes, bool] = {}  # by manifest entry, which any change of rows alters

    def turn_to(self, snapshot: Snapshot, manifest: Manifest, locations: Locations) -> None:
        """Sets the version that `shape` and `matching` are about."""
        self._version, self._opened = (snapshot, manifest, locations), None

    def shape(self, schema: Schema, projected: Sequence[Column], indexed: bool) -> ScanShape:
        """Call again when the schema or the indices change. `indexed`: Lance may use an index."""
        self._matches.clear()
        names = [
            ".".join(f"`{column.name.replace('`', '``')}`" for column in unit.lineage())
            for unit in schema.units(projected)
        ]
        plans: list[str] = []

        def explain(_: str) -> None:
            dataset = self._dataset()
            try:
                with asking_lance():
                    for columns, by_index in (([], False), (names, False), (names, indexed)):
                        plans.append(self._scanner(dataset, columns, by_index).explain_plan(True))
            except LanceRefusal as error:
                problem = f'Lance refuses the filter "{self._where}" on {self._table}'
                raise UsageError(f"{problem}: {error}", self._table) from None

        self._source.each(explain, [self._commit_path()], str)
        tested, early, early_by_index = (_read_before_filtering(plan, schema) for plan in plans)
        self._by_index = not set(early_by_index) <= {*tested, *early}
        return ScanShape(tested, [*tested, *early])

    def _is_read(self, dataset: Any, fragment_id: int) -> bool:
        scanner = self._scanner(
            dataset, [], self._by_index, fragments=[dataset.get_fragment(fragment_id)]
        )
        if not self._by_index:
            return bool(scanner.count_rows())
        # Where an index answers the whole filter, Lance reads every projected column of every row
        # that the index does not rule out: all of a newer fragment, and all of a zone.
        return set(re.findall(r"rows_scanned=([^,\]]+)", scanner.analyze_plan())) != {"0"}

    def matching(self, entries: Sequence[tuple[bytes, Fragment]]) -> set[bytes]:
        """Which of these manifest entries the scan reads its projected columns in."""

        def evaluate(entry: tuple[bytes, Fragment]) -> None:
            raw, fragment = entry
            for need in fragment.needs:
                self._source.stat(need.path)  # Lance would block on a FIFO
            dataset = self._dataset()
            try:
                with asking_lance():
                    self._matches[raw] = self._is_read(dataset, fragment.id)
            except LanceRefusal as error:
                problem = f"the filter failed on fragment {fragment.id} of {self._table}: {error}"
                kind = ReadError if re.search(r"\bIO\b|[Nn]ot found", str(error)) else UsageError
                raise kind(problem, self._table) from None

        new = [entry for entry in entries if entry[0] not in self._matches]
        for batch in (new[:1], new[1:]):  # the first opens the table for the rest
            self._source.each(evaluate, batch, lambda _: self._commit_path())
        return {raw for raw, _ in entries if self._matches[raw]}

    def untested(self, entries: Sequence[bytes]) -> list[bytes]:
        return [raw for raw in entries if raw not in self._matches]

    def close(self) -> None:
        self._version = self._opened = None

    def keep_only(self, entries: Sequence[bytes]) -> None:
        self._matches = {raw: self._matches[raw] for raw in entries if raw in self._matches}

    def _scanner(self, dataset: Any, columns: list[str], by_index: bool, **options: Any) -> Any:
        options |= {"with_row_id": True, "use_scalar_index": by_index}
        return dataset.scanner(columns=columns, filter=self._where, **options)

    def _commit_path(self) -> str:
        assert self._version is not None
        return self._version[0].commit.path

    def _dataset(self) -> Any:
        assert self._version is not None
        if self._opened is None:
            snapshot, manifest, locations = self._version
            # Lance knows nothing of our mappings, so it is handed a manifest that has them applied.
            message = copy_of(manifest.message) if manifest.bases else None
            for base in message.bases if message else ():
                if locations.reaches(base.id):
                    base.path = as_uri(self._source.for_lance(locations.base(base.id))).encode()
            options = {"serialized_manifest": message.SerializeToString()} if message else {}
            root = as_uri(self._source.for_lance(snapshot.root))
            try:
                with asking_lance() as lance:
                    self._opened = lance.LanceDataset(root, version=snapshot.version, **options)
            except LanceRefusal as error:
                raise ReadError(f"Lance cannot open {self._table}: {error}", self._table) from None
        return self._opened


def _read_before_filtering(plan: str, schema: Schema) -> list[Column]:
    """The columns of every read in a query plan but the one that fetches matching rows.

    If the plan is not in the form that we know, all columns.
    """
    lists = [names for names, after in _READ.findall(plan) if after != "source=stream"]
    if not lists:
        return schema.columns
    by_path = {column.path.replace("`", ""): column for column in schema.by_id.values()}
    names = {name for text in lists for name in text.replace("`", "").split(", ") if name}
    if any(name not in by_path and not name.startswith("_row") for name in names):
        return schema.columns
    return [column for path, column in by_path.items() if path in names]
