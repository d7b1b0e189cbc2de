"""A store that refuses, fails or hangs."""

import errno
import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ..support import mounts, s3
from ..support.commands import run
from ..support.lakes import ROOT
from ..support.processes import alive, free_port, until
from ..support.sites import MIB, NARROW, reading, start_reader

IMPATIENT = {"OBJECT_STORE_CLIENT_MAX_RETRIES": "1", "AWS_READ_TIMEOUT": "2s"}


def refusal(lake, url=ROOT, code=5, **changes):
    words = ("mount", url, lake.path, "--cache-dir", lake.home / "cache")
    stderr = run(*words, env=lake.env | IMPATIENT | changes, code=code).stderr
    assert mounts.mount_line(lake.path) is None and "hush" not in stderr and s3.SECRET not in stderr
    return stderr


def test_a_bucket_that_cannot_be_listed_is_refused_with_the_cause(lake):
    causes = {
        "SignatureDoesNotMatch": {"AWS_SECRET_ACCESS_KEY": "hush-hush"},
        "InvalidAccessKeyId": {"AWS_ACCESS_KEY_ID": "nobody"},
        "refused": {"AWS_ENDPOINT": f"http://me:hush@127.0.0.1:{free_port()}"},
        "AWS_ALLOW_HTTP": {"AWS_ALLOW_HTTP": "false"},
    }
    for cause, changes in causes.items():
        assert cause in (stderr := refusal(lake, **changes)) and ROOT in stderr
    assert "NoSuchBucket" in refusal(lake, "s3://absent/x")
    assert "NoSuchBucket" in run("plan", "s3://absent/x", env=lake.env, code=5).stderr
    for url in (
        "s3://me:hush@lake/x",
        "az://lake/x?sig=hush",
        "s3://",
        "s3://lake/../x",
        "ftp://hush",
    ):
        refusal(lake, url, code=2)
    lake.proxy.set(mode="hang")
    assert ROOT in refusal(lake)


def test_no_secret_shows_anywhere(lake):
    lake.env |= {"AWS_SECRET_ACCESS_KEY": f"{s3.SECRET}\r\n"}
    lake.write()
    lake.attach().proxy.set(mode="403")
    assert not os.path.exists(lake.path / "t.lance")
    lake.proxy.set(mode="up")
    run("warm", lake.path / "t.lance")
    texts = [
        run("doctor", lake.path).stdout,
        lake.mount.log.read_text(),
        mounts.mount_line(lake.path),
    ]
    assert "403" in texts[0] and "403" in texts[1]
    texts += [p.read_text("latin1") for p in lake.mount.cache_dir.rglob("*") if p.is_file()]
    assert not any(secret in text for text in texts for secret in (s3.SECRET, s3.KEY))


@pytest.mark.parametrize("mode", ["reset", "500", "503", "429"])
def test_faults_that_may_pass_are_retried_with_back_off(lake, mode):
    lake.client.put("train/f", data := os.urandom(1000))
    with (lake.attach().path / "f").open("rb") as file, ThreadPoolExecutor() as pool:
        before = lake.proxy.set(mode=mode)
        read = pool.submit(file.read)
        time.sleep(2)
        tries = (lake.proxy.set(mode="up") - before).gets
        assert read.result(30) == data and 2 < tries < 20


@pytest.mark.parametrize("mode", ["reset", "hang", "403"])
def test_a_warm_job_goes_on_while_the_store_is_down(lake, mode):
    lake.write(fragments=3, count=300)
    table = lake.attach().path / "t.lance"
    run("warm", table, "-c", ",".join(NARROW))
    mounts.drop_page_cache(table)
    lake.proxy.set(mode=mode)
    until(lambda: os.listdir(table) and mounts.stats(lake.path)["stale_answers"])
    time.sleep(1.1)  # so that nothing is vouched for any longer
    assert reading(start_reader(table)) == lake.expected()


_WAITS = {
    "stat": "os.stat('absent')",
    "listing": "os.listdir('d')",
    "direct read": "os.pread(os.open('f', os.O_DIRECT), 10, 0)",
    "inherited direct read": "os.pread(0, 10, 0)",
    "warm": "os.getxattr('f', 'user.prefetchd.fetch.0.1')",
    "last page": "os.pread(os.open('g', 0), 9000, 1 << 20)",
}


def test_a_waiting_reader_can_be_killed_and_a_live_one_waits_on(lake):
    for key in ("f", "g", "d/x", "e/live"):
        lake.client.put(f"train/{key}", bytes(2 * MIB))
    root = lake.attach().path
    assert (root / "d").is_dir() and (root / "e").is_dir() and (root / "f").exists()
    os.getxattr(root / "g", "user.prefetchd.fetch.0.1")
    lake.proxy.set(mode="hang")
    live = subprocess.Popen(["cat", "e/live"], cwd=root, stdout=subprocess.PIPE)
    with open(os.open(root / "f", os.O_DIRECT)) as inherited:
        for name, code in _WAITS.items():
            argv = [sys.executable, "-I", "-c", f"import os; print(flush=True); {code}"]
            with subprocess.Popen(
                argv, cwd=root, stdin=inherited, stdout=subprocess.PIPE
            ) as reader:
                reader.stdout.readline()
                time.sleep(1.2)
                assert reader.poll() is None, name
                reader.kill()
                try:
                    until(lambda pid=reader.pid: not alive(pid), f"the {name} to end", limit=15)
                except AssertionError:
                    lake.proxy.set(mode="up")
                    raise
    assert live.poll() is None
    lake.proxy.set(mode="up")
    assert live.communicate(timeout=60)[0] == bytes(2 * MIB)


def test_a_fetch_that_finds_no_memory_does_not_end_the_mount(rig):
    data = rig.put("f", 64 * MIB)
    with rig.mounted("--block-size", "64MiB") as mount:
        pid = mount.process.pid
        assert (rig.point / "f").exists()
        size = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * 4096
        before = resource.prlimit(pid, resource.RLIMIT_AS, (size + 4 * MIB, -1))
        with pytest.raises(OSError) as failure:
            rig.read("f", 0, 10)
        assert failure.value.errno in (errno.EIO, errno.ENOMEM)
        resource.prlimit(pid, resource.RLIMIT_AS, before)
        assert rig.read("f", 0, 10) == data[:10]


def test_a_request_that_its_killed_caller_takes_back_does_not_freeze_the_mount(rig):
    def is_frozen():
        return "fuse_dev" in Path(f"/proc/{mount.process.pid}/wchan").read_text()

    with rig.mounted() as mount:
        for _ in range(200):  # about one in ten is caught in between
            with subprocess.Popen(
                ["stat", "-f", *["."] * 2000], cwd=rig.point, stdout=subprocess.DEVNULL
            ) as asker:
                time.sleep(0.01)
                asker.kill()
            time.sleep(0.005)
            if is_frozen():
                break
        until(lambda: not is_frozen(), "the mount to go on", limit=15)
