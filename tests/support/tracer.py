"""Records which bytes the real Lance reader reads, with strace. This is the planner's oracle.

Every job opens its table in a new Lance session, so none gains from another's cache. Reads that
strace cannot see (io_uring, mmap) raise TraceError.
"""

from __future__ import annotations

import hashlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Range = tuple[int, int]
Ranges = dict[str, list[Range]]
Access = Literal["scan", "take", "blobs", "query", "sampler", "sql"]

OPAQUE_READS = ("mmap", "readv", "preadv", "preadv2", "sendfile", "splice", "copy_file_range")
SYSCALLS = ("openat", "read", "pread64", "lseek", "io_uring_enter", *OPAQUE_READS)
CALL = re.compile(r"(\w+)\((.*)\)\s+= (\S+)")
DESCRIPTOR = re.compile(r"(\d+)<((?:\\x[0-9a-f]{2})+)>")
RUNTIME_FILE = re.compile(r"^/(proc|sys|etc|usr|dev(?!/shm))/|\.(pyc?|so[.\d]*)$")


class TraceError(RuntimeError):
    """The trace could not be taken, or would be incomplete."""


@dataclass
class Job:
    """One use of the reader. `columns=None` means all of them."""

    table: str
    columns: list[str] | None = None
    access: Access = "scan"
    version: int | None = None
    tag: str | None = None
    branch: str | None = None
    query: dict[str, Any] = field(default_factory=dict)  # for the scanner, sampler or SQL
    rows: int = 32  # how many random rows "take" fetches
    seed: int = 0
    block_size: int | None = None  # passed on to lance.dataset
    env: dict[str, str] = field(default_factory=dict)


@dataclass
class Trace:
    """What one job read. `digest` identifies the values that it got back."""

    reads: list[tuple[str, int, int]] = field(default_factory=list)  # path, start, end
    digest: str | None = None
    error: str | None = None

    @property
    def ranges(self) -> Ranges:
        by_file = defaultdict(list)
        for path, start, end in self.reads:
            by_file[path].append((start, end))
        return {path: merge(spans) for path, spans in sorted(by_file.items())}


def merge(spans: Iterable[Range], gap: int = 0) -> list[Range]:
    """Sort half-open ranges and join those at most `gap` bytes apart."""
    merged: list[Range] = []
    for start, end in sorted(span for span in spans if span[1] > span[0]):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def missed(actual: Ranges, planned: Ranges) -> Ranges:
    """The parts of `actual` that `planned` does not cover."""
    result = {}
    for path, spans in actual.items():
        cover, holes = merge(planned.get(path, [])), []
        for start, end in spans:
            for low, high in cover:
                if low < end and high > start:
                    holes.append((start, low))
                    start = high
            holes.append((start, end))
        if holes := merge(holes):
            result[path] = holes
    return result


def total(ranges: Ranges) -> int:
    return sum(end - start for spans in ranges.values() for start, end in merge(spans))


# --- The reader, run in a child process ---


def _read(job: Job) -> Any:
    import lance

    if job.access == "sql":
        import timeseries_table_format

        session = timeseries_table_format.Session()
        session.register_tstable("t", job.table)
        return session.sql(job.query["sql"])
    dataset = lance.dataset(
        job.table,
        version=None if job.branch else job.tag or job.version,
        block_size=job.block_size,
        session=lance.Session(),
    )
    if job.branch:
        dataset = dataset.checkout_version((job.branch, job.version))
    if job.access == "scan":
        return dataset.to_table(columns=job.columns)
    if job.access == "query":
        return dataset.to_table(**{"columns": job.columns, **job.query})
    if job.access == "sampler":
        from lance.sampler import ShardedFragmentSampler

        sampler = ShardedFragmentSampler(**{k: v for k, v in job.query.items() if k != "epoch"})
        sampler.set_epoch(job.query.get("epoch", 0))
        return [batch.to_pydict() for batch in sampler(dataset, columns=job.columns)]
    rows = range(dataset.count_rows())
    if job.access == "take":
        picked = random.Random(job.seed).sample(rows, min(job.rows, len(rows)))
        return dataset.take(picked, columns=job.columns) if picked else []
    blobs = [dataset.take_blobs(column, indices=list(rows)) for column in job.columns or []]
    return [blob.readall() for column in blobs for blob in column if blob is not None]


def _mark(job_number: int) -> None:
    """Leave a seek on descriptor -1 in the log: job N starts, or (0) it has ended."""
    with suppress(OSError):
        os.lseek(-1, job_number, os.SEEK_SET)


