"""Takeovers, streams of commits, globs, refreshes, shares and bad neighbours."""

import datetime
import os
import shutil
import signal
import threading
import time

import lance
import pytest

from ..support import mounts, series
from ..support.commands import daemon, finish
from ..support.processes import until
from ..support.sites import MIB, table_bytes, write
from ..support.spy import spy_mount
from ..support.tracer import Job, trace_all

SLOW = {"rate": "8MB/s", "concurrency": 2}


def test_an_append_takes_over_and_keeps_the_work_done(builtin):
    write(origin := builtin.origin / "t.lance", fragments=4, count=1000)
    with daemon(
        {"mounts.m": {"path": builtin.path, **SLOW}, **builtin.attach().policy(columns="*")}
    ) as d:
        until(lambda: d.status()["done_bytes"] > 5 * MIB)
        write(origin)
        d.reaches(state="warm", warm_version=2)
    assert builtin.fetched() < 1.15 * table_bytes(origin)


def test_an_overwrite_and_a_cleanup_end_the_warm_of_the_old_version(builtin):
    write(origin := builtin.origin / "t.lance", fragments=2, count=20_000)
    with daemon(
        {"mounts.m": {"path": builtin.path, **SLOW}, **builtin.attach().policy(columns="*")}
    ) as d:
        waiting = d.start("wait", "t")
        until(lambda: d.status()["done_bytes"] > MIB)
        write(origin, mode="overwrite").cleanup_old_versions(datetime.timedelta(0))
        assert finish(waiting).stdout == "2\n"
    assert builtin.fetched() < 200e6


def test_a_stream_of_overwrites_does_not_starve_wait(home):
    """Each version takes longer to warm than the next takes to come."""
    write(home / "t.lance")
    stop = threading.Event()

    def commit():
        while not stop.wait(0.05):
            write(home / "t.lance", mode="overwrite")

    with (
        spy_mount(home, latency=0.1) as spy,
        daemon({"tables.t": {"path": spy.path / "t.lance"}}) as d,
    ):
        (writer := threading.Thread(target=commit)).start()
        try:
            for _ in range(2):
                latest = lance.dataset(home / "t.lance").version
                assert d.wait() >= latest
        finally:
            stop.set()
            writer.join()


def test_a_local_commit_is_noticed_before_the_next_poll(home):
    write(home / "t")
    with daemon({"daemon": {"poll": "1h"}, "tables.t": {"path": home / "t"}}) as d:
        d.wait()
        until(lambda: write(home / "t", count=1) and d.status()["warm_version"] > 1, "a hint")


def test_among_many_tables_the_one_that_commits_is_watched(home):
    write(home / "0.lance", count=1)
    for number in range(1, 30):
        shutil.copytree(home / "0.lance", home / f"{number}.lance", copy_function=shutil.copy)
    busy = home / "0.lance"  # the oldest, and so not watched at first
    with daemon({"daemon": {"poll": "1h"}, "tables.t": {"path": home / "*.lance"}}) as d:
        d.run("wait", "t")
        assert write(busy, count=1).version == d.wait(busy)
        until(lambda: write(busy, count=1) and d.status(busy)["warm_version"] > 2, "a hint")


def test_a_glob_picks_up_tables_and_one_bad_table_leaves_the_rest_alone(home):
    write(home / "a.lance")
    (home / "notes.lance").mkdir()
    with daemon({"tables.lake": {"path": home / "*.lance", "columns": ["id", "renamed"]}}) as d:
        assert d.wait("lake") == 1
        assert 'no column "renamed"' in d.status("lake")["warnings"][0]
        write(home / "b.lance")
        assert d.wait(home / "b.lance") == 1
        newest = min((home / "a.lance").glob("_versions/*.manifest"))
        newest.with_name(f"{int(newest.stem) - 1}.manifest").write_bytes(b"garbage" * 9)
        status = d.reaches(home / "a.lance", state="failed")
        assert (status["warm_version"], status["error"]["kind"]) == (1, "corrupt")
        d.run("wait", home / "a.lance", code=6)
        write(home / "b.lance")
        assert d.wait(home / "b.lance") == 2
        shutil.rmtree(home / "a.lance")
        until(lambda: [table["path"] for table in d.tables()] == [str(home / "b.lance")])


def test_the_daemon_reads_another_mount_only_if_it_is_configured(home):
    source = write(home / "source.lance")
    with mounts.builtin_mount(home) as mount:
        # The clone is on the mount, and its data is in the plain directory.
        source.shallow_clone(str(home / "t.lance"), 1)
        policy = {"tables.t": {"path": mount.path / "t.lance"}}
        with daemon(policy) as d:
            assert "another mount" in d.run("wait", "t", code=6).stderr
            d.configure({"mounts.plain": {"path": home}, **policy})
            d.run("reload")
            assert d.wait() == 1


