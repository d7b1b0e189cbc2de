"""Digests of all that can be read from a path, to hold a view against its table.

This file also runs as a script, beside any pylance and without prefetchd: it takes a JSON list of
`Reading`s on its standard input, and prints a list of their digests.
"""

from __future__ import annotations

import hashlib
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

OLDEST_PYTHON = Path(sys.prefix, "oldest/bin/python")
FAILED = "failed: "
_PATIENCE_SECONDS = 100
_LINEAGE = ["_row_created_at_version", "_row_last_updated_at_version"]
Digests = dict[str, str]


@dataclass
class Reading:
    """What to open, and what to read. By default, all of it."""

    path: str
    version: int | None = None
    tag: str | None = None
    branch: str | None = None
    columns: list[str] | None = None
    blobs: bool = True  # also the payloads of the blob columns that are read
    where: str | None = None  # then only a filtered scan
    fragments: list[int] | None = None  # then only scans of these, by position
    queries: list[dict[str, Any]] = field(default_factory=list)  # for the scanner
    storage_options: dict[str, str] | None = None
    by_lancedb: bool = False


def _parts(array: Any) -> Iterator[bytes]:
    """Its values, whatever their layout in memory. Python objects would take ten times as long."""
    from pyarrow import types

    if array.null_count:
        yield from _parts(array.is_null())
        array = array.drop_null()
    kind = array.type
    if types.is_struct(kind):
        for child in array.flatten():
            yield from _parts(child)
    elif types.is_list(kind) or types.is_fixed_size_list(kind):
        yield from _parts(array.value_lengths())
        yield from _parts(array.flatten())
    elif types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        yield array.to_numpy(zero_copy_only=False).tobytes()
    elif types.is_binary(kind) or types.is_large_binary(kind):
        values = array.to_numpy(zero_copy_only=False)
        yield from (repr(list(map(len, values))).encode(), b"".join(values))
    else:
        yield repr(array.to_pylist()).encode()


def _hash(value: Any) -> str:
    if not hasattr(value, "schema"):
        return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
    digest = hashlib.sha256(repr((value.column_names, len(value))).encode())
    for column in value.columns if len(value) else ():
        for part in _parts(column.combine_chunks()):
            digest.update(part)
    return digest.hexdigest()[:16]


def _in_any_order(read: Callable[..., Any], *arguments: Any, **options: Any) -> list[str]:
    """A query promises no order among rows of equal score."""
    return sorted(map(repr, read(*arguments, **options).to_pylist()))


def _blob_paths(fields: Any, prefix: str = "") -> Iterator[str]:
    import pyarrow

    for own in fields:
        marks = own.metadata or {}
        extension = getattr(own.type, "extension_name", marks.get(b"ARROW:extension:name"))
        if b"lance-encoding:blob" in marks or extension in ("lance.blob.v2", b"lance.blob.v2"):
            yield prefix + own.name
        elif pyarrow.types.is_struct(own.type):
            yield from _blob_paths(own.type, f"{prefix}{own.name}.")


def open_dataset(reading: Reading) -> Any:
    import lance

    version = None if reading.branch else reading.tag or reading.version
    dataset = lance.dataset(reading.path, version, storage_options=reading.storage_options)
    return (
        dataset.checkout_version((reading.branch, reading.version)) if reading.branch else dataset
    )


def _payloads(dataset: Any, column: str) -> list[str | None]:
    blobs = dataset.take_blobs(column, indices=list(range(dataset.count_rows())))
    return [None if blob is None else hashlib.sha256(blob.readall()).hexdigest() for blob in blobs]


