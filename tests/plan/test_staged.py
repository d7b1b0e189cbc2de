"""Files that no manifest lists, planned from their own footers."""

import dataclasses
import os
import shutil
import time
from pathlib import Path

import pytest

from prefetchd.formats import Planner
from prefetchd.plan.lance import unlisted
from prefetchd.settings.options import parse_selection

from ..support import corpus, judging
from ..support.sites import write


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(unlisted, "_LEAST_PAUSE", 0)
    monkeypatch.setattr(unlisted, "_NAMES_A_SECOND", 1e9)


def follower(table, reader=judging.Reader, **options):
    own = judging.Follower(table, reader)
    selection = dataclasses.replace(parse_selection(options), partial=True, staged=3600)
    own._planner = Planner(own.reader, str(table), selection)
    return own


def staged(own):
    own.plan()  # a file counts once two looks have found it the same
    return {Path(file.path).name: file.ranges for file in own.plan().files}


def test_a_footer_gives_the_plan_that_the_manifest_will(tmp_path):
    names = [name for name in corpus.CASES if name.startswith(("nested", "blob_v", "packed"))]
    names, compared = [name for name in names if "legacy" not in name], set()
    for name in names:
        case = corpus.build(tmp_path / name, name)
        data = Path(case.table, "data")
        copies = {file: file.with_name(f"staged-{file.name}") for file in data.iterdir()}
        for file, copy in copies.items():
            (shutil.copytree if file.is_dir() else shutil.copy)(file, copy)
        for columns in [*case.projections, *([column] for column in case.blob_columns)]:
            listed = judging.plan(case.table, columns=columns).files
            early = staged(follower(case.table, columns=columns))
            for file in (file for file in listed if Path(file.path) in copies):
                assert early.get(copies[Path(file.path)].name) == file.ranges, (name, columns)
                compared.add(name)
    assert compared == set(names) and len(names) > 4


def test_old_unfinished_and_aborted_files_are_left(tmp_path):
    table, data = tmp_path / "t", tmp_path / "t/data"
    for _ in range(3):
        write(table, mode="overwrite")
    own = follower(table, judging.Recorder, columns="id")
    assert staged(own) == {} and not any("/data/" in path for path in own.reader.read_paths)
    whole = next(data.iterdir()).read_bytes()
    (data / "aborted.lance").write_bytes(whole)
    os.utime(data / "aborted.lance", (0, time.time() - 4000))
    (data / "new.lance").write_bytes(whole[:-100])
    assert staged(own) == {}
    (data / "new.lance").write_bytes(whole)
    assert own.plan().files == ()
    assert list(staged(own)) == ["new.lance"]
    (data / "new.lance").unlink()
    assert staged(own) == {}


@pytest.mark.parametrize("options", [{"shard": "0/2"}, {"where": "id < 5"}, {"newest": "1MB"}])
def test_what_a_footer_cannot_settle_is_not_warmed(tmp_path, options):
    write(tmp_path)
    shutil.copy(next((tmp_path / "data").iterdir()), tmp_path / "data/new.lance")
    own = follower(tmp_path, **options)
    assert staged(own) == {} and "not warmed" in own.plan().warnings[0]
