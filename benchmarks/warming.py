"""Warmers against each other, each from an empty cache, over a slowed link."""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import lance
import numpy as np
import pyarrow as pa

import prefetchd
from prefetchd.ranges import align, total
from tests.support import mounts
from tests.support.commands import daemon
from tests.support.processes import PREFETCHD, program
from tests.support.proxy import proxy
from tests.support.sites import Site, reading, site, start_reader

from .objects import object_server
from .report import MIB, interleaved, table, timed

LINK = {"latency": 0.02, "total_bps": 200e6, "connection_bps": 50e6}
PROJECTION = ["id", "label", "embedding"]
NAME = "t.lance"
_SCAN = "import sys, lance\nfor _ in lance.dataset(sys.argv[1]).to_batches(sys.argv[2:]): pass"

Contender = Callable[[Site, Path, list[str]], float]


class Result(NamedTuple):
    seconds: float
    fetched: float
    warm: bool  # whether, in every run, a scan then got the right rows with the store frozen


def write_table(path: Path, fragments: int = 20) -> None:
    rng, rows = np.random.default_rng(0), 4096
    for number in range(fragments):
        images = [None, pa.py_buffer(rng.bytes(rows * 20_000))]
        vectors = pa.array(rng.standard_normal(rows * 768, dtype=np.float32))
        columns = {
            "id": np.arange(number * rows, (number + 1) * rows),
            "label": rng.integers(0, 1000, rows),
            "embedding": pa.FixedSizeListArray.from_arrays(vectors, 768),
            "image": pa.Array.from_buffers(pa.binary(20_000), rows, images).cast(pa.binary()),
        }
        lance.write_dataset(pa.table(columns), path, mode="append" if number else "create")


def _process(*argv: object) -> float:
    words = [str(word) for word in argv]
    return timed(lambda: subprocess.run(words, check=True, capture_output=True))


def _warm(_: Site, path: Path, columns: list[str]) -> float:
    return _process(PREFETCHD, "warm", path, "-c", ",".join(columns), "--require-verified")


def _warm_unpadded(_: Site, path: Path, columns: list[str]) -> float:
    return _process(PREFETCHD, "warm", path, "-c", ",".join(columns), "--pad", 0)


def _scan(_: Site, path: Path, columns: list[str]) -> float:
    return _process(sys.executable, "-c", _SCAN, path, *columns)


def _warmup(_: Site, path: Path, columns: list[str]) -> float:
    return _process(program("juicefs"), "--no-agent", "warmup", path)


def _cat(_: Site, path: Path, columns: list[str]) -> float:
    return _process("sh", "-c", 'find "$0" -type f -print0 | xargs -0n1 -P16 cat >/dev/null', path)


def _daemon(place: Site, path: Path, columns: list[str]) -> float:
    """From a commit that brings all the fragments back, until `wait` returns."""
    full = lance.dataset(place.origin / NAME)
    lance.write_dataset(full.head(1), place.origin / NAME, mode="overwrite")
    with daemon({"daemon": {"poll": "1s"}, "tables.t": {"path": path, "columns": columns}}) as d:
        d.wait()
        full.restore()
        return timed(lambda: prefetchd.wait("t", socket=d.socket, require_verified=True))


@contextlib.contextmanager
def prepared(kind: str, fragments: int = 20) -> Iterator[Site]:
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(site("juicefs" if kind == "builtin" else kind))
        write_table(place.origin / NAME, fragments)
        if kind != "rclone":  # which needs WebDAV's listings
            objects = stack.enter_context(object_server(place.store.directory))
            place.proxy = stack.enter_context(proxy(objects))
        place.proxy.set(**LINK)
        if kind == "builtin":
            # An origin with no cache that sends one exact request for each read, as NFS would.
            exact = ["--cache-size", "0", "--max-readahead", "1", "--max-fuse-io", "1M"]
            place.bucket = stack.enter_context(place.mounted(*exact))
            place.kind = kind
        os.sync()
        yield place


def _is_warm(place: Site, path: Path, columns: list[str], expected: str | None) -> bool:
    mounts.drop_page_cache(path)
    with place.proxy.frozen(limit=60):
        reader = start_reader(path, columns)
        got = reading(reader, limit=15)
        reader.kill()
    return got is not None and expected is not None and got.split()[1] == expected.split()[1]


