"""Warmers against each other, each from an empty cache, over a slowed link."""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import lance
import numpy as np
import pyarrow as pa

import prefetchd
from prefetchd.ranges import align, total
from tests.support import mounts
from tests.support.commands import daemon
from tests.support.lakes import Lake
from tests.support.processes import PREFETCHD, program
from tests.support.proxy import proxy
from tests.support.sites import Site, reading, site, start_reader

from .minio import lake
from .objects import object_server
from .report import MIB, busy_seconds, table, timed

LINK = {"latency": 0.02, "total_bps": 200e6, "connection_bps": 50e6}
PROJECTION = ["id", "label", "embedding"]
NAME = "t.lance"
SCAN = "import sys, lance\nfor _ in lance.dataset(sys.argv[1]).to_batches(sys.argv[2:]): pass"

Place = Site | Lake
Contender = Callable[[Place, Path, list[str]], float]


class Result(NamedTuple):
    seconds: float
    fetched: float
    cpu: float  # seconds of all the machine's cores, the store's and the proxy's included
    warm: bool  # whether, in every run, a scan then got the right rows with the store frozen


def fragment(number: int, rows: int = 4000, image_bytes: int = 20_000) -> pa.Table:
    rng = np.random.default_rng(number)
    images = [None, pa.py_buffer(rng.bytes(rows * image_bytes))]
    vectors = pa.array(rng.standard_normal(rows * 768, dtype=np.float32))
    columns = {
        "id": np.arange(number * rows, (number + 1) * rows),
        "label": rng.integers(0, 1000, rows),
        "embedding": pa.FixedSizeListArray.from_arrays(vectors, 768),
        "image": pa.Array.from_buffers(pa.binary(image_bytes), rows, images).cast(pa.binary()),
    }
    return pa.table(columns)


def _process(*argv: object) -> float:
    words = [str(word) for word in argv]
    return timed(lambda: subprocess.run(words, check=True, capture_output=True))


def _warm(_: Place, path: Path, columns: list[str]) -> float:
    return _process(PREFETCHD, "warm", path, "-c", ",".join(columns), "--require-verified")


def _scan(_: Place, path: Path, columns: list[str]) -> float:
    return _process(sys.executable, "-c", SCAN, path, *columns)


def _warmup(_: Place, path: Path, columns: list[str]) -> float:
    return _process(program("juicefs"), "--no-agent", "warmup", path)


def _daemon(place: Place, path: Path, columns: list[str]) -> float:
    """From a commit that brings all the fragments back, until `wait` returns."""
    full = lance.dataset(place.url, **place.writing)
    lance.write_dataset(full.head(1), place.url, mode="overwrite", **place.writing)
    with daemon({"daemon": {"poll": "1s"}, "tables.t": {"path": path, "columns": columns}}) as d:
        d.wait()
        full.restore()
        return timed(lambda: prefetchd.wait("t", socket=d.socket, require_verified=True))


@contextlib.contextmanager
def prepared(kind: str, fragments: int = 20) -> Iterator[Place]:
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(lake() if kind == "bucket" else site(kind))
        for number in range(fragments):
            mode = "append" if number else "create"
            lance.write_dataset(fragment(number), place.url, mode=mode, **place.writing)
        if kind == "juicefs":  # rclone needs WebDAV's listings
            objects = stack.enter_context(object_server(place.store.directory))
            place.proxy = stack.enter_context(proxy(objects))
        place.proxy.set(**LINK)
        os.sync()
        yield place


def _is_warm(place: Place, path: Path, columns: list[str], expected: str | None) -> bool:
    mounts.drop_page_cache(path)
    with place.proxy.frozen(limit=60):
        reader = start_reader(path, columns)
        got = reading(reader, limit=15)
        reader.kill()
    return got is not None and expected is not None and got.split()[1] == expected.split()[1]


def race(
    title: str,
    place: Place,
    contenders: Mapping[str, Contender],
    runs: int,
    columns: list[str] = PROJECTION,
    options: tuple[str, ...] = (),
) -> dict[str, Result]:
    block = 4 * MIB if place.kind == "juicefs" else MIB if place.kind == "bucket" else 4096
    with place.mounted() as mount:
        plan = prefetchd.plan_table(mount.path / NAME, columns)
    floor = sum(total(align(file.ranges, block, file.size)) for file in plan.files)
    limit = floor / LINK["total_bps"]
    expected = place.expected(columns)
    samples: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            os.sync()
            with place.mounted(*options) as mount:
                before = place.proxy.settle(0.3)
                cpu = busy_seconds()
                seconds = contender(place, mount.path / NAME, columns)
                cpu = busy_seconds() - cpu
                fetched = (place.proxy.settle(0.3) - before).bytes_down
                warm = _is_warm(place, mount.path / NAME, columns, expected)
            samples[name].append(Result(seconds, fetched, cpu, warm))
    results = {
        name: Result(
            statistics.median(result.seconds for result in own),
            statistics.median(result.fetched for result in own),
            statistics.median(result.cpu for result in own),
            all(result.warm for result in own),
        )
        for name, own in samples.items()
    }
    sizes = f"table {plan.table_bytes / MIB:.0f} MiB, plan {plan.bytes / MIB:.0f} MiB"
    table(
        f"{title}: {sizes}, floor {floor / MIB:.0f} MiB, limit {limit:.2f} s",
        ["Warmer", "Seconds", "x limit", "Origin MiB", "x floor", "CPU, s", "Warm after"],
        (
            [
                name,
                r.seconds,
                r.seconds / limit,
                round(r.fetched / MIB),
                r.fetched / floor,
                r.cpu,
                r.warm,
            ]
            for name, r in results.items()
        ),
    )
    return results


_OURS_AND_SCAN = {"prefetchd warm": _warm, "pylance scan": _scan}
_ON_JUICEFS = _OURS_AND_SCAN | {"juicefs warmup": _warmup}


def juicefs(runs: int) -> dict[str, Result]:
    with prepared("juicefs") as place:
        contenders = {"prefetchd daemon": _daemon} | _ON_JUICEFS
        return race("JuiceFS", place, contenders, runs)


def rclone_version() -> str:
    return subprocess.check_output([program("rclone"), "version"], text=True).splitlines()[0]


def rclone(runs: int) -> dict[str, Result]:
    name = rclone_version()
    with prepared("rclone") as place:
        race(
            f"{name}, --buffer-size 0", place, _OURS_AND_SCAN, runs, options=("--buffer-size", "0")
        )
        return race(name, place, _OURS_AND_SCAN, runs)


def bucket(runs: int) -> dict[str, Result]:
    with prepared("bucket") as place:
        return race(
            "Built-in mount on a bucket",
            place,
            {"prefetchd daemon": _daemon} | _OURS_AND_SCAN,
            runs,
        )
