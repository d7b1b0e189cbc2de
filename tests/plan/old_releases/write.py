"""Writes one of the tables in this directory. Run it with that release of pylance installed."""

import random
import sys

import lance
import pyarrow as pa

rng = random.Random(0)


def rows(start):
    ids = range(start, start + 200)
    return pa.table(
        {
            "id": list(ids),
            "pad": [rng.randbytes(45) for _ in ids],
            "s": [{"a": rng.random(), "b": str(number)} for number in ids],
            "items": [[number] * (number % 3) for number in ids],
        }
    )


path = f"{sys.argv[1]}/{lance.__version__}"
options = {"data_storage_version": sys.argv[2]} if sys.argv[2:] else {}
lance.write_dataset(rows(0), path, **options)
lance.write_dataset(rows(200), path, mode="append", **options)
lance.dataset(path).delete("id = 3")
lance.dataset(path).merge(pa.table({"id": range(400), "extra": range(400)}), "id")
