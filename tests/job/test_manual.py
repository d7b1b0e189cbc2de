"""The examples of docs/training.md that need no torch, run as typed."""

import json
import os
import re
import subprocess
import sys

import lance
import pyarrow as pa

from ..support import s3
from ..support.install import CHECKOUT

_ROWS, _WIDTH = 100, 768


def printed_by(title, lake):
    """Row N has the label 3 * N, and N / 8 in each place of its embedding."""
    values = pa.array([row / 8 for row in range(_ROWS) for _ in range(_WIDTH)], pa.float32())
    columns = {
        "embedding": pa.FixedSizeListArray.from_arrays(values, _WIDTH),
        "label": range(0, 3 * _ROWS, 3),
    }
    url = f"s3://{s3.BUCKET}/train.lance"
    lance.write_dataset(pa.table(columns), url, max_rows_per_file=40, **lake.writing)
    page = (CHECKOUT / "docs/training.md").read_text()
    (code,) = re.findall(f"^```python\n(# {title}\n.*?)^```$", page, re.M | re.S)
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | lake.env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "RuntimeWarning" not in done.stderr, done.stderr
    assert any(lake.home.glob("cache/objects/*/*.record"))
    return json.loads(done.stdout)


def test_the_notebook_takes_its_rows(lake, way):
    assert printed_by("In a notebook", lake) == [21, 0, 126]


def test_lancedb_finds_the_nearest_rows(lake, way):
    nearest, *others = printed_by("With lancedb", lake)
    assert nearest == 12 and sorted(others) == [9, 15]
