"""A selection that a policy covers takes that policy's hold, and needs no job_budget."""

import lance
import pytest

import prefetchd
from prefetchd.control import client

from ..support import jobs, mounts
from ..support.commands import daemon
from ..support.sites import write
from .test_daemon_views import some

POLICIES = {
    "listed": {"columns": ["fat", "label", "meta"]},
    "child": {"columns": ["id", "meta.fps"]},
    "all": {},
    "most": {"exclude_columns": ["fat"]},
    "shard": {"shard": "0/2"},
    "filtered": {"columns": ["id", "fat"], "where": "id < 5"},
    "newest": {"columns": ["id", "fat"], "newest": "1MB"},
    "bare": {"blobs": False},
    "opening": {"manifest_only": True},
    "part": {"partial": True},
    "tagged": {"tag": "old"},
}
COVERED = [
    ("listed", {"columns": ["meta", "label", "fat"]}),
    ("listed", {"columns": ["label"]}),
    ("listed", {"columns": ["meta.fps", "l*"]}),
    ("listed", {"columns": ["label"], "shard": "1/2", "newest": "1MB", "blobs": False}),
    ("listed", {"columns": ["label"], "tag": "old"}),
    ("listed", {"manifest_only": True}),
    ("child", {"columns": ["meta.fps"]}),
    ("all", {"columns": ["score", "_row_created_at_version"]}),
    ("all", {"exclude_columns": ["fat"]}),
    ("most", {"columns": ["meta.big", "id"]}),
    ("most", {"exclude_columns": ["id", "fat"]}),
    ("shard", {"columns": ["id"], "shard": "0/2"}),
    ("filtered", {"columns": ["fat"], "where": "id < 5"}),
    ("newest", {"columns": ["fat", "id"], "newest": "1MB"}),
    ("part", {"columns": ["id"], "partial": True}),
    ("tagged", {"columns": ["id"], "tag": "old"}),
]
NOT_COVERED = [
    ("listed", {"columns": ["label", "id"]}),
    ("listed", {"columns": ["*"]}),
    ("listed", {"columns": ["label", "_row_created_at_version"]}),
    ("listed", {"columns": ["label"], "where": "id < 5"}),
    ("listed", {"columns": ["label"], "indices": True}),
    ("listed", {"columns": ["label"], "reader_block_size": 65536}),
    ("listed", {"columns": ["label"], "map_bases": {"s3://other": "/mnt"}}),
    ("listed", {"columns": ["label"], "branch": "side"}),
    ("child", {"columns": ["meta"]}),
    ("most", {"columns": ["fat"]}),
    ("most", {"exclude_columns": ["id"]}),
    ("shard", {"columns": ["id"]}),
    ("shard", {"shard": "1/2"}),
    ("shard", {"shard": "0/2", "shuffle_seed": 1}),
    ("filtered", {"columns": ["fat"]}),
    ("filtered", {"columns": ["fat"], "where": "id < 500"}),
    ("newest", {"columns": ["id"], "newest": "1MB"}),  # which reaches further back
    ("bare", {"columns": ["id"]}),
    ("opening", {"columns": ["id"]}),
    ("part", {"columns": ["id"]}),
    ("tagged", {"columns": ["id"]}),
]


@pytest.fixture(scope="module")
def d():
    with mounts.scratch() as home:
        for name in POLICIES:
            table = lance.write_dataset(some(20, 0), home / name, max_rows_per_file=10)
            table.tags.create("old", 1)
            table.create_branch("side")
            lance.write_dataset(some(10, 20), home / name, mode="append")
        config = {f"tables.{name}": {"path": home / name, **own} for name, own in POLICIES.items()}
        with daemon(config) as running:
            yield running


def ask(d, name, selection, **request):
    request |= client.naming(d.status(name)["path"]) | {"selection": selection}
    return client.call(str(d.socket), request)


def holds(d):
    return [(t["name"], hold["version"]) for t in d.tables() for hold in t.get("holds", ())]


@pytest.mark.parametrize(("name", "selection"), COVERED, ids=str)
def test_a_covered_selection_takes_the_policys_hold(d, name, selection):
    version = 1 if "tag" in selection else 2
    for request in ({"command": "wait", "hold": "j"}, {"command": "hold", "id": "j", "version": 1}):
        ask(d, name, selection, **request)
        held = holds(d)
        client.call(str(d.socket), {"command": "release", "id": "j"})
        assert held == [(name, request.get("version", version))]


@pytest.mark.parametrize(("name", "selection"), NOT_COVERED, ids=str)
def test_any_other_selection_needs_a_job_budget(d, name, selection):
    with pytest.raises(prefetchd.PrefetchError, match="job_budget"):
        ask(d, name, selection, command="wait")


def test_a_version_to_come_is_covered_only_if_it_is_whatever_its_columns(d):
    with pytest.raises(prefetchd.PrefetchError, match="job_budget"):
        ask(d, "most", {"columns": ["id"]}, command="hold", id="j", version=9)
    ask(d, "listed", {"columns": ["label"]}, command="hold", id="j", version=9)
    assert client.call(str(d.socket), {"command": "release", "id": "j"}) == {"released": 1}


def test_a_job_is_warm_by_the_policy_that_covers_it(lake):
    lake.write(fragments=2, count=200)
    table = lake.attach().path / "t.lance"
    wide = {"tables.wide": {"path": table, "columns": ["fat", "label"], "partial": True}}
    with daemon(lake.policy() | wide) as d:
        with jobs.job("t", "-c", "label,id", "--socket", d.socket) as job:
            assert holds(d) == [("t", 1)] and jobs.is_view(job.path)
            assert "unwarmed" not in job.end()
        with prefetchd.use(table, ["fat"], wait=True, socket=d.socket):
            assert ("wide", 1) in holds(d)
            lake.assert_warm(["fat"])


def test_a_policy_that_does_not_fit_leaves_a_job_its_own_budget(lake):
    lake.write(fragments=4, count=300)
    limits = {"mounts.m": {"path": lake.attach().path, "budget": "8MiB", "job_budget": "8MiB"}}
    with daemon(limits | lake.policy(columns=["id", "fat"])) as d:
        d.reaches(state="over_budget")
        assert d.wait("t", "-c", "id", "--hold", "j") == 1
        assert holds(d)[0][0].startswith("job-")


def test_a_policy_lends_no_access(home, as_nobody):
    write(home / "shut/t")
    (home / "shut").chmod(0o700)
    with daemon({"tables.t": {"path": home / "shut/t"}}) as d:
        for columns in ("id", "scor"):
            assert "may not read" in d.run("wait", "t", "-c", columns, code=2, **as_nobody).stderr
