"""Time-series plans against the package's own queries."""

import json
import random
import time

import pyarrow as pa
import pytest

from prefetchd import PrefetchError

from ..support import judging, series
from ..support.commands import run, run_json
from ..support.series import DAY, START
from ..support.sites import write
from ..support.tracer import Job, total
from .test_mutations import ROUNDS, mutated


def query(path, columns, since, until):
    sql = f"select {columns} from t where ts >= {since} and ts <= {until} order by ts"
    return Job(str(path), access="sql", query={"sql": sql})


def assert_sufficient(path, job, plan):
    traces = judging.assert_covered([job], [plan])
    judging.assert_same_when_zeroed(path, [job], plan, traces)
    return total(traces[0].ranges)


@pytest.fixture
def days(tmp_path):
    series.append_days(series.create(tmp_path), range(3), columns=3)
    return tmp_path


def test_queries_are_covered_through_every_kind_of_commit(tmp_path):
    table = series.create(tmp_path)
    since, until = "2026-01-02T03:00:00Z", "2026-01-03T12:00:00Z"
    follower = judging.Follower(
        tmp_path, columns="c1,extra", missing_columns="warn", since=since, until=until
    )
    assert follower.plan().bytes > 0  # no schema yet

    def check(columns):
        assert_sufficient(
            tmp_path, query(tmp_path, columns, f"'{since}'", f"'{until}'"), follower.plan()
        )

    series.append_days(table, range(2), columns=4)
    check("c1")
    table.add_columns(pa.schema([("extra", pa.struct([("x", pa.int64()), ("y", pa.string())]))]))
    rows = series.readings(START + 2 * DAY, columns=4)
    table.append(rows.append_column("extra", pa.array([{"x": 1, "y": "y"}] * len(rows))))
    check("c1, extra")
    table.optimize()
    check("c1, extra")
    changed = rows.select(["ts", "sensor", "c2"]).rename_columns(["ts", "sensor", "c1"])
    table.update_rows(changed.slice(0, 9), columns=["c1"], expected_version=table.version())
    check("c1, extra")


def test_two_columns_and_a_tenth_of_the_time_are_planned_tightly(tmp_path):
    series.append_days(series.create(tmp_path), range(10))
    since, until = "2026-01-04T07:00:00Z", "2026-01-05T07:00:00Z"
    plan = judging.plan(tmp_path, columns="c3,c11", since=since, until=until)
    read = assert_sufficient(tmp_path, query(tmp_path, "c3, c11", f"'{since}'", f"'{until}'"), plan)
    assert plan.bytes <= 1.25 * read
    assert plan.bytes < plan.table_bytes / 20


@pytest.mark.parametrize(("kind", "start"), [("int64", -5000), ("uint64", 2**63 - 5000)])
def test_integer_indexes(tmp_path, kind, start):
    table = series.create(tmp_path, kind)
    rows = series.readings(start, 10_000, 1, 3, pa.type_for_alias(kind))
    table.append(rows, max_rows_per_row_group=1000)
    since, until = start + 4500, start + 5500
    plan = judging.plan(tmp_path, columns="c1", since=since, until=until)
    assert_sufficient(tmp_path, query(tmp_path, "c1", since, until), plan)
    assert plan.bytes < judging.plan(tmp_path, columns="c1").bytes / 3
    assert "integer index" in run("plan", tmp_path, "--since", "7d", code=2).stderr


@pytest.mark.parametrize(
    "since",
    [
        "2026-01-03",
        "2026-01-03 00:00",
        "2026-01-03t00:00:00z",
        "2026-01-02T19:00:00-05:00",
        "2026-01-03 05:30 +0530",
        " 2026-01-03  00:00:00.000000000 UTC",
    ],
)
def test_times_as_people_write_them(days, since):
    plan = judging.plan(days, since=since)
    assert plan.share == "of 3 segments, 1 have rows from 2026-01-03T00:00:00Z"


def test_an_age_counts_back_from_now(tmp_path):
    table = series.create(tmp_path)
    for age in (10, 3):
        table.append(series.readings(int(time.time()) - age * DAY, 10, columns=1))
    assert "1 have rows" in judging.plan(tmp_path, since="7d").share
    assert "1 have rows" in judging.plan(tmp_path, until="7d").share
    assert "share is empty" in run("plan", tmp_path, "--since", "1d").stderr


@pytest.mark.parametrize(
    "words",
    [
        ["--tag", "x"],
        ["--where", "c1 > 0"],
        ["--shard", "0/2"],
        ["--indices"],
        ["--since", "5"],
        ["--since", "03/01/2026"],
        ["--since", "1d", "--until", "2d"],
        ["-c", "c9"],
    ],
    ids=" ".join,
)
def test_options_that_do_not_apply_are_refused(days, words):
    run("plan", days, *words, code=2)


def test_a_window_does_not_apply_to_lance(tmp_path):
    write(tmp_path, count=1)
    assert "does not apply" in run("plan", tmp_path, "--since", "7d", code=2).stderr


def test_only_new_commits_are_read_and_none_past_current(tmp_path):
    series.append_days(table := series.create(tmp_path), range(3), columns=1)
    follower = judging.Follower(tmp_path, judging.Recorder)
    follower.plan()
    series.append_days(table, [3], columns=1)
    (tmp_path / "_timeseries_log/0000000006.json").write_text('{"version": 6, "acti')
    follower.reader.read_paths.clear()
    assert follower.plan().version == 5
    read = sorted(path.rpartition("/")[2] for path in follower.reader.read_paths)
    assert len(read) == 3 and {"0000000005.json", "CURRENT"} < set(read)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda meta, _: meta.update(protocol_version=8), "protocol version 8"),
        (lambda meta, _: meta.update(required_reader_features=["zoned"]), "zoned"),
        (lambda _, segment: segment.update(path="../../etc/passwd"), "does not lie inside"),
        (lambda _, segment: segment.pop("index_min"), "damaged commit"),
        (None, "No such file"),
    ],
)
def test_a_bad_log_names_its_file(days, change, said):
    path = days / "_timeseries_log/0000000002.json"
    commit = json.loads(path.read_text())
    path.unlink()
    if change:
        change(commit["actions"][0]["UpdateTableMeta"], commit["actions"][1]["AddSegment"])
        path.write_text(json.dumps(commit))
    error = run_json("warm", days, code=6)["error"]
    assert error["path"] == str(path) and said in error["message"]


def test_mutations_of_commits_and_footers_cause_no_crash(days):
    rng, outcomes = random.Random(0), set()
    victims = [*sorted(days.glob("_timeseries_log/*")), *sorted(days.glob("data/**/*.parquet")) * 2]
    for _ in range(ROUNDS):
        original = (victim := rng.choice(victims)).read_bytes()
        victim.write_bytes(mutated(original, rng, span=2500))
        try:
            outcomes.add(bool(judging.plan(days, since="2026-01-01T09:00").warnings))
        except PrefetchError as error:
            outcomes.add(error.exit_code)
        victim.write_bytes(original)
    assert outcomes == {False, True, 6}
