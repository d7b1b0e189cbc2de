"""`exec` and `use` with no daemon: on a bucket's URL, and on a path."""

import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import lance
import pytest

import prefetchd

from ..support import mounts
from ..support.commands import finish, run, start
from ..support.processes import NOBODY, PREFETCHD, alive, family, until
from ..support.sites import MIB, write

JOB = """
import os, sys, lance
table = lance.dataset(os.environ["PREFETCHD_PATH"], version=int(os.environ["PREFETCHD_VERSION"]))
rows = table.take(range(0, table.count_rows(), 3), sys.argv[1:])
print(table.version, sum(rows["id"].to_pylist()))
"""
# Says where the table is, and then scans all of it for each line of input.
READER = """
import os, sys, lance
print(path := os.environ["PREFETCHD_PATH"], flush=True)
for _ in sys.stdin:
    print(lance.dataset(path, int(os.environ["PREFETCHD_VERSION"])).to_table().nbytes, flush=True)
"""
# With /dev/fuse open to all, as Debian has it and a container may not, for these processes alone.
AS_A_PLAIN_USER = """mkdir -p $0/dev; mount -t tmpfs none $0/dev; mknod -m 666 $0/dev/fuse c 10 229
mount --bind $0/dev/fuse /dev/fuse; exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"
"""


def mounts_under(directory):
    return [
        line
        for line in Path("/proc/self/mountinfo").read_text().splitlines()
        if str(directory) in line
    ]


def reader(*words, **options):
    job = start(
        "exec", *words, "--", sys.executable, "-c", READER, stdin=subprocess.PIPE, **options
    )
    job.table = Path(job.stdout.readline().strip())
    return job


def reads(job):
    print(file=job.stdin, flush=True)
    return int(job.stdout.readline())


def test_a_url_needs_nothing_else_and_a_second_run_fetches_nothing(lake, as_nobody):
    lake.write(fragments=3, count=1000)
    (cache := lake.home / "cache").mkdir()
    os.chown(cache, NOBODY["user"], -1)
    python = as_nobody["command"].with_name("python")
    places = {"XDG_CACHE_HOME": str(cache), "XDG_RUNTIME_DIR": str(cache)}
    options = {"env": lake.env | places, "command": "unshare"}
    plainly = ["--mount", "sh", "-ec", AS_A_PLAIN_USER, lake.home, as_nobody["command"]]

    def train(selected, *read):
        before, words = lake.traffic(), ["exec", lake.url, "-c", selected, "--wait"]
        done = run(*plainly, *words, "--", python, "-c", JOB, *read, **options)
        assert done.stdout == f"1 {sum(range(0, 3000, 3))}\n"
        assert os.listdir(cache) == ["prefetchd"] and os.listdir(cache / "prefetchd/views") == []
        (line,) = done.stderr.splitlines()
        return line, lake.traffic() - before

    line, used = train("id,score", "id", "score")
    assert used.bytes_down < 8 * MIB and "not selected" not in line and "whole mount" not in line
    assert float(re.search(r"([\d.]+) MiB came from", line)[1]) * MIB == pytest.approx(
        used.bytes_down, rel=0.1
    )
    line, used = train("id,score", "id", "score")
    assert used.gets == 0
    assert re.search(
        r" 0 B came from the store, and [\d.]+ MiB was cached already; the warm e", line
    )
    line, used = train("id,score", "id", "fat")
    assert line.endswith("read but not selected: fat; use -c id,score,fat")


def test_two_jobs_share_a_cache_and_each_outlives_what_ran_it(lake, way):
    lake.write(fragments=2)
    before = lake.traffic()
    first, second = reader(lake.url, env=lake.env), reader(lake.url, env=lake.env)
    assert first.table != second.table and reads(first) == (size := reads(second)) > 2_000_000
    assert (lake.traffic() - before).bytes_down < 1.1 * size
    started = family(first.pid) + family(second.pid)
    assert "whole mount" not in finish(first).stderr and not first.table.exists()
    second.kill()
    second.wait()
    assert reads(second) == size
    second.stdin.close()
    assert "came from the store" in second.stderr.read()
    until(lambda: not mounts_under(lake.home) and not any(map(alive, started)))
    assert os.listdir(lake.home / "cache/views") == []


