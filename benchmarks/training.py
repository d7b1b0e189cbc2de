"""How long a GPU waits: a PyTorch loader over shuffled rows, each contender from an empty cache."""

import contextlib
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import lance

from tests.support import mounts
from tests.support.install import CHECKOUT
from tests.support.processes import PREFETCHD

from .report import MIB, busy_seconds, table
from .warming import NAME, fragment, prepared

_FRAGMENTS, _ROWS, _IMAGE_BYTES, _STEP = 6, 1500, 30_000, 3000
_COUNT = _FRAGMENTS * _ROWS
_ROW_BYTES = {"image": _IMAGE_BYTES, "embedding": 3072}
_TRAINER = Path(__file__).with_name("trainer.py")


class Case(NamedTuple):
    column: str
    share: float  # of the projection that the cache holds; above 1 for all
    rows_a_second: float = _STEP

    def __str__(self) -> str:
        step = "no step" if self.rows_a_second > _STEP else f"{_STEP:,} rows a second"
        return f"{self.column}, a cache of {'all' if self.share > 1 else 'half'}, {step}"


class Epochs(NamedTuple):
    first_batch: float
    first_end: float
    first_busy: float
    later_busy: float
    later_speed: float
    fetched: float
    cores: float  # how many were busy, on average


HEADLINE = Case("image", 100)
_CASES = [
    HEADLINE,
    Case("embedding", 100),
    Case("image", 0.5),
    Case("embedding", 0.5),
    Case("image", 100, float("inf")),
]


class Rig:
    """The same table in a bucket and on JuiceFS, each behind a link of the same speed."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.lake = stack.enter_context(prepared("bucket", fragments=0))
        self.juicefs = stack.enter_context(prepared("juicefs", fragments=0))
        for number in range(_FRAGMENTS):
            for place in (self.lake, self.juicefs):
                rows = fragment(number, _ROWS, _IMAGE_BYTES)
                lance.write_dataset(rows, place.url, mode="append", **place.writing)

    def copy(self, target: Path) -> None:
        def fetch(key: str) -> None:
            (file := target / key).parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as out:
                out.writelines(client.get(key))

        client = type(self.lake.server)(self.lake.proxy.port).client()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(fetch, [found["path"] for found in client.list().collect()]))

    @contextlib.contextmanager
    def ready(
        self, name: str, case: Case
    ) -> Iterator[tuple[object, Callable[[], object], list[object]]]:
        """The table's path, what must come first, and the words that go before the job."""
        size = max(round(case.share * _COUNT * _ROW_BYTES[case.column] / MIB), 1)
        words = [PREFETCHD, "exec", "-c", f"label,{case.column}"]
        with mounts.scratch() as work:
            if name == "Lance on s3://":
                yield self.lake.url, lambda: None, []
            elif name == "copy to local disk":
                yield work / "train" / NAME, lambda: self.copy(work), []
            elif name == "exec on the bucket":
                words += [self.lake.url, "--cache-dir", work, "--cache-size", f"{size}MiB", "--"]
                yield "", lambda: None, words
            else:
                with self.juicefs.mounted("--cache-size", size) as mount:
                    path = mount.path / NAME
                    first = (
                        (lambda: mounts.juicefs_warmup(path)) if "warmup" in name else lambda: None
                    )
                    yield path, first, [*words, path, "--"] if "exec" in name else []

    def run(self, name: str, case: Case) -> Epochs:
        link = (self.juicefs if "JuiceFS" in name else self.lake).proxy
        with self.ready(name, case) as (path, first, words):
            argv = [*words, sys.executable, _TRAINER, path, case.column, _COUNT, case.rows_a_second]
            before, cpu, started = link.counters(), busy_seconds(), time.time()
            first()
            done = subprocess.run(
                list(map(str, argv)), env=self.lake.env, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            cores = (busy_seconds() - cpu) / (time.time() - started)
            fetched = (link.counters() - before).bytes_down
        seen = json.loads(done.stdout)
        (end, last), busy = seen["ends"], seen["busy"]
        return Epochs(
            seen["first"] - started, end - started, *busy, _COUNT / (last - end), fetched, cores
        )

    def run_the_manuals_example(self) -> None:
        code = re.search(
            r"```python\n(# train.py.*?)```", (CHECKOUT / "docs/training.md").read_text(), re.S
        )
        with mounts.scratch() as work:
            (work / "train.py").write_text(code[1])
            argv = [
                PREFETCHD,
                "exec",
                self.lake.url,
                "-c",
                "embedding,label",
                "--cache-dir",
                work / "c",
            ]
            subprocess.run(
                [*argv, "--", sys.executable, work / "train.py"], env=self.lake.env, check=True
            )


_UNCACHED = ["Lance on s3://", "copy to local disk"]
_CACHED = ["JuiceFS, cold", "JuiceFS, warmup", "JuiceFS, exec", "exec on the bucket"]


def training(runs: int) -> dict[str, Epochs]:
    """Only the headline's quick contenders are run more than once."""
    results = {}
    with contextlib.ExitStack() as stack:
        rig = Rig(stack)
        rig.run_the_manuals_example()
        for case in _CASES:
            samples: dict[str, list[Epochs]] = {}
            for turn in range(runs if case == HEADLINE else 1):
                for name in [*_UNCACHED[bool(turn) :] * (case.share > 1), *_CACHED]:
                    samples.setdefault(name, []).append(rig.run(name, case))
            found = {
                name: Epochs(*map(statistics.median, zip(*own, strict=True)))
                for name, own in samples.items()
            }
            heading = ["Contender", "First batch, s", "Epoch 1 ends, s", "Busy 1, %", "Busy 2, %"]
            heading += ["Epoch 2, rows/s", "Origin MiB", "Cores"]
            rows = (
                [
                    name,
                    *e[:2],
                    *(round(100 * share) for share in e[2:4]),
                    round(e[4]),
                    round(e[5] / MIB),
                    e[6],
                ]
                for name, e in found.items()
            )
            table(str(case), heading, rows)
            results[case] = found
    return results[HEADLINE]