def race(
    title: str,
    place: Site,
    contenders: Mapping[str, Contender],
    runs: int,
    columns: list[str] = PROJECTION,
    options: tuple[str, ...] = (),
) -> dict[str, Result]:
    block = 4 * MIB if place.kind == "juicefs" else MIB if place.kind == "builtin" else 4096
    plan = prefetchd.plan_table(place.origin / NAME, columns)
    floor = sum(total(align(file.ranges, block, file.size)) for file in plan.files)
    limit = floor / LINK["total_bps"]
    expected = reading(start_reader(place.origin / NAME, columns), 120)
    samples: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, contender in contenders.items():
            os.sync()
            with place.mounted(*options) as mount:
                before = place.proxy.settle(0.3)
                seconds = contender(place, mount.path / NAME, columns)
                fetched = (place.proxy.settle(0.3) - before).bytes_down
                warm = _is_warm(place, mount.path / NAME, columns, expected)
            samples[name].append(Result(seconds, fetched, warm))
    results = {
        name: Result(
            statistics.median(result.seconds for result in own),
            statistics.median(result.fetched for result in own),
            all(result.warm for result in own),
        )
        for name, own in samples.items()
    }
    sizes = f"table {plan.table_bytes / MIB:.0f} MiB, plan {plan.bytes / MIB:.0f} MiB"
    table(
        f"{title}: {sizes}, floor {floor / MIB:.0f} MiB, limit {limit:.2f} s",
        ["Warmer", "Seconds", "x limit", "Origin MiB", "x floor", "Warm after"],
        (
            [name, r.seconds, r.seconds / limit, round(r.fetched / MIB), r.fetched / floor, r.warm]
            for name, r in results.items()
        ),
    )
    return results


_OURS_AND_SCAN = {"prefetchd warm": _warm, "pylance scan": _scan}
_ON_JUICEFS = _OURS_AND_SCAN | {"juicefs warmup": _warmup}


def juicefs(runs: int) -> dict[str, Result]:
    with prepared("juicefs") as place:
        contenders = {"prefetchd daemon": _daemon, "prefetchd --pad 0": _warm_unpadded}
        contenders |= _ON_JUICEFS | {"parallel cat": _cat}
        return race("JuiceFS", place, contenders, runs)


def _rclone_version() -> str:
    return subprocess.check_output([program("rclone"), "version"], text=True).splitlines()[0]


def rclone(runs: int) -> dict[str, Result]:
    name = _rclone_version()
    with prepared("rclone") as place:
        race(
            f"{name}, --buffer-size 0", place, _OURS_AND_SCAN, runs, options=("--buffer-size", "0")
        )
        return race(name, place, _OURS_AND_SCAN | {"parallel cat": _cat}, runs)


def builtin(runs: int) -> dict[str, Result]:
    with prepared("builtin") as place:
        return race("Built-in mount", place, {"prefetchd daemon": _daemon} | _OURS_AND_SCAN, runs)


def shapes(runs: int) -> dict[str, Result]:
    with prepared("juicefs") as place:
        most = ["id", "embedding", "image"]
        race("JuiceFS, nearly everything", place, _ON_JUICEFS, runs, columns=most)
        place.proxy.set(latency=0.1)
        return race("JuiceFS, 100 ms a request", place, _ON_JUICEFS, runs)


def hits(runs: int) -> dict[str, Result]:
    """A warm scan and take, with the pages of the mount and of its cache's files dropped."""
    with site("rclone") as place, contextlib.ExitStack() as stack:
        write_table(place.origin / NAME)
        ours = stack.enter_context(mounts.builtin_mount(place.origin))
        picked = np.random.default_rng(1).choice(20 * 4096, 2000, replace=False)
        reads: dict[str, Callable[[Any], object]] = {
            "scan": lambda dataset: dataset.to_table(PROJECTION),
            "take of 2,000 rows": lambda dataset: dataset.take(picked, PROJECTION),
        }

        def measure(mount: mounts.Mount, read: Callable[[Any], object]) -> Callable[[], float]:
            prefetchd.warm(mount.path / NAME, PROJECTION)

            def once() -> float:
                os.sync()
                mounts.drop_page_cache(mount.path)
                mounts.drop_page_cache(mount.cache_dir)
                return timed(
                    lambda: read(lance.dataset(mount.path / NAME, session=lance.Session()))
                )

            return once

        theirs, rows = place.attach().mount, []
        for name, read in reads.items():
            seconds = interleaved(
                2 * runs + 1, ours=measure(ours, read), theirs=measure(theirs, read)
            )
            rows.append([name, *seconds.values(), seconds["ours"] / seconds["theirs"]])
        table("Warm reads", ["Read", "Built-in, s", f"{_rclone_version()}, s", "Ratio"], rows)
    return {}
