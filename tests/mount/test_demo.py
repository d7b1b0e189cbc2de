import re
import signal
from pathlib import Path

import pytest

from ..support.commands import finish, run, start
from ..support.jobs import without_fuse
from ..support.mounts import require_fuse
from ..support.processes import alive, family, until


def assert_nothing_left(directory):
    assert list(directory.iterdir()) == []
    assert str(directory) not in Path("/proc/self/mountinfo").read_text()


def assert_exec_is_shown(output):
    assert "prefetchd exec s3://" in output
    assert re.search(r"12288 rows.*\n.* MiB came from the store(?s:.*) 0 B came from the", output)


def test_the_demo_runs_without_fuse(home, tmp_path):
    output = run("demo", env={"TMPDIR": str(home)} | without_fuse(tmp_path)).stdout
    assert_exec_is_shown(output)
    assert "no FUSE here" in output
    assert_nothing_left(home)


def test_the_demo_shows_a_warm_scan_that_fetches_nothing(home):
    require_fuse()
    output = run("demo", env={"TMPDIR": str(home)}).stdout
    assert "slowed" in output
    assert_exec_is_shown(output)
    assert re.search(r"warm scan .* fetched 0 B", output)
    assert re.search(r"cold scan .* fetched [\d.]+ MiB", output)
    assert_nothing_left(home)


@pytest.mark.parametrize("stage", ["Writing", "$ prefetchd exec", "Committing"])
def test_ctrl_c_leaves_nothing_behind(home, stage):
    require_fuse()
    demo = start("demo", env={"TMPDIR": str(home)})
    assert any(line.startswith(stage) for line in demo.stdout)
    started = family(demo.pid)
    if "exec" in stage:  # by when it has something to leave behind
        until(lambda: any(home.glob("prefetchd-job-*")))
    demo.send_signal(signal.SIGINT)
    finish(demo, code=130)
    assert_nothing_left(home)
    assert not any(map(alive, started))
