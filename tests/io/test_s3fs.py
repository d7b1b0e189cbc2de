"""s3fs, which fetches whole files and gives no evidence."""

import pytest

from ..support import s3
from ..support.commands import run, run_json
from ..support.mounts import drop_page_cache
from ..support.proxy import proxy
from ..support.sites import MIB, reading, start_reader, write


@pytest.fixture
def mounted(home, stack):
    write(home / "t", fragments=3, count=1000)
    server = stack.enter_context(s3.server())
    server.upload(home / "t", "t")
    link = stack.enter_context(proxy(server, latency=0))
    return stack.enter_context(s3.s3fs_mount(link)).path / "t", link


def test_a_table_over_budget_is_refused_from_its_manifest(mounted):
    table, link = mounted
    assert "28.7 MiB" in run("warm", table, "-c", "id", "--budget", "20MB", code=4).stderr
    assert link.settle().bytes_down < MIB


def test_a_table_ends_warm_and_unverified(mounted, home):
    table, link = mounted
    assert run_json("doctor", table)["kind"] == "s3fs"
    result = run_json("warm", table, "-c", "id,label,score")
    assert (result["state"], result["verified"]) == ("warm", False)
    assert link.settle().bytes_down < 1.05 * result["cache_bytes"]
    drop_page_cache(table)
    with link.frozen(limit=60):
        assert reading(start_reader(table)) == reading(start_reader(home / "t"))
