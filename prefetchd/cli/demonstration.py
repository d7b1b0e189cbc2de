"""The whole job on a sample table: `exec` on a slowed bucket, and with FUSE the daemon too."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import api
from ..errors import PrefetchError
from ..job.mount import has_fuse
from ..mount import mountpoint
from ..settings.units import format_size, parse_duration, parse_rate
from ..system import attributes
from . import demo_bucket

_COLUMNS = ["id", "label", "embedding"]
_FRAGMENTS, _ROWS, _DIMENSIONS, _IMAGE_BYTES = 4, 4096, 512, 16_000
_LATENCY, _RATE = "30ms", "20MB/s"
_JOB = f"""
import os, random, lance
table = lance.dataset(os.environ["PREFETCHD_PATH"], version=int(os.environ["PREFETCHD_VERSION"]))
rows = random.sample(range(table.count_rows()), table.count_rows())
for at in range(0, len(rows), 256):
    table.take(rows[at : at + 256], {_COLUMNS})
print(f"one shuffled epoch of {{len(rows)}} rows, on version {{table.version}}")
"""


def _say(text: str = "") -> None:
    print(text, flush=True)


def _append_fragment(table: Path, number: int) -> int:
    import lance
    import pyarrow as pa

    def random(kind: Any, count: int, width: int) -> Any:
        return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(os.urandom(count * width))])

    ids = range(number * _ROWS, (number + 1) * _ROWS)
    values = random(pa.int32(), _ROWS * _DIMENSIONS, 4).cast(pa.float32(), safe=False)
    rows = {
        "id": ids,
        "label": [f"class {id_ % 1000}" for id_ in ids],
        "embedding": pa.FixedSizeListArray.from_arrays(values, _DIMENSIONS),
        "image": random(pa.binary(_IMAGE_BYTES), _ROWS, _IMAGE_BYTES).cast(pa.binary()),
    }
    mode = "append" if number else "create"
    return int(lance.write_dataset(pa.table(rows), table, mode=mode).version)


@contextlib.contextmanager
def _service(
    words: list[str],
    log: Path,
    ready: Callable[[], object],
    env: dict[str, str] | None = None,
    grace: float = 0,
) -> Iterator[subprocess.Popen[bytes]]:
    """On leaving, it has `grace` seconds to end by itself."""
    command = [sys.executable, "-m", "prefetchd", *words]
    with contextlib.ExitStack() as stack:
        with _uninterrupted(), log.open("wb") as out:
            # In a session of its own, so that Ctrl-C reaches us alone and we stop things in order.
            process = subprocess.Popen(
                command, stdout=out, stderr=out, env=env, start_new_session=True
            )
            stack.callback(_stop, process, grace)
        while not ready():
            if process.poll() is not None:
                raise PrefetchError(f"`prefetchd {words[0]}` failed: {log.read_text().strip()}")
            time.sleep(0.02)
        yield process


def _stop(process: subprocess.Popen[bytes], grace: float) -> None:
    with _uninterrupted():
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back a Ctrl-C that would orphan a new process, or cut the cleaning up short."""
    numbers, caught = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP), []
    handlers = [signal.signal(number, lambda *_: caught.append(True)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
    if caught:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _mounted(work: Path, name: str) -> Iterator[Path]:
    """The origin, through a new mount with an empty cache."""
    point = work / name
    words = ["mount", str(work / "origin"), str(point), "--cache-dir", str(work / f"{name}-cache")]
    words += ["--slow-origin", _LATENCY, _RATE]
    try:
        with _service(words, work / f"{name}.log", lambda: mountpoint.mounted_at(str(point))):
            yield point
    finally:
        if mountpoint.mounted_at(str(point)):
            mountpoint.detach(str(point))


def _fetched(point: Path) -> int:
    return int(attributes.stats(str(point))["origin_bytes"])


def _scan(point: Path) -> tuple[float, int, Any]:
    """Seconds, bytes fetched from the origin, and the rows."""
    import lance

    before, started = _fetched(point), time.perf_counter()
    rows = lance.dataset(point / "sample.lance").to_table(columns=_COLUMNS)
    return time.perf_counter() - started, _fetched(point) - before, rows


def _train(work: Path) -> None:
    """One command, as a researcher would run it, and then the same again."""
    words = ["exec", f"s3://{demo_bucket.NAME}/sample.lance", "-c", ",".join(_COLUMNS)]
    command = [*words, "--cache-dir", str(work / "job-cache"), "--", sys.executable, "-c", _JOB]
    slowness, log = (parse_duration(_LATENCY), parse_rate(_RATE)), work / "job-output.log"
    with demo_bucket.serving(work / "origin", *slowness) as env:
        for _ in range(2):
            _say(f"\n$ prefetchd {' '.join(words)} -- python train.py")
            # An `exec` that is ended as it starts leaves its directory for the next one to remove.
            with _service(command, log, lambda: True, env, grace=10) as job:
                if job.wait():
                    raise PrefetchError(f"`prefetchd exec` failed: {log.read_text().strip()}")
            _say(log.read_text().strip())
    _say()


def _show(work: Path) -> None:
    table = work / "origin" / "sample.lance"
    _say(f"Writing a sample table with the columns {', '.join(_COLUMNS)} and a fat image.")
    for number in range(_FRAGMENTS - 1):
        _append_fragment(table, number)
    _say(f"Its origin is slowed on purpose, to {_LATENCY} a request and {_RATE} in all.")
    _train(work)
    if has_fuse():
        _follow(work, table)
    else:
        _say("The daemon works through a mount, and there is no FUSE here, so the demo ends.")


def _follow(work: Path, table: Path) -> None:
    socket = work / "control.sock"
    with _mounted(work, "warm") as point:
        config = work / "prefetchd.toml"
        config.write_text(
            f"[daemon]\nsocket = {json.dumps(str(socket))}\nstate_dir = {json.dumps(str(work))}\n"
            f"[tables.sample]\npath = {json.dumps(str(point / table.name))}\n"
            f"columns = {json.dumps(_COLUMNS)}\n"
        )
        _say("Starting the daemon on a caching mount of it, for all but the image.")
        with _service(["run", "--config", str(config)], work / "daemon.log", socket.exists):
            version = api.wait("sample", socket=socket, timeout=60)
            first = _fetched(point)
            _say(f"  version {version} is warm: fetched {format_size(first)}")
            _say("Committing one more fragment.")
            version = _append_fragment(table, _FRAGMENTS - 1)
            api.wait("sample", version=version, socket=socket, timeout=60)
            warmed = _fetched(point)
            _say(f"  version {version} is warm: fetched {format_size(warmed - first)} more")
            warm_seconds, warm_bytes, warm_rows = _scan(point)
    _say("Scanning those columns, there and through a mount that nothing has warmed.\n")
    with _mounted(work, "cold") as point:
        cold_seconds, cold_bytes, cold_rows = _scan(point)
    if not warm_rows.equals(cold_rows):
        raise PrefetchError("the two scans returned different rows; this is a bug in prefetchd")
    size = sum(file.stat().st_size for file in table.rglob("*") if file.is_file())
    _say(f"cold scan  {cold_seconds:5.2f} s  fetched {format_size(cold_bytes)}")
    _say(f"warm scan  {warm_seconds:5.2f} s  fetched {format_size(warm_bytes)}")
    share = f"{format_size(warmed)} of the table's {format_size(size)} ({warmed / size:.0%})"
    _say(f"\nWarming fetched {share}; the scan ran {cold_seconds / warm_seconds:.0f}x as fast.")


def run_demo() -> None:
    work = Path(tempfile.mkdtemp(prefix="prefetchd-demo-")).resolve()
    try:
        _show(work)
    except OSError as error:
        raise PrefetchError(f"the demo failed: {error}; it needs 400 MB in {work.parent}") from None
    finally:
        with _uninterrupted():
            shutil.rmtree(work, ignore_errors=True)
