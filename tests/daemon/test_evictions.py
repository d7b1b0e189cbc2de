"""A table that the cache has lost is never left standing as verified."""

import os
import re
import subprocess

import pytest

from ..support import mounts
from ..support.commands import daemon, run, with_metrics
from ..support.processes import program, until
from ..support.sites import MIB, write


def push_out(site, size):
    """Another reader's scan. Of one large file, rclone might evict just that file."""
    names, data = [f"other{number}" for number in range(size // (10 * MIB))], os.urandom(10 * MIB)
    for name in names:
        (site.origin / name).write_bytes(data)
    for name in names:
        until((site.path / name).exists)
        (site.path / name).read_bytes()


def verified_metric(d):
    return float(re.search(r"^prefetchd_verified\S* (\S+)", d.metrics(), re.M)[1])


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("site", ["juicefs", "rclone"], indirect=True)  # the built-in one keeps it
def test_a_held_table_that_a_scan_evicts_stops_being_verified(site, paused):
    write(site.origin / "t.lance", fragments=2, count=1000)
    options = {
        "juicefs": ["--cache-size", "60"],
        "rclone": ["--vfs-cache-max-size", "60M", "--vfs-cache-poll-interval", "1s"],
    }
    with daemon(with_metrics() | site.attach(*options[site.kind]).policy(columns="*")) as d:
        d.wait("t", "--hold", "job", "--require-verified")
        assert verified_metric(d) == 1
        if paused:
            d.run("pause")
        push_out(site, 130 * MIB)
        until(lambda: "has lost blocks" in d.log.read_text(), "the log to say why")
        if paused:
            assert d.reaches(verified=False)["warm_version"] is None and verified_metric(d) == 0
            d.run("resume")
        site.fetched()
        d.reaches(state="warm", verified=True)
        d.wait()
        site.assert_warm("t.lance", None)


def test_a_daemon_that_may_not_keep_blocks_notices_another_warm(home, as_nobody):
    for name in "tu":
        write(home / f"origin/{name}", count=800)
    with mounts.builtin_mount(home / "origin", "--allow-other", "--cache-size", "10MiB") as mount:
        with daemon({"tables.t": {"path": mount.path / "t"}}, **as_nobody) as d:
            d.wait("t", "--require-verified")
            d.run("pause")
            run("warm", mount.path / "u")
            d.reaches(verified=False, warm_version=None)


def test_a_plain_users_daemon_notices_too(juicefs, as_nobody):
    write(juicefs.origin / "t.lance", fragments=2, count=1000)
    with daemon(juicefs.attach("--cache-size", "60").policy(columns="*"), **as_nobody) as d:
        d.wait("t", "--require-verified")
        d.run("pause")
        push_out(juicefs, 130 * MIB)
        until(lambda: not d.status()["verified"], limit=10)
        gets = juicefs.proxy.settle().gets
        assert d.run("wait", "t", "--require-verified", "--timeout", "2s", code=None).returncode
        assert juicefs.proxy.counters().gets == gets
        d.run("resume")
        d.wait("t", "--require-verified")
        juicefs.assert_warm("t.lance", None)


def test_wait_refetches_many_small_files_that_were_evicted(juicefs, home):
    write(home / "t", fragments=400, count=1, fat_bytes=2000)
    subprocess.run(["cp", "-r", home / "t", juicefs.origin / "t.lance"], check=True)
    with daemon(juicefs.attach("--cache-size", "40").policy(columns="*")) as d:
        for _ in range(2):
            d.wait("t", "--require-verified")
        push_out(juicefs, 120 * MIB)
        juicefs.fetched()
        d.wait("t", "--require-verified")
        juicefs.assert_warm("t.lance", None)


def test_dropped_pages_are_noticed_and_read_again(tmp_path):
    def is_in_memory():
        resident = subprocess.check_output([program("fincore"), "-bno", "RES", data])
        return int(resident) >= data.stat().st_size

    write(tmp_path, count=500)
    (data,) = tmp_path.glob("data/*")
    subprocess.run(["sync", *tmp_path.rglob("*")], check=True)
    with daemon({"tables.t": {"path": tmp_path}}) as d:
        d.wait()
        mounts.drop_page_cache(tmp_path)
        d.wait("t", "--require-verified")
        assert is_in_memory()
        mounts.drop_page_cache(tmp_path)
        until(is_in_memory, "an idle daemon to notice")