def _reads(dataset: Any, reading: Reading) -> dict[str, Callable[[], Any]]:
    columns = reading.columns

    def scan() -> Any:
        if reading.fragments is None:
            return dataset.to_table(columns=columns, filter=reading.where)
        fragments = [dataset.get_fragments()[at] for at in reading.fragments]
        return [_hash(own.to_table(columns=columns, filter=reading.where)) for own in fragments]

    def take() -> Any:
        rows = range(dataset.count_rows())
        picked = random.Random(0).sample(rows, min(32, len(rows)))
        return dataset.take(picked, columns=columns) if picked else []

    reads = {
        "version": lambda: dataset.version,
        "names": lambda: dataset.schema.names,
        "scan": scan,
    }
    if reading.where or reading.fragments is not None:
        return reads
    reads |= {"rows": dataset.count_rows, "take": take}
    if columns is None:
        is_stable = getattr(dataset, "has_stable_row_ids", False)
        lineage = _LINEAGE if is_stable else []
        reads["row ids"] = partial(dataset.to_table, columns=lineage, with_row_id=True)
    for path in _blob_paths(dataset.schema) if reading.blobs else ():
        if columns is None or {path, path.partition(".")[0]} & set(columns):
            reads[f"blobs {path}"] = partial(_payloads, dataset, path)
    for at, query in enumerate(reading.queries):
        reads[f"query {at}"] = partial(_in_any_order, dataset.to_table, **query)
    return reads


def _lancedb_reads(reading: Reading) -> dict[str, Callable[[], Any]]:
    import lancedb

    parent, name = os.path.split(reading.path)
    database = lancedb.connect(parent, storage_options=reading.storage_options)
    table = database.open_table(name.removesuffix(".lance"))
    if reading.tag or reading.version:
        table.checkout(reading.tag or reading.version)

    def search(query: dict[str, Any]) -> Any:
        if nearest := query.get("nearest"):
            found = table.search(nearest["q"], vector_column_name=nearest["column"])
        elif words := query.get("full_text_query"):
            found = table.search(words, query_type="fts")
        else:
            found = table.search()
        found = found.where(query["filter"]) if "filter" in query else found
        found = found.select(query["columns"]) if query.get("columns") else found
        return found.limit(10 if nearest else 10**6).to_arrow()

    reads = {"scan": partial(search, {"columns": reading.columns})}
    for at, query in enumerate(reading.queries):
        reads[f"query {at}"] = partial(_in_any_order, search, query)
    return reads


def _tried(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except BaseException as error:  # a Rust panic is not an Exception
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        return f"{FAILED}{type(error).__name__}: {error}"


def digests(reading: Reading, dataset: Any = None) -> Digests:
    """One for each kind of read. That of a read that fails is `FAILED` and the error."""

    def reads() -> dict[str, Callable[[], Any]]:
        if reading.by_lancedb:
            return _lancedb_reads(reading)
        return _reads(open_dataset(reading) if dataset is None else dataset, reading)

    if isinstance(found := _tried(reads), str):
        return {"open": found}
    return {name: _tried(lambda read=read: _hash(read())) for name, read in found.items()}


def failures(found: Digests) -> Digests:
    return {name: value for name, value in found.items() if value.startswith(FAILED)}


def differences(expected: Digests, found: Digests) -> Digests:
    """What `found` has in place of each read that succeeded in `expected`."""
    absent = found.get("open", f"{FAILED}not read")
    return {
        name: found.get(name, absent)
        for name, value in expected.items()
        if not value.startswith(FAILED) and found.get(name) != value
    }


def run_reader(argv: Sequence[Any], **options: Any) -> str:
    """Its output. With one I/O thread, as a planner sets it, pylance 0.38 can deadlock."""
    env = {k: v for k, v in options.pop("env", os.environ).items() if k != "LANCE_IO_THREADS"}
    options = {"capture_output": True, "text": True, "timeout": _PATIENCE_SECONDS, **options}
    done = subprocess.run(argv, env=env, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def digests_in_child(
    readings: Sequence[Reading], python: str | Path = sys.executable, **options: Any
) -> list[Digests]:
    """All in one new process. `options` are for `subprocess.run`."""
    request = json.dumps([asdict(reading) for reading in readings])
    return json.loads(run_reader([python, "-I", __file__], input=request, **options))


if __name__ == "__main__":
    print(json.dumps([digests(Reading(**spec)) for spec in json.load(sys.stdin)]), flush=True)
    os._exit(0)  # without waiting for Lance's threads
