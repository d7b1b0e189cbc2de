"""A view's names and small files: where they lead, how they are replaced, and what they refuse."""

import itertools
import os
import pickle
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from prefetchd.formats import Planner
from prefetchd.io.bucket import BucketReader
from prefetchd.io.mounts import Mounts
from prefetchd.io.pool import Call
from prefetchd.io.reader import Reader
from prefetchd.model import FilePlan
from prefetchd.plan.lance.proto import decode

from ..support import corpus, judging, s3, series
from ..support.comparing import OLDEST_PYTHON, Reading, differences, digests, failures, run_reader
from ..support.processes import require
from .viewing import View, assert_reads, gone, reference_of, scattered, truth

WRITES = """
import lance, os, sys

def opened():
    dataset = lance.dataset(path)
    return dataset.checkout_version((branch, dataset.version)) if branch else dataset

for path, branch in zip(sys.argv[1::2], sys.argv[2::2]):
    rows = opened().to_table(limit=3)
    writes = {
        "append": lambda: lance.write_dataset(rows, opened(), mode="append"),
        "overwrite": lambda: lance.write_dataset(rows, path, mode="overwrite"),
        "delete": lambda: opened().delete("id = 5"),
        "update": lambda: opened().update({"num": "1"}),
        "merge": lambda: opened().merge_insert("id").when_matched_update_all().execute(rows),
        "add": lambda: opened().add_columns({"twice": "id * 2"}),
        "drop": lambda: opened().drop_columns(["text"]),
        "index": lambda: opened().create_scalar_index("num", "BTREE"),
        "compact": lambda: opened().optimize.compact_files(),
        "restore": lambda: opened().restore(),
        "config": lambda: opened().update_config({"a": "b"}),
        "tag": lambda: opened().tags.create("new", opened().version),
    }
    if not branch:  # there `_refs/branches` has to be a directory
        writes["branch"] = lambda: opened().create_branch("new")
    for name, write in writes.items():
        try:
            write()
        except (OSError, ValueError, NotImplementedError):
            continue
        print(name, path, flush=True)
os._exit(0)
"""


def started(kind, table):
    source = kind(Mounts(), str(table))
    source.begin(Call())
    return source


@pytest.mark.parametrize("python", [sys.executable, OLDEST_PYTHON], ids=["newest", "oldest"])
def test_every_write_is_refused(tmp_path, views, python):
    require(os.path.exists(python), "scripts/setup --test installs the oldest pylance")
    case = corpus.build(tmp_path / "t", "branch", data_storage_version="2.0")
    main, side = View(case.table, views / "main"), View(case.table, views / "b", branch=case.branch)
    main.lay_out(), side.lay_out()

    def written(*arguments):
        done = run_reader([python, "-c", WRITES, *arguments])
        return {line.split()[0] for line in done.splitlines()}

    assert written(main.root, "", side.root, case.branch) == set()
    assert_reads(main, truth(Reading(case.table)))
    assert_reads(side, truth(Reading(case.table, branch=case.branch)), branch=case.branch)
    assert len(written(case.table, "")) >= 12  # on a table, the same writes succeed


@pytest.mark.parametrize("name", ["old_version", "tagged", "branch", "tagged_branch"])
def test_every_way_to_open_a_view_gives_the_chosen_version(tmp_path, views, name):
    case = corpus.build(tmp_path / "t", name)
    view = View(case.table, views, **reference_of(case))
    view.lay_out()
    expected, snapshot = truth(Reading(case.table, **reference_of(case))), view.snapshot
    assert differences(expected, digests(Reading(case.table)))
    with gone(tmp_path / "t"):
        assert_reads(view, expected)
        assert_reads(view, expected, version=snapshot.version)
        assert_reads(view, expected, **reference_of(case))
        assert_reads(view, expected, branch=snapshot.branch, version=snapshot.version)
        assert failures(digests(view.reading(version=snapshot.version + 1)))


