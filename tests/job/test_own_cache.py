"""`warm`, `verify` and `doctor` on a URL, and a slow directory that is cached like a bucket."""

import os
import signal

import lance
import pytest

import prefetchd

from ..support import jobs, mounts
from ..support.commands import run, run_json
from ..support.comparing import Reading, digests
from ..support.sites import MIB, rows, write
from .test_views import assert_same, spoil_holes


@pytest.fixture
def env(lake):
    return lake.env | {"PREFETCHD_CACHE_DIR": str(lake.home / "cache")}


def test_a_job_fetches_nothing_after_a_warm_of_its_url(lake, env, monkeypatch):
    lake.write(fragments=3, count=1000)
    before = lake.traffic()
    status = run_json("warm", lake.url, "-c", "id,score", "--require-verified", env=env)
    assert (status["state"], status["warm_version"]) == ("warm", 1)
    assert (
        status["cache_bytes"] < (lake.traffic() - before).bytes_down < 1.05 * status["cache_bytes"]
    )
    assert status["cache_bytes"] < 7 * MIB and os.listdir(lake.home / "cache/views") == []
    monkeypatch.setenv("AWS_ENDPOINT", lake.proxy.url)
    assert prefetchd.warm(
        lake.url, ["label"], cache_dir=lake.home / "cache", concurrency=2
    ).verified
    before = lake.traffic()
    with jobs.job(lake.url, "-c", "id,label,score", "--wait", env=env):
        assert (lake.traffic() - before).gets == 0


def test_verify_finds_and_mends_a_block_that_has_rotted(lake, env):
    lake.write(count=500)
    run("warm", lake.url, env=env)
    assert "nothing was missing" in run("verify", lake.url, env=env).stdout
    file = max((lake.home / "cache").glob("objects/*/*"), key=lambda own: own.stat().st_size)
    before = file.stat()
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), b"rotten", MIB + 5)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run_json("verify", lake.url, env=env)["missing_bytes"] == MIB
    with jobs.job(lake.url, "--wait", env=env) as job:
        assert lance.dataset(job.path).to_table() == lake.table().to_table()


def test_a_warm_of_a_url_keeps_its_limits_and_its_exit_codes(lake, env):
    lake.write(fragments=8, count=500)
    for limit in (["--cache-size", "24MiB"], ["--budget", "24MiB"]):
        refused = run_json("warm", lake.url, *limit, env=env, code=4)
        assert refused["state"] == "over_budget" and refused["shortfall_bytes"] > 10 * MIB
        status = run_json("warm", lake.url, *limit, "--partial", env=env)
        assert status["state"] == "partial" and 15 * MIB < status["cache_bytes"] <= 24 * MIB
    before = lake.traffic()
    run("warm", lake.url, "--rate", "100kB/s", "--timeout", "3s", env=env, code=3)
    assert (lake.traffic() - before).bytes_down < MIB
    run("warm", lake.url, "--version", 7, env=env, code=6)
    run("warm", lake.url, "-c", "typo", env=env, code=2)
    lake.proxy.set(mode="hang-gets")
    run("warm", lake.url, "--stall-after", "1s", env=env, code=5)


def test_doctor_says_whether_a_job_gets_fuse_and_where_its_cache_is(lake, way):
    lake.write()
    report = run_json("doctor", lake.url, env=lake.env)
    assert (report["fuse"], report["cache_dir"]) == (way == "fuse", str(lake.home / "cache"))
    assert [own for own in report["findings"] if own["level"] == "problem"] == []
    wrong = lake.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    said = run("doctor", lake.url, "--cache-dir", lake.home / "other", env=wrong).stdout
    assert str(lake.home / "other") in said and "SignatureDoesNotMatch" in said


def test_a_slow_directory_is_cached_like_a_bucket(lake, way):
    table, words = lake.home / "slow/t.lance", ["--cache-dir", lake.home / "cache", "--wait"]
    branch = lance.write_dataset(
        rows(10, 3000), write(table, 3, count=1000).create_branch("exp"), mode="append"
    )
    own = {"columns": ["id", "label"]}
    everything, selected = (
        digests(Reading(str(table), branch.version, branch="exp", **m)) for m in ({}, own)
    )
    with jobs.job(table, "-c", "id,label", "--branch", "exp", *words, env=lake.env) as job:
        assert sum(file.stat().st_blocks * 512 for file in job.path.glob("data/*")) < 12 * MIB
        spoil_holes(job.path)
        assert_same(everything, digests(Reading(str(job.path))))
        table.rename(away := lake.home / "away")
        job.kill_helpers()
        assert_same(selected, digests(Reading(str(job.path), **own)))
    away.rename(table)
    with jobs.job(table, "-c", "id,label", "--branch", "exp", *words, env=lake.env) as job:
        assert " 0 B came from the store" in job.end()
    assert str(away) in run("exec", away, *words, "--", "true", env=lake.env, code=6).stderr


def test_a_file_that_is_replaced_in_a_slow_directory_is_fetched_again(home):
    def ids():
        with prefetchd.use(home / "t", cache_dir=home / "cache", wait=True) as table:
            return lance.dataset(table.path).to_table()["id"].to_pylist()

    write(home / "t", count=50, data_storage_version="2.0")
    assert ids() == list(range(50))
    (file,) = (home / "t/data").iterdir()
    before, old = file.stat(), (7).to_bytes(8, "little") + (8).to_bytes(8, "little")
    file.write_bytes(file.read_bytes().replace(old, old[8:] + old[:8], 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids()[6:10] == [6, 8, 7, 9]


def test_a_hung_slow_directory_gets_an_answer(home):
    write(home / "origin/t")
    with mounts.builtin_mount(home / "origin") as slow:
        slow.send_signal(signal.SIGSTOP)
        words = slow.path / "t", "--cache-dir", home / "cache"
        assert "hung" in run("warm", *words, "--stall-after", "1s", code=5).stderr
        run("exec", *words, "--timeout", "2s", "--", "true", code=3)
