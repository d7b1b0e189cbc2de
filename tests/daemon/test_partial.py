"""Tables that are larger than the cache, and what the built-in mount keeps."""

import json
import os
import random
import socket
import subprocess
import sys

import pytest

from ..support import mounts
from ..support.commands import daemon, run, run_json, with_metrics
from ..support.processes import NOBODY, until
from ..support.sites import MIB, NARROW, reading, start_reader, write

ALL = [*NARROW, "fat"]


def scan(path):
    subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True)


def test_metadata_and_narrow_columns_come_first_and_then_the_oldest_fragments(lake):
    lake.write(fragments=8, count=1000)
    table = lake.attach("--cache-size", "48MiB").path / "t.lance"
    plan = run_json("plan", table)
    assert (plan["fits"], plan["budget_bytes"]) == (False, int(0.9 * 48 * MIB))
    assert "--partial" in run("warm", table, code=4).stderr
    done = run("warm", table, "--partial", "--json")
    status = json.loads(done.stdout)
    assert (status["state"], status["verified"], status["warm_version"]) == ("partial", False, None)
    assert f"{100 * status['admitted_bytes'] // plan['bytes']}%" in done.stderr
    assert status["planned_bytes"] == plan["bytes"]
    assert 0.7 * plan["budget_bytes"] < status["cache_bytes"] <= plan["budget_bytes"]
    run("warm", table, "--partial", "--require-verified", code=1)
    lake.assert_warm(NARROW)
    first = f"import lance; lance.dataset('{table}').take(range(0, 3000, 7))"
    with lake.proxy.frozen(limit=60):
        subprocess.run([sys.executable, "-c", first], check=True, timeout=30)
    assert reading(start_reader(table, ALL)) == lake.expected(ALL)


def test_a_commit_or_a_restart_fetches_only_what_is_new(lake):
    lake.write(fragments=8, count=500)
    config = lake.attach("--cache-size", "28MiB").policy(columns=ALL, partial=True)
    with daemon(config | with_metrics()) as d:
        assert d.wait() == 1 and d.status()["state"] == "partial"
        before = lake.traffic()
        lake.write(start=9000, count=500)
        assert d.wait("t", "--hold", "job") == 2
        assert (lake.traffic() - before).bytes_down < 3 * MIB
        assert d.status()["holds"][0]["version"] == 2
        assert "prefetchd_admitted_bytes" in d.metrics() and "partial" in d.run("status").stdout
    before = lake.traffic()
    with daemon(config) as d:
        assert d.wait() == 2
    assert (lake.traffic() - before).gets == 0


def test_with_a_full_cache_random_reads_fetch_their_own_bytes_and_scans_read_ahead(lake):
    lake.write(fragments=2, count=500)
    lake.client.put("train/cold", data := os.urandom(64 * MIB))
    with daemon(lake.attach("--cache-size", "11MiB").policy(columns=ALL)) as d:
        d.wait()
        with (lake.path / "cold").open("rb", buffering=0) as file:
            os.pread(file.fileno(), 10, 5000)  # takes the last of the room
            before, held = lake.traffic(), mounts.stats(lake.path)["cached_blocks"]
            for at in random.Random(0).sample(range(MIB, 63 * MIB, 300_007), 100):
                assert os.pread(file.fileno(), 30_000, at) == data[at : at + 30_000]
        used = lake.traffic() - before
        assert used.bytes_down < 1.25 * 100 * 30_000 and used.gets < 130
        assert mounts.stats(lake.path)["cached_blocks"] == held
        mounts.drop_page_cache(lake.path)
        before = lake.traffic()
        assert (lake.path / "cold").read_bytes() == data
        used = lake.traffic() - before
        assert used.bytes_down < 66 * MIB and used.gets < 80
        assert d.status()["verified"]
        lake.assert_warm(ALL)


def test_a_cold_row_costs_one_request_wherever_it_lies(lake):
    def requests_for(*starts):
        before = lake.traffic()
        with (lake.path / "cold").open("rb", buffering=0) as file:
            for at in starts:
                assert os.pread(file.fileno(), 30_000, at) == data[at : at + 30_000]
        return (lake.traffic() - before).gets

    lake.client.put("train/cold", data := os.urandom(8 * MIB))
    lake.attach("--cache-size", "1.5MiB")
    assert requests_for(MIB + 5000) == 1  # which takes the only room
    assert requests_for(5 * MIB - 15_000) == 1, "in two blocks"
    assert requests_for(*range(2 * MIB - 120_000, 2 * MIB, 30_000)) == 0
    assert requests_for(2 * MIB + 100) == 1, "where another reader's read-ahead was turned away"


def test_blocks_that_have_long_gone_unused_count_as_room(home):
    (home / "origin").mkdir()
    (home / "origin/f").write_bytes(os.urandom(8 * MIB))
    with (
        mounts.builtin_mount(
            home / "origin", "--cache-size", "2.5MiB", "--idle-after", "3s"
        ) as mount,
        open(os.open(mount.path / "f", os.O_DIRECT)) as file,
    ):

        def stores(block):
            before = mounts.stats(mount.path)["origin_bytes"]
            os.pread(file.fileno(), 100, block * MIB)
            return mounts.stats(mount.path)["origin_bytes"] - before == MIB

        assert [stores(block) for block in (0, 2, 4)] == [True, True, False]
        until(lambda: stores(6))


