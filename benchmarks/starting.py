"""`exec` on a bucket's URL from an empty cache, against the same job on the bucket itself."""

import statistics
import subprocess
import sys
import time

from tests.support import mounts
from tests.support.processes import PREFETCHD

from .bucket import slowed_lake
from .report import MIB, busy_seconds, table

_FRAGMENTS, _ROWS, _ROW_BYTES = 16, 1024, 30_000
_JOB = """
import os, sys, time, lance, numpy
table = lance.dataset(os.environ.get("PREFETCHD_PATH", sys.argv[1]))
order = numpy.random.default_rng(0).permutation(table.count_rows())
for at in range(0, len(order), 64):
    table.take(order[at : at + 64], ["id", "fat"])
    at or print(time.time(), flush=True)
"""


def starting(runs: int) -> None:
    samples: dict[str, list[tuple[float, ...]]] = {}
    with slowed_lake(_FRAGMENTS, _ROWS, _ROW_BYTES) as lake:

        def measure(name: str, *before_job: object) -> None:
            argv = [*map(str, before_job), sys.executable, "-c", _JOB, lake.url]
            before, cpu, started = lake.traffic(), busy_seconds(), time.time()
            done = subprocess.run(argv, env=lake.env, check=True, capture_output=True)
            times = float(done.stdout) - started, time.time() - started, busy_seconds() - cpu
            fetched = (lake.traffic() - before).bytes_down
            samples.setdefault(name, []).append(
                (*times, fetched / (_FRAGMENTS * _ROWS * _ROW_BYTES))
            )

        for _ in range(runs):
            measure("Lance on s3://")
            with mounts.scratch() as cache:
                for name in ("exec", "exec, again"):
                    measure(
                        name,
                        PREFETCHD,
                        "exec",
                        lake.url,
                        "-c",
                        "id,fat",
                        "--cache-dir",
                        cache,
                        "--",
                    )
    rows = [
        [name, *map(statistics.median, zip(*own, strict=True))] for name, own in samples.items()
    ]
    heading = ["Job", "First batch, s", "Whole command, s", "CPU, s", "Origin bytes / columns"]
    table(f"One shuffled epoch of {_FRAGMENTS * _ROWS * _ROW_BYTES // MIB} MiB", heading, rows)
