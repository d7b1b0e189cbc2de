"""Who gets the cache when not everything fits."""

import datetime
import json
import time

import lance
import pytest

from ..support import mounts
from ..support.commands import Daemon, daemon, finish, run
from ..support.processes import until
from ..support.sites import MIB, write


def states(d):
    return {table["name"]: table["state"] for table in d.tables()}


def sections(home, budget, **tables):
    policies = {f"tables.{name}": {"path": home / name, **keys} for name, keys in tables.items()}
    return {"mounts.m": {"path": home, "budget": budget}, **policies}


def test_priority_wins_the_budget_and_the_loser_fetches_no_data(builtin):
    for name in ("low", "high"):
        write(builtin.origin / name, count=2000)
    with daemon(sections(builtin.attach().path, "30MB", low={}, high={"priority": 5})) as d:
        d.wait("high")
        d.run("wait", "low", code=4)
        assert builtin.fetched() < 20e6 + 4 * MIB
        write(builtin.origin / "high", mode="overwrite")
        until(lambda: states(d) == {"low": "warm", "high": "warm"})
        write(builtin.origin / "high", count=2000)
        d.reaches("low", state="over_budget", warm_version=None)
        d.reaches("high", state="warm", warm_version=3)


def test_a_shared_file_counts_once(home):
    write(home / "a").shallow_clone(str(home / "b"), 1)
    with daemon(sections(home, "1.5MB", a={}, b={})) as d:
        assert (d.wait("a"), d.wait("b")) == (1, 1)


def test_a_version_that_outgrows_the_budget_leaves_the_last_one_reported(home):
    write(home / "t")
    with daemon(sections(home, "1.5MB", t={})) as d:
        d.wait()
        write(home / "t")
        assert d.reaches(state="over_budget", warm_version=1)["shortfall_bytes"] > 500_000
        d.configure(sections(home, "3MB", t={}))
        d.run("reload")
        d.reaches(state="warm", warm_version=2, shortfall_bytes=0)


def test_a_callers_version_cannot_push_a_table_out(home):
    write(home / "t")
    write(home / "t", mode="overwrite")
    with daemon(sections(home, "1.5MB", t={})) as d:
        assert d.wait() == 2
        d.run("wait", "t", "--version", 1, code=4)
        assert d.status()["state"] == "warm"


def test_a_hold_goes_before_newer_versions_and_survives_a_restart(home):
    write(home / "t")
    d = Daemon(home)
    d.configure(sections(home, "1.5MB", t={}))
    with d.running():
        assert d.wait("t", "--hold", "job 7") == 1
    write(home / "t", mode="overwrite")
    with d.running():
        d.reaches(state="over_budget")
        until(lambda: d.status()["holds"][0]["state"] == "warm")
        (hold,) = d.status()["holds"]
        assert (hold["id"], hold["version"]) == ("job 7", 1)
        assert d.wait("t", "--version", 1) == 1
        d.run("release", "job 7")
        assert "holds" not in d.reaches(state="warm", warm_version=2)
        assert "no hold" in d.run("release", "job 7").stderr


def test_a_held_version_is_refreshed(builtin):
    write(builtin.origin / "t.lance", count=500)
    with daemon(
        {
            "mounts.m": {"path": builtin.path, "refresh": "1s"},
            **builtin.attach().policy(columns="*"),
        }
    ) as d:
        d.wait("t", "--hold", "job")
        write(builtin.origin / "t.lance", mode="overwrite", count=1)
        d.wait("t", "--version", 2)
        count = len(builtin.cached_blocks())
        assert builtin.evict(every=1)
        until(lambda: len(builtin.cached_blocks()) == count, "the refresh")
        builtin.assert_warm("t.lance", None, reference=1)


def test_holds_expire_and_are_limited(home):
    write(home / "t")
    limits = {"daemon": {"max_hold_ttl": "1h", "max_holds_per_user": 2}}
    with daemon(limits | sections(home, "1GB", t={})) as d:

        def hold(id_, *words, code=0):
            return d.run("hold", "t", "--version", 1, "--id", id_, *words, code=code)

        assert "max_hold_ttl" in hold("a", "--ttl", "2h", code=2).stderr
        hold("a\nb", code=2)
        hold("a"), hold("b"), hold("b")
        assert "max_holds_per_user" in hold("c", code=2).stderr
        d.run("wait", "t", "--hold", "c", code=2)
        hold("a", "--ttl", "1s")
        until(lambda: [hold["id"] for hold in d.status()["holds"]] == ["b"])


