"""What each kind of selection makes local, and what it must leave with the table."""

from dataclasses import replace

import lance
import pyarrow as pa
import pytest

from prefetchd.model import FilePlan
from prefetchd.ranges import total

from ..support import corpus, judging
from ..support.comparing import Reading, differences, digests, failures
from .viewing import View, assert_reads, gone, sparse_copy, truth

BLOB_CASES = ["blob_v1_2_0", "blob_v1_2_1", "blob_v2_2_2", "blob_managed"]


def columns_of(view, table):
    names = {field.id(): field.name() for field in lance.dataset(table).lance_schema.fields()}
    return {names[item.column] for item in view.items if item.column is not None}


def test_a_stray_read_shows(maker, views):
    """The other tests of views rest on this."""
    maker.write()
    view = View(maker.uri, views, columns="num")
    for link in view.lay_out().links:
        wrong = View(maker.uri, views, columns="id").plan().files
        sparse_copy(
            view.source, next(p for p in wrong if p.path == link.path), view.root / link.name
        )
    assert {"scan", "take"} <= set(differences(truth(Reading(maker.uri)), digests(view.reading())))


def test_a_view_needs_little_more_than_its_columns_and_no_other_is_local(maker, views):
    maker.write()
    view = View(maker.uri, views, columns="id,vec")
    contents = [view.planner.contents(link)[""] for link in view.lay_out().links]
    assert len(contents) == 2  # one name for each file
    assert sum(total(plan.ranges) for plan in contents) < 1.05 * corpus.ROWS * (8 + 32 * 4)
    with gone(maker.uri):
        assert "scan" in failures(digests(view.reading(columns=["text"])))


def test_a_nested_selection_is_widened_to_its_top_level_column(tmp_path, views):
    table = corpus.build(tmp_path / "t", "nested_2_2").table
    view = View(table, views, columns="s.a,deep", exclude_columns="deep.e")
    assert columns_of(view, table) == {"s", "deep"}
    assert view.plan().files == judging.plan(table, columns="s,deep").files


@pytest.mark.parametrize("name", BLOB_CASES)
def test_a_blob_column_without_its_payloads_is_never_local(tmp_path, views, name):
    table = corpus.build(tmp_path / "t", name).table
    view = View(table, views, columns="id,blob", blobs=False)
    assert columns_of(view, table) == {"id"}
    view.fill_as_planned()
    assert_reads(view, truth(Reading(table)))
    (warning,) = view.planner.warnings_without_mount
    assert '"blob"' in warning
    fetched = view.plan(view.planner.fetched_without_mount)
    assert fetched.files == judging.plan(table, columns="id").files


@pytest.mark.parametrize("name", ["blob_v1_2_0", "blob_v1_2_1"])
def test_a_blob_column_that_the_table_no_longer_marks_is_never_local(tmp_path, views, name):
    table = corpus.build(tmp_path / "t", name).table
    lance.dataset(table).update_field_metadata({"blob": {}}, replace=True)
    view = View(table, views, columns="id,blob")
    assert [view.planner.needs(item) is None for item in view.items] == [False, True] * 2
    view.fill_as_planned()
    assert_reads(view, truth(Reading(table)))


def test_without_a_mount_a_lone_blob_column_leaves_only_the_manifest_to_fetch(tmp_path, views):
    table = corpus.build(tmp_path / "t", "blob_v2_2_2").table
    view = View(table, views, columns="blob", blobs=False)
    assert view.plan(view.planner.fetched_without_mount).files == (
        FilePlan.whole(view.snapshot.commit),
    )
    with_payloads = View(table, views, columns="blob")
    assert with_payloads.planner.fetched_without_mount == with_payloads.selection
    assert not with_payloads.planner.warnings_without_mount


@pytest.mark.parametrize("name", ["blob_v2_2_2", "blob_managed"])
def test_blobs_are_local_after_a_rename_a_clone_and_a_compaction(tmp_path, views, name):
    table = lance.dataset(corpus.build(tmp_path / "t", name).table)
    table.alter_columns({"path": "blob", "name": "clip"})
    table.shallow_clone(clone := str(tmp_path / "t/clone.lance"), table.version)
    lance.dataset(clone).delete("id = 1")
    lance.dataset(clone).optimize.compact_files(target_rows_per_fragment=20)
    for version in (table.version, lance.dataset(clone).version):
        view = View(clone, views / f"{version}", columns="clip", version=version)
        assert view.fill_as_planned() == []
        expected = truth(Reading(clone, version, columns=["clip"]))
        with gone(tmp_path / "t"):
            assert_reads(view, expected, columns=["clip"])


def test_external_blobs_in_a_base_are_local_only_once_all_are(maker, views):
    (base := maker.home / "media").mkdir()
    (base / "all clips.bin").write_bytes(maker.rng.bytes(400_000))
    uri = (base / "all clips.bin").as_uri()
    values = [lance.Blob.from_uri(uri, 100_000 * at, 20_000) for at in range(4)]
    bases = [lance.DatasetBasePath(base.as_uri(), name="media")]
    maker.write(corpus.blob_table(maker, values), initial_bases=bases, max_rows_per_file=2)
    expected = truth(Reading(maker.uri, columns=["blob"]))
    view = View(maker.uri, views / "whole", columns="blob")
    view.lay_out(view.items[:1])
    assert_reads(view, expected, columns=["blob"])
    assert view.fill_as_planned() == []
    with gone(base), gone(maker.uri):
        assert_reads(view, expected, columns=["blob"])
    shard = View(maker.uri, views / "shard", columns="blob", shard="0/2")
    shard.lay_out()
    assert_reads(shard, expected, columns=["blob"])


