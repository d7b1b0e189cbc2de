"""Views against the tables that they stand for, as pylance, its oldest release and lancedb read."""

import contextlib
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ..support import corpus
from ..support.comparing import (
    OLDEST_PYTHON,
    Reading,
    differences,
    digests_in_child,
    failures,
    open_dataset,
)
from ..support.processes import require
from .test_histories import History
from .viewing import View, assert_reads, gone, reference_of, scattered, truth

GROUPS = 3


@pytest.fixture(scope="module", params=range(GROUPS))
def cases(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("corpus")
    with corpus.environment(corpus.OVERLAY_ENV):
        names = list(corpus.CASES)[request.param :: GROUPS]
        yield [corpus.build(home / name, name) for name in names]
    shutil.rmtree(home)


@contextlib.contextmanager
def without_origins(cases):
    """A blob that its descriptor names by an absolute URI is read there, view or not."""
    with contextlib.ExitStack() as stack:
        for case in cases:
            stack.enter_context(
                gone(case.table if case.name == "blob_external" else Path(case.table).parent)
            )
        yield


def all_of(case):
    return Reading(case.table, queries=case.queries, **reference_of(case))


def test_all_of_a_table_is_right_whichever_parts_are_local(cases, views):
    for case in cases:
        expected, rng = truth(all_of(case)), random.Random(case.name)
        selections = [{"indices": True}, {"columns": rng.choice(case.projections)}]
        selections += [{"blobs": False}] if case.blob_columns else []
        for number, options in enumerate(selections):
            view = View(
                case.table, views / f"{case.name}-{number}", **options, **reference_of(case)
            )
            if number:
                view.lay_out()
            else:
                scattered(view, rng)
            assert_reads(view, expected, queries=case.queries)


def test_a_selection_is_read_with_the_origin_gone(cases, views):
    for case in cases:
        rng, reference = random.Random(case.name), reference_of(case)
        columns = [case.projections[-1], rng.choice(case.projections)]
        readings = [{"columns": own} for own in (*columns, *corpus.each(*case.blob_columns))]
        if case.queries:
            named = {name for query in case.queries for name in query["columns"]} | {"id"}
            named |= {query["filter"].split()[0] for query in case.queries if "filter" in query}
            readings.append({"columns": sorted(named), "queries": case.queries})
        for number, reading in enumerate(readings):
            options = {"columns": reading["columns"], "indices": "queries" in reading}
            view = View(case.table, views / f"{case.name}-{number}", **options, **reference)
            assert view.fill_as_planned() == [], case.name
            expected = truth(Reading(case.table, **reading, **reference))
            with without_origins([case]):
                assert_reads(view, expected, **reading, **(reference if number else {}))


def compare_in_child(cases, views, python, **how):
    """Returns the cases of which that reader can read the table itself without any failure."""
    tables, whole, mixed = [replace(all_of(case), **how) for case in cases], [], []
    for case in cases:
        options = {"indices": True, **reference_of(case)}
        local, some = (View(case.table, views / case.name / own, **options) for own in "ab")
        local.lay_out()
        scattered(some, random.Random(case.name))
        whole.append(local.reading(queries=case.queries, **reference_of(case), **how))
        mixed.append(some.reading(queries=case.queries, **how))
    first = digests_in_child([*tables, *mixed], python)
    with without_origins(cases):
        second = digests_in_child(whole, python)
    expected, wrong = first[: len(cases)], {}
    for case, own, *found in zip(cases, expected, first[len(cases) :], second, strict=True):
        wrong |= {(case.name, at): differences(own, got) for at, got in enumerate(found)}
    assert {key: value for key, value in wrong.items() if value} == {}
    return {case.name for case, own in zip(cases, expected, strict=True) if not failures(own)}


def test_the_oldest_pylance_reads_a_view_as_it_reads_the_table(tmp_path, views):
    require(OLDEST_PYTHON.exists(), "scripts/setup --test installs the oldest pylance")
    names = """flat_legacy flat_2_0 flat_2_1 nested_2_0 nested_2_1 packed_2_0 odd_names empty
        blob_v1_2_0 blob_v1_2_1 v1_manifest_names deletions column_rewritten stable_row_ids
        data_replaced added_column_legacy added_null_column dropped_2_0 cast column_subsets
        old_version tagged branch shallow_clone multi_base scalar_index vector_index"""
    cases = [corpus.build(tmp_path / own, own, data_storage_version="2.0") for own in names.split()]
    for case in cases:
        if case.branch:  # that release cannot look up a branch's latest version
            case.version = open_dataset(all_of(case)).version
    assert compare_in_child(cases, views, OLDEST_PYTHON) == set(names.split())


def test_lancedb_opens_a_view_by_its_name(tmp_path, views):
    names = [
        "nested_2_2",
        "deletions",
        "tagged",
        "shallow_clone",
        "scalar_index",
        "vector_index",
        "text_index",
    ]
    cases = [corpus.build(tmp_path / name, name) for name in names]
    assert compare_in_child(cases, views, sys.executable, by_lancedb=True) == set(names)


@pytest.mark.parametrize("seed", range(8))
def test_every_version_of_a_random_history(maker, views, seed):
    history, rng = History(maker, seed), random.Random(seed)
    for step in range(14):
        history.step()
        columns = history.projection()
        view = View(maker.uri, views / f"{step}-local", columns=columns)
        assert view.fill_as_planned() == []
        everything, selected = truth(Reading(maker.uri)), truth(Reading(maker.uri, columns=columns))
        assert_reads(view, everything)
        with gone(maker.uri):
            assert_reads(view, selected, columns=columns)
        scattered(view := View(maker.uri, views / f"{step}-mixed"), rng)
        assert_reads(view, everything)


@pytest.mark.parametrize("release", ["0.5.9", "0.8.21", "0.16.1", "0.25.2", "0.38.3"])
def test_a_table_of_an_old_release(tmp_path, views, release):
    table = shutil.copytree(Path(__file__).with_name("old_releases") / release, tmp_path / "t")
    # Today's Lance cannot read the column that 0.5.9 merged in.
    version, last = (3, "items") if release == "0.5.9" else (None, "extra")
    for columns in (["id"], ["s.b"], [last]):
        view = View(table, views / columns[0], columns=columns, version=version)
        assert view.fill_as_planned() == []
        assert_reads(view, truth(Reading(str(table), version)))
        selected = truth(Reading(str(table), version, columns=columns))
        with gone(table):
            assert_reads(view, selected, columns=columns)
