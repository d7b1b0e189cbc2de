"""A Lance schema, and which columns of a data file a projection of it reads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...errors import CorruptError
from ..columns import MAX_NESTING, Column
from .proto import decode, decode_text

MAX_FIELDS = 1_000_000
ROW_ID = -3
_PACKED = (b"packed", b"lance-encoding:packed")
# Columns that any table offers. Those with an id are stored when row lineage is spilled.
VIRTUAL_COLUMNS = {
    "_rowid": ROW_ID,
    "_rowaddr": ROW_ID,
    "_rowoffset": ROW_ID,
    "_row_created_at_version": -4,
    "_row_last_updated_at_version": -5,
}


class Schema:
    def __init__(self, fields: Sequence[bytes], path: str) -> None:
        self.columns: list[Column] = []
        self.by_id: dict[int, Column] = {}
        self.structs: set[int] = set()
        self.inline_blobs: set[int] = set()  # payloads always lie in the data file
        self.described_blobs: set[int] = set()  # each row's descriptor says where
        self.packed: set[int] = set()  # structs that are stored as one column
        if len(fields) > MAX_FIELDS:
            raise CorruptError(f"{path}: over {MAX_FIELDS} fields, which is the limit", path)
        depths = {-1: 0}
        for raw in fields:
            field = decode("Field", raw, path)
            if field.id in depths or field.id < 0 or field.parent_id not in depths:
                raise CorruptError(f"{path}: damaged schema at field id {field.id}", path)
            depths[field.id] = depths[field.parent_id] + 1
            if depths[field.id] > MAX_NESTING:
                raise CorruptError(f"{path}: nested over {MAX_NESTING} deep, the limit", path)
            parent = self.by_id.get(field.parent_id)
            column = self.by_id[field.id] = Column(decode_text(field.name, path), field.id, parent)
            (parent.children if parent else self.columns).append(column)
            if field.logical_type == b"struct":
                self.structs.add(field.id)
            metadata = {pair.key: pair.value for pair in field.metadata}
            if any(metadata.get(key, b"").lower() == b"true" for key in _PACKED):
                self.packed.add(field.id)
            if metadata.get(b"ARROW:extension:name") == b"lance.blob.v2":
                self.described_blobs.add(field.id)
            elif b"lance-encoding:blob" in metadata:
                self.inline_blobs.add(field.id)

    def tops_of(self, field_ids: Iterable[int]) -> set[int]:
        return {self.by_id[id_].lineage()[0].id for id_ in field_ids}

    def stored(self, column_count: int) -> list[Column] | None:
        """For a file's own schema: the field in each of its columns, if the count tells."""
        single = self.packed | self.inline_blobs | self.described_blobs
        family = [column for top in self.columns for column in top.family()]
        every = [c for c in family if not any(above.id in single for above in c.lineage()[:-1])]
        leaves = [column for column in every if column.id in single or not column.children]
        # Files of 2.0 have a column for each field, and later ones for each leaf.
        return next((own for own in (leaves, every) if len(own) == column_count), None)

    def units(self, columns: Iterable[Column]) -> list[Column]:
        """What a scan of `columns` reads: all of `a.b` for `a.b.c`, and all of any list."""
        found: dict[Column, None] = {}
        for column in columns:
            top, *below = column.lineage()
            divisible = top.id in self.structs and top.id not in self.described_blobs
            if not divisible or not top.children:
                found[top] = None
            else:
                found |= dict.fromkeys(below[:1] or top.children)
        return list(found)


class FileColumns(NamedTuple):
    """What to read of one data file."""

    columns: tuple[tuple[int, int], ...]  # an index in the file, and its top-level field's id
    inline_blobs: tuple[int, ...] = ()  # top-level ids, of columns whose payloads are wanted
    described_blobs: tuple[int, ...] = ()


class Projection:
    def __init__(
        self, schema: Schema, columns: Iterable[Column], hidden: Iterable[int], payloads: bool
    ) -> None:
        self._schema = schema
        self._payloads = payloads
        # Each unit's top-level column, and the ids at and below the unit.
        self._units = [
            (unit.lineage()[0], {column.id for column in unit.family()})
            for unit in schema.units(columns)
        ]
        self._wanted = {hidden_id: hidden_id for hidden_id in hidden}
        for top, ids in self._units:
            self._wanted |= dict.fromkeys([top.id, *ids], top.id)

    @property
    def tops(self) -> set[int]:
        """The ids of the top-level columns that are read, and of the hidden ones."""
        return set(self._wanted.values())

    @property
    def with_payloads(self) -> set[int]:
        """The top-level ids of the blob columns whose payloads are wanted."""
        blobs = self._schema.inline_blobs | self._schema.described_blobs
        return {self._wanted[id_] for id_ in blobs & self._wanted.keys() if self._payloads}

    def in_file(self, field_ids: Sequence[int], indices: Sequence[int]) -> FileColumns | None:
        """None if the file is not opened. Legacy files have no `indices`."""
        held, wanted = set(field_ids), dict(self._wanted)
        # A file that holds only the siblings of a wanted child is read for one of them.
        for top in {top for top, ids in self._units if top.id not in ids and held.isdisjoint(ids)}:
            wanted |= {column.id: top.id for column in top.family()}
        found = held & wanted.keys()
        if not found:
            return None
        pairs = zip(field_ids, indices, strict=False)
        columns = tuple((index, wanted[id_]) for id_, index in pairs if id_ in found and index >= 0)
        if not self._payloads:
            return FileColumns(columns)
        inline, described = self._schema.inline_blobs, self._schema.described_blobs
        # Some writers list a blob struct's children in place of it.
        found |= {c.id for id_ in found if id_ >= 0 for c in self._schema.by_id[id_].lineage()}
        return FileColumns(
            columns,
            tuple(sorted({wanted[id_] for id_ in found & inline})),
            tuple(sorted({wanted[id_] for id_ in found & described})),
        )
