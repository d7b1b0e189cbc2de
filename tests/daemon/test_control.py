"""The control socket, reloads, pauses, metrics and the Python API."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

import prefetchd

from ..support.commands import Daemon, daemon, run, with_metrics
from ..support.install import CHECKOUT
from ..support.processes import until
from ..support.sites import write


@pytest.fixture
def d(home):
    write(home / "t")
    with daemon({"tables.t": {"path": home / "t", "columns": "id"}}, umask=0o077) as d:
        d.wait()
        yield d


def test_who_may_do_what(d, as_nobody):
    assert d.run("wait", "t", "--hold", "theirs", **as_nobody).stdout == "1\n"
    d.run("status", **as_nobody)
    d.run("hold", "t", "--version", 1, "--id", "roots")
    for words in (["pause"], ["resume"], ["reload"], ["release", "roots"]):
        assert "root" in d.run(*words, code=2, **as_nobody).stderr
    d.run("release", "theirs")
    assert [hold["id"] for hold in d.status()["holds"]] == ["roots"]


def test_clients_can_name_only_configured_tables(d, home):
    write(home / "secret")
    assert "watches no" in d.run("wait", home / "secret", code=2).stderr
    assert 'did you mean "t"' in d.run("status", "T", code=2).stderr
    (home / "link").symlink_to(home / "t")
    assert d.wait(f"{home}/link/") == 1


def test_bad_clients_are_dropped_without_harm(d):
    requests = [b"\xff\n", b"[]\n", b"[" * 50_000 + b"\n", b"x" * 200_000, b'{"command": 5}\n']
    requests += [
        json.dumps({"command": "hold", "name": "t", "id": "a", "version": 1} | bad).encode() + b"\n"
        for bad in ({"version": -1}, {"version": True}, {"ttl": float("nan")}, {"id": ["a"]})
    ]
    with contextlib.ExitStack() as stack:

        def connect():
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.settimeout(30)
            client.connect(str(d.socket))
            return client

        idle = [connect() for _ in range(100)]
        for request in requests:
            with contextlib.suppress(BrokenPipeError):
                (client := connect()).sendall(request)
            assert json.loads(client.recv(9999))["error"]["kind"] == "usage", request[:50]
        assert "holds" not in d.status()
        assert all(client.recv(1) == b"" for client in idle)


def test_a_second_daemon_is_refused_and_a_dead_ones_socket_is_reused(home):
    d = Daemon(home)
    d.configure({})
    assert "no daemon" in d.run("status", code=5).stderr
    assert d.run("wait", "t", "--best-effort").stdout == ""
    for _ in range(2):
        with d.running():
            assert "already running" in run("run", "--config", d.config, code=5).stderr
            run("status", env={"PREFETCHD_SOCKET": str(d.socket)})


def test_reload_applies_a_good_config_and_keeps_the_old_over_a_bad_one(d, home):
    narrow = d.status()["planned_bytes"]
    d.config.write_text(d.config.read_text().replace("columns", "colums"))
    assert 'tables.t.colums: unknown key; did you mean "columns"?' in d.run("reload", code=2).stderr
    assert d.wait() == 1
    d.configure({"tables.t": {"path": home / "t"}, "tables.u": {"path": home / "t"}})
    d.process.send_signal(signal.SIGHUP)
    until(lambda: len(d.tables()) == 2)
    assert d.wait() == 1 and d.status()["planned_bytes"] > 50 * narrow


def test_a_pause_fetches_nothing_until_the_resume(rclone):
    write(rclone.origin / "t.lance")
    with daemon(rclone.attach().policy()) as d:
        d.wait()
        d.run("pause")
        assert d.wait() == 1
        gets = rclone.proxy.settle().gets
        write(rclone.origin / "t.lance")
        d.reaches(state="paused", target_version=2, warm_version=1)
        d.run("wait", "t", "--timeout", "1s", code=3)
        assert rclone.proxy.counters().gets == gets
        d.run("resume")
        assert d.wait() == 2


def test_status_watch_prints_each_change(d, home):
    with d.start("status", "--watch", "--json") as watching:
        assert json.loads(watching.stdout.readline())["schema"] == 1
        write(home / "t")
        assert any(json.loads(line)["tables"][0]["warm_version"] == 2 for line in watching.stdout)
        watching.kill()


def test_status_and_wait_import_nothing_heavy(d):
    heavy = {
        "trio",
        "lance",
        "google",
        "rich",
        "inotify_simple",
        "watchdog",
        "logging",
        "dataclasses",
        "typing",
    }
    for words in (["status"], ["wait", "t"]):
        argv = [sys.executable, "-X", "importtime", "-m", "prefetchd", *words, "--socket", d.socket]
        imports = subprocess.run(argv, capture_output=True, text=True, check=True).stderr
        ours = imports.partition("| site\n")[2]
        assert "argparse" in ours and not heavy & set(re.findall(r"\| +(\w+)", ours))


def test_metrics_and_logs_keep_names_as_text(home):
    table = home / 'a"b\nstate=forged'
    write(home / "plain")
    (home / "plain").rename(table)
    sections = {"tables.t": {"path": table}, "tables.absent": {"path": home / "absent"}}
    with daemon(with_metrics() | sections) as d:
        d.wait()
        table.rename(home / "plain")
        write(home / "plain")
        (home / "plain").rename(table)
        d.wait()
        text = d.metrics()
        assert not re.search("^state=forged", d.log.read_text() + d.run("status").stdout, re.M)
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def value(name, **labels):
        (found,) = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return found.value

    assert value("prefetchd_state", path=str(table), state="warm") == 1
    assert value("prefetchd_state", table="absent", state="waiting") == 1
    assert value("prefetchd_versions_behind", table="t") == 0
    assert (
        value("prefetchd_read_bytes_total", table="t")
        >= value("prefetchd_planned_bytes", table="t")
        > 2e6
    )
    assert value("prefetchd_errors_total", table="absent", kind="missing") == 1
    used = set(re.findall(r"prefetchd_\w+", (CHECKOUT / "systemd/alerts.yml").read_text()))
    assert used <= {sample.name for sample in samples}


def test_commit_to_warm_is_measured(home):
    write(home / "t")
    with daemon(with_metrics() | {"tables.t": {"path": home / "t"}}) as d:
        d.wait()
        write(home / "t")
        d.wait()
        assert re.search(r"prefetchd_commit_to_warm_seconds_count\{.*\} 1.0", d.metrics())


def test_the_python_api(d, home):
    plan = prefetchd.plan_table(home / "t", ["id", "score"])
    assert plan.to_json() == json.loads(run("plan", home / "t", "-c", "id,score", "--json").stdout)
    status = prefetchd.warm(home / "t", "id,score", concurrency=2, timeout="1m")
    assert (status.state, status.warm_version, status.planned_bytes) == ("warm", 1, plan.bytes)
    write(home / "t")
    assert prefetchd.wait(home / "t", socket=d.socket, hold="api", ttl="1h") == 2
    assert d.status()["holds"][0]["version"] == 2
    with pytest.raises(prefetchd.PrefetchError, match='did you mean "blobs"'):
        prefetchd.warm(home / "t", blob=False)
    with pytest.raises(prefetchd.PrefetchError) as failure:
        prefetchd.plan_table(home / "absent")
    assert (failure.value.exit_code, failure.value.path) == (6, str(home / "absent"))