def test_each_of_two_blob_columns_and_a_nested_one_is_local_by_itself(maker, views):
    def blobs():
        return lance.blob_array([maker.rng.bytes(size) for size in [100, 9000, 200_000] * 2])

    limits = {"inline_size_threshold": 8000, "dedicated_size_threshold": 100_000}
    fields = [pa.field("n", pa.int64()), lance.blob_field("clip", **limits)]
    table = pa.table({"media": pa.StructArray.from_arrays([maker.ints(6), blobs()], fields=fields)})
    for name in "ab":
        table = table.append_column(lance.blob_field(name, **limits), blobs())
    lance.write_dataset(table, maker.uri)
    everything = truth(Reading(maker.uri))
    assert {"blobs a", "blobs b", "blobs media.clip"} <= everything.keys()
    for column in ("a", "b", "media.clip"):
        view = View(maker.uri, views / column, columns=column)
        assert view.fill_as_planned() == []
        assert_reads(view, everything)
        expected = truth(Reading(maker.uri, columns=[column]))
        with gone(maker.uri):
            assert_reads(view, expected, columns=[column])


@pytest.mark.parametrize(
    ("name", "columns", "where"),
    [
        ("flat_2_0", ["int", "text", "vec"], "id < 100"),
        ("nested_2_2", ["s.a", "items"], "id > 3000 AND deep.e > 0"),
        ("scalar_index", ["text", "vec"], "id = 77"),
        ("spilled_row_ids", ["text"], "id = 77"),
        ("overlay", ["id", "vec"], "id > 3000"),
        ("flat_legacy", ["text"], "id < 5"),
        ("blob_v1_2_1", ["blob", "after"], "id < 5"),
        ("blob_v2_2_2", ["blob", "after"], "id < 5"),
        ("odd_names", ["pad"], "id < 5"),
        ("branch", ["text"], "id > 4500"),
        ("shallow_clone", ["text"], "id = 77"),
    ],
)
def test_a_filtered_scan_is_local_and_any_other_read_is_right(
    tmp_path, views, name, columns, where
):
    """Where no row matches, the plan has only a part of what the wide columns' name needs."""
    case = corpus.build(tmp_path / "t", name)
    with corpus.environment(case.env):
        view = View(case.table, views, columns=columns, where=where, branch=case.branch)
        assert not any("count as matching" in warning for warning in view.plan().warnings)
        left = view.fill_as_planned()
        assert left or name in ("spilled_row_ids", "flat_legacy")  # one fragment; whole
        table = Reading(case.table, branch=case.branch)
        assert_reads(view, truth(table))
        # Lance reads descriptors before it filters, and those are local only with their payloads.
        scan = {"columns": columns, "where": where, "fragments": [0] if case.blob_columns else None}
        expected = truth(replace(table, **scan))
        with gone(tmp_path / "t"):
            assert_reads(view, expected, **scan)


def test_a_shard_is_local_and_so_is_every_deletion_file(maker, views):
    maker.write(max_rows_per_file=1000).delete("id % 100 = 0")
    view = View(maker.uri, views, columns="text", shard="1/2")
    assert {item.fragment for item in view.items if item.column is not None} == {1, 3}
    assert {item.fragment for item in view.planner.required} == {0, 1, 2, 3}
    assert view.fill_as_planned() == []
    assert_reads(view, truth(Reading(maker.uri)))
    expected = truth(Reading(maker.uri, columns=["text"], fragments=[1, 3]))
    with gone(maker.uri):
        assert_reads(view, expected, columns=["text"], fragments=[1, 3])


def test_manifest_only_has_only_what_is_required(tmp_path, views):
    case = corpus.build(tmp_path / "t", "shallow_clone")
    view = View(case.table, views, manifest_only=True)
    assert list(view.items) == list(view.planner.required) != []
    assert view.fill_as_planned() == []
    assert_reads(view, truth(Reading(case.table, queries=case.queries)), queries=case.queries)


def test_an_index_whose_remapping_was_deferred_is_read_with_the_origin_gone(maker, views):
    dataset = maker.write(max_rows_per_file=500)
    dataset.create_scalar_index("id", "BTREE")
    dataset.delete("id % 7 = 0")
    dataset.optimize.compact_files(defer_index_remap=True)
    queries = [{"columns": ["text"], "filter": "id = 78"}]
    expected = truth(Reading(maker.uri, columns=["text"], queries=queries))
    for indices in (False, True):
        view = View(maker.uri, views / f"{indices}", columns="text", indices=indices)
        assert len(view.planner.required) == 1
        assert view.fill_as_planned() == []
        assert_reads(view, expected, columns=["text"], queries=queries)
    with gone(maker.uri):
        assert_reads(view, expected, columns=["text"], queries=queries)
