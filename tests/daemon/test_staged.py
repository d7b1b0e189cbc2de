"""Warming before the commit."""

import time

import pytest

from ..support import mounts
from ..support.commands import daemon, with_metrics
from ..support.processes import until
from ..support.sites import MIB, rows, stage, write


@pytest.mark.parametrize("kind", ["juicefs", "rclone", "lake"])
def test_staged_files_are_warm_before_their_commit_and_not_fetched_again(request, kind):
    place = request.getfixturevalue(kind)
    place.write() if kind == "lake" else write(place.url)
    with daemon(with_metrics() | place.attach().policy(columns=["id", "fat"], staged=True)) as d:
        d.wait()
        commit = stage(place, [rows(1000, start) for start in (1000, 2000, 3000)])
        until(lambda: d.status()["staged_bytes"] > 30_000_000)
        status = d.status()
        assert (status["state"], status["target_version"], status["warm_version"]) == ("warm", 1, 1)
        assert "prefetchd_staged_bytes{" in d.metrics()
        until(lambda: "staged: 28" in d.run("status").stdout)  # JuiceFS may drop a block meanwhile
        time.sleep(0.5)
        before = place.proxy.counters()
        commit()
        assert d.wait("t", "--version", 2, "--require-verified") == 2
        assert (place.proxy.counters() - before).bytes_down < MIB
        d.reaches(staged_bytes=0)
        place.assert_warm(*([] if kind == "lake" else ["t.lance"]), ["id", "fat"])


def test_staged_files_get_only_their_columns_and_spare_room_and_give_it_back(lake):
    def kept():
        return mounts.stats(lake.path)["kept_bytes"]

    lake.write()
    limits = {"mounts.m": {"path": lake.attach().path, "budget": "8MiB"}}
    with daemon(limits | lake.policy(staged=True)) as d:
        d.wait()
        own, before = kept(), lake.traffic()
        stage(lake, [rows(1500, 2000 * number) for number in range(2)])
        until(lambda: d.status()["staged_bytes"] and kept() > own)
        assert (lake.traffic() - before).bytes_down < 6 * MIB
        limits["mounts.m"]["budget"] = own
        d.configure(limits | lake.policy(staged=True))
        d.run("reload")
        until(lambda: kept() == own)
        assert d.status()["state"] == "warm"
        d.configure(lake.policy(staged=True))
        d.run("reload")
        until(lambda: kept() > own)
        d.configure(lake.policy(staged=True, staged_for="1s"))  # as if their writer had aborted
        d.run("reload")
        until(lambda: kept() == own and not d.status()["staged_bytes"])
        d.configure(lake.policy(staged=True, shard="0/1"))
        d.run("reload")
        until(lambda: any("staged files" in warning for warning in d.status()["warnings"]))
