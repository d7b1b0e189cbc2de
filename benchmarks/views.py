"""Jobs that read views, against a copy on local disk and against the bucket itself."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tests.support import jobs, mounts, s3
from tests.support.commands import daemon
from tests.support.lakes import Lake
from tests.support.processes import PREFETCHD, family, program

from .bucket import slowed_lake, takes
from .report import MIB, busy_seconds, interleaved, table, timed

_COLUMNS = ("-c", "id,fat")
_SCAN = """
import sys, time, lance
table, started = lance.dataset(sys.argv[1]), time.perf_counter()
for _ in table.to_batches(["id", "fat"]):
    pass
print(time.perf_counter() - started)
"""
_EPOCH = """
import os, sys, time, lance, numpy
table = lance.dataset(os.environ.get("PREFETCHD_PATH", sys.argv[1]))
order = numpy.random.default_rng(0).permutation(table.count_rows())
for at in range(0, len(order), 64):
    table.take(order[at : at + 64], ["id", "fat"])
    at or print(time.time(), flush=True)
"""


def _drop_pages() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")


def _cpu_seconds(pids: list[int]) -> float:
    tasks = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in tasks) / 1e9


def _copy(lake: Lake, target: Path, endpoint: object, *options: str) -> None:
    settings = {
        "PROVIDER": "Minio",
        "ENDPOINT": endpoint.url,
        "REGION": "us-east-1",
        "ACCESS_KEY_ID": s3.KEY,
        "SECRET_ACCESS_KEY": s3.SECRET,
    }
    env = lake.env | {f"RCLONE_S3_{name}": value for name, value in settings.items()}
    source = lake.url.replace("s3://", ":s3:")
    argv = [
        program("rclone"),
        "copy",
        "-q",
        *options,
        "--transfers",
        "16",
        source,
        target,
    ]
    subprocess.run(argv, env=env, check=True)


@contextlib.contextmanager
def _warm_views(lake: Lake) -> Iterator[dict[str, tuple[jobs.Job, list[int]]]]:
    """Each way to a view, with a cache of its own and our processes that serve it."""
    with contextlib.ExitStack() as stack:
        found = {}
        for name, env in (("FUSE", {}), ("no FUSE", jobs.without_fuse(lake.home))):
            words = lake.url, *_COLUMNS, "--wait", "--cache-dir", lake.home / f"cache {name}"
            job = stack.enter_context(jobs.job(*words, env=lake.env | env))
            found[name] = job, list(job.helpers().values())
        policy = lake.attach().policy(columns=["id", "fat"])
        d = stack.enter_context(daemon(policy | {"daemon": {"poll": "1s"}}))
        job = stack.enter_context(jobs.job("t", "--wait", "--socket", d.socket))
        servers = [*family(d.process.pid), *lake.mount.pids()]
        found["daemon"] = job, [*job.helpers().values(), *servers]
        assert all(jobs.is_view(job.path) for job, _ in found.values())
        yield found


def epochs(runs: int) -> None:
    """Each view's turn lies between two of the copy's, since the disk's speed drifts."""
    rows = []
    for label, count, row_bytes in (("30 kB", 1024, 30_000), ("3 kB", 4096, 3000)):
        with slowed_lake(16, count, row_bytes) as lake, _warm_views(lake) as views:
            _copy(lake, copy := lake.home / "copy", lake.server)

            def shuffled(path: Path, seed: int, env: dict[str, str]) -> float:
                return takes(path, 16384, seed, os.environ | env)

            def scan(path: Path, seed: int, env: dict[str, str]) -> float:
                argv = [sys.executable, "-c", _SCAN, path]
                return float(subprocess.check_output(argv, env=os.environ | env))

            for kind, read in ((f"Shuffled {label} rows", shuffled), ("A scan", scan)):
                if read is scan and row_bytes < 30_000:
                    continue
                ratios: dict[str, list[float]] = {name: [] for name in views}
                shares: dict[str, list[float]] = {name: [] for name in views}
                _drop_pages()
                before = read(copy, 0, {})
                for seed in range(3 * runs):
                    for name, (job, pids) in views.items():
                        _drop_pages()
                        cpu, started = _cpu_seconds(pids), time.monotonic()
                        own = read(job.path, seed, job.env)
                        cpu = _cpu_seconds(pids) - cpu
                        shares[name].append(100 * cpu / (time.monotonic() - started))
                        _drop_pages()
                        after = read(copy, seed, {})
                        ratios[name].append((before + after) / 2 / own)
                        before = after
                rows.append([kind, *map(statistics.median, [*ratios.values(), *shares.values()])])
    heading = ["Reader", *views, *(f"Our CPU, %: {name}" for name in views)]
    table("A warm epoch from disk: speed / a local copy", heading, rows)


