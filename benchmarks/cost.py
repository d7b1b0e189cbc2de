"""What one table on one node costs in requests, when all of it is cached."""

import os
import subprocess
import sys
import time

from tests.support import jobs
from tests.support.commands import daemon

from . import minio
from .report import table

_SECONDS = 60  # in which the daemon lists a table's versions once
_MONTH = 730 * 3600
_DOLLARS = {"lists": 5e-6, "heads": 0.4e-6, "gets": 0.4e-6}  # S3 Standard's list prices
_READER = """
import sys, lance, numpy
table, rows = lance.dataset(sys.argv[1]), numpy.random.default_rng(0)
count = table.count_rows()
while True:
    table.take(rows.integers(count, size=256), ["id"])
    print(flush=True)
"""


def cost(runs: int, files: int = 3000) -> None:
    """One run, since these are counts."""

    def row(name: str, path: os.PathLike | None) -> list[object]:
        argv = [sys.executable, "-c", _READER, path] if path else ["yes", ""]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, env=lake.env) as reader:
            reader.stdout.readline()
            time.sleep(10)
            before = lake.proxy.counters()
            time.sleep(_SECONDS)
            used = vars(lake.proxy.counters() - before)
            assert reader.poll() is None
            reader.kill()
        price = sum(used[kind] * each for kind, each in _DOLLARS.items()) * _MONTH / _SECONDS
        return [name, *(used[kind] for kind in _DOLLARS), price]

    with minio.lake() as lake:
        lake.write(files, count=4, fat_bytes=100)
        with daemon({"daemon": {"poll": "1s"}, **lake.attach().policy()}) as own:
            own.wait()
            rows = [row("The daemon, idle", None)]
            rows.append(row("The daemon, and a reader of the mount", lake.path / "t.lance"))
        with jobs.job(lake.url, "--wait", "--cache-dir", lake.home / "own", env=lake.env) as job:
            rows.append(row("A job on a view", job.path))
    heading = ["", "LIST", "HEAD", "GET", "Dollars a month"]
    table(f"Requests in {_SECONDS} s, for a table of {files:,} files", heading, rows)
