"""Finding the wanted version, cheaply."""

import datetime
import os
import shutil
import time

import lance
import pytest

from prefetchd.errors import NotYetError, VersionGoneError
from prefetchd.formats import TableWatcher
from prefetchd.model import Reference
from prefetchd.system.source import Polling

from ..support.judging import Follower, Recorder
from ..support.processes import until
from ..support.sites import rows, write

STYLES = [Polling(True, True), Polling(True, False), Polling(False, True), Polling(False, False)]


@pytest.fixture(params=STYLES, ids=str)
def follow(request):
    """Watches a table as it would be watched on each kind of mount."""

    class Styled(Recorder):
        def polling(self, directory):
            return request.param

        def signature(self, path, is_file=False):
            found = super().signature(path, is_file)
            assert found or request.param.may_probe or not path.endswith(".manifest") or gone
            return found

    gone = []

    def make(table, expect_gone=False, **options):
        gone.extend([1] * expect_gone)
        return Follower(table, Styled, **options)

    return make


def next_version(watcher, old):
    def poll():
        return watcher.changed() and (found := watcher.resolve(False)) != old and found

    return until(poll, "the commit to be noticed", limit=10)


@pytest.mark.parametrize("new_names", [True, False])
def test_commits_are_noticed_under_both_namings(tmp_path, follow, new_names):
    write(tmp_path, count=1, enable_v2_manifest_paths=new_names)
    for junk in ("d123.manifest", "99.manifest#1", ".tmpAbCdEf", "²5.manifest"):
        (tmp_path / "_versions" / junk).touch()
    watcher = follow(tmp_path)
    seen = watcher.resolve(True)
    for burst in (1, 9, 1):
        for _ in range(burst):
            version = write(tmp_path, count=1).version
        assert (seen := next_version(watcher, seen)).version == version


def test_cleanup_and_a_table_made_anew_are_noticed(tmp_path, follow):
    write(table := tmp_path / "t", count=1)
    watcher = follow(table, expect_gone=True)
    seen = watcher.resolve(True)
    for _ in range(3):
        write(table, count=1)
    lance.dataset(table).cleanup_old_versions(datetime.timedelta(0))
    assert (seen := next_version(watcher, seen)).version == 4
    shutil.rmtree(table)
    write(table, count=2)
    assert next_version(watcher, seen).version == 1


def test_a_fresh_look_finds_a_version_past_a_gap(tmp_path, follow):
    write(tmp_path, count=1).tags.create("keep", 1)
    watcher = follow(tmp_path)
    watcher.resolve(True)
    write(tmp_path, count=1)
    table = write(tmp_path, count=1)
    table.cleanup_old_versions(datetime.timedelta(0), error_if_tagged_old_versions=False)
    assert watcher.resolve(True).version == 3


def test_an_idle_poll_opens_nothing_and_does_not_list_many_names(tmp_path, follow):
    write(tmp_path, count=1, enable_v2_manifest_paths=False)
    for version in range(2, 10_001):
        os.link(tmp_path / "_versions/1.manifest", tmp_path / f"_versions/{version}.manifest")
    follower = follow(tmp_path)
    assert follower.resolve(True).version == 10_000
    time.sleep(0.6)  # a directory that has just changed is looked at once more
    follower.resolve(False)
    follower.reader.listed.clear()
    assert not any(follower.changed() for _ in range(100))
    assert (follower.reader.listed, follower.reader.read_paths) == ([], set())


def test_tags_and_branches_are_followed(tmp_path, follow):
    table = write(tmp_path, count=1)
    table.tags.create("prod", 1)
    side = table.create_branch("team/exp")
    tag, branch = follow(tmp_path, tag="prod"), follow(tmp_path, branch="team/exp")
    tagged, branched = tag.resolve(True), branch.resolve(True)
    lance.write_dataset(rows(1), side, mode="append")
    assert next_version(branch, branched).version == 2
    table.tags.update("prod", ("team/exp", 2))
    moved = next_version(tag, tagged)
    assert (moved.version, moved.branch) == (2, "team/exp")


def test_a_version_to_come_differs_from_one_that_is_gone(tmp_path, follow):
    write(tmp_path, count=1)
    write(tmp_path, count=1).cleanup_old_versions(datetime.timedelta(0))
    with pytest.raises(NotYetError, match="the latest is 2"):
        follow(tmp_path, version=3).plan()
    with pytest.raises(VersionGoneError):
        follow(tmp_path, version=1).plan()


def test_many_held_versions_cost_a_poll_and_a_commit_no_more_listings(tmp_path, follow):
    for _ in range(30):
        write(tmp_path, count=1)
    reader = follow(tmp_path, expect_gone=True).reader
    watcher = TableWatcher(reader, str(tmp_path))
    references = [Reference(), *map(Reference, range(1, 30))]
    watcher.resolve(references, True)
    write(tmp_path, count=1)
    reader.listed.clear()
    found = watcher.resolve(references, False)
    assert [seen.version for seen in found.values()] == [31, *range(1, 30)]
    assert len(reader.listed) <= 1
    time.sleep(0.6)
    watcher.resolve(references, False)
    max((tmp_path / "_versions").glob("*.manifest")).unlink()  # version 1
    until(watcher.changed, limit=10)
    assert isinstance(watcher.resolve(references, False)[Reference(1)], VersionGoneError)
