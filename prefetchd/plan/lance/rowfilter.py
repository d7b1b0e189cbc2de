"""What a filtered scan reads, as Lance itself tells it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from ...errors import UsageError
from ...model import Snapshot
from ...system.source import Source, blaming_the_store
from ..columns import Column
from ..helper import Helper, Pending
from . import scanning
from .filtering import Start, Subject, run_filter
from .fragments import Fragment
from .locations import Locations, as_uri
from .manifest import Manifest
from .proto import copy_of
from .pylance import too_old
from .schema import Schema

T = TypeVar("T")
# The CPU seconds that a filter may take: many times what one that is meant well does.
_TO_START = 10.0
_FOR_A_FIELD = 0.01
_FOR_A_FRAGMENT = 0.25
_FOR_A_ROW = 100e-6
_FOR_A_BYTE = 50e-9
_FOR_AN_INDEXED_ROW = 1e-6  # an index is searched in the whole table, for each fragment
_BATCH_ROWS = 8192
_FRUGAL_BATCH_BYTES = 1 << 20
_FRUGAL_BATCH_ROWS = 64


class ScanShape(NamedTuple):
    tested: list[Column]  # what the filter looks at
    everywhere: list[Column]  # those, and the narrow columns that Lance reads along with them


def _quoted(columns: Sequence[Column]) -> list[str]:
    return [".".join(f"`{c.name.replace('`', '``')}`" for c in own.lineage()) for own in columns]


class RowFilter:
    def __init__(self, source: Source, table: str, where: str) -> None:
        if problem := too_old("a filter (--where)"):
            raise UsageError(problem, table)
        self._source = source
        self._table = table
        self._where = where
        self._by_index = False
        self._tested: list[str] = []
        self._version: tuple[Snapshot, Manifest, Locations] | None = None
        self._matches: dict[bytes, bool] = {}  # by manifest entry, which any change of rows alters

    def turn_to(self, snapshot: Snapshot, manifest: Manifest, locations: Locations) -> None:
        """Sets the version that `shape` and `matching` are about."""
        self._version = snapshot, manifest, locations

    def shape(self, schema: Schema, projected: Sequence[Column], indexed: bool) -> ScanShape:
        """Call again when the schema or the indices change. `indexed`: Lance may use an index."""
        self._matches.clear()
        names = _quoted(schema.units(projected))
        by_path = {column.path.replace("`", ""): column for column in schema.by_id.values()}
        seconds = _TO_START + _FOR_A_FIELD * len(by_path) + _FOR_A_ROW * self._fragment_count()

        def explain(helper: Helper) -> Pending[list[set[str] | None]]:
            scans = [([], False), (names, False), (names, indexed)]
            return helper.start(scanning.read_before_filtering, scans, set(by_path), seconds)

        tested, early, early_by_index = (
            schema.columns if paths is None else [c for path, c in by_path.items() if path in paths]
            for paths in self._run(lambda _: [explain])[0]
        )
        self._by_index = not set(early_by_index) <= {*tested, *early}
        self._tested = _quoted(schema.units(tested))
        return ScanShape(tested, [*tested, *early])

    def matching(self, entries: Sequence[tuple[bytes, Fragment]]) -> set[bytes]:
        """Which of these manifest entries the scan reads its projected columns in."""
        if new := {raw: fragment for raw, fragment in entries if raw not in self._matches}:
            tests = list(enumerate(new.values()))
            found = self._run(lambda frugal: [partial(self._test, *t, frugal) for t in tests])
            self._matches.update(zip(new, found, strict=True))
        return {raw for raw, _ in entries if self._matches[raw]}

    def _test(self, at: int, fragment: Fragment, frugal: bool, helper: Helper) -> Pending[bool]:
        # This also refuses a FIFO, on which Lance would block.
        size = sum(self._source.stat(need.path).size for need in fragment.needs)
        seconds = _FOR_A_FRAGMENT + _FOR_A_ROW * fragment.rows + _FOR_A_BYTE * size
        if self._by_index:
            seconds += _FOR_AN_INDEXED_ROW * self._fragment_count() * fragment.rows
        seconds += 0 if at else _TO_START
        rows = _BATCH_ROWS
        if frugal:
            rows = min(_FRUGAL_BATCH_BYTES * fragment.rows // max(size, 1) + 1, _FRUGAL_BATCH_ROWS)
        return helper.start(
            scanning.is_read, fragment.id, self._tested, self._by_index, rows, seconds
        )

    def untested(self, entries: Sequence[bytes]) -> list[bytes]:
        return [raw for raw in entries if raw not in self._matches]

    def close(self) -> None:
        self._version = None

    def keep_only(self, entries: Sequence[bytes]) -> None:
        self._matches = {raw: self._matches[raw] for raw in entries if raw in self._matches}

    def _fragment_count(self) -> int:
        assert self._version is not None
        return len(self._version[1].fragments)

    def _run(self, starts: Callable[[bool], Sequence[Start[T]]]) -> list[T]:
        assert self._version is not None
        snapshot, manifest, locations = self._version
        # Lance knows nothing of our mappings, so it is handed a manifest that has them applied.
        message = copy_of(manifest.message) if manifest.bases else None
        for base in message.bases if message else ():
            if locations.reaches(base.id):
                base.path = as_uri(self._source.for_lance(locations.base(base.id))).encode()
        root = as_uri(self._source.for_lance(snapshot.root))
        mapped = message.SerializeToString() if message else None
        subject = Subject(self._table, self._where, root, snapshot.version, mapped)
        with blaming_the_store(self._source, snapshot.root):
            return run_filter(self._source, snapshot.commit.path, subject, starts)
