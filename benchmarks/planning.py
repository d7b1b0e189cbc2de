"""The planner against the same work through pylance, on a local disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from tests.support.judging import Follower, Recorder
from tests.support.mounts import scratch

from .report import interleaved, table, timed

COLUMNS = ["c1", "c7", "c13"]
# Each is timed in a new process, after its imports. It prints seconds and the growth of its peak.
_MEASURE = """
import json, sys, time
{imports}
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
path, columns = sys.argv[1], sys.argv[2:]
before, started = peak(), time.perf_counter()
{work}
print(json.dumps([time.perf_counter() - started, (peak() - before) / 1024]))
"""
_OURS = _MEASURE.format(
    imports="""
import prefetchd.io.profiles.local, prefetchd.plan.lance.planner
from prefetchd.io import mounts, pool
from prefetchd.model import Policy, Selection
from prefetchd.worker import queries
""",
    work="policy = Policy(path, path, Selection(tuple(columns)))\n"
    "queries.plan(mounts.Mounts(), policy, pool.Call(), False)",
)
_PYLANCE = _MEASURE.format(
    imports="import lance, lance.file",
    work="""
dataset = lance.dataset(path)
wanted, ranges = {dataset.lance_schema.field(name).id() for name in columns}, {}
for fragment in dataset.get_fragments():
    for file in fragment.metadata.files:
        metadata = lance.file.LanceFileReader(f"{path}/data/{file.path}").metadata()
        described = metadata.columns
        indices = [i for id_, i in zip(file.fields, file.column_indices) if id_ in wanted]
        pages = [page for index in indices for page in described[index].pages]
        ranges[file.path] = [(b.position, b.size) for page in pages for b in page.buffers]
""",
)


def _write(path: Path, fragments: int, columns: int, mode: str = "create") -> None:
    values = pa.array(np.random.default_rng(0).integers(0, 2**62, fragments * 100))
    rows = pa.table({f"c{number}": values for number in range(columns)})
    lance.write_dataset(rows, path, mode=mode, max_rows_per_file=100)


def _run(script: str, path: Path) -> list[float]:
    return list(json.loads(subprocess.check_output([sys.executable, "-c", script, path, *COLUMNS])))


def planning(runs: int) -> None:
    with scratch() as home:
        rows = []
        for fragments, columns in ((1000, 20), (10_000, 20), (20, 200), (20, 2000)):
            _write(path := home / f"{fragments}x{columns}", fragments, columns)
            os.sync()
            found = interleaved(
                runs,
                ours=lambda path=path: _run(_OURS, path)[0] * 1000,
                pylance=lambda path=path: _run(_PYLANCE, path)[0] * 1000,
            )
            ours, theirs = found.values()
            memory = _run(_OURS, path)[1]
            rows.append(
                [f"{fragments:,} x {columns:,}", round(ours), round(theirs), theirs / ours, memory]
            )
        heading = ["Fragments x columns", "prefetchd, ms", "pylance, ms", "Times as fast", "MiB"]
        table("Planning 3 columns", heading, rows)

        path, read = home / "10000x20", []

        def first() -> float:
            followers[:] = [Follower(path, Recorder, columns=COLUMNS)]
            return timed(followers[0].plan) * 1000

        def after_append() -> float:
            _write(path, 1, 20, "append")
            followers[0].reader.read_paths.clear()
            seconds = timed(followers[0].plan)
            read[:] = followers[0].reader.read_paths
            return seconds * 1000

        followers: list[Follower] = []
        whole, more = interleaved(runs, first=first, after_append=after_append).values()
        heading = ["First plan, ms", "Next plan, ms", "Ratio", "Files read"]
        table(
            "One fragment appended to 10,000",
            heading,
            [[round(whole), round(more), more / whole, len(read)]],
        )
