"""A job's own selection, served by the daemon."""

import json
import os
import struct
import sys
import time

import pytest

import prefetchd
from prefetchd.control import client

from ..support import mounts
from ..support.commands import Daemon, daemon, finish, run, with_metrics
from ..support.processes import NOBODY, until
from ..support.sites import MIB, NARROW, write
from .test_exec import JOB, reader


def holds(d):
    return [hold for table in d.tables() for hold in table.get("holds", ())]


def test_a_hold_lives_with_its_job_and_comes_back_after_a_restart(lake, home):
    lake.write(fragments=2, count=500)
    table, d = lake.attach().path / "t.lance", Daemon(home)
    d.configure({"mounts.m": {"path": lake.path, "job_budget": "1GiB"}} | lake.policy())
    with d.running():
        own, shared = (
            reader(table, "-c", "fat", "--socket", d.socket),
            reader("t", "--socket", d.socket),
        )
        lake.write(start=5000, mode="overwrite")
        until(lambda: [(h["version"], h["state"]) for h in holds(d)] == 2 * [(1, "warm")])
        first = holds(d)[0]["expires"]
        until(lambda: holds(d)[0]["expires"] > first)
        assert [t["selection"]["columns"] for t in d.tables(table)] == [NARROW, ["fat"]]
        assert "columns: id, label, score" in d.run("status").stdout
        lake.assert_warm(["fat"], reference=1)
    with d.running():
        until(lambda: [(h["version"], h["state"]) for h in holds(d)] == 2 * [(1, "warm")])
        assert "whole mount" in finish(own).stderr
        finish(shared)
        until(lambda: not holds(d) and len(d.tables()) == 1)
        until(lambda: mounts.stats(lake.path)["kept_bytes"] < 2 * MIB)


def test_jobs_get_only_their_budget_and_never_a_policys_room(lake):
    lake.write(fragments=8, count=400)
    table = lake.attach("--cache-size", "1GiB").path / "t.lance"
    with daemon({"mounts.m": {"path": lake.path, "job_budget": "10MiB"}} | lake.policy()) as d:
        d.wait()
        assert "job_budget" in d.run("wait", table, "-c", "fat", code=4).stderr
        assert d.wait(table, "-c", "fat", "--partial", "--hold", "mine") == 1
        policy, job = d.tables()
        assert job["state"] == "partial" and job["holds"][0]["id"] == "mine"
        assert 0 < mounts.stats(lake.path)["kept_bytes"] - policy["cache_bytes"] <= 10 * MIB
        limits = {"path": lake.path, "job_budget": "1GiB", "budget": policy["cache_bytes"]}
        d.configure({"mounts.m": limits} | lake.policy())
        d.run("reload")
        until(lambda: mounts.stats(lake.path)["kept_bytes"] == policy["cache_bytes"])
        assert d.tables()[0]["state"] == "warm"


def test_a_hold_of_an_unwatched_table_is_stored(home):
    write(home / "t").tags.create("prod", 1)
    write(home / "t")
    d = Daemon(home)
    d.configure({"mounts.m": {"path": home, "job_budget": "1GiB"}})
    with d.running():
        assert prefetchd.wait(home / "t", ["id"], tag="prod", socket=d.socket) == 1
        d.run("hold", home / "t", "--version", 1, "--id", "j", "-c", "id", "--where", "id < 5")
        d.run("wait", home / "t", "-c", "typo", code=2)
        d.run("wait", home / "absent", code=6)
        request = {
            "command": "wait",
            **client.naming(str(home / "t")),
            "selection": {"shard": "$HOME"},
        }
        with pytest.raises(prefetchd.PrefetchError, match="no variables"):
            client.call(str(d.socket), request)
    with d.running():
        (table,) = until(lambda: [t for t in d.tables() if t["state"] == "warm"])
        assert table["selection"] == {"columns": ["id"], "where": "id < 5"}
        d.run("release", "j")
        assert d.tables() == []


def test_without_a_job_budget_the_command_runs_unwarmed(home):
    write(home / "t")
    with daemon({"tables.t": {"path": home / "t", "columns": "id"}}) as d:
        assert "job_budget" in d.run("wait", "t", "-c", "fat", code=2).stderr
        assert "job_budget" in d.run("hold", home / "u", "--version", 1, "--id", "j", code=2).stderr
        words = ["exec", home / "t", "-c", "fat", "--socket", d.socket]
        done = run(*words, "--", sys.executable, "-c", JOB, "id")
        assert (
            done.stdout.startswith("1 ")
            and "unwarmed" in done.stderr
            and "job_budget" in done.stderr
        )
        run(*words, "--wait", "--", "true", code=2)
        assert "unwarmed" in run("exec", "t", *words[2:], "--", "true").stderr
        assert d.run("latest", "t").stdout == "1\n"


def test_the_daemon_lends_no_access(home, as_nobody):
    names = ["open", "shut/t", "shut/absent", "files", "acl", "link", "group"]
    for name in ("open", "shut/t", "files", "acl", "group"):
        write(home / name)
    (home / "shut").chmod(0o700)
    (home / "link").symlink_to("shut/t")
    for file in (home / "files/data").iterdir():
        file.chmod(0o600)
    os.chown(home / "group", 0, 4242)
    (home / "group").chmod(0o750)
    entries = [(1, 7, -1), (2, 0, NOBODY["user"]), (4, 5, -1), (16, 5, -1), (32, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(home / "acl", "system.posix_acl_access", acl)
    with daemon(with_metrics() | {"mounts.m": {"path": home, "job_budget": "1GiB"}}) as d:
        answers = {n: d.run("wait", home / n, "-c", "fat", code=None, **as_nobody) for n in names}
        assert answers.pop("open").stdout == "1\n"
        refusals = {(a.returncode, a.stderr.replace(str(home / n), "")) for n, a in answers.items()}
        assert len(refusals) == 1 and refusals.pop()[0] == 2
        assert (
            "may not read"
            in d.run("wait", home / "shut/t", "-c", "typo", code=2, **as_nobody).stderr
        )
        d.run("wait", home / "group", **as_nobody | {"extra_groups": [4242]})
        d.wait(home / "shut/t", "--hold", "roots")
        assert len(d.tables()) == 1 and "shut" not in d.metrics()
        assert json.loads(d.run("status", "--json", **as_nobody).stdout)["tables"] == []
        d.run("status", home / "shut/t", code=2, **as_nobody)


def test_a_private_mount_is_not_lent_either(home, as_nobody):
    write(home / "origin/t")
    with mounts.builtin_mount(home / "origin") as mount:
        with daemon({"mounts.m": {"path": mount.path, "job_budget": "1GiB"}}) as d:
            assert "may not read" in d.run("wait", mount.path / "t", code=2, **as_nobody).stderr


def test_a_wait_says_what_it_waits_for_and_outlasts_a_restart(home):
    d = Daemon(home)
    d.configure({"tables.t": {"path": home / "t"}})
    d.run("wait", "t", code=5)
    d.run("wait", "t", "--connect-timeout", "300ms", code=5)
    wait = d.start("wait", "t", "--connect-timeout", "1m")
    time.sleep(0.5)
    with d.running():
        assert sum("waiting for it to appear" in wait.stderr.readline() for _ in range(3)) > 1
        plain = d.start("wait", "t")
        assert "waiting" in plain.stderr.readline()
    write(home / "t")
    with d.running():
        assert finish(wait).stdout == finish(plain).stdout == "1\n"
