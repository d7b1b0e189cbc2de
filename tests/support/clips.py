"""The table and the train.py that the README and the files under deploy/ speak of."""

import hashlib
import random

import lance
import pyarrow as pa

from . import s3

TRAIN = """import hashlib, os, lance
assert "://" not in (path := os.environ["PREFETCHD_PATH"]), path
table = lance.dataset(path, version=int(os.environ["PREFETCHD_VERSION"]))
rows = table.to_table(columns={columns!r}).to_pydict()
print(hashlib.sha256(repr(list(rows.values())).encode()).hexdigest())
"""


def write(server, columns):
    """Returns a train.py that reads these columns, and what it prints if their rows are right."""
    ids = range(200)
    values = {
        "video": [random.Random(own).randbytes(10_000) for own in ids],
        "caption": [f"clip {own}" for own in ids],
        "meta": [{"fps": 24 + own % 7, "width": own} for own in ids],
    }
    options = {"max_rows_per_file": 100, "storage_options": s3.storage_options(server)}
    lance.write_dataset(pa.table(values), f"s3://{s3.BUCKET}/clips.lance", **options)
    values["meta.fps"] = [own["fps"] for own in values["meta"]]
    digest = hashlib.sha256(repr([values[own] for own in columns]).encode()).hexdigest()
    return TRAIN.format(columns=columns), digest
