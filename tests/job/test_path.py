"""`prefetchd.path`, and the figures of `prefetchd.use`."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import lance
import pytest

import prefetchd

from ..support import jobs
from ..support.commands import finish, run
from ..support.processes import alive, family, until

_CHILDREN = """
import json, multiprocessing, os, sys, lance, prefetchd
path = prefetchd.path(sys.argv[1], ["id"])

def own(columns):
    (path,) = {prefetchd.path(sys.argv[1], columns) for _ in range(200)}
    assert len(os.listdir("/proc/self/fd")) < 100
    return path, lance.dataset(path).count_rows()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(json.dumps([own(["id"]), *pool.map(own, [["id"], ["fat"]])]))
"""
_WAITING = """
import sys, lance, prefetchd
for line in sys.stdin:
    path = prefetchd.path(sys.argv[1], **eval(line))
    print(lance.dataset(path).version, path, flush=True)
"""


class Script:
    def __init__(self, lake, stack, **variables):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        argv, env = [sys.executable, "-c", _WAITING, lake.url], os.environ | lake.env | variables
        self.process = stack.enter_context(subprocess.Popen(argv, env=env, text=True, **pipes))
        stack.callback(self.process.kill)

    def ask(self, **options):
        print({"columns": ["id"], **options}, file=self.process.stdin, flush=True)

    def answer(self):
        version, path = self.process.stdout.readline().split() or finish(self.process)
        return int(version), Path(path)

    def path(self, **options):
        self.ask(**options)
        return self.answer()


def leftovers(lake):
    return [*lake.home.glob("prefetchd-*"), *lake.home.glob("cache/views/*")]


def test_spawned_workers_and_an_exec_give_the_path_that_is_prepared(lake, way):
    lake.write()
    (script := lake.home / "train.py").write_text(_CHILDREN)
    argv = [sys.executable, script, lake.url]
    found = json.loads(subprocess.check_output(argv, env=os.environ | lake.env))
    assert found == [[found[0][0], 100]] * 3 and jobs.is_view(found[0][0])
    assert not leftovers(lake)
    lake.write(start=1000)
    words = ("sh", "-c", 'echo $PREFETCHD_PATH; "$@"', "-", *argv)
    done = run("exec", f"{lake.url}/", "--version", "1", "--", *words, env=lake.env)
    given, found = done.stdout.splitlines()
    assert json.loads(found) == [[given, 100]] * 3 and "never opened" not in done.stderr


def test_a_notebook_keeps_its_version_and_its_paths_from_cell_to_cell(lake, way, stack):
    lake.write().create_branch("trial")
    notebook = Script(lake, stack)
    first = notebook.path()
    lake.write(start=1000)
    assert notebook.path() == first
    wider = notebook.path(columns=["id", "fat"], wait=True)
    assert wider[0] == 1 and wider[1] != first[1] and notebook.path(version=2)[0] == 2
    assert notebook.path(branch="trial")[1] not in (first[1], wider[1])
    with lake.proxy.frozen(limit=60):
        assert lance.dataset(wider[1]).to_table(["id", "fat"]).num_rows == 100


def test_a_killed_caller_leaves_only_what_the_next_run_removes(lake, way, stack):
    lake.write()
    script = Script(lake, stack, LOCAL_RANK="0")
    script.path()
    ours = family(script.process.pid)
    assert len(ours) > 1 and leftovers(lake)
    script.process.send_signal(signal.SIGKILL)
    until(lambda: not any(map(alive, ours)), "its processes to end")
    assert str(lake.home) not in Path("/proc/self/mountinfo").read_text()
    run("exec", lake.url, "-c", "id", "--", "true", env=lake.env)
    assert not leftovers(lake)


@pytest.mark.parametrize("way", ["no fuse"], indirect=True)
def test_the_ranks_of_one_launch_get_one_version_and_another_launch_its_own(lake, way, stack):
    def rank(number, port, **more):
        return Script(lake, stack, LOCAL_RANK=str(number), MASTER_PORT=port, **more)

    lake.write()
    first, late, other = rank(0, "1"), rank(1, "1"), rank(0, "2")
    assert first.path()[0] == 1
    lake.write(start=1000)
    late.ask(), other.ask()
    assert (late.answer()[0], other.answer()[0]) == (1, 2)
    finish(first.process), finish(late.process)
    assert rank(0, "1").path()[0] == 2
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_ERROR_FILE": ""}
    quick, slow = rank(0, "3", **torchrun), rank(1, "3", **torchrun)
    assert quick.path()[0] == 2
    finish(quick.process)
    lake.write(start=2000)
    assert slow.path()[0] == 2


def test_a_table_gives_the_figures_of_the_report(lake, way, monkeypatch):
    lake.write(count=600)
    for name, value in lake.env.items():
        monkeypatch.setenv(name, value)
    with prefetchd.use(lake.url, ["id"], wait=True, concurrency=2, quiet=True) as table:
        assert table.opened is False and table.fetched_bytes >= table.planned_bytes > 0
        lance.dataset(table.path).to_table(["id"])
        path, version, branch = table
    assert (path, version, branch, table.opened) == (table.path, 1, None, True)
    report = lake.home / "report.json"
    run("exec", lake.url, "-c", "id", "--wait", "--report", report, "--", "true")
    (figures,) = json.loads(report.read_text())["tables"]
    assert figures.keys() == table.report().keys()
    assert figures["already_cached_bytes"] == table.fetched_bytes
    assert pickle.loads(pickle.dumps(table)).report() == table.report()