@pytest.mark.parametrize("trigger", ["refresh", "wait"])
def test_evicted_blocks_are_fetched_again_and_no_others(site, trigger):
    write(site.origin / "t.lance", fragments=6, count=500)
    mount = {"path": site.path, "refresh": "1s" if trigger == "refresh" else "1h"}
    with daemon({"mounts.m": mount, **site.attach().policy(columns="*")}) as d:
        d.wait()
        before, lost = site.fetched(), site.evict(every=6)
        if trigger == "wait":
            until(lambda: d.wait() and site.fetched() > before + lost / 2)
        until(lambda: site.sent() > before + 0.95 * lost, "the refetch")
        d.wait()
        assert site.sent() < before + 1.3 * lost + MIB
        site.assert_warm("t.lance", None)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_worker_is_replaced(home, number):
    write(home / "t")
    with daemon(
        {"mounts.m": {"path": home, "stall_after": "1s"}, "tables.t": {"path": home / "t"}}
    ) as d:
        d.wait()
        (worker,) = d.workers()
        os.kill(worker, number)
        write(home / "t")
        assert d.wait() == 2
        until(lambda: len(d.workers()) == 1 and d.workers() != [worker])


def test_three_nodes_each_warm_their_shard_and_fetch_one_copy_between_them(juicefs, stack):
    write(origin := juicefs.origin / "t.lance", fragments=6, count=300)
    nodes = []
    for node in range(3):
        table = stack.enter_context(juicefs.mounted()).path / "t.lance"
        policy = {"tables.t": {"path": table, "shard": "$NODE/3", "ranks_per_node": 2}}
        nodes.append(
            (table, stack.enter_context(daemon(policy, env={**os.environ, "NODE": str(node)})))
        )

    def ranks(table, node):
        samplers = ({"rank": rank, "world_size": 6} for rank in (2 * node, 2 * node + 1))
        return [Job(str(table), None, "sampler", query=sampler) for sampler in samplers]

    changes = [
        lambda: None,
        lambda: write(origin, fragments=7, start=5000, count=300),
        lambda: lance.dataset(origin).optimize.compact_files(target_rows_per_fragment=600),
    ]
    for change in changes:
        change()
        version = lance.dataset(origin).version
        assert [d.wait("t", "--version", version) for _, d in nodes] == [version] * 3
        expected = trace_all(
            [job for node in range(3) for job in ranks(origin, node)], strace=False
        )
        with juicefs.proxy.frozen(limit=90):
            jobs = [job for node, (table, _) in enumerate(nodes) for job in ranks(table, node)]
            got = trace_all(jobs, strace=False, timeout=60)
        assert [(t.error, t.digest) for t in got] == [(None, t.digest) for t in expected]
    assert juicefs.fetched() < 1.25 * table_bytes(origin)
    assert "shard 2/3" in nodes[2][1].run("status").stdout


def test_a_filtered_scan_runs_with_the_store_frozen(juicefs):
    write(juicefs.origin / "t.lance", fragments=4, count=2500)
    where = "id >= 2600 AND id < 2700"
    with daemon(juicefs.attach().policy(columns="fat", where=where)) as d:
        d.wait()
        assert d.status()["planned_bytes"] < 0.26 * table_bytes(juicefs.origin / "t.lance")
    mounts.drop_page_cache(juicefs.path / "t.lance")
    jobs = [
        Job(str(root / "t.lance"), ["fat"], "query", query={"filter": where})
        for root in (juicefs.origin, juicefs.path)
    ]
    with juicefs.proxy.frozen(limit=90):
        expected, got = trace_all(jobs, strace=False, timeout=60)
    assert (got.error, got.digest) == (None, expected.digest)


def test_a_time_series_query_runs_with_the_store_frozen(site):
    table = series.create(site.origin / "t.lance")
    series.append_days(table, range(2))
    sql = "select c3, c11 from t where ts >= '2026-01-02T12:00:00Z' order by ts"
    jobs = [
        Job(str(root / "t.lance"), access="sql", query={"sql": sql})
        for root in (site.origin, site.path)
    ]
    with daemon(site.attach().policy(columns="c3,c11", since="2026-01-02 12:00")) as d:
        assert d.wait() == 3
        # To a longer number: over WebDAV, rclone tells a changed file by its size alone.
        series.append_days(table, range(2, 9))
        d.reaches(state="warm", warm_version=10)
        mounts.drop_page_cache(site.path / "t.lance")
        with site.proxy.frozen(limit=90):
            expected, got = trace_all(jobs, strace=False, timeout=60)
    assert (got.error, got.digest) == (None, expected.digest)


def test_an_age_is_a_window_that_moves_with_no_commit(home):
    table, now = series.create(home / "t"), int(time.time())
    for start in (now - 3600 + 4, now):
        table.append(series.readings(start, count=2, step=1))
    with daemon(
        {
            "tables.t": {"path": home / "t", "since": "3600s"},
            "tables.old": {"path": home / "t", "until": "1s"},
        }
    ) as d:
        until(lambda: "2 have rows" in (d.status("old")["share"] or ""), "rows to enter a window")
        until(lambda: d.wait() == 3 and "1 have rows" in d.status()["share"], "rows to leave one")
