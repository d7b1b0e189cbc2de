"""A view with little room against the bucket itself, and what it costs to fill a cache."""

import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.support import jobs, mounts, s3
from tests.support.lakes import Lake
from tests.support.processes import PREFETCHD, program
from tests.support.sites import site, write

from .bucket import slowed_lake, takes
from .objects import object_server
from .report import MIB, busy_seconds, cpu_seconds, table, timed
from .warming import NAME, SCAN

_COLUMNS = ("-c", "id,fat")


def _drop_pages() -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1")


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

        sizes = {"Half of the bytes": 0.5, "Nothing": 0.0}
        for label, share in sizes.items():
            size = f"{max(int(share * fragments * count * 30_000 / MIB), 1)}MiB"
            for name, env in (("FUSE", {}), ("no FUSE", jobs.without_fuse(lake.home))):
                words = lake.url, *_COLUMNS, "--wait", "--cache-size", size
                with (
                    mounts.scratch() as cache,
                    jobs.job(*words, "--cache-dir", cache, env=lake.env | env) as job,
                ):
                    pairs = [
                        (epoch(job.path, n, job.env), epoch(lake.url, n, {})) for n in range(runs)
                    ]
                ratios = ([a / b for a, b in zip(*pair, strict=True)] for pair in pairs)
                rows.append([label, name, *map(statistics.median, zip(*ratios, strict=True))])
    heading = ["Room for", "With", "Speed", "Origin bytes", "Requests", "The readers' CPU"]
    table("Shuffled takes / s3://", heading, rows)


def fill(runs: int) -> None:
    """Straight from the store, with no proxy. The store's own CPU time is left out."""
    with slowed_lake(16, 2237) as lake, site("juicefs") as volume:
        env, target = lake.env | s3.variables(lake.server), lake.home / "target"
        write(volume.origin / NAME, fragments=16, count=2237, fat_bytes=30_000)
        size = lake.table().to_table(["id", "fat"]).nbytes
        samples: dict[str, list[tuple[float, float]]] = {}

        def measure(name: str, store: int, action: Callable[[], object]) -> None:
            """By the whole machine, since `exec` does not wait for its helpers."""
            shutil.rmtree(target, ignore_errors=True)
            os.sync()
            before, seconds = busy_seconds() - cpu_seconds(store), timed(action)
            cpu = busy_seconds() - cpu_seconds(store) - before
            samples.setdefault(name, []).append((seconds, cpu * (1 << 30) / size))

        def ours(more: dict[str, str]) -> None:
            argv = [PREFETCHD, "exec", lake.url, *_COLUMNS, "--wait", "--cache-dir", target]
            subprocess.run([*argv, "--", "true"], env=env | more, check=True, capture_output=True)

        scan = [sys.executable, "-c", SCAN, lake.url, "id", "fat"]
        actions = {
            "A pylance scan of s3://": partial(subprocess.run, scan, env=env, check=True),
            "rclone copy": partial(_copy, lake, target, lake.server),
            "rclone copy, then sync": lambda: (_copy(lake, target, lake.server), os.sync()),
            "exec --wait": partial(ours, {}),
            "exec --wait, without FUSE": partial(ours, jobs.without_fuse(lake.home)),
        }
        with object_server(volume.store.directory) as objects:
            volume.proxy = objects
            for _ in range(2 * runs - 1):
                for name, action in actions.items():
                    measure(name, lake.server.pid, action)
                with volume.mounted() as mount:
                    warmup = partial(mounts.juicefs_warmup, mount.path / NAME)
                    measure("juicefs warmup", objects.pid, warmup)
    rows = ([n, *map(statistics.median, zip(*own, strict=True))] for n, own in samples.items())
    heading = ["Command", "Seconds", "CPU seconds a GiB"]
    table(f"Fetching {size // MIB} MiB over an uncapped link", heading, rows)
