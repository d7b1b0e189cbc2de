"""What it costs to find staged files among a long history, and among files that are none."""

import os
import shutil
import time
import uuid
from collections import Counter
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from prefetchd.plan.lance import unlisted

from ..support import judging, mounts
from ..support.commands import daemon
from ..support.processes import until
from ..support.sites import MIB, rows, write
from .test_staged import follower, no_pauses, staged  # noqa: F401 (a fixture)


class Meter(judging.Reader):
    """Counts the bytes that it reads by directory, and how often it asks for a file's size."""

    room = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bytes, self.stats = Counter(), Counter()

    def budget(self, table):
        return self.room

    def read(self, file, start, stop):
        self.bytes[Path(file.path).parent.name] += stop - start
        return super().read(file, start, stop)

    def stat(self, path):
        self.stats[Path(path).parent.name] += 1
        return super().stat(path)


def commit(table, mode="append"):
    return lance.write_dataset(pa.table({"id": [1]}), table, mode=mode)


def stage(table, data=None):
    (fragment,) = lance.fragment.write_fragments(data or pa.table({"id": [2]}), table)
    return fragment.files[0].path


@pytest.fixture(scope="module")
def compacted(tmp_path_factory):
    """With a file that was staged before all of its 200 versions."""
    table = tmp_path_factory.mktemp("compacted") / "t"
    dataset, early = commit(table, "create"), stage(table)
    for _ in range(200):
        dataset = commit(dataset)
    dataset.optimize.compact_files()
    return table, early


@pytest.mark.parametrize("later", [0, 1, 5])
def test_a_compacted_history_costs_a_few_manifests_once(compacted, tmp_path, later):
    table, names = shutil.copytree(compacted[0], tmp_path / "t"), {compacted[1]}
    for _ in range(later):
        commit(table)
    sizes = [file.stat().st_size for file in table.glob("_versions/*.manifest")]
    own = follower(table, Meter)
    assert staged(own).keys() == names
    first = own.reader.bytes["_versions"]
    assert first < 6 * max(sizes) + 1024 * len(sizes) < sum(sizes) / 4
    for _ in range(3):
        names.add(stage(table))
        assert staged(own).keys() == names
    assert own.reader.bytes["_versions"] - first <= 3 * size_of_latest(table)


def size_of_latest(table):
    return min(table.glob("_versions/*.manifest")).stat().st_size


def test_a_history_that_the_budget_leaves_unread_is_not_staged(tmp_path):
    for _ in range(40):
        commit(tmp_path, "overwrite")
    own = follower(tmp_path, Meter)
    own.reader.room = 8 * size_of_latest(tmp_path)
    assert len(staged(own)) <= 2
    assert own.reader.bytes["_versions"] <= own.reader.room
    own.reader.room = None
    name = stage(tmp_path)
    assert name in staged(own)


def litter(data, count):
    for at in range(count):
        (data / f"directory-{at}.lance").mkdir()
        os.mkfifo(data / f"fifo-{at}.lance")
        (data / f"dangling-{at}.lance").symlink_to("nowhere")
        (data / f"loop-{at}.lance").symlink_to(f"loop-{at}.lance")
        (data / f"empty-{at}.lance").touch()
        (data / f"foreign-{at}.lance").write_bytes(b"not a table" * 500)


def test_odd_entries_are_read_once_and_then_seldom_looked_at(tmp_path, monkeypatch):
    commit(tmp_path, "create")
    name = stage(tmp_path)
    litter(tmp_path / "data", 500)
    own = follower(tmp_path, Meter)
    own.reader.room = 4 * MIB
    monkeypatch.setattr(unlisted, "_ASIDE_FACTOR", 1e12)  # as no_pauses has sped listings up
    assert list(staged(own)) == [name]
    read, stats = own.reader.bytes["data"], own.reader.stats["data"]
    assert read <= 2.1 * MIB
    assert list(staged(own)) == [name] and own.plan().valid_seconds != 1
    assert (own.reader.bytes["data"], own.reader.stats["data"]) == (read, stats)
    later = stage(tmp_path)
    assert list(staged(own)) == [name, later]


def test_a_mount_fetches_no_more_than_the_budget_for_torn_files(home):
    table = Path(write(home / "origin/t").uri)
    for _ in range(20):
        with (table / f"data/{uuid.uuid4()}.lance").open("wb") as file:
            file.truncate(3 * MIB)
        os.utime(file.name, (0, time.time() - 5))
    litter(table / "data", 3)
    stage(table, rows(20))
    with mounts.builtin_mount(home / "origin") as mount:
        policy = {"path": mount.path / "t", "columns": "id", "staged": True}
        with daemon({"mounts.m": {"path": mount.path, "budget": "4MiB"}, "tables.t": policy}) as d:
            first = until(lambda: d.status()["staged_bytes"])
            stage(table, rows(20))
            until(lambda: d.status()["staged_bytes"] > first)
            assert mounts.stats(mount.path)["origin_bytes"] <= 4 * MIB


def test_a_link_to_another_mount_does_not_stop_staging(home):
    commit(home / "t", "create")
    (home / "t/data/elsewhere.lance").symlink_to("/proc/version")
    stage(home / "t")
    with daemon({"tables.t": {"path": home / "t", "staged": True}}) as d:
        until(lambda: d.status()["staged_bytes"], limit=30)
