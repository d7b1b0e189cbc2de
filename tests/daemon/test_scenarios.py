"""Failures that users of other cache warmers reported, each on a real mount."""

import os
import signal
import subprocess
import time

import lance
import pytest

from ..support import mounts
from ..support.commands import daemon, finish, run, run_json, start
from ..support.processes import PREFETCHD, alive, until
from ..support.sites import MIB, write
from ..support.spy import spied, spy_mount


def test_verify_reports_lost_blocks_and_refetches_only_those(site):
    write(site.origin / "t.lance", fragments=10, count=500)
    table = site.attach().path / "t.lance"
    run("warm", table)
    for path in table.glob("data/*"):
        path.read_bytes()  # now the page cache hides any loss from a buffered reader
    before, lost = site.fetched(), site.evict(every=10)
    result = run_json("verify", table)
    assert result["verified"] and result["missing_bytes"] == pytest.approx(lost, rel=0.01)
    assert 0.95 * lost < site.fetched() - before < 1.2 * lost + MIB
    assert run_json("verify", table)["missing_bytes"] == 0
    site.assert_warm("t.lance", None)


def test_warmed_columns_are_read_with_the_store_cut_off(juicefs):
    write(juicefs.origin / "t.lance", fragments=2, count=2000)
    run("warm", juicefs.attach().path / "t.lance", "-c", "id,score")
    juicefs.proxy.set(mode="reset")
    mounts.drop_page_cache(juicefs.path / "t.lance")
    ours, theirs = (lance.dataset(root / "t.lance") for root in (juicefs.path, juicefs.origin))
    assert ours.to_table(["id", "score"]) == theirs.to_table(["id", "score"])
    assert ours.take([3999, 5], ["score"]) == theirs.take([3999, 5], ["score"])


def test_a_plan_larger_than_the_cache_is_over_budget_and_left_alone(site):
    write(site.origin / "t.lance", fragments=2, count=4000)
    site.attach(
        "--vfs-cache-max-size" if site.kind == "rclone" else "--cache-size",
        "32M" + "iB" * (site.kind == "builtin"),
    )
    settings = {"mounts.m": {"path": site.path, "refresh": "200ms"}}
    with daemon(settings | site.policy(columns=["fat"])) as d:
        assert "more than the budget" in d.run("wait", "t", code=4).stderr
        status = d.status()
        assert status["state"] == "over_budget"
        assert status["shortfall_bytes"] == status["cache_bytes"] - int(0.9 * 32 * MIB)
        before = site.fetched()
        d.run("wait", "t", code=4)
        d.run("wait", "t", "--best-effort")
        assert site.fetched() - before < 100_000 and before < 12 * MIB
        d.process.terminate()
        assert d.process.wait(10) == 0
    until(lambda: subprocess.run(["fusermount3", "-u", site.path]).returncode == 0, limit=10)


def test_the_mount_never_sees_more_reads_or_open_files_than_the_limit(home):
    write(home / "t0.lance", fragments=40, count=15)
    for number in range(1, 20):
        subprocess.run(["cp", "-al", home / "t0.lance", home / f"t{number}.lance"], check=True)
    with spy_mount(home, latency=0.004) as spy:
        settings = {"mounts.m": {"path": spy.path, "concurrency": 5}}
        with daemon(settings | {"tables.t": {"path": spy.path / "*.lance"}}) as d:
            assert len(d.run("wait", "t").stdout.splitlines()) == 20
            assert len(os.listdir(f"/proc/{d.workers()[0]}/fd")) < 30
        seen = spied(spy)
    assert seen["most_reads"] == 5
    assert seen["most_open"] <= 10 and seen["open"] == 0  # closing is asynchronous


def test_many_ranks_that_each_warm_share_one_limit(home):
    write(home / "t.lance", fragments=40, count=30)
    with spy_mount(home, latency=0.01) as spy:
        ranks = [start("warm", spy.path / "t.lance", "--concurrency", 3) for _ in range(6)]
        assert all("not verified" in finish(rank).stderr for rank in ranks)
        assert spied(spy)["most_reads"] == 3
        run("warm", spy.path / "t.lance", "--require-verified", code=1)


def test_ten_thousand_files_are_warmed_with_few_descriptors(home):
    write(home / "t.lance", fragments=10_000, count=1, fat_bytes=10)
    with mounts.builtin_mount(home) as mount:
        words = ["warm", mount.path / "t.lance", "--require-verified"]
        finish(start("--nofile=64", PREFETCHD, *words, command="prlimit"), limit=270)


