"""The built-in mount on a bucket: warming, requests for names, hits, and a large cache's start."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import prefetchd
from prefetchd.cache import Cache
from prefetchd.cache.files import opened
from prefetchd.cache.layout import SLOT, Shape, block_cost, data_path
from tests.support import jobs, mounts
from tests.support.commands import run
from tests.support.lakes import Lake
from tests.support.processes import family, until
from tests.support.sites import site, write

from . import minio
from .report import MIB, interleaved, table, timed
from .warming import LINK, NAME, rclone_version

# One process's share of shuffled takes. It starts on a line of input, and prints its seconds.
_TAKES = """
import sys, time, lance, numpy
path, rank, ranks, count, seed = sys.argv[1], *map(int, sys.argv[2:])
table = lance.dataset(path)
order = numpy.random.default_rng(seed).permutation(table.count_rows())[:count][rank::ranks]
print(flush=True), input()
started = time.perf_counter()
for at in range(0, len(order), 64):
    table.take(order[at : at + 64], ["id", "fat"])
print(time.perf_counter() - started)
"""


def takes(path: object, count: int, seed: int = 0, env: dict[str, str] | None = None) -> float:
    """Seconds for two processes to take `count` shuffled rows between them."""
    with contextlib.ExitStack() as stack:
        readers = []
        for rank in range(2):
            argv = [sys.executable, "-c", _TAKES, *map(str, (path, rank, 2, count, seed))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            readers.append(stack.enter_context(subprocess.Popen(argv, env=env, **pipes)))
        for reader in readers:
            reader.stdout.readline()
        for reader in readers:
            os.write(reader.stdin.fileno(), b"\n")
        return max(float(reader.stdout.readline()) for reader in readers)


@contextlib.contextmanager
def slowed_lake(fragments: int, rows: int, row_bytes: int = 30_000) -> Iterator[Lake]:
    with minio.lake() as lake:
        lake.write(fragments, count=rows, fat_bytes=row_bytes)
        lake.proxy.set(**LINK)
        os.sync()
        yield lake


def hits(runs: int) -> None:
    """The mount's pages are dropped, and those of its cache's files are not."""
    rows = []
    for size, count in ((30_000, 8000), (3000, 20_000)):
        with site("rclone") as place, contextlib.ExitStack() as stack:
            write(place.origin / NAME, fragments=16, count=count // 4, fat_bytes=size)
            ours = stack.enter_context(mounts.builtin_mount(place.origin)).path / NAME
            theirs = place.attach("--dir-cache-time", "1h").path / NAME

            def speed(path: Path, count: int = count) -> float:
                mounts.drop_page_cache(path)
                return count / takes(path, count)

            prefetchd.warm(ours), prefetchd.warm(theirs), os.sync()
            found = interleaved(
                2 * runs + 1, ours=lambda p=ours: speed(p), theirs=lambda p=theirs: speed(p)
            )
            rows.append([size, *map(round, found.values()), found["ours"] / found["theirs"]])
    table("Shuffled hits, rows a second", ["Row, B", "Built-in", rclone_version(), "Ratio"], rows)


def _peak(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def _make_up_format_1(cache: Path, count: int) -> None:
    """Empty files, each with a key of its own."""
    for first in range(256):
        (cache / f"blocks/{first:02x}").mkdir(parents=True)
    (cache / "prefetchd-cache.json").write_text('{"format": 1}')
    for _ in range(count):
        key = random.randbytes(16).hex()
        os.mknod(cache / f"blocks/{key[:2]}/{key}-0")


def _make_up_format_2(cache: Path, count: int, each: int = 25) -> None:
    """Objects of `each` blocks, which are all in their records and none on the disk."""
    for _ in range(count // each):
        shape = Shape(random.randbytes(16), each << 20, 1 << 20)
        os.makedirs(os.path.dirname(path := data_path(str(cache), shape.key)), exist_ok=True)
        with opened(path, shape, creating=True) as files:
            slot = SLOT.pack(files.head.synced, time.time_ns()).ljust(shape.slot_bytes, b"\1")
            os.pwrite(files.record.fd, slot * each, shape.slot_at(0))


def start(runs: int, count: int = 500_000) -> None:
    """Each start has to count the cache, as only the first after a boot does."""
    with mounts.scratch() as home:
        (home / "origin").mkdir()
        (home / "origin/f").write_bytes(b"x")
        peaks: dict[str, int] = {}
        counted: dict[str, float] = {}

        def first_read(cache: str) -> float:
            (home / cache / "objects/ledger").unlink(missing_ok=True)
            started = time.perf_counter()
            size = "--cache-size", "1TiB"
            with mounts.builtin_mount(home / "origin", *size, cache=home / cache) as mount:
                (mount.path / "f").read_bytes()
                seconds = time.perf_counter() - started
                counted[cache] = timed(
                    lambda: until(lambda: not mounts.stats(mount.path)["indexing"], limit=600)
                )
                peaks[cache] = _peak(mount.process.pid)
            return seconds

        _make_up_format_1(home / "1", count), _make_up_format_2(home / "2", count), os.sync()
        found = interleaved(runs, **{own: partial(first_read, own) for own in ("empty", "1", "2")})
        empty = found.pop("empty")
        rows = [
            [own, empty, full, full / empty, counted[own], (peaks[own] - peaks["empty"]) / count]
            for own, full in found.items()
        ]
        heading = ["Format", "Empty, s", "Full, s", "Ratio", "Counting, s", "Peak bytes a block"]
        table(f"From the start to the first read, with {count:,} blocks", heading, rows)


def record(runs: int, count: int = 30_000_000) -> None:
    """The record takes 144 bytes of disk for each block. Each job fetches its table anew."""
    full = count * block_cost(MIB)
    with minio.lake() as lake:
        lake.write(4, count=250)
        large, empty = lake.home / "large", lake.home / "empty"
        _make_up_format_2(large, count, 1000), os.sync()

        def count_all() -> int:
            with contextlib.closing(Cache(large, 2 * full)) as cache:
                until(lambda: not cache.is_counting, limit=600)
                return cache.used

        def prepared(case: str) -> list[object]:
            if case == "empty":
                shutil.rmtree(empty, ignore_errors=True)
                return [lake.url, "--wait", "--cache-dir", empty]
            run("cache", "clear", lake.url, "--cache-dir", large)
            used = count_all()
            if "uncounted" in case:
                with contextlib.closing(Cache(large, 2 * full)) as cache:
                    for shard in range(256):
                        cache.space.ledger.doubt(shard)
            size = used if "full" in case else 2 * full
            return [lake.url, "--wait", "--cache-dir", large, "--cache-size", f"{size}B"]

        def seconds(case: str) -> float:
            words = prepared(case)
            return timed(lambda: run("exec", *words, "--", "true", env=lake.env))

        def peak(case: str) -> int:
            with jobs.job(*prepared(case), env=lake.env) as job:
                return sum(map(_peak, family(job.process.pid)))

        counting = timed(count_all)
        cases = ["empty", "counted", "uncounted", "counted, full", "uncounted, full"]
        times = interleaved(runs, **{case: partial(seconds, case) for case in cases})
        peaks = {case: peak(case) / MIB for case in cases}
        rows = [
            [own, times[own], times[own] - times["empty"], peaks[own], peaks[own] - peaks["empty"]]
            for own in cases
        ]
        title = f"`exec --wait -- true` with {count:,} blocks, which take {counting:.1f} s to count"
        table(title, ["Cache", "Seconds", "More", "Peak of all processes, MiB", "More"], rows)