@pytest.mark.parametrize("name", ["shallow_clone", "vector_index", "blob_managed", "tagged_branch"])
def test_open_datasets_survive_each_new_layout(tmp_path, views, name):
    case, rng = corpus.build(tmp_path / "t", name), random.Random(name)
    view = View(case.table, views, indices=True, **reference_of(case))
    table = Reading(case.table, queries=case.queries, **reference_of(case))
    expected, opened, endings, meanings = truth(table), [], set(), {}
    for turn in range(5):
        layout = view.lay_out([]) if turn == 0 else view.lay_out() if turn == 4 else None
        layout = layout or scattered(view, rng)
        for link in layout.links:
            assert meanings.setdefault(link.name, link) == link
        (manifest,) = (data for own, data in layout.files.items() if own.startswith("_versions/"))
        position = int.from_bytes(manifest[-16:-8], "little")
        section = decode("Manifest", manifest[position + 4 : -16], "").index_section
        # Lance reads the last 64 KiB apart from the rest, so they must not tell layouts apart.
        endings.add((len(manifest), section, manifest[-65536:]))
        opened += [lance.dataset(view.root, case.tag), pickle.dumps(lance.dataset(view.root))]
    assert len(endings) == 1
    for own in opened:
        dataset = pickle.loads(own) if isinstance(own, bytes) else own
        assert differences(expected, digests(table, dataset)) == {}


def test_a_name_that_leads_to_the_mount_turns_local_under_an_open_dataset(maker, views):
    maker.write()
    view, reading = View(maker.uri, views, columns="text"), Reading(maker.uri, columns=["text"])
    links, expected = view.lay_out(fill=False).links, truth(reading)
    dataset = lance.dataset(view.root)
    assert digests(reading, dataset) == expected
    for link in links:
        view.fill(link)
    with gone(maker.uri):
        assert digests(reading, dataset) == expected


def test_each_item_is_read_from_its_own_place(maker, views):
    maker.write(max_rows_per_file=corpus.ROWS)
    mount = shutil.copytree(maker.uri, maker.home / "a mount #1 100%")
    view = View(
        maker.uri, views, lambda path: path.replace(maker.uri, str(mount)), columns="id,num"
    )
    view.lay_out(view.items[:1], view.items[1:])

    def readable():
        columns = ("id", "num", "text")
        return {own for own in columns if not failures(digests(view.reading(columns=[own])))}

    with gone(mount):
        assert readable() == {"id", "num"}
    with gone(maker.uri):
        assert readable() == {"id", "text"}


def test_items_and_layouts_read_no_data_file_and_needs_parse_each_footer_once(maker, views):
    class Counting(judging.Recorder):
        tails = ()

        def read(self, file, start, stop):
            if stop == file.size and "/data/" in file.path:
                self.tails = (*self.tails, file.path)
            return super().read(file, start, stop)

    maker.write(max_rows_per_file=corpus.ROWS).create_scalar_index("id", "BTREE")
    view = View(maker.uri, views, source=(source := started(Counting, maker.uri)), indices=True)
    view.lay_out(fill=False)
    assert {Path(path).parent.name for path in source.read_paths} == {"_versions"}
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(view.planner.needs, list(view.items) * 3))
    assert len(source.tails) == 1


@pytest.mark.parametrize("name", ["flat_2_2", "blob_v2_2_2"])
def test_a_file_with_an_unknown_footer_is_whole_or_not_local(tmp_path, views, name):
    table = corpus.build(tmp_path / "t", name).table
    for path in Path(table).glob("data/*.lance"):
        path.write_bytes(path.read_bytes()[:-8] + b"\x09\x00\x00\x00LANC")
    view = View(table, views, columns="id,bl*" if "blob" in name else "id")
    needs = [view.planner.needs(item) for item in view.items]
    assert needs.count(None) == (2 if "blob" in name else 0)
    assert [own for own in needs if own] == [(FilePlan.whole(own[0].file),) for own in needs if own]
    assert len(view.fill_as_planned()) == needs.count(None)


def test_there_is_no_view_of_a_manifest_with_unknown_reader_flags(maker, views):
    maker.write()
    (path,) = Path(maker.uri).glob("_versions/*.manifest")
    data = path.read_bytes()
    position = int.from_bytes(data[-16:-8], "little")
    message = decode("Manifest", data[position + 4 : -16], "")
    message.reader_flags |= 1 << 12
    body = message.SerializeToString()
    path.write_bytes(data[:position] + len(body).to_bytes(4, "little") + body + data[-16:])
    assert View(maker.uri, views).planner is None


