"""How long a GPU waits: a PyTorch loader over shuffled rows, each contender from an empty cache."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from pathlib import Path
from typing import NamedTuple

import lance

from tests.support import jobs, mounts
from tests.support.processes import PREFETCHD, family

from .report import MIB, cpu_seconds, table
from .warming import NAME, fragment, prepared

_FRAGMENTS, _ROWS, _IMAGE_BYTES, _STEP = 8, 2000, 30_000, 3000
_COUNT = _FRAGMENTS * _ROWS
_ROW_BYTES = {"image": _IMAGE_BYTES, "embedding": 3072}
_TRAINER = str(Path(__file__).with_name("trainer.py"))
S3, COPY, EXEC, NO_FUSE = "Lance on s3://", "Copy to local disk", "exec", "exec, without FUSE"
_ON_JUICEFS = ("JuiceFS", "JuiceFS, after warmup", "JuiceFS, with exec")


class Case(NamedTuple):
    column: str
    contenders: Sequence[str] = (S3, COPY, *_ON_JUICEFS, EXEC, NO_FUSE)
    share: float = 100  # of the projection that the cache holds; above 1 for all
    rows_a_second: float = _STEP
    processes: int = 1
    repeats: int = 1  # of each run, where epochs are so short that they vary by a fifth

    def __str__(self) -> str:
        step = "no step" if self.rows_a_second == inf else f"{_STEP:,} rows a second"
        cache = "all" if self.share > 1 else "half"
        return f"{self.column}, a cache of {cache}, {step}, {self.processes} process(es)"


class Epochs(NamedTuple):
    first_batch: float
    first_end: float
    later_speed: float  # rows a second
    origin_bytes: float  # in the first two
    job_cpu: float  # seconds for a row of a later epoch
    server_cpu: float  # the same, of prefetchd's and JuiceFS's processes


class _Start(NamedTuple):
    path: object
    directories: list[Path]  # whose pages are dropped
    words: Sequence[object] = ()  # that go before the job
    first: Callable[[], object] = lambda: None
    servers: Sequence[int] = ()
    env: dict[str, str] | None = None


HEADLINE = Case("image")
_QUICK = (COPY, "JuiceFS, after warmup", EXEC, NO_FUSE)
CASES = {
    "images": HEADLINE,
    "embeddings": Case("embedding"),
    "images-no-step": Case("image", _QUICK, rows_a_second=inf),
    "embeddings-no-step": Case("embedding", _QUICK, rows_a_second=inf, repeats=3),
    "four": Case("image", (S3, COPY, *_ON_JUICEFS[:2], EXEC, NO_FUSE), processes=4),
    "half": Case("image", ("JuiceFS", EXEC, NO_FUSE), share=0.5),
}
_SLOW = (S3, "JuiceFS")  # with images, these are run once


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
    def ready(self, name: str, case: Case) -> Iterator[_Start]:
        size = round(case.share * _COUNT * _ROW_BYTES[case.column] / MIB)
        words, ours = [PREFETCHD, "exec", "-c", f"label,{case.column}"], "{PREFETCHD_PATH}"
        with mounts.scratch() as work:
            if name == S3:
                yield _Start(self.lake.url, [])
            elif name == COPY:
                yield _Start(work / "train" / NAME, [work], first=lambda: self.copy(work))
            elif name in (EXEC, NO_FUSE):
                words += [self.lake.url, "--cache-dir", work, "--cache-size", f"{size}MiB", "--"]
                env = jobs.without_fuse(self.lake.home) if name == NO_FUSE else {}
                yield _Start(ours, [work / "objects"], words, env=env)
            else:
                with self.juicefs.mounted("--cache-size", size) as mount:
                    path = mount.path / NAME
                    start = _Start(path, [path, mount.cache_dir], servers=mount.pids())
                    if "warmup" in name:
                        start = start._replace(first=lambda: mounts.juicefs_warmup(path))
                    yield start._replace(words=[*words, path, "--"] * ("exec" in name))

    def run(self, name: str, case: Case) -> Epochs:
        """What a copy or a warmup wrote is synced off the clock, so that it can be dropped."""
        link = (self.juicefs if "JuiceFS" in name else self.lake).proxy
        python = [sys.executable]
        if case.processes > 1:
            python += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            python += [f"--nproc-per-node={case.processes}"]
        epochs = 4 if case.rows_a_second == inf else 2
        with self.ready(name, case) as start:
            argv = [*start.words, *python, _TRAINER, start.path, case.column, _COUNT]
            argv = list(map(str, [*argv, case.rows_a_second, epochs]))
            os.sync()
            before, began = link.counters(), time.time()
            start.first()
            head_start = time.time() - began
            os.sync()
            launched, seen, spent = time.time() - head_start, [], []
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            with subprocess.Popen(argv, env=self.lake.env | (start.env or {}), **pipes) as job:
                for epoch in range(epochs + 1):
                    seen.append(json.loads(job.stdout.readline() or sys.exit(job.stderr.read())))
                    if epoch == 2:
                        origin_bytes = (link.counters() - before).bytes_down
                    ended = _cpu(job.pid, start.servers) if epoch else None
                    if epoch:
                        os.sync()
                    for directory in start.directories:
                        mounts.drop_page_cache(directory)
                    spent.append((ended, _cpu(job.pid, start.servers) if epoch else None))
                    os.write(job.stdin.fileno(), b"\n")
                said = job.communicate()[1]
            assert job.returncode == 0 and b"never opened" not in said, said
        later = [
            (
                _COUNT / (own["at"] - own["began"]),
                *((b - a) / _COUNT for a, b in zip(old[1], new[0], strict=True)),
            )
            for own, old, new in zip(seen[2:], spent[1:], spent[2:], strict=False)
        ]
        speed, *cpu = map(statistics.median, zip(*later, strict=True))
        return Epochs(
            seen[1]["first"] - launched, seen[1]["at"] - launched, speed, origin_bytes, *cpu
        )


def _cpu(root: int, servers: Sequence[int]) -> tuple[float, float]:
    """Of the job, and of those who serve it."""
    own, helpers = [], list(servers)
    for pid in family(root):
        words = Path(f"/proc/{pid}/cmdline").read_text()
        is_ours = "\0exec\0" in words or "from prefetchd." in words
        (helpers if is_ours else own).append(pid)
    return sum(map(cpu_seconds, own)), sum(map(cpu_seconds, helpers))


def training(runs: int, cases: Sequence[str] = ()) -> dict[str, Epochs] | None:
    """Gives the headline's results."""
    results = {}
    with contextlib.ExitStack() as stack:
        rig = Rig(stack)
        for case in map(CASES.get, cases or CASES):
            samples: dict[str, list[Epochs]] = {name: [] for name in case.contenders}
            for turn in range(runs * case.repeats):
                for name in case.contenders:
                    is_slow = name == S3 or (name in _SLOW and case.column == "image")
                    if not (turn and is_slow):
                        samples[name].append(rig.run(name, case))
            results[case] = found = {
                name: Epochs(*map(statistics.median, zip(*own, strict=True)))
                for name, own in samples.items()
            }
            heading = ["Contender", "First batch, s", "Epoch 1 ends, s", "Its range, s"]
            heading += ["Later, rows/s", "Its range", "Origin MiB"]
            heading += ["Job's CPU, µs a row", "Servers' CPU"]
            rows = []
            for name, e in found.items():
                ends = sorted(own.first_end for own in samples[name])
                times = [e.first_batch, e.first_end, f"{ends[0]:.1f} to {ends[-1]:.1f}"]
                speeds = sorted(round(own.later_speed) for own in samples[name])
                later = round(e.later_speed), f"{speeds[0]} to {speeds[-1]}"
                cpu = round(e.job_cpu * 1e6), e.server_cpu * 1e6
                rows.append([name, *times, *later, round(e.origin_bytes / MIB), *cpu])
            table(str(case), heading, rows)
    return results.get(HEADLINE)
