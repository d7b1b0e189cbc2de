"""Real Lance tables, written by pylance, that between them use every layout we know of.

Values are seeded. Most tables carry a fat `pad` column that no projection names, so a plan that
covers too much stands out. Branches, clones and bases record absolute paths: do not move them.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance import LanceDataset, LanceOperation
from lance.file import LanceFileWriter
from lance.fragment import DataFile, DeletionFile, write_fragments

ROWS = 4000
BATCH_ROWS = 500
PAD_BYTES = 1000
# Small writer buffers turn each input batch of a fat column into its own page.
PAGING = {"data_cache_bytes": 64 * 1024, "max_page_bytes": 256 * 1024}
V2_FORMATS = ("2.0", "2.1", "2.2", "2.3")
BASIC = [["id"], ["text"], ["vec"], ["id", "vec"]]
LINEAGE = [["id", "_rowid"], ["id", "_row_created_at_version", "_row_last_updated_at_version"]]
OVERLAY_ENV = {"LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES": "1"}


@dataclass
class Case:
    """A table and the ways to read it. With no version, tag or branch: main's latest."""

    table: str
    projections: list[list[str]]
    name: str = ""
    version: int | None = None
    tag: str | None = None
    branch: str | None = None
    blob_columns: list[str] = field(default_factory=list)
    queries: list[dict[str, Any]] = field(default_factory=list)  # scanner kwargs
    env: dict[str, str] = field(default_factory=dict)  # needed to open the table


