"""Shards, the newest fragments and row filters, against the real sampler and scanner."""

import lance
import pyarrow as pa
import pytest

from ..support import corpus, judging
from ..support.commands import run, run_json
from ..support.sites import write
from ..support.tracer import Job


def data_files(plan):
    return {file.path for file in plan.files if "/data/" in file.path}


def files_of(table, fragments):
    return {f"{table.uri}/data/{f.metadata.files[0].path}" for f in fragments}


@pytest.mark.parametrize(
    ("nodes", "ranks", "seed", "epoch"),
    [(3, 1, None, None), (2, 4, None, None), (3, 2, 7, 2), (8, 2, 0, None)],
)
def test_each_node_plans_what_its_ranks_read(tmp_path, nodes, ranks, seed, epoch):
    write(tmp_path, fragments=15, count=20).delete("id < 40 OR id = 77")  # so ids are not positions
    jobs, plans, shares = [], [], []
    for node in range(nodes):
        plan = judging.plan(
            tmp_path,
            columns="id,label",
            shard=f"{node}/{nodes}",
            ranks_per_node=ranks,
            shuffle_seed=seed,
            epoch=epoch,
        )
        shares += data_files(plan)
        assert plan.share.startswith("empty") == (not data_files(plan))
        for rank in range(node * ranks, (node + 1) * ranks):
            sampler = {"rank": rank, "world_size": nodes * ranks, "randomize": seed is not None}
            sampler |= {"seed": seed or 0, "epoch": epoch or 0}
            jobs.append(Job(str(tmp_path), ["id", "label"], "sampler", query=sampler))
            plans.append(plan)
    judging.assert_covered(jobs, plans)
    assert sorted(shares) == sorted(data_files(judging.plan(tmp_path)))


def test_a_shard_can_come_from_the_environment(tmp_path):
    write(table := tmp_path / "t", fragments=4, count=2)
    config = tmp_path / "fleet.toml"
    config.write_text(f'[tables.t]\npath = "{table}"\nshard = "${{NODE}}/$NODES"\n')
    words = ("plan", "--config", config, "t")
    assert "shard 1/4" in run_json(*words, env={"NODE": "1", "NODES": "4"})["share"]
    assert "$NODES is not set" in run(*words, env={"NODE": "1"}, code=2).stderr
    assert "0 to N-1" in run(*words, env={"NODE": "4", "NODES": "4"}, code=2).stderr


def test_the_newest_fragments_are_a_window_that_moves(tmp_path):
    write(tmp_path, fragments=30, count=10)
    follower = judging.Follower(tmp_path, judging.Recorder, columns="fat", newest="350kB")
    for _ in range(2):
        table = lance.dataset(str(tmp_path))
        assert data_files(follower.plan()) == files_of(table, table.get_fragments()[-3:])
        write(tmp_path, count=10)
    assert len(follower.reader.read_paths) < 10
    assert "share is empty" in run("plan", tmp_path, "--newest", "1kB").stderr


def test_the_newest_are_chosen_within_the_shard_and_at_the_filters_cost(tmp_path):
    table = write(tmp_path, fragments=12, count=10)
    plan = judging.plan(tmp_path, columns="fat", shard="1/2", where="id < 80", newest="250kB")
    fat = {
        file.path for file in plan.files if file.size > 90_000 and file.ranges == ((0, file.size),)
    }
    assert fat == files_of(table, [table.get_fragment(5), table.get_fragment(7)])


FILTERS = [
    (["vec", "pad", "apart"], "id >= 1200 AND id < 1600"),
    (["num", "text", "s"], "id = 77 OR id = 3999"),
    (["s.b", "pad"], "s.a = 5 AND `odd name` > 0"),
    (["pad", "apart"], "id < 400 AND text LIKE 'a%'"),
    (["pad", "_rowid"], "ID < 0"),
]


@pytest.mark.parametrize("index", [None, "BTREE", "ZONEMAP"])
@pytest.mark.parametrize("changed", [False, True])
def test_a_filtered_scan_is_covered(maker, index, changed):
    rows = maker.basic().append_column("odd name", maker.ints(corpus.ROWS))
    rows = rows.append_column(
        "s", corpus.struct(a=pa.array(range(corpus.ROWS)), b=maker.strings(corpus.ROWS))
    )
    table = maker.write(rows, max_rows_per_file=400)
    table.add_columns({"apart": "concat(text, text)"})  # in files of its own
    if index:
        table.create_scalar_index("id", index)
    followers = [judging.Follower(maker.uri, columns=c, where=where) for c, where in FILTERS]
    if changed:
        assert all(follower.plan().bytes for follower in followers)
        table.delete("id = 77 OR id % 9 = 0")
        table.update({"id": "1300"}, where="id = 3001")
        maker.write(rows.slice(2000, 400), mode="append")  # no match, and newer than the index
    jobs = [Job(maker.uri, c, "query", query={"filter": where}) for c, where in FILTERS]
    plans = [follower.plan() for follower in followers]
    traces = judging.assert_covered(jobs, plans)
    for at in (0, 1):
        judging.assert_same_when_zeroed(maker.home, [jobs[at]], plans[at], [traces[at]])


@pytest.mark.parametrize("index", [None, "BTREE"])
def test_a_filter_on_a_tenth_of_the_fragments_plans_about_a_tenth(maker, index):
    table = maker.write(max_rows_per_file=200)
    if index:
        table.create_scalar_index("id", index)
    tested = judging.plan(maker.uri, columns="id", indices=True).bytes
    projected = judging.plan(maker.uri, columns="pad,vec").bytes
    plan = judging.plan(maker.uri, columns="pad,vec", where="id < 400")
    assert plan.bytes <= 0.11 * projected + tested
    assert plan.share == "of 20 fragments, 2 may match the filter"


def test_an_append_evaluates_only_the_new_fragment(tmp_path):
    write(tmp_path, fragments=5, count=10)
    follower = judging.Follower(tmp_path, columns="fat", where="id % 50 = 0")
    old = data_files(follower.plan())
    write(tmp_path, start=50, count=10)
    for path in old:  # Lance would fail on these now
        open(path, "w").close()
    assert "2 may match" in follower.plan().share


@pytest.mark.parametrize(
    ("where", "reason"), [("nope > 1", "No field named nope"), ("id >", "Expected")]
)
def test_a_bad_filter_is_refused_with_lances_reason(tmp_path, where, reason):
    write(tmp_path, count=1)
    assert reason in run("plan", tmp_path, "--where", where, code=2).stderr


@pytest.mark.parametrize("index", [None, "ZONEMAP"])
def test_a_filtered_plan_covers_a_scan_of_fewer_columns(maker, index):
    """The daemon lets such a job take the policy's hold."""
    table = maker.write(max_rows_per_file=400)
    if index:
        table.create_scalar_index("id", index)
    maker.write(maker.basic().slice(2000, 400), mode="append")
    plan = judging.plan(maker.uri, columns="num,pad,vec", where="id = 77")
    jobs = [Job(maker.uri, [c], "query", query={"filter": "id = 77"}) for c in ("num", "pad")]
    judging.assert_covered(jobs, [plan, plan])