def fits(runs: int) -> None:
    fragments, count, taken, rows = 20, 800, 2000, []
    with slowed_lake(fragments, count) as lake:

        def epoch(path: object, seed: int, env: dict[str, str]) -> tuple[float, ...]:
            _drop_pages()
            before, cpu = lake.proxy.settle(0.3), os.times()
            seconds = takes(path, taken, seed, lake.env | env)
            used, cpu_after = lake.proxy.settle(0.3) - before, os.times()
            return (
                taken / seconds,
                used.bytes_down,
                used.requests,
                sum(cpu_after[2:4]) - sum(cpu[2:4]),
            )

        # The footers and narrow columns of the other fragments take about 5% more.
        sizes = {"Half of the fragments": 0.55, "Half of the bytes": 0.5, "Nothing": 0.0}
        for label, share in sizes.items():
            size = f"{max(int(share * fragments * count * 30_000 / MIB), 1)}MiB"
            for name, env in (("FUSE", {}), ("no FUSE", jobs.without_fuse(lake.home))):
                words = lake.url, *_COLUMNS, "--wait", "--cache-size", size
                with (
                    mounts.scratch() as cache,
                    jobs.job(*words, "--cache-dir", cache, env=lake.env | env) as job,
                ):
                    pairs = [
                        (epoch(job.path, n, job.env), epoch(lake.url, n, {}))
                        for n in range(2 * runs)
                    ]
                ratios = ([a / b for a, b in zip(*pair, strict=True)] for pair in pairs)
                rows.append([label, name, *map(statistics.median, zip(*ratios, strict=True))])
    heading = ["Room for", "With", "Speed", "Origin bytes", "Requests", "The readers' CPU"]
    table("Shuffled takes / s3://", heading, rows)


def fill(runs: int) -> None:
    """Straight from the store, with no proxy."""
    with slowed_lake(16, 2237) as lake:
        env, target = lake.env | s3.variables(lake.server), lake.home / "target"
        cpu: dict[str, list[float]] = {}
        disk: dict[str, int] = {}

        def spent() -> float:
            """By the whole machine, less the store, since `exec` does not wait for its helpers."""
            fields = Path(f"/proc/{lake.server.pid}/stat").read_text().rpartition(")")[2].split()
            return busy_seconds() - (int(fields[11]) + int(fields[12])) / 100

        def measure(name: str, action: Callable[[], object]) -> float:
            shutil.rmtree(target, ignore_errors=True)
            os.sync()
            before, seconds = spent(), timed(action)
            cpu.setdefault(name, []).append(spent() - before)
            disk[name] = sum(path.lstat().st_blocks * 512 for path in target.rglob("*"))
            return seconds

        def ours(more: dict[str, str]) -> None:
            argv = [PREFETCHD, "exec", lake.url, *_COLUMNS, "--wait", "--cache-dir", target]
            subprocess.run([*argv, "--", "true"], env=env | more, check=True, capture_output=True)

        actions = {
            "rclone copy": partial(_copy, lake, target, lake.server),
            "rclone copy --ignore-checksum": partial(
                _copy, lake, target, lake.server, "--ignore-checksum"
            ),
            "exec --wait": partial(ours, {}),
            "exec --wait, no FUSE": partial(ours, jobs.without_fuse(lake.home)),
        }
        seconds = interleaved(2 * runs, **{n: partial(measure, n, a) for n, a in actions.items()})
        columns = lake.table().to_table(["id", "fat"]).nbytes
    rows = ([n, seconds[n], statistics.median(cpu[n]), disk[n] / columns] for n in actions)
    heading = ["Command", "Seconds", "CPU, s", "Room on disk / columns"]
    table(f"Filling {columns // MIB} MiB over an uncapped link", heading, rows)


def starting(runs: int) -> None:
    fragments, count, row_bytes = 16, 1024, 30_000
    samples: dict[str, list[tuple[float, ...]]] = {}
    with slowed_lake(fragments, count, row_bytes) as lake:

        def measure(name: str, env: dict[str, str], *before_job: object) -> None:
            argv = [*map(str, before_job), sys.executable, "-c", _EPOCH, lake.url]
            before, cpu, started = lake.traffic(), busy_seconds(), time.time()
            done = subprocess.run(argv, env=lake.env | env, check=True, capture_output=True)
            times = float(done.stdout) - started, time.time() - started, busy_seconds() - cpu
            fetched = (lake.traffic() - before).bytes_down / (fragments * count * row_bytes)
            samples.setdefault(name, []).append((*times, fetched))

        for _ in range(runs):
            measure("Lance on s3://", {})
            for way, env in (("exec", {}), ("exec, no FUSE", jobs.without_fuse(lake.home))):
                with mounts.scratch() as cache:
                    for name in (way, f"{way}, again"):
                        words = PREFETCHD, "exec", lake.url, *_COLUMNS, "--cache-dir", cache, "--"
                        measure(name, env, *words)
    rows = [
        [name, *map(statistics.median, zip(*own, strict=True))] for name, own in samples.items()
    ]
    heading = ["Job", "First batch, s", "Whole command, s", "CPU, s", "Origin bytes / columns"]
    table(f"One shuffled epoch of {fragments * count * row_bytes // MIB} MiB", heading, rows)