def _child(directory: Path) -> None:
    import lance  # noqa: F401  (loaded before the first mark)

    outcomes = []
    for number, spec in enumerate(json.loads((directory / "jobs").read_text()), 1):
        job, saved = Job(**spec), dict(os.environ)
        os.environ.update(job.env)
        _mark(number)
        try:
            result = _read(job)
            _mark(0)
            values = result if isinstance(result, list) else result.to_pydict()
            outcomes.append({"digest": hashlib.sha256(repr(values).encode()).hexdigest()})
        except BaseException as error:  # a Rust panic is not an Exception
            _mark(0)
            if isinstance(error, KeyboardInterrupt):
                raise
            outcomes.append({"error": f"{type(error).__name__}: {error}"})
        for key in job.env.keys() - saved.keys():
            del os.environ[key]
        os.environ.update({key: saved[key] for key in job.env.keys() & saved.keys()})
    (directory / "outcomes").write_text(json.dumps(outcomes))


# --- The tracer ---


def _calls(log: Path) -> Iterator[tuple[str, str, str]]:
    """Yield name, arguments and result, rejoining calls that a thread switch split."""
    pending: dict[str, str] = {}
    with log.open() as lines:
        for line in lines:
            thread, text = line.rstrip().split(None, 1)
            if text.endswith("<unfinished ...>"):
                pending[thread] = text.removesuffix(" <unfinished ...>")
                continue
            if text.startswith("<... "):
                text = pending.pop(thread, "") + text.partition("resumed>")[2]
            if call := CALL.match(text):
                yield call[1], call[2], call[3]


def _collect(log: Path, traces: list[Trace]) -> None:
    prefixes = (os.path.realpath(p) for p in (sys.prefix, sys.base_prefix))
    runtime = tuple(f"{prefix}/{part}/" for prefix in prefixes for part in ("bin", "lib"))
    current: Trace | None = None
    position: dict[str, int] = {}
    for name, args, result in _calls(log):
        if name == "lseek" and args.startswith("-1, "):
            number = int(args.split(", ")[1])
            current = traces[number - 1] if number else None
            continue
        if name == "io_uring_enter":
            raise TraceError("the reader used io_uring, which hides its reads")
        descriptor = DESCRIPTOR.search(result if name == "openat" else args)
        if current is None or descriptor is None or result.startswith(("-", "?")):
            continue
        path = os.fsdecode(bytes.fromhex(descriptor[2].replace("\\x", "")))
        if not path.startswith("/") or path.startswith(runtime) or RUNTIME_FILE.search(path):
            continue
        if name in OPAQUE_READS:
            raise TraceError(f"the reader used {name} on {path}")
        if name in ("openat", "lseek"):
            position[descriptor[1]] = int(result) if name == "lseek" else 0
            continue
        if name == "pread64":
            start = int(args.rpartition(", ")[2])
        else:
            start = position.get(descriptor[1], 0)
            position[descriptor[1]] = start + int(result)
        if int(result):
            current.reads.append((path, start, start + int(result)))


def trace_all(jobs: Sequence[Job], *, strace: bool = True, timeout: float = 600) -> list[Trace]:
    """Run the jobs in one new process. With `strace=False`, get digests only."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "jobs").write_text(json.dumps([asdict(job) for job in jobs]))
        command = [sys.executable, "-P", __file__, name]
        if strace:
            options = ["-f", "--seccomp-bpf", "-qq", "-y", "-xx", "-s0", "-o", f"{name}/log"]
            command = ["strace", *options, "-e", "trace=" + ",".join(SYSCALLS), *command]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
        if done.returncode:
            raise TraceError(f"exit status {done.returncode}: {done.stderr[-2000:]}")
        traces = [Trace(**item) for item in json.loads((directory / "outcomes").read_text())]
        if strace:
            _collect(directory / "log", traces)
    return traces


@contextmanager
def zeroed_except(directory: Path, keep: Ranges) -> Iterator[None]:
    """Zero all other bytes under `directory` for a while. For disposable tables only."""
    originals = {p: p.read_bytes() for p in directory.resolve().rglob("*") if p.is_file()}
    try:
        for path, data in originals.items():
            with path.open("r+b") as file:
                for start, end in missed({str(path): [(0, len(data))]}, keep).get(str(path), []):
                    file.seek(start)
                    file.write(bytes(end - start))
        yield
    finally:
        for path, data in originals.items():
            path.write_bytes(data)


if __name__ == "__main__":  # trace_all() starts this
    _child(Path(sys.argv[1]))
