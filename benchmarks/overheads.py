"""What the daemon costs when idle, how soon it reacts, and what a trainer feels of it."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import prefetchd
from tests.support import mounts
from tests.support.commands import daemon, finish, start
from tests.support.processes import PREFETCHD, until
from tests.support.sites import site, write

from .report import MIB, cpu_seconds, interleaved, table, timed
from .warming import NAME, prepared

_IDLE_SECONDS = 20


def _resident(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def idle(runs: int) -> None:
    rows = []
    with mounts.scratch() as home, site("juicefs") as place:
        write(home / "0.lance", count=10)
        for number in range(100):
            shutil.copytree(home / "0.lance", place.origin / f"{number}.lance")
            shutil.copytree(home / "0.lance", home / f"{number + 100}.lance")
        shutil.rmtree(home / "0.lance")
        for label, root in (("local disk", home), ("JuiceFS", place.attach().path)):
            with daemon({"daemon": {"poll": "1s"}, "tables.t": {"path": root / "*.lance"}}) as d:
                d.run("wait", "t")
                pids, shares = [d.process.pid, *d.workers()], []
                time.sleep(6)
                for _ in range(runs):
                    before = sum(map(cpu_seconds, pids))
                    time.sleep(_IDLE_SECONDS)
                    shares.append((sum(map(cpu_seconds, pids)) - before) / _IDLE_SECONDS)
                rows.append(
                    [label, 100 * statistics.median(shares), sum(map(_resident, pids)) // MIB]
                )
    table("100 idle tables", ["On", "% of a core", "Daemon and worker, MiB"], rows)


def latency(runs: int) -> None:
    with site("juicefs") as place:
        write(place.origin / NAME)
        with daemon({"daemon": {"poll": "1s"}, **place.attach().policy()}) as d:
            d.wait()
            delays = []
            for number in range(10 * runs):
                time.sleep(1 + random.Random(number).random())
                gets = place.proxy.counters().gets
                write(place.origin / NAME)
                delays.append(timed(lambda g=gets: until(lambda: place.proxy.counters().gets > g)))
            row = [statistics.median(delays), max(delays)]
            table("From a commit to its first read, poll 1 s", ["Median, s", "Worst, s"], [row])

            def milliseconds(*argv: object) -> float:
                return 1000 * timed(lambda: subprocess.run(argv, stdout=subprocess.DEVNULL))

            bare, status = interleaved(
                10 * runs,
                bare=lambda: milliseconds(sys.executable, "-c", "pass"),
                status=lambda: milliseconds(PREFETCHD, "status", "--socket", d.socket),
            ).values()
            table(
                "Start-up",
                ["Bare Python, ms", "status, ms", "Ratio"],
                [[bare, status, status / bare]],
            )


def _hit_p99(path: Path, busy: "subprocess.Popen[str] | None") -> float:
    """Milliseconds for a random 4 KiB hit, a thousand times a second at most."""
    fd, rng, seconds = os.open(path, os.O_RDONLY | os.O_DIRECT), random.Random(0), []
    stop_at = time.monotonic() + 3
    while time.monotonic() < stop_at and (busy is None or busy.poll() is None):
        offset = rng.randrange(2048) * 4096
        seconds.append(timed(lambda offset=offset: os.pread(fd, 4096, offset)))
        time.sleep(0.001)
    os.close(fd)
    return 1000 * statistics.quantiles(seconds, n=100)[-1]


def trainer(runs: int) -> None:
    rows = []
    for kind in ("juicefs", "rclone", "bucket"):
        with prepared(kind, fragments=10) as place:
            if kind == "bucket":
                place.client.put("train/hot", os.urandom(8 * MIB))
            else:
                (place.origin / "hot").write_bytes(os.urandom(8 * MIB))

            def measure(*warm: str, hog: bool = False) -> float:
                with place.mounted() as mount:
                    (hot := mount.path / "hot").read_bytes()
                    place.proxy.settle(0.3)
                    if not warm:
                        return _hit_p99(hot, None)
                    if hog:  # the same warm, through another mount: the same load on the cores
                        with place.mounted() as other:
                            return during(hot, other.path, warm)
                    return during(hot, mount.path, warm)

            def during(hot: Path, root: Path, warm: tuple[str, ...]) -> float:
                warming = start("warm", root / NAME, *warm)
                time.sleep(0.3)
                p99 = _hit_p99(hot, warming)
                warming.terminate()
                finish(warming, code=None)
                return p99

            quiet, busy, beside, gentle = interleaved(
                runs,
                quiet=measure,
                busy=lambda: measure("-c", "*"),
                beside=lambda: measure("-c", "*", hog=True),
                gentle=lambda: measure("-c", "*", "--rate", "20MB/s"),
            ).values()
            rows.append([kind, quiet, busy, busy / quiet, beside, gentle])
    heading = ["Mount", "Idle", "During a warm", "Ratio", "Warm of another mount", "At 20 MB/s"]
    table("p99 of a trainer's cache hits, ms", heading, rows)


def holds(runs: int) -> None:
    with mounts.scratch() as home:
        for _ in range(3000):
            write(home / "t", count=1, fat_bytes=1, mode="overwrite")

        def commit(held: int) -> float:
            limits = {"poll": "1s", "max_holds_per_user": 100}
            with daemon({"daemon": limits, "tables.t": {"path": home / "t"}}) as d:
                for number in range(held):
                    prefetchd.wait("t", version=2900 + number, hold=str(number), socket=d.socket)
                d.wait()
                pids = [d.process.pid, *d.workers()]
                time.sleep(2)
                before = sum(map(cpu_seconds, pids))
                for _ in range(5):
                    write(home / "t", count=1, fat_bytes=1, mode="overwrite")
                    time.sleep(2)
                return (sum(map(cpu_seconds, pids)) - before) * 1000 / 5

        none, many = interleaved(runs, none=lambda: commit(0), many=lambda: commit(60)).values()
        heading = ["No holds", "60 holds", "Ratio"]
        table("CPU ms for a commit, at 3,000 versions", heading, [[none, many, many / none]])
