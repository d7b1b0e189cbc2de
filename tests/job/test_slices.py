"""One fragment that is larger than the room for it."""

import pytest

from ..support import jobs, mounts
from ..support.commands import daemon, run_json
from ..support.sites import MIB, reading, start_reader


@pytest.mark.parametrize("limit", ["--cache-size", "--budget", "job_budget"])
def test_most_of_a_mounts_room_is_used(lake, limit):
    lake.write(count=4000)
    table = lake.attach(*([limit, "14MiB"] if limit == "--cache-size" else [])).path / "t.lance"
    if limit == "job_budget":
        with daemon({"mounts.m": {"path": lake.path, limit: "12MiB"}}) as d:
            d.wait(table, "--partial", "--hold", "job")
            (status,) = d.tables()
    else:
        status = run_json("warm", table, "--partial", *([limit, "12MiB"] * (limit == "--budget")))
    assert status["state"] == "partial"
    assert 9 * MIB < status["admitted_bytes"] <= status["cache_bytes"] < 13 * MIB
    assert mounts.stats(lake.path)["cached_blocks"] >= 10


def test_a_job_on_a_url_reads_the_cached_slices_through_its_mount(lake, way):
    lake.write(count=4000)
    expected = lake.expected(["fat"])
    with jobs.job(lake.url, "-c", "fat", "--cache-size", "20MiB", "--wait", env=lake.env) as job:
        warmed = lake.traffic()
        assert reading(start_reader(job.path, ["fat"], env=lake.env), 120) == expected
        read = (lake.traffic() - warmed).bytes_down
    if way == "fuse":
        assert read < 26 * MIB
    else:  # a slice would be of no use
        assert warmed.bytes_down < 3 * MIB