def test_there_is_no_view_of_a_time_series_or_beside_a_write_ahead_log(tmp_path, views):
    series.append_days(series.create(tmp_path / "series"), [0], count=10)
    assert View(tmp_path / "series", views).planner is None
    key = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"})
    dataset = lance.write_dataset(pa.table([[1]], schema=pa.schema([key])), tmp_path / "t")
    assert View(tmp_path / "t", views).planner is not None
    dataset.initialize_mem_wal()
    assert View(tmp_path / "t", views).planner is None


def moved_clone(tmp_path):
    """Its source table is no longer where the clone names it. Returns what it read before."""
    case = corpus.build(tmp_path / "t", "shallow_clone")
    expected = truth(Reading(case.table, queries=case.queries))
    os.rename(old := str(tmp_path / "t/t.lance"), new := str(tmp_path / "moved"))
    return case, expected, old, new


@pytest.mark.parametrize("by_user", [True, False])
def test_a_view_names_each_base_where_it_is_mapped(tmp_path, views, by_user):
    case, expected, old, new = moved_clone(tmp_path)

    class Mapping(Reader):
        def mapped_bases(self, table):
            return ((old, "/nowhere" if by_user else new),)

    options = {"map_bases": {str(tmp_path / "t"): str(tmp_path / "u")}} if by_user else {}
    (tmp_path / "u").mkdir()
    (tmp_path / "u/t.lance").symlink_to(new)
    source = started(Mapping, case.table)
    view = View(case.table, views, source=source, columns="text", where="id = 77", **options)
    plan = view.plan()
    assert (plan.complete, plan.warnings) == (True, ())
    assert "2 may match" in plan.share  # the newest fragment is not in the index
    view.fill_as_planned()
    assert_reads(view, expected, queries=case.queries)


def test_a_base_that_cannot_be_reached_stays_as_written(tmp_path, views):
    case, expected, old, new = moved_clone(tmp_path)
    view = View(case.table, views, indices=True)
    assert all(item.path.startswith(case.table) for item in view.items)
    view.lay_out()
    os.rename(new, old)
    assert_reads(view, expected, queries=case.queries)


def test_stray_reads_are_found_in_a_base(tmp_path, views):
    case = corpus.build(tmp_path / "t", "branch")
    view = View(case.table, views, columns="id", branch=case.branch)
    data = f"{case.table}/data"
    plan = next(p for p in judging.plan(case.table, columns="pad").files if p.path.startswith(data))
    middle = plan.size // 2
    reads = {data: {os.path.basename(plan.path): [(middle, middle + 4096)]}}
    planner = Planner(view.source, case.table, view.selection)
    assert planner.unselected(view.snapshot, lambda directory: reads.get(directory, {})) == ["pad"]


def test_a_branch_and_a_clone_in_a_bucket(maker, views, monkeypatch):
    with s3.server() as server:
        for name, value in s3.variables(server).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("prefetchd.plan.lance.filtering._idle", [])  # it has other variables
        table, maker.uri = "s3://lake/my täble #1.lance", "s3://lake/my%20t%C3%A4ble%20%231.lance"
        dataset = maker.write()
        dataset.delete("id = 3")
        dataset.create_scalar_index("id", "BTREE")
        more = maker.basic(100, corpus.ROWS)
        lance.write_dataset(more, dataset.create_branch("exp"), mode="append")
        dataset.shallow_clone(clone := "s3://lake/clone.lance", dataset.version)
        queries = [{"columns": ["text"], "filter": "id = 77"}]
        selected, local = {"columns": ["text"], "where": "id = 77"}, []
        for at, (path, url, branch) in enumerate([(table, maker.uri, "exp"), (clone, clone, None)]):
            view = View(path, views / f"{at}", source=BucketReader(path), branch=branch, **selected)
            plan = view.plan()
            assert (plan.complete, plan.warnings) == (True, ())
            assert f"{2 if branch else 1} may match" in plan.share
            planned = {own.path: own.ranges for own in plan.files}
            view.lay_out([item for item in view.items if view.is_planned(item, planned)])
            assert_reads(view, truth(Reading(url, branch=branch, queries=queries)), queries=queries)
            local.append((view, truth(Reading(url, branch=branch, **selected))))
        store = server.client()
        store.delete([own["path"] for own in itertools.chain.from_iterable(store.list())])
        for view, expected in local:
            assert_reads(view, expected, **selected)