def test_a_mount_killed_and_mounted_again_mid_warm_is_warmed_again(site):
    write(site.origin / "t.lance", fragments=6, count=500)
    site.proxy.set(total_bps=4e6)
    with daemon(site.policy(columns=["id", "fat"])) as d:
        with site.mounted(at=site.path) as mount:
            until(lambda: d.status()["done_bytes"] > MIB, "the warm to start")
            mount.send_signal(signal.SIGKILL)
            assert d.reaches(state="waiting")["warm_version"] is None
        site.proxy.set(total_bps=0)
        site.attach()
        assert d.wait() == 1
        site.assert_warm("t.lance", ["id", "fat"])


def test_wait_never_answers_from_before_a_remount(site):
    write(site.origin / "t.lance")
    with daemon({"daemon": {"poll": "1h"}, **site.policy()}) as d:
        with site.mounted(at=site.path):
            assert d.wait() == 1
        site.attach()  # with an empty cache, and most likely the same device number and id
        assert d.wait() == 1
        site.assert_warm("t.lance")


def test_a_commit_is_warmed_after_a_jitter_that_a_waiting_job_cuts_short(rclone):
    write(rclone.origin / "t.lance")
    with daemon({"daemon": {"jitter": "1000d"}, **rclone.attach().policy()}) as d:
        d.reaches(state="warming", target_version=1)
        assert rclone.proxy.settle().gets == 0
        assert d.wait() == 1
        waiting = d.start("wait", "t", "--version", 2)
        d.run("wait", "t", "--version", 2, "--timeout", "1s", code=3)
        write(rclone.origin / "t.lance")
        assert finish(waiting).stdout == "2\n"


def test_the_rate_is_a_cap(site):
    """At this rate the table needs hours, so what the store sent is bounded on any machine."""
    write(site.origin / "t.lance", fragments=2, count=4000)
    run("warm", site.attach().path / "t.lance", "--rate", "10kB/s", "--timeout", "2s", code=3)
    assert site.fetched() < 2 * 10_000 + 30_000  # and listings, which the rate does not count


def test_a_damaged_file_is_logged_once_and_the_table_recovers(builtin):
    write(builtin.origin / "t.lance")
    (victim,) = (builtin.origin / "t.lance").glob("data/*")
    good = victim.read_bytes()
    victim.write_bytes(good[:100])
    with daemon(builtin.attach().policy()) as d:
        assert d.reaches(state="failed")["error"]["kind"] == "corrupt"
        victim.write_bytes(good)
        d.reaches(state="warm")
        assert d.log.read_text().count("state=failed") == 1


@pytest.mark.parametrize("kind", ["juicefs", "rclone"])
def test_the_store_sends_no_more_than_the_budget_is_charged(kind, request):
    site = request.getfixturevalue(kind)
    write(site.origin / "t.lance", fragments=2, count=8000)
    site.proxy.set(total_bps=40e6)  # or on busy cores a download ends with its socket's buffer full
    result = run_json("warm", site.attach().path / "t.lance", "-c", "id,score")
    held = sum(path.stat().st_blocks * 512 for path in site.cached_blocks())
    # JuiceFS reads ahead from a file's first byte, into one more block.
    assert 0.4 * result["cache_bytes"] < held < result["cache_bytes"] + 2 * 4.1 * MIB
    # It keeps that block only if the download beats our close.
    assert site.fetched() < (held + 2 * 4.1 * MIB if kind == "juicefs" else 1.5 * held)
    assert result["planned_bytes"] < site.fetched() < result["cache_bytes"] + 2 * 4.1 * MIB


@pytest.mark.parametrize("fault", ["store", "mount"])
def test_a_hung_mount_delays_nothing_else(rclone, home, fault):
    write(rclone.origin / "t.lance")
    write(home / "other.lance")
    sections = {"mounts.m": {"path": rclone.attach().path, "stall_after": "1s"}}
    with daemon(sections | rclone.policy() | {"tables.other": {"path": home / "other.lance"}}) as d:
        assert d.wait() == 1
        workers = d.workers()
        rclone.proxy.set(mode="hang-gets")
        write(rclone.origin / "t.lance")
        if fault == "mount":
            rclone.mount.send_signal(signal.SIGSTOP)
        status = d.reaches(state="stalled")
        assert (status["warm_version"], status["error"]["kind"]) == (1, "stalled")
        assert "stalled" in d.run("wait", "t", "--timeout", "2s", code=3).stderr
        run("warm", rclone.path / "t.lance", "--timeout", "1s", code=3)
        run("plan", rclone.path / "t.lance", "--stall-after", "1s", code=5)
        write(home / "other.lance")
        assert d.wait("other") == 2
        assert d.workers() == workers

        rclone.proxy.set(mode="up")
        rclone.mount.send_signal(signal.SIGCONT)
        d.reaches(state="warm", warm_version=2)

        rclone.mount.send_signal(signal.SIGSTOP)
        d.reaches(state="stalled")
        d.process.terminate()
        assert d.process.wait(10) == 0
        rclone.mount.send_signal(signal.SIGCONT)
        until(lambda: not any(map(alive, workers)), "the workers to end")