class Maker:
    """The directory and the random source of one case, with data shortcuts."""

    def __init__(self, home: Path, **defaults: Any) -> None:
        self.defaults = defaults  # for `write`
        self.home = home
        self.uri = str(home / "t.lance")
        self.rng = np.random.default_rng(zlib.crc32(home.name.encode()))

    def ints(self, n: int) -> pa.Array:
        return pa.array(self.rng.integers(-(2**62), 2**62, n))

    def strings(self, n: int, width: int = 40) -> pa.Array:
        chars = self.rng.integers(33, 127, (n, width), dtype=np.uint8)
        sizes = self.rng.integers(width // 2, width + 1, n)
        return pa.array([row[:k].tobytes().decode() for row, k in zip(chars, sizes, strict=True)])

    def binary(self, n: int, width: int, kind: pa.DataType | None = None) -> pa.Array:
        data = self.rng.bytes(n * width)
        return pa.array([data[i : i + width] for i in range(0, len(data), width)], kind)

    def vectors(self, n: int, dim: int = 32) -> pa.Array:
        values = self.rng.standard_normal(n * dim, dtype=np.float32)
        return pa.FixedSizeListArray.from_arrays(pa.array(values), dim)

    def offsets(self, n: int, total: int) -> pa.Array:
        cuts = np.sort(self.rng.integers(0, total + 1, n - 1))
        return pa.array([0, *cuts, total], pa.int32())

    def lists(self, n: int, values: pa.Array) -> pa.Array:
        return pa.ListArray.from_arrays(self.offsets(n, len(values)), values)

    def with_nulls(self, values: pa.Array) -> pa.Array:
        n = len(values)
        return values.take(pa.array(np.arange(n), mask=self.rng.random(n) < 0.2))

    def padded(self, columns: dict[str, pa.Array], start: int = 0) -> pa.Table:
        """`id`, then `pad`, then the given columns."""
        n = len(next(iter(columns.values())))
        ids = pa.array(np.arange(start, start + n))
        return pa.table({"id": ids, "pad": self.binary(n, PAD_BYTES), **columns})

    def basic(self, n: int = ROWS, start: int = 0) -> pa.Table:
        small = pa.array(self.rng.integers(0, 2**31, n, dtype=np.int32))
        columns = {"text": self.strings(n), "num": small, "vec": self.vectors(n)}
        return self.padded(columns, start)

    def write(self, table: pa.Table | None = None, **options: Any) -> LanceDataset:
        """Write two fragments (by default) of several pages each."""
        table = self.basic() if table is None else table
        options = {"max_rows_per_file": ROWS // 2, **PAGING, **self.defaults, **options}
        # Batches are copies: pylance 15 panics on slices of some nested arrays.
        rows = np.arange(len(table))
        parts = [table.take(rows[i : i + BATCH_ROWS]) for i in rows[::BATCH_ROWS]]
        batches = [batch for part in parts for batch in part.to_batches()]
        reader = pa.RecordBatchReader.from_batches(table.schema, batches)
        return lance.write_dataset(reader, self.uri, **options)

    def commit(self, operation: LanceOperation.BaseOperation, **options: Any) -> LanceDataset:
        version = lance.dataset(self.uri).version
        return LanceDataset.commit(self.uri, operation, read_version=version, **options)


CASES: dict[str, Callable[[Maker], Case]] = {}


def case(*formats: str) -> Callable[[Callable[..., Case]], Callable[..., Case]]:
    """Register a builder: once, or once per data storage version given."""

    def register(build: Callable[..., Case]) -> Callable[..., Case]:
        if not formats:
            CASES[build.__name__] = build
        for fmt in formats:
            CASES[f"{build.__name__}_{fmt.replace('.', '_')}"] = partial(build, fmt=fmt)
        return build

    return register


def each(*columns: str) -> list[list[str]]:
    return [[column] for column in columns]


def struct(**children: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(list(children.values()), list(children))


def with_metadata(table: pa.Table, column: str, metadata: dict[str, str]) -> pa.Table:
    index = table.schema.get_field_index(column)
    return table.set_column(index, table.field(index).with_metadata(metadata), table[column])


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    added = values.keys() - os.environ.keys()
    os.environ.update({key: values[key] for key in added})
    try:
        yield
    finally:
        for key in added:
            del os.environ[key]


# --- Column types and file versions ---


@case("legacy", *V2_FORMATS)
def flat(m: Maker, fmt: str) -> Case:
    codes = pa.array(m.rng.integers(0, 50, ROWS, dtype=np.int32))
    columns = {
        "int": m.ints(ROWS),
        "flag": pa.array(m.rng.random(ROWS) < 0.5),
        "text": m.strings(ROWS),
        "sparse": m.with_nulls(m.strings(ROWS)),
        "category": pa.DictionaryArray.from_arrays(codes, m.strings(50)),
        "repeated": m.strings(8).take(m.rng.integers(0, 8, ROWS)),
        "constant": pa.array(["same"] * ROWS),
        "vec": m.vectors(ROWS, 128),
        "big": m.binary(ROWS, 400, pa.large_binary()),
    }
    m.write(m.padded(columns), data_storage_version=fmt)
    return Case(m.uri, [*each(*columns), ["id", "int"], ["int", "text", "big"]])


@case("legacy", *V2_FORMATS)
def nested(m: Maker, fmt: str) -> Case:
    n = ROWS
    inner = struct(c=m.lists(n, m.ints(3 * n)), d=m.strings(n))
    columns = {
        "s": struct(a=m.ints(n), fat=m.binary(n, 300), b=m.strings(n)),
        "ints": m.lists(n, m.ints(4 * n)),
        "words": m.lists(n, m.strings(2 * n)),
        "items": m.lists(n, struct(x=m.ints(2 * n), y=m.strings(2 * n))),
        "deep": struct(b=inner, e=m.ints(n)),
        "grid": m.lists(n, m.lists(2 * n, m.ints(6 * n))),
        "vecs": m.lists(n, m.vectors(2 * n, 8)),
    }
    m.write(m.padded(columns), data_storage_version=fmt)
    parts = each("s.a", "s.b", "deep.b", "deep.b.c", "deep.e")
    return Case(m.uri, [*each(*columns), *parts, ["s.a", "deep.b.d"]])


@case("2.2", "2.3")
def maps(m: Maker, fmt: str) -> Case:
    n = ROWS
    pairs = struct(x=m.ints(2 * n), y=m.ints(2 * n))
    columns = {
        "attrs": pa.MapArray.from_arrays(m.offsets(n, 2 * n), m.strings(2 * n), m.ints(2 * n)),
        "pairs": pa.FixedSizeListArray.from_arrays(pairs, 2),
        "maybe": m.with_nulls(struct(a=m.ints(n), b=m.with_nulls(m.strings(n)))),
        "after": m.ints(n),
    }
    m.write(m.padded(columns), data_storage_version=fmt)
    return Case(m.uri, each(*columns, "maybe.b"))


@case(*V2_FORMATS)
def packed(m: Maker, fmt: str) -> Case:
    table = m.padded({"p": struct(x=m.ints(ROWS), y=m.ints(ROWS)), "after": m.ints(ROWS)})
    m.write(with_metadata(table, "p", {"packed": "true"}), data_storage_version=fmt)
    return Case(m.uri, each("p", "p.y", "after"))


@case()
def odd_names(m: Maker) -> Case:
    m.uri = str(m.home / "my täble #1 100%.lance")
    inner = pa.StructArray.from_arrays([m.ints(ROWS), m.ints(ROWS)], ["x.y", "z z"])
    names = ["with space", "größe_列", "Case", "case", "a-b"]
    m.write(m.padded({**{name: m.ints(ROWS) for name in names}, "s": inner}))
    return Case(m.uri, each(*names, "s.`x.y`", "s.z z"))


@case("2.0", "2.2")
def wide(m: Maker, fmt: str) -> Case:
    table = pa.table({f"c{i}": m.ints(250) for i in range(2000)})
    lance.write_dataset(table, m.uri, data_storage_version=fmt)
    return Case(m.uri, [["c0"], ["c1999"], ["c10", "c12"], [f"c{i}" for i in range(0, 2000, 40)]])


@case()
def tiny(m: Maker) -> Case:
    m.write(m.basic(2))
    return Case(m.uri, BASIC)


@case()
def empty(m: Maker) -> Case:
    m.write(m.basic(1).slice(0, 0))
    return Case(m.uri, each("id"))


# --- Blobs ---


@case("2.0", "2.1")
def blob_v1(m: Maker, fmt: str) -> Case:
    payloads = m.with_nulls(m.binary(200, 10_000, pa.large_binary()))
    table = m.padded({"blob": payloads, "fat": m.binary(200, 10_000), "after": m.ints(200)})
    table = with_metadata(table, "blob", {"lance-encoding:blob": "true"})
    m.write(table, data_storage_version=fmt, max_rows_per_file=100)
    return Case(m.uri, each("blob", "after"), blob_columns=["blob"])


def blob_table(m: Maker, values: list[Any]) -> pa.Table:
    """Up to 8 kB stays in the data file, over 100 kB gets a file of its own."""
    n = len(values)
    blob = lance.blob_field("blob", inline_size_threshold=8000, dedicated_size_threshold=100_000)
    table = m.padded({"fat": m.binary(n, 30_000)}).append_column(blob, lance.blob_array(values))
    return table.append_column("after", m.ints(n))


@case("2.2", "2.3")
def blob_v2(m: Maker, fmt: str) -> Case:
    sizes = [5000, 30_000, 6000, 150_000, 0, None] * 12
    values = [None if size is None else m.rng.bytes(size) for size in sizes]
    m.write(blob_table(m, values), data_storage_version=fmt, max_rows_per_file=36)
    return Case(m.uri, each("blob", "after"), blob_columns=["blob"])


@case()
def blob_compacted(m: Maker) -> Case:
    result = blob_v2(m, "2.2")
    dataset = lance.dataset(m.uri)
    dataset.delete("id % 5 = 0")
    dataset.optimize.compact_files()
    return result


@case()
def blob_external(m: Maker) -> Case:
    outside = m.home / "outside.bin"
    outside.write_bytes(m.rng.bytes(2_000_000))
    values = [lance.Blob.from_uri(outside.as_uri(), i * 100_000, 20_000) for i in range(20)]
    m.write(blob_table(m, values), allow_external_blob_outside_bases=True)
    return Case(m.uri, each("blob", "after"), blob_columns=["blob"])


@case()
def blob_managed(m: Maker) -> Case:
    """Large payloads go to _blobs/ instead of a directory beside the data file."""
    table = blob_table(m, [m.rng.bytes(size) for size in [5000, 30_000, 150_000] * 12])
    m.write(table.replace_schema_metadata({"lance.blob.managed": "true"}), max_rows_per_file=18)
    return Case(m.uri, each("blob", "after"), blob_columns=["blob"])


# --- Row changes ---


@case()
def v1_manifest_names(m: Maker) -> Case:
    m.write(enable_v2_manifest_paths=False)
    for i in range(10):  # reach version 11, where name order and number order differ
        m.write(m.basic(20, ROWS + 20 * i), mode="append")
    return Case(m.uri, BASIC)


@case()
def deletions(m: Maker) -> Case:
    """Fragment 0 gets an .arrow deletion file, fragment 1 a .bin bitmap."""
    n = 12_000
    table = pa.table({"id": np.arange(2 * n), "pad": m.binary(2 * n, 200), "x": m.ints(2 * n)})
    dataset = m.write(table, max_rows_per_file=n)
    dataset.delete("id = 3")
    dataset.delete(f"id < 10 OR (id >= {n} AND id % 3 != 0)")
    return Case(m.uri, each("id", "x"))


@case()
def inline_deletions(m: Maker) -> Case:
    """The manifest describes a deletion file that does not exist on disk."""
    dataset = m.write()
    dataset.update_config({"lance.deletions.inline_max_bytes": "4096"})
    dataset.delete("id = 3")
    return Case(m.uri, BASIC)


@case()
def named_deletion_file(m: Maker) -> Case:
    """The manifest spells out the deletion file's path instead of implying it."""
    fragment = m.write().get_fragment(0).delete("id = 3")
    old, path = fragment.deletion_file, "_deletions/custom.arrow"
    Path(m.uri, old.path(0)).rename(Path(m.uri, path))
    fragment.deletion_file = DeletionFile(old.read_version, old.id, old.file_type, 1, path=path)
    m.commit(LanceOperation.Delete([fragment], [], "id = 3"))
    return Case(m.uri, BASIC)


@case()
def updated(m: Maker) -> Case:
    m.write().update({"num": "7"}, where="id % 10 = 0")
    return Case(m.uri, [*BASIC, ["num"]])


@case()
def upserted(m: Maker) -> Case:
    merge = m.write().merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    merge.execute(m.basic(600, ROWS - 300))
    return Case(m.uri, BASIC)


@case()
def column_rewritten(m: Maker) -> Case:
    """`text` moves to a new file and its id in the old file becomes a tombstone."""
    fragment = m.write().get_fragment(0)
    source = pa.table({"id": np.arange(500), "text": m.strings(500)})
    changed, field_ids = fragment.update_columns(source, left_on="id")
    m.commit(LanceOperation.Update(updated_fragments=[changed], fields_modified=field_ids))
    return Case(m.uri, BASIC)


@case()
def compacted(m: Maker) -> Case:
    dataset = m.write(max_rows_per_file=250)
    dataset.delete("id % 7 = 0")
    dataset.optimize.compact_files()
    return Case(m.uri, BASIC)


@case()
def overwritten(m: Maker) -> Case:
    """The new schema puts other columns at the old positions."""
    m.write()
    m.write(m.basic().select(["vec", "pad", "id", "text"]), mode="overwrite")
    return Case(m.uri, BASIC)


@case()
def restored(m: Maker) -> Case:
    overwritten(m)
    lance.dataset(m.uri, version=1).restore()
    return Case(m.uri, BASIC)


@case()
def stable_row_ids(m: Maker) -> Case:
    dataset = m.write(enable_stable_row_ids=True)
    dataset.update({"num": "7"}, where="id % 3 = 0")
    dataset.optimize.compact_files()
    return Case(m.uri, [*BASIC, *LINEAGE])


@case()
def spilled_row_ids(m: Maker) -> Case:
    """Row ids and row versions are hidden columns with negative field ids."""
    dataset = m.write(enable_stable_row_ids=True)
    dataset.update_config(
        {"lance.row_lineage.spill": "true", "lance.row_lineage.inline_max_bytes": "16"}
    )
    dataset.update({"num": "7"}, where="num % 3 = 0")
    dataset.optimize.compact_files()
    dataset.create_scalar_index("id", "BTREE")
    return Case(m.uri, [*BASIC, *LINEAGE], queries=[{"columns": ["text"], "filter": "id = 77"}])


@case()
def overlay(m: Maker) -> Case:
    with environment(OVERLAY_ENV):
        with m.write().get_fragment(0).write_overlay(["text", "vec"]) as writer:
            rows = pa.array(np.arange(0, 2000, 4), pa.uint64())
            cells = {"_rowaddr": rows, "text": m.strings(500), "vec": m.vectors(500)}
            writer.write_batch(pa.table(cells))
            group = writer.finish()
        m.commit(LanceOperation.DataOverlay([group]))
    return Case(m.uri, BASIC, env=OVERLAY_ENV)


@case()
def data_replaced(m: Maker) -> Case:
    dataset = m.write()
    dataset.add_columns({"extra": "id * 3"})
    with LanceFileWriter(f"{m.uri}/data/new.lance", version=dataset.data_storage_version) as writer:
        writer.write_batch(pa.table({"extra": m.ints(ROWS // 2)}))
    old = dataset.get_fragment(0).data_files()[1]
    new = DataFile("new.lance", old.fields, [0], old.file_major_version, old.file_minor_version)
    m.commit(LanceOperation.DataReplacement([LanceOperation.DataReplacementGroup(0, new)]))
    return Case(m.uri, [["id"], ["extra"], ["id", "extra"]])


# --- Schema changes ---


@case("legacy", "2.0", "2.2")
def added_column(m: Maker, fmt: str) -> Case:
    m.write(data_storage_version=fmt).add_columns({"extra": "CAST(num AS BIGINT) * 3"})
    return Case(m.uri, [["id"], ["extra"], ["text", "extra"]])


@case()
def added_null_column(m: Maker) -> Case:
    """`late` has no data in the first two fragments."""
    m.write().add_columns(pa.field("late", pa.int64()))
    m.write(m.basic(1000, ROWS).append_column("late", m.ints(1000)), mode="append")
    return Case(m.uri, [["late"], ["id", "late"]])


@case()
def added_subfield(m: Maker) -> Case:
    """The children of one struct live in two files, and `s.none` in neither."""
    dataset = m.write(m.padded({"s": struct(a=m.ints(ROWS), fat=m.binary(ROWS, 100))}))
    dataset.add_columns(pa.table({"s": struct(b=m.ints(ROWS))}))
    dataset.add_columns(pa.field("s", pa.struct([("none", pa.int64())])))
    return Case(m.uri, each("s", "s.a", "s.b", "s.none"))


@case("legacy", "2.0", "2.2")
def dropped(m: Maker, fmt: str) -> Case:
    m.write(data_storage_version=fmt).drop_columns(["pad", "text"])
    m.write(m.basic(1000, ROWS).drop_columns(["pad", "text"]), mode="append")
    return Case(m.uri, each("id", "num", "vec"))


@case()
def renamed(m: Maker) -> Case:
    """The name `text` ends up on the column that the files call `num`."""
    dataset = m.write()
    dataset.alter_columns({"path": "text", "name": "label"})
    dataset.alter_columns({"path": "num", "name": "text"})
    return Case(m.uri, each("label", "text"))


@case()
def cast(m: Maker) -> Case:
    m.write().alter_columns({"path": "num", "data_type": pa.int64()})
    return Case(m.uri, [["num"], ["id", "num"]])


@case()
def column_subsets(m: Maker) -> Case:
    m.write()
    m.write(m.basic(1000, ROWS).select(["id", "pad", "vec"]), mode="append")
    m.write(m.basic(1000, ROWS + 1000).select(["text", "pad"]), mode="append")
    return Case(m.uri, [*BASIC, ["num"]])


@case()
def mixed_formats(m: Maker) -> Case:
    def rows(start: int) -> pa.Table:
        return m.padded({"ints": m.lists(2000, m.ints(8000)), "x": m.ints(2000)}, start)

    m.write(rows(0), data_storage_version="2.0")
    m.write(rows(2000), mode="append", data_storage_version="2.2")
    return Case(m.uri, each("ints", "x"))


# --- Versions, references and locations ---


@case()
def staged(m: Maker) -> Case:
    """Two data files exist that no manifest lists."""
    m.write()
    write_fragments(m.basic(2000, ROWS), m.uri, max_rows_per_file=1000)
    return Case(m.uri, BASIC)


@case()
def detached(m: Maker) -> Case:
    """_versions holds a manifest that must never count as the latest."""
    m.write()
    m.commit(LanceOperation.Append(write_fragments(m.basic(1000, ROWS), m.uri)), detached=True)
    return Case(m.uri, BASIC)


@case()
def old_version(m: Maker) -> Case:
    overwritten(m)
    return Case(m.uri, BASIC, version=1)


@case()
def tagged(m: Maker) -> Case:
    overwritten(m)
    lance.dataset(m.uri).tags.create("v1.0-prod", 1)
    return Case(m.uri, BASIC, tag="v1.0-prod")


@case()
def branch(m: Maker) -> Case:
    dataset = m.write()
    dataset.delete("id = 3")
    side = dataset.create_branch("team/exp")
    side = lance.write_dataset(m.basic(1000, ROWS), side, mode="append")
    side.delete("id = 2500")
    return Case(m.uri, BASIC, branch="team/exp")


@case()
def tagged_branch(m: Maker) -> Case:
    branch(m)
    lance.dataset(m.uri).tags.create("candidate", ("team/exp", 3))
    return Case(m.uri, BASIC, tag="candidate")


@case()
def shallow_clone(m: Maker) -> Case:
    """Data, one deletion file and the index stay in the source table."""
    source = m.write()
    source.delete("id = 3")
    source.create_scalar_index("id", "BTREE")
    m.uri = str(m.home / "clone.lance")
    source.shallow_clone(m.uri, source.version)
    m.write(m.basic(1000, ROWS), mode="append").delete("id = 2500")
    return Case(m.uri, BASIC, queries=[{"columns": ["text"], "filter": "id = 77"}])


@case()
def multi_base(m: Maker) -> Case:
    bases = [
        lance.DatasetBasePath((m.home / "flat base").as_uri(), name="flat"),
        lance.DatasetBasePath(str(m.home / "rooted"), name="rooted", is_dataset_root=True),
    ]
    m.write(initial_bases=bases, target_bases=["flat", "rooted"])
    m.write(m.basic(1000, ROWS), mode="append").delete("id % 1000 = 1")
    return Case(m.uri, BASIC)


# --- Indices ---


@case()
def scalar_index(m: Maker) -> Case:
    kinds = pa.array([f"k{i}" for i in m.rng.integers(0, 20, ROWS)])
    dataset = m.write(m.basic().append_column("kind", kinds))
    dataset.create_scalar_index("id", "BTREE")
    dataset.create_scalar_index("kind", "BITMAP")
    filters = ["id = 77", "id BETWEEN 1900 AND 2100", "kind = 'k3'", "num < 100000000"]
    return Case(m.uri, BASIC, queries=[{"columns": ["text"], "filter": f} for f in filters])


@case()
def vector_index(m: Maker) -> Case:
    """The last fragment is newer than the index."""
    m.write().create_index("vec", "IVF_PQ", num_partitions=4, num_sub_vectors=4, max_iters=2)
    m.write(m.basic(500, ROWS), mode="append")
    nearest = {"column": "vec", "q": m.vectors(1)[0].as_py(), "k": 5, "nprobes": 1}
    variants = [nearest, {**nearest, "refine_factor": 4}]
    return Case(m.uri, BASIC, queries=[{"columns": ["id"], "nearest": v} for v in variants])


@case()
def text_index(m: Maker) -> Case:
    docs = [" ".join(f"w{i}" for i in row) for row in m.rng.integers(0, 3000, (ROWS, 12))]
    m.write(m.padded({"doc": pa.array(docs)})).create_scalar_index("doc", "INVERTED")
    query = {"columns": ["id"], "full_text_query": "w17 w2040"}
    return Case(m.uri, each("id", "doc"), queries=[query])


def build(home: Path, name: str, **defaults: Any) -> Case:
    home.mkdir(parents=True, exist_ok=True)
    built = CASES[name](Maker(home, **defaults))
    built.name = name
    return built
