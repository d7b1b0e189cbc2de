"""The whole job on each kind of mount, judged by a real reader with the store frozen."""

import datetime
import signal
import subprocess
import sys

import lance
import numpy as np
import pyarrow as pa
import pytest

from ..support.commands import daemon, run_json
from ..support.mounts import drop_page_cache
from ..support.processes import alive, until
from ..support.sites import MIB, NARROW, reading, rows, start_reader, table_bytes, write

BIG = 12800  # rows of a 128 MB fragment, which is far more than any mount's block or over-read
# For the narrow columns: a few blocks, or on an old rclone its window and then its over-read.
# rclone reads on until our close arrives, so its figure varies by one 16 MiB buffer.
MOST_A_FRAGMENT = {"juicefs": 20 * MIB, "rclone": 48 * MIB, "builtin": 5 * MIB}


def test_commits_end_warm_for_a_small_part_of_the_table(site):
    origin = site.origin / "t.lance"
    write(origin, fragments=2, count=BIG)
    with daemon(site.attach().policy()) as d:
        assert d.wait() == 1
        first = site.fetched()
        assert first < 2 * MOST_A_FRAGMENT[site.kind] < table_bytes(origin) / 2.5
        assert d.status()["verified"]
        site.assert_warm("t.lance")

        before = site.fetched()
        write(origin, start=2 * BIG, count=BIG)
        assert d.wait("t", "--version", 2) == 2
        assert 0 < site.fetched() - before < MOST_A_FRAGMENT[site.kind]
        site.assert_warm("t.lance")


def test_takes_of_the_last_rows_before_a_block_boundary_do_not_wait(site):
    """The kernel reads ahead from them into the next block, in the same request."""
    vectors = np.random.default_rng(0).random(2048 * 1024, np.float32)  # exactly 8 MiB
    data = rows(2048, fat_bytes=20_000).add_column(
        0, "v", pa.FixedSizeListArray.from_arrays(vectors, 1024)
    )
    lance.write_dataset(data.select(["v", "fat"]), site.origin / "t.lance")
    table = site.attach().path / "t.lance"
    assert run_json("plan", table, "-c", "v")["files"][-1]["ranges"][0] == [0, 8 * MIB]
    run_json("warm", table, "-c", "v")
    drop_page_cache(table)
    takes = f"import lance; t = lance.dataset('{table}')\n"
    takes += "for row in range(2030, 2048): t.take([row], ['v'])"
    with site.proxy.frozen(limit=60):
        subprocess.run([sys.executable, "-c", takes], check=True, timeout=30)


def test_a_cold_table_blocks_on_the_frozen_store(site):
    """The control: it shows that `assert_warm` can fail."""
    write(site.origin / "t.lance")
    with site.attach().proxy.frozen(limit=60):
        reader = start_reader(site.path / "t.lance")
        assert reading(reader, limit=3) is None
    assert reading(reader) == reading(start_reader(site.origin / "t.lance"))


def test_every_kind_of_commit_ends_warm(site):
    origin = site.origin / "t.lance"
    write(origin, fragments=3, count=600)

    def clean_up(table):
        write(origin, start=5000)
        lance.dataset(origin).cleanup_old_versions(datetime.timedelta(0), delete_unverified=True)

    changes = {
        "delete": lambda table: table.delete("id % 7 = 0"),
        "update": lambda table: table.update({"score": "1.5"}, where="id % 5 = 0"),
        "add_columns": lambda table: table.add_columns({"extra": "id * 2"}),
        "compaction": lambda table: table.optimize.compact_files(),
        "overwrite": lambda table: lance.write_dataset(rows(900, 9000), origin, mode="overwrite"),
        "restore": lambda table: table.checkout_version(3).restore(),
        "cleanup": clean_up,
    }
    with daemon(site.attach().policy(columns=[*NARROW, "extra"])) as d:
        for name, change in changes.items():
            change(lance.dataset(origin))
            table = lance.dataset(origin)
            site.shows("t.lance")
            assert d.wait() == table.version, name
            site.assert_warm("t.lance", [c for c in table.schema.names if c != "fat"])


def test_a_tag_is_followed_as_it_moves(site):
    origin = site.origin / "t.lance"
    write(origin).tags.create("prod", 1)
    for version in range(2, 12):
        write(origin, start=1000 * version, mode="overwrite")
    with daemon(site.attach().policy(tag="prod")) as d:
        assert d.wait() == 1
        # To a longer number: over WebDAV, rclone tells a changed file by its size alone.
        lance.dataset(origin).tags.update("prod", 10)
        d.reaches(state="warm", warm_version=10)
        site.assert_warm("t.lance", reference="prod")


@pytest.mark.parametrize("mode", ["up", "hang-gets"])
def test_sigterm_ends_the_daemon_and_its_workers_mid_warm(juicefs, mode):
    write(juicefs.origin / "t.lance", fragments=8, count=500)
    juicefs.attach().proxy.set(total_bps=2e6)
    with daemon(juicefs.policy(columns=["fat"])) as d:
        until(lambda: d.status()["done_bytes"], "the warm to start")
        juicefs.proxy.set(mode=mode)
        workers = d.workers()
        assert workers and d.status()["state"] == "warming"
        d.process.send_signal(signal.SIGTERM)
        assert d.process.wait(10) == 0
        until(lambda: not any(map(alive, workers)), "the workers to end", limit=10)
        assert not d.socket.exists()


def test_a_second_warm_fetches_nothing(site):
    write(site.origin / "t.lance", fragments=3, count=600)
    words = ("warm", site.attach().path / "t.lance", "-c", ",".join(NARROW))
    assert run_json(*words)["state"] == "warm"
    before = site.proxy.settle(0.25)
    assert run_json(*words, "--require-verified")["missing_bytes"] == 0
    assert (site.proxy.settle(0.25) - before).gets == 0