def test_its_own_errors_come_before_the_command(lake):
    lake.write()
    marker, env = (
        lake.home / "ran",
        lake.env | dict.fromkeys(["XDG_CACHE_HOME", "XDG_RUNTIME_DIR"], str(lake.home)),
    )
    cases = [
        (2, [lake.url, "-c", "typo"], 'no column "typo"'),
        (6, [lake.url + "x"], lake.url + "x"),
        (5, ["s3://absent/t"], "NoSuchBucket"),
        (6, [lake.url, "--version", 9], "no version 9"),
        (2, [lake.home, "--cache-size", "1GiB"], "--cache-dir"),
        (6, ["clips"], "no daemon answers"),
    ]
    for code, words, message in cases:
        assert message in run("exec", *words, "--", "touch", marker, env=env, code=code).stderr
    assert not marker.exists() and mounts_under(lake.home) == []
    assert "after --" in run("exec", lake.url, "true", env=env, code=2).stderr
    run("exec", lake.url, "--", "no-such-command", env=env, code=127)
    assert run("latest", lake.url, env=env).stdout == "1\n"


def test_the_command_keeps_its_input_signals_and_exit_code(tmp_path):
    write(tmp_path).tags.create("prod", 1)
    write(tmp_path)
    assert [run("latest", tmp_path, *tag).stdout for tag in ([], ["--tag", "prod"])] == [
        "2\n",
        "1\n",
    ]
    echo = 'read line; echo "$line" $PREFETCHD_VERSION "$@"; yes | head -n 0; exit 7'
    job = start(
        "exec",
        tmp_path,
        "--tag=prod",
        "--columns=id",
        "--",
        "sh",
        "-c",
        echo,
        "sh",
        "--",
        "-c",
        stdin=subprocess.PIPE,
    )
    stdout, stderr = job.communicate("in\n", 60)
    assert (stdout, job.returncode, len(stderr.splitlines())) == ("in 1 -- -c\n", 7, 1)
    traps = 'trap "echo usr1" USR1; echo ready; while :; do sleep 0.1; done'
    job = start("exec", tmp_path, "--", "sh", "-c", traps)
    assert job.stdout.readline() == "ready\n"
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "usr1\n"
    job.terminate()
    finish(job, code=-signal.SIGTERM)


def test_ctrl_c_at_a_terminal_reaches_the_command_once(tmp_path):
    write(tmp_path)
    count = "import os, signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2])\n"
    count += (
        "print(os.isatty(0), flush=True); s.sigwait([2]); exit(9 if s.sigtimedwait([2], 1) else 3)"
    )
    terminal, theirs = pty.openpty()
    words = ["-c", PREFETCHD, "exec", tmp_path, "--", sys.executable, "-c", count]
    job = start(*words, command="setsid", stdin=theirs)
    assert job.stdout.readline() == "True\n"
    os.write(terminal, b"\x03")
    finish(job, code=3)
    os.close(terminal), os.close(theirs)


def test_a_path_is_warmed_beside_the_command_and_juicefs_is_counted(juicefs):
    write(juicefs.origin / "t.lance", fragments=2, count=1000)
    table = juicefs.attach().path / "t.lance"
    done = run("exec", table, "--wait", "--", sys.executable, "-c", JOB, "id", "fat")
    fetched = float(re.search(r"([\d.]+) MiB came from the store.*whole mount", done.stderr)[1])
    assert 19 < fetched < 1.05 * juicefs.fetched() / MIB
    assert re.search(r"^hits +[1-9]", run("doctor", table).stdout, re.M)
    juicefs.assert_warm("t.lance", None)


def test_use_gives_a_path_and_version_for_as_long_as_its_block(lake, monkeypatch):
    lake.write(fragments=8, count=300)
    monkeypatch.setenv("AWS_ENDPOINT", lake.proxy.url)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(lake.home))
    with (
        pytest.warns(RuntimeWarning, match="partial"),
        prefetchd.use(
            lake.url, ["id", "fat"], wait=True, cache_dir=lake.home / "c", cache_size="16MiB"
        ) as table,
    ):
        lake.write(mode="overwrite")
        assert lance.dataset(table.path, version=table.version).to_table(["fat"]).num_rows == 2400
    assert not os.path.exists(table.path) and mounts_under(lake.home) == []


def test_a_jobs_miss_overtakes_the_warm_and_its_rate(lake):
    lake.write(fragments=2, count=2000)
    table = lake.attach().path / "t.lance"
    warm = start("warm", table, "--rate", "1MB/s")
    until(lambda: mounts.stats(lake.path)["origin_bytes"] > MIB)
    assert lance.dataset(table).to_table(["fat"]).num_rows == 4000
    assert warm.poll() is None  # at its own rate it needs 40 s
    warm.kill()
    finish(warm, code=None)
