"""Which columns a selection means, and what a plan says of them."""

import shutil

import lance
import pytest

from prefetchd.errors import ColumnError

from ..support import corpus, judging
from ..support.commands import run, run_json
from ..support.sites import write


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    return corpus.build(tmp_path_factory.mktemp("nested"), "nested_2_2").table


@pytest.mark.parametrize(
    ("options", "same_as"),
    [
        ({"columns": "i*"}, ["id", "ints", "items"]),
        ({"columns": " id , s.a,"}, ["id", "s.a"]),
        ({"columns": "*.b"}, ["s.b", "deep.b"]),
        ({"columns": "`s`.`a`"}, ["s.a"]),
        ({"columns": "s", "exclude_columns": "s.fat,nothing*"}, ["s.a", "s.b"]),
        ({"columns": "deep.b", "exclude_columns": "deep.b.d"}, ["deep.b"]),
        ({"exclude_columns": "[!i]*"}, ["id", "ints", "items"]),
        ({"columns": "id,gone", "missing_columns": "warn"}, ["id"]),
    ],
)
def test_spellings_of_a_selection(nested, options, same_as):
    assert judging.plan(nested, **options).files == judging.plan(nested, columns=same_as).files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "wrods"}, 'did you mean "words"'),
        ({"columns": "ID"}, 'did you mean "id"'),
        ({"columns": "s.fta"}, 'did you mean "s.fat"'),
        ({"exclude_columns": "padd"}, 'did you mean "pad"'),
        ({"columns": "zzz*", "missing_columns": "warn"}, "choose from id, pad"),
        ({"columns": "id", "exclude_columns": "id"}, "also excluded"),
    ],
)
def test_a_wrong_column_suggests_the_fix(nested, options, message):
    with pytest.raises(ColumnError, match=message):
        judging.plan(nested, **options)


def test_the_table_format_shows_each_columns_cost(tmp_path):
    write(tmp_path, fragments=2)
    lines = run("plan", tmp_path, "-c", "fat", "-c", "id").stdout.splitlines()
    shares = {line.split()[0]: float(line.split()[-1].rstrip("%")) for line in lines[2:-1]}
    assert "which fits the budget" in lines[-1]
    assert shares["fat"] > 98 and shares["id"] < 1 and "label" not in shares


def test_manifest_only_plans_what_opening_reads(tmp_path):
    write(tmp_path)
    (file,) = run_json("plan", tmp_path, "--manifest-only")["files"]
    assert file["path"].endswith(".manifest") and file["ranges"] == [[0, file["size"]]]


def test_the_juicefs_format(tmp_path):
    write(table := tmp_path / "a [b] c")
    manifest, data = run_json("plan", table, "-c", "id")["files"]
    spans = ";".join(f"{start}-{stop}" for start, stop in data["ranges"])
    lines = run("plan", table, "-c", "id", "--format", "juicefs").stdout.splitlines()
    assert lines == [manifest["path"], f"{data['path']} [{spans}]"]

    table.rename(awkward := tmp_path / "a\nb")
    refused = run("plan", awkward, "--format", "juicefs", code=2)
    assert refused.stdout == "" and len(refused.stderr.splitlines()) == 1


def test_an_append_reads_only_the_manifest_and_the_new_file(tmp_path):
    write(tmp_path, fragments=20, count=5)
    follower = judging.Follower(tmp_path, judging.Recorder, columns="id")
    before = {file.path for file in follower.plan().files}
    write(tmp_path, count=5)
    follower.reader.read_paths.clear()
    new = {file.path for file in follower.plan().files} - before
    assert follower.reader.read_paths == new and len(new) == 2


def test_a_table_made_anew_is_planned_anew(tmp_path):
    follower = judging.Follower(table := tmp_path / "t", columns="id")
    write(table).delete("id = 1")
    follower.plan()
    shutil.rmtree(table)
    write(table, count=7)
    lance.dataset(table).delete("id = 2")
    assert follower.plan() == judging.plan(table, columns="id")
