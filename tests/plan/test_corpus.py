"""Plans against the bytes that pylance really reads, over the whole corpus."""

import statistics
from pathlib import Path

import lance
import pyarrow as pa
import pytest

from ..support import corpus, judging
from ..support.corpus import struct
from ..support.tracer import Job, missed, total, trace_all, zeroed_except
from .test_steps import together


def test_no_job_reads_outside_its_plan_and_scans_are_planned_tightly(tmp_path):
    cases = [corpus.build(tmp_path / name, name) for name in corpus.CASES]
    work = [(case, job) for case in cases for job in judging.jobs_of(case)]
    jobs = [job for _, job in work]
    plans = [judging.plan(job.table, **judging.options_for(job)) for job in jobs]
    traces = judging.assert_covered(jobs, plans)
    for job, plan in list(zip(jobs, plans, strict=True))[::3]:
        steps = judging.plan(job.table, **judging.options_for(job), partial=True).steps
        assert together(steps.files) == together([plan.files]), job
    ratios = []
    for (case, job), plan, trace in zip(work, plans, traces, strict=True):
        if "legacy" not in case.name:
            assert plan.warnings == (), job
            ratios += [plan.bytes / total(trace.ranges)] if job.access == "scan" else []
    assert statistics.median(ratios) <= 1.02
    assert statistics.quantiles(ratios, n=10)[-1] <= 1.25


@pytest.mark.parametrize("turns", [(0,), (3, -2, -1)])
def test_results_are_the_same_with_every_unplanned_byte_zeroed(tmp_path, turns):
    """Each round zeroes all tables at once, each down to the plan of one of its jobs."""
    queues = [judging.jobs_of(corpus.build(tmp_path / name, name)) for name in corpus.CASES]
    for turn in turns:
        jobs = [queue[turn % len(queue)] for queue in queues]
        keep = {}
        for job in jobs:
            keep |= judging.ranges_of(judging.plan(job.table, **judging.options_for(job)))
        expected = trace_all(jobs, strace=False)
        with zeroed_except(tmp_path, keep):
            got = trace_all(jobs, strace=False)
        assert [(t.error, t.digest) for t in got] == [(None, t.digest) for t in expected]


def test_zeroing_notices_a_plan_for_the_wrong_column(maker):
    maker.write()
    job = Job(maker.uri, ["text"])
    traces = judging.traced([job])
    wrong = judging.plan(maker.uri, columns="id")
    assert missed(traces[0].ranges, judging.ranges_of(wrong))
    with pytest.raises(AssertionError):
        judging.assert_same_when_zeroed(maker.home, [job], wrong, traces)


def test_tables_written_by_old_releases():
    tables = [str(path.parent) for path in Path(__file__).parent.glob("old_releases/*/_versions")]
    projections = [["id"], ["extra"], ["s.b"], ["items", "extra"]]
    assert len(tables) == 5
    jobs = [Job(t, c, access) for t in tables for c in projections for access in ("scan", "take")]
    for job in jobs:
        if job.table.endswith("0.5.9"):  # today's Lance cannot read the column that it merged in
            job.version, job.columns = 3, [name for name in job.columns if name != "extra"] or None
    judging.assert_covered(jobs)


def test_a_reader_with_a_larger_block_size_is_covered(maker):
    maker.write()
    judging.assert_covered([Job(maker.uri, ["id", "vec"], block_size=65536)])


@pytest.mark.parametrize("name", ["blob_v1_2_0", "blob_v1_2_1", "blob_v2_2_2", "blob_managed"])
def test_blob_payloads_are_planned_tightly_and_only_when_wanted(tmp_path, name):
    case = corpus.build(tmp_path, name)
    (trace,) = judging.traced([Job(case.table, ["blob"], "blobs")])
    plan = judging.plan(case.table, columns="blob")
    assert plan.bytes <= 1.05 * total(trace.ranges)
    assert max(len(file.ranges) for file in plan.files) <= 4
    assert judging.plan(case.table, columns="blob", blobs=False).bytes < plan.bytes / 20


@pytest.mark.parametrize("name", ["blob_v2_2_2", "blob_managed"])
def test_blobs_are_found_after_a_rename_a_clone_and_a_compaction(tmp_path, name):
    table = lance.dataset(corpus.build(tmp_path, name).table)
    table.alter_columns({"path": "blob", "name": "clip"})
    clone = str(tmp_path / "clone.lance")
    table.shallow_clone(clone, table.version)
    lance.dataset(clone).delete("id = 1")
    lance.dataset(clone).optimize.compact_files()
    jobs = [Job(clone, ["clip"], "blobs", version=version) for version in (table.version, None)]
    judging.assert_covered(jobs)


def test_external_blobs_in_a_base_are_found(maker):
    (base := maker.home / "media").mkdir()
    for number in range(3):
        (base / f"{number} a.bin").write_bytes(maker.rng.bytes(50_000))
    values = [lance.Blob.from_uri((base / f"{number} a.bin").as_uri()) for number in range(3)]
    bases = [lance.DatasetBasePath(base.as_uri(), name="media")]
    maker.write(corpus.blob_table(maker, values), initial_bases=bases)
    judging.assert_covered([Job(maker.uri, ["blob"], "blobs")])


def test_a_blob_inside_a_struct_is_found(maker):
    blobs = lance.blob_array([maker.rng.bytes(size) for size in [100, 200_000, 5_000_000]])
    fields = [pa.field("n", pa.int64()), lance.blob_field("clip")]
    media = pa.StructArray.from_arrays([maker.ints(3), blobs], fields=fields)
    lance.write_dataset(pa.table({"media": media}), maker.uri)
    judging.assert_covered([Job(maker.uri, ["media.clip"], "blobs")])
    assert judging.plan(maker.uri, columns="media.n").bytes < 20_000


def test_a_table_of_n_dimensional_variables(maker):
    """As lance-nd writes them: many structs, sparse fragments, a widened one, an aborted writer."""

    def variable(kind=None):
        values = maker.lists(20, pa.array(range(200), kind or pa.int32()))
        names = maker.lists(20, maker.strings(40))
        return struct(values=values, dim_names=names, dim_sizes=maker.lists(20, maker.ints(40)))

    wide = pa.table({f"v{number}": variable() for number in range(1500)})
    table = lance.write_dataset(wide, maker.uri)
    lance.write_dataset(wide.select(["v1", "v700"]), maker.uri, mode="append")
    table = lance.dataset(maker.uri)
    table.add_columns(pa.field("late", wide["v0"].type))
    lance.write_dataset(pa.table({"late": variable()}), maker.uri, mode="append")
    table = lance.dataset(maker.uri)
    table.drop_columns(["v700"])
    table.add_columns(pa.table({"v700": pa.concat_arrays([variable(pa.int64())] * 3)}))
    staged = lance.fragment.write_fragments(wide.select(["v1"]), maker.uri)[0].files[0].path
    projections = [["v1"], ["v700"], ["late"], ["v1499.values", "v2.dim_names"]]
    judging.assert_covered([Job(maker.uri, c, a) for c in projections for a in ("scan", "take")])
    plan = judging.plan(maker.uri, columns="v1*")
    assert not any(file.path.endswith(staged) for file in plan.files)
    assert plan.bytes < 0.6 * plan.table_bytes
