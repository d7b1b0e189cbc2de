"""One table, client or user must not hold up the others, nor make the daemon grow."""

import json
import os
import re
import shutil
import socket

import pytest

from prefetchd.system.mountinfo import current_mount

from ..support import mounts
from ..support.commands import Daemon, daemon, run, with_metrics
from ..support.processes import until
from ..support.sites import write


def ask(d, stack, **request):
    client = stack.enter_context(socket.socket(socket.AF_UNIX))
    client.settimeout(30)
    client.connect(str(d.socket))
    client.sendall(json.dumps(request).encode() + b"\n")
    return stack.enter_context(client.makefile())


@pytest.mark.parametrize("paused", [False, True])
def test_a_slow_or_paused_warm_takes_no_read_slot(rclone, paused):
    write(rclone.origin / "t.lance").tags.create("prod", 1)
    limits = {"mounts.m": {"path": rclone.attach().path, "concurrency": 2}}
    with daemon(limits | rclone.policy(tag="prod")) as d:
        d.wait()
        write(rclone.origin / "big.lance", fragments=4, count=2000)
        rclone.shows("big.lance")
        limits["mounts.m"]["rate"] = "200kB/s"
        d.configure(limits | rclone.policy(tag="prod") | rclone.policy("big", columns="*"))
        d.run("reload")
        d.reaches("big", state="warming", target_version=1)
        if paused:
            d.run("pause")
        run("plan", rclone.path / "t.lance", "--concurrency", 2, "--stall-after", "10s")
        assert d.run("wait", "t", "--timeout", "20s").stdout == "1\n"
        assert d.status("big")["warm_version"] is None


def test_the_daemon_reads_although_a_user_has_taken_every_slot(home, stack):
    write(home / "t")
    mount = stack.enter_context(mounts.builtin_mount(home))
    device = current_mount(str(mount.path)).device
    for number in range(64):
        stack.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0prefetchd/{device}/{number}")
    run("warm", mount.path / "t", "--stall-after", "1s", code=5)  # so these are the slots
    with daemon({"tables.t": {"path": mount.path / "t"}}) as d:
        assert d.wait() == 1


def test_idle_tables_take_no_threads_and_leave_no_metrics_behind(home):
    write(home / "0.lance", count=1)
    for number in range(1, 200):
        shutil.copytree(home / "0.lance", home / f"{number}.lance")
    with daemon(with_metrics(poll="1s") | {"tables.t": {"path": home / "*.lance"}}) as d:
        d.run("wait", "t")
        pids = [d.process.pid, *d.workers()]
        until(
            lambda: sum(len(os.listdir(f"/proc/{pid}/task")) for pid in pids) <= 20, "few threads"
        )
        write(home / "7.lance")
        d.run("wait", "t")
        assert len(set(re.findall(r"/(\d+).lance", d.metrics()))) == 200
        for number in range(1, 200):
            shutil.rmtree(home / f"{number}.lance")
        until(lambda: d.run("wait", "t", "--timeout", "3s", code=None) and len(d.tables()) == 1)
        assert set(re.findall(r"/(\d+).lance", d.metrics())) == {"0"}


def test_idle_scrapers_and_the_admins_own_waits_keep_nobody_out(home, stack):
    write(home / "t")
    with daemon(with_metrics() | {"tables.t": {"path": home / "t"}}) as d:
        d.wait("t", "--hold", "job")
        port = int(re.search(r"127.0.0.1:(\d+)", d.config.read_text())[1])
        for _ in range(32):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        waits = [ask(d, stack, command="wait", name="t", version=2) for _ in range(300)]
        assert all("progress" in json.loads(wait.readline()) for wait in waits)
        assert "prefetchd_verified" in d.metrics()
        assert d.run("release", "job").stderr == "" and "holds" not in d.status()
        write(home / "t")
        assert all(any("result" in json.loads(line) for line in wait) for wait in waits)


def test_an_endless_name_is_refused_unread(home, stack):
    with daemon({"tables.t": {"path": home / "t"}}) as d:
        for request in ({"name": "/a" * 30_000}, {"name": "u", "path": "/a" * 30_000}):
            reply = json.loads(ask(d, stack, command="status", **request).readline())
            assert "4096 characters" in reply["error"]["message"]


@pytest.mark.root
def test_a_release_works_with_the_state_directory_full(home, stack):
    state = stack.enter_context(mounts.small_disk("8k"))
    write(home / "t")
    d = Daemon(home)
    d.configure({"daemon": {"state_dir": state}, "tables.t": {"path": home / "t"}})
    with d.running():
        d.wait("t", "--hold", "job")
        (state / "filler").write_bytes(bytes(4096))
        d.run("release", "job")
        assert "holds" not in d.status() and "job" in (state / "holds.json").read_text()
        (state / "filler").unlink()
        until(lambda: "job" not in (state / "holds.json").read_text(), "the release to be stored")