FORMAT_1 = """{"format": 1, "holds": [{"id": "old", "uid": 0, "name": "t", "path": "PATH",
 "version": 1, "branch": null, "expires": 4102444800.0}]}"""


@pytest.fixture
def stopped(home):
    write(home / "t")
    (home / "state").mkdir()
    d = Daemon(home)
    d.configure(sections(home, "1GB", t={}))
    return d, home / "state/holds.json"


def test_an_unreadable_holds_file_is_never_lost(stopped):
    d, file = stopped
    file.write_text(newer := json.dumps({"format": 2}))
    assert "format 2" in d.run("run", "--config", d.config, code=2).stderr
    assert file.read_text() == newer
    file.write_text(FORMAT_1[:50])
    with d.running():
        d.run("hold", "t", "--version", 1, "--id", "new")
    assert [path.read_text() for path in file.parent.glob("*damaged*")] == [FORMAT_1[:50]]


def test_a_hold_on_a_version_that_was_cleaned_up_gives_its_room_back(home):
    write(home / "t")
    with daemon(sections(home, "1.5MB", t={})) as d:
        d.wait("t", "--hold", "job")
        table = write(home / "t", mode="overwrite")
        d.reaches(state="over_budget")
        table.cleanup_old_versions(datetime.timedelta(0))
        (hold,) = d.reaches(state="warm", warm_version=2)["holds"]
        assert hold["error"]["kind"] == "version_gone"


def test_a_hold_is_never_taken_on_a_version_that_was_cleaned_up_meanwhile(home):
    write(home / "t", fragments=4)
    limits = {"mounts.m": {"path": home, "rate": "1MB/s"}, "daemon": {"poll": "1h"}}
    with daemon(sections(home, "1GB", t={}) | limits) as d:
        waiting = d.start("wait", "t", "--hold", "job")
        while waiting.poll() is None:
            write(home / "t", count=1, fat_bytes=1).cleanup_old_versions(
                datetime.timedelta(seconds=2)
            )
            time.sleep(0.2)
        assert lance.dataset(home / "t", version=int(finish(waiting).stdout)).count_rows() >= 400


def test_a_hold_or_a_wait_on_the_warm_version_asks_the_store_nothing_more(builtin):
    write(builtin.origin / "t.lance", fragments=50, count=1)
    with daemon(builtin.attach("--revalidate", "1h").policy()) as d:
        d.wait()
        d.run("pause")
        before = builtin.proxy.settle(0.25)
        assert d.wait("t", "--version", 1, "--hold", "job", "--require-verified") == 1
        asked = builtin.proxy.counters() - before
        assert asked.gets == 0 and asked.heads + asked.lists < 20


def test_a_glob_over_two_caches_has_a_budget_for_each(home, stack):
    write(home / "origin/t", count=500)
    (home / "at").mkdir()
    for name, size in (("a", "100MiB"), ("b", "2MiB"), ("c", "100MiB"), ("d", "2MiB")):
        mount = mounts.builtin_mount(home / "origin", "--cache-size", size, at=home / "at" / name)
        stack.enter_context(mount)
    with daemon({"tables.t": {"path": home / "at/*/t"}}) as d:
        until(lambda: [table["state"] for table in d.tables()] == ["warm", "over_budget"] * 2)


def test_testing_a_filter_is_within_the_budget_and_the_rate(builtin):
    write(builtin.origin / "t.lance", fragments=2, count=2000)
    words = ["warm", builtin.attach().path / "t.lance", "-c", "id", "--where", "fat = X'00'"]
    assert "at least" in run(*words, "--budget", "10MB", code=4).stderr
    run(*words, "--rate", "100kB/s", "--timeout", "3s", code=3)
    assert builtin.fetched() < 5 * MIB
    run(*words, "--require-verified")