def test_polling_alone_finds_a_commit_made_straight_to_the_store(site):
    write(site.origin / "t.lance")
    with daemon(site.attach().policy()) as d:
        d.reaches(state="warm", warm_version=1)
        write(site.origin / "t.lance")
        d.reaches(state="warm", warm_version=2)


def test_cached_listings_are_reported_and_never_pass_for_the_next_version(rclone):
    write(rclone.origin / "t.lance")
    rclone.attach("--dir-cache-time", "5m")
    assert "--dir-cache-time" in run("doctor", rclone.path).stdout
    assert run_json("doctor", rclone.path)["commit_delay_seconds"] == 300
    with daemon(rclone.policy()) as d:
        assert d.wait() == 1
        write(rclone.origin / "t.lance")
        assert d.run("wait", "t", "--version", 2, "--timeout", "1s", code=3).stdout == ""
        waiting = d.start("wait", "t", "--version", 2)
        rclone.mount.send_signal(signal.SIGHUP)  # rclone then forgets its listings
        assert finish(waiting).stdout == "2\n"


def test_polling_does_not_hide_the_next_manifest_from_the_trainer(home):
    write(home / "t.lance")
    with spy_mount(home, remember_missing=3600) as spy:
        with daemon({"tables.t": {"path": spy.path / "t.lance"}}) as d:
            d.run("wait", "t", "--version", 2, "--timeout", "1s", code=3)
            write(home / "t.lance")
            d.reaches(state="warm", warm_version=2)
        assert spied(spy)["missing"] == []


def test_a_manifest_that_shows_before_its_data_is_retried(rclone):
    write(rclone.origin / "t.lance")
    (data,) = (rclone.origin / "t.lance").glob("data/*")
    data.rename(late := rclone.origin / "late")
    with daemon(rclone.attach("--dir-cache-time", "4s").policy()) as d:
        waiting, warming = d.start("wait", "t"), start("warm", rclone.path / "t.lance")
        until(lambda: (d.status()["error"] or {}).get("kind") == "file_missing")
        late.rename(data)
        assert finish(waiting).stdout == "1\n"
        finish(warming)
    assert rclone.proxy.counters().writes == 0


def test_a_daemon_that_starts_before_its_mount_waits_for_it(site):
    write(site.origin / "t.lance")
    sections = {"mounts.m": {"path": site.path}, "tables.all": {"path": site.path / "*.lance"}}
    with daemon(sections | site.policy()) as d:
        until(lambda: all(table["error"] for table in d.tables()))
        assert [table["state"] for table in d.tables()] == ["waiting", "waiting"]
        waiting = d.start("wait", "t")
        site.attach()
        assert finish(waiting).stdout == "1\n"
        d.reaches("all", state="warm")
        mounts.unmount(site.path)
        d.reaches(state="waiting", warm_version=None)


def test_a_long_warm_shows_its_progress(juicefs):
    write(juicefs.origin / "t.lance", fragments=4, count=2000)
    juicefs.attach()
    with daemon(
        {"mounts.m": {"path": juicefs.path, "rate": "6MB/s"}, **juicefs.policy(columns=["fat"])}
    ) as d:
        status = until(lambda: (s := d.status())["seconds_left"] and s["planned_bytes"] > 8e7 and s)
        assert 0 < status["done_bytes"] < status["planned_bytes"] and status["bytes_per_second"]
        plain = d.start("wait", "t")
        assert any(" of 76.4 MiB, " in line and " left" in line for line in plain.stderr)
        ours, terminal = os.openpty()
        bar = d.start("wait", "t", stderr=terminal, env={"TERM": "xterm", "COLUMNS": "120"})
        until(
            lambda: "━" in (text := os.read(ours, 9999).decode(errors="ignore")) and "left" in text
        )
        for process in (plain, bar):
            process.kill()
            process.wait()
        os.close(ours), os.close(terminal)


def test_an_idle_poll_opens_no_manifest(juicefs):
    write(juicefs.origin / "t.lance")
    with daemon(juicefs.attach().policy()) as d:
        d.wait()
        time.sleep(1)  # a directory that has just changed is looked at once more
        operations = []
        with open(juicefs.path / ".accesslog") as log:
            log.readline()  # our own opening of it
            while sum(" getattr " in line for line in operations) < 15:
                operations.append(log.readline())
    config = (juicefs.path / ".config").stat().st_ino  # which tells whether the server is the same
    opens = [line for line in operations if " open " in line or " opendir " in line]
    assert not [line for line in opens if f" open ({config}," not in line]