def test_what_is_admitted_is_kept_until_the_demand_ends_or_the_daemon_stays_away(lake):
    def kept():
        return mounts.stats(lake.path)["kept_bytes"]

    def flood():
        lake.client.put(f"train/{(name := os.urandom(4).hex())}", bytes(24 * MIB))
        scan(lake.path / name)
        mounts.drop_page_cache(lake.path / "t.lance")

    lake.write(fragments=2, count=300)
    with daemon(lake.attach("--cache-size", "20MiB", "--keep-for", "8s").policy(columns=ALL)) as d:
        d.wait("t", "--hold", "job")
        lake.write(fragments=2, start=5000, count=300, mode="overwrite")
        assert d.wait() == 2
        d.run("pause")
        flood()
        lake.assert_warm(ALL, reference=1)
        both = kept()
        d.run("release", "job")
        until(lambda: 0 < kept() < 0.6 * both)
        d.process.kill()
    until(lambda: not kept())

    def has_lapsed():
        flood()
        before = mounts.stats(lake.path)["misses"]
        for fragment in lake.table().get_fragments():
            scan(lake.path / "t.lance/data" / fragment.data_files()[0].path)
        return mounts.stats(lake.path)["misses"] > before

    assert not has_lapsed()  # a restart would find it there
    until(has_lapsed)


def test_a_finished_warm_outlasts_a_scan_and_spares_a_policy(lake):
    lake.write(fragments=2, count=300)
    lake.client.put("train/cold", os.urandom(40 * MIB))
    run("warm", lake.attach("--cache-size", "14MiB").path / "t.lance")
    scan(lake.path / "cold")
    lake.assert_warm(ALL)
    with daemon(lake.policy(columns=ALL)) as d:
        d.wait()
        lake.url = lake.url.replace("t.lance", "u.lance")
        lake.write(fragments=4, count=300)
        assert run_json("warm", lake.path / "u.lance", code=1)["error"]["kind"] == "not_cached"
        assert run_json("verify", lake.path / "t.lance")["missing_bytes"] == 0


@pytest.mark.parametrize("is_keeper", [False, True])
def test_only_named_users_keep_blocks(home, as_nobody, is_keeper):
    write(home / "origin/t.lance")
    options = ["--allow-other", *(["--keeper", "nobody"] if is_keeper else [])]
    with mounts.builtin_mount(home / "origin", *options) as mount:
        with daemon({"tables.t": {"path": mount.path / "t.lance"}}, **as_nobody) as d:
            d.wait("t", "--require-verified")
            assert bool(mounts.stats(mount.path)["kept_bytes"]) == is_keeper
        ask = "import socket, sys; s = socket.socket(socket.AF_UNIX)\n"
        ask += "s.connect('\\0' + sys.argv[1]); s.sendall(b'{}\\n'); sys.exit(not s.recv(1))"
        argv = ["/usr/bin/python3", "-c", ask, address := mounts.stats(mount.path)["keep_socket"]]
        assert (subprocess.run(argv, capture_output=True, **NOBODY).returncode == 0) == is_keeper
        for nonsense in (b"[", b'{"x": 1}', b'{"00": [[1]]}', b'{"00": [[1e999, 2]]}'):
            with socket.socket(socket.AF_UNIX) as link:
                link.connect(f"\0{address}")
                link.sendall(nonsense + b"\n")
                assert link.recv(1) == b""
        assert os.listdir(mount.path) == ["t.lance"]


@pytest.mark.parametrize(
    ("kind", "option"), [("juicefs", "--prefetch 0"), ("rclone", "--buffer-size 0")]
)
def test_other_mounts_warm_the_part_and_name_what_helps(request, kind, option):
    site = request.getfixturevalue(kind)
    write(site.origin / "t.lance", fragments=6, count=2000)
    # By default, JuiceFS may add a file's second block to its first.
    table = site.attach(*["--max-readahead", "1"] * (kind == "juicefs")).path / "t.lance"
    plan = run_json("plan", table, "--budget", "90MiB")
    assert (
        run_json("warm", table, "--budget", "90MiB", code=4)["cache_bytes"] == plan["cache_bytes"]
    )
    done = run("warm", table, "--budget", "90MiB", "--partial")
    assert (
        "is partial" in done.stdout and option in done.stderr and "prefetchd mount" in done.stderr
    )
    assert site.fetched() < 100 * MIB
    assert reading(start_reader(table, ALL)) == site.expected(ALL)


def test_a_plan_that_fits_is_warm_with_partial_too(site):
    write(site.origin / "t.lance", fragments=2, count=1500)
    table = site.attach().path / "t.lance"
    status, plan = (
        run_json("warm", table, "--partial", "--require-verified"),
        run_json("plan", table),
    )
    assert (status["state"], status["admitted_bytes"], status["cache_bytes"]) == (
        "warm",
        plan["bytes"],
        plan["cache_bytes"],
    )
    site.assert_warm("t.lance", ALL)
