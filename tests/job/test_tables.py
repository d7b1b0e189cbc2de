"""Several tables under one `exec`, placeholders, progress and the report."""

import json
import re
import sys

import lance
import pytest

from ..support import jobs
from ..support.commands import daemon, run, run_json, with_metrics
from ..support.processes import until
from ..support.sites import MIB, rows, write

_BOTH = """import argparse, lance
parser = argparse.ArgumentParser()
parser.add_argument("--train"), parser.add_argument("--val")
for path in filter(None, vars(parser.parse_args()).values()):
    print(sum(lance.dataset(path).to_table(["id", "fat"])["id"].to_pylist()))"""
TRAIN = ("--", sys.executable, "-c", _BOTH, "--train", "{PREFETCHD_PATH}")
BOTH = (*TRAIN, "--val={PREFETCHD_PATH_2}")


@pytest.fixture
def val(lake):
    """A table in another bucket."""
    lake.server.make_bucket("other")
    url = "s3://other/val.lance"
    lance.write_dataset(rows(300, 5000, 10_000), url, **lake.writing)
    return url


def report_of(path):
    report = json.loads(path.read_text())
    assert report["schema"] == 1
    return report["tables"]


def test_a_script_with_two_options_runs_unchanged_and_then_asks_for_nothing(lake, way, val):
    lake.write(count=600)
    report, sums = lake.home / "report.json", f"{sum(range(600))}\n{sum(range(5000, 5300))}\n"
    words = (lake.url, "-c", "id,fat", "--and", val, "--report", report, "-c", "fat,id")
    before = lake.traffic()
    done = run("exec", *words, "--wait", *BOTH, env=lake.env)
    first, second = report_of(report)
    assert done.stdout == sums and [first["table"], second["table"]] == [lake.url, val]
    assert [line.split(": ")[1] for line in done.stderr.splitlines()[-2:]] == [lake.url, val]
    counted = (lake.traffic() - before).bytes_of_gets
    assert first["fetched_bytes"] + second["fetched_bytes"] == pytest.approx(counted, rel=0.01)
    for own, size in ((first, 6e6), (second, 3e6)):
        assert size < own["admitted_bytes"] == own["planned_bytes"] <= own["fetched_bytes"]
        assert own["fetched_bytes"] < 1.1 * size and own["seconds_to_warm"] > 0
        assert (own["version"], own["opened"], own["already_cached_bytes"]) == (1, True, 0)
    with lake.proxy.frozen(limit=60):
        assert run("exec", *words, "--timeout", "30s", *BOTH, env=lake.env).stdout == sums
    again = report_of(report)
    assert [own["fetched_bytes"] for own in again] == [0, 0]
    assert again[1]["already_cached_bytes"] == second["fetched_bytes"]


def test_tables_share_one_worker_and_take_the_room_in_their_order(lake, way, val):
    lake.write(fragments=4, count=300)
    for order in ((lake.url, val), (val, lake.url)):
        cache = ("--cache-size", "13MiB", "--cache-dir", lake.home / f"c{len(order[0])}")
        words = (order[0], f"--and={order[1]}", *cache, "--report", lake.home / "report.json")
        with jobs.job(*words, "--wait", env=lake.env) as job:
            commands = "".join(jobs.command_lines(job.process.pid))
            assert commands.count("prefetchd.worker") == 1 >= commands.count("prefetchd.mount")
        first, second = report_of(lake.home / "report.json")
        assert first["admitted_bytes"] == first["planned_bytes"]
        assert second["admitted_bytes"] < second["planned_bytes"]


def test_a_policy_a_path_and_a_url_go_together(lake, val, home):
    lake.write()
    write(home / "near.lance")
    show = "echo $PREFETCHD_VERSION_3 $PREFETCHD_PATH $PREFETCHD_PATH_2 $PREFETCHD_PATH_3"
    report = home / "report.json"
    with daemon(lake.attach().policy()) as d:
        d.wait()
        words = ("t", "--and", val, "--and", lake.path / "t.lance", "-c", "id", "--report", report)
        done = run(
            "exec", *words, "--wait", "--socket", d.socket, "--", "sh", "-c", show, env=lake.env
        )
    version, *paths = done.stdout.split()
    assert version == "1" and len(set(paths)) == 3 and all(map(jobs.is_view, paths))
    assert [own["fetched_bytes"] > 0 for own in report_of(report)] == [False, True, False]
    words = (home / "near.lance", "--and", lake.path / "t.lance", "--wait", "--report", report)
    run("exec", *words, "--", "true")
    assert all(own["admitted_bytes"] and own["opened"] is None for own in report_of(report))


def test_placeholders_are_only_ours_and_never_those_of_a_shell(home):
    write(table := home / "a {b} $c.lance")
    words = ["{PREFETCHD_PATH}", "v={PREFETCHD_VERSION}{PREFETCHD_BRANCH}", "${PREFETCHD_PATH}"]
    words += ["{HOME}", "{}", '{"a": {PREFETCHD_VERSION}}', "{PREFETCHD_PATH_2}"]
    done = run("exec", table, "--", "printf", "%s\n", *words)
    assert done.stdout.splitlines() == [str(table), "v=1", *words[2:5], '{"a": 1}', words[-1]]
    assert "{PREFETCHD_PATH_2} is left as it is" in done.stderr


def test_mistakes_in_the_command_line_are_found_before_the_job_runs(home):
    write(table := home / "t.lance")
    mistakes = {
        "--and": (table, table),
        "TABLE": (table, "--and"),
        "nope": (table, "--and", table, "-c", "nope", "--report", home / "report.json"),
        "--report": (table, "--report", home / "absent/report.json"),
        "--rate": (table, "--rate", "fast"),
    }
    for cause, words in mistakes.items():
        done = run("exec", *words, "--", "echo", "ran", code=2)
        assert cause in done.stderr.splitlines()[-1] and not done.stdout
    assert "nope" in json.loads((home / "report.json").read_text())["error"]["message"]


def test_a_job_that_never_opens_its_path_is_told_so(lake, way, val):
    lake.write()
    words = (lake.url, "--and", val, "-c", "id", "--report", report := lake.home / "report.json")
    own_way = ("--", sys.executable, "-c", _BOTH, "--train", lake.url, "--val={PREFETCHD_PATH_2}")
    lines = run("exec", *words, *own_way, env=lake.env).stderr.splitlines()
    assert re.search(f"all columns of {lake.url} are fetched, about 9\\d\\d.* KiB", lines[0])
    assert sum("all columns" in line for line in lines) == 1
    assert f"{lake.url}: the job never opened $PREFETCHD_PATH," in lines[-1]
    assert "{PREFETCHD_PATH}" in lines[-1] and "never" not in lines[-2]
    assert [own["opened"] for own in report_of(report)] == [False, True]


def test_all_columns_of_a_mounted_table_are_sized_even_for_a_short_job(home):
    write(home / "t.lance")
    assert re.search(
        "all columns .* about [1-9]", run("exec", home / "t.lance", "--", "true").stderr
    )


def test_a_long_warm_tells_how_far_it_is_unless_it_is_to_be_quiet(lake, way):
    lake.write(count=2000)
    words = (lake.url, "-c", "fat", "--rate", "1MB/s", "--concurrency", "1", "--no-wait")
    apart = lake.env | {"PREFETCHD_CACHE_DIR": str(lake.home / "apart")}
    with jobs.job(*words, "--quiet", env=apart) as quiet, jobs.job(*words, env=lake.env) as job:
        line = job.process.stderr.readline()
        assert re.fullmatch(r"prefetchd: warming: [\d.]+ \w+ of 19.1 MiB.*\n", line)
        warming = until(lambda: run_json("cache", "list", env=lake.env)["tables"][0].get("warming"))
        assert warming["done_bytes"] < warming["admitted_bytes"] > 19 * MIB
        assert " of 19.1 MiB" in run("cache", "list", env=lake.env).stdout
        assert len(quiet.end().splitlines()) == 1


def test_concurrency_is_for_all_of_a_jobs_tables_together(lake, val):
    def rule(request):
        at_once.append(request)
        most.append(len(at_once))
        answer = request.forward()
        at_once.remove(request)
        return answer

    lake.write(fragments=8, count=300)
    at_once, most, lake.gated().rule = [], [], rule
    env = lake.env | jobs.without_fuse(lake.home)
    run("exec", lake.url, "--and", val, "--concurrency", "2", "--", "true", env=env)
    assert max(most) <= 2 and len(most) > 16


def test_the_metrics_have_the_mounts_own_counters(lake):
    def counters():
        found = re.findall(r'prefetchd_mount_(\w+)_total\{mount="(.*)"\} (\S+)', d.metrics())
        return {name: float(value) for name, point, value in found if point == str(lake.path)}

    lake.write()
    lake.client.put("train/other", bytes(8 * MIB))
    before = lake.attach("--cache-size", "6MiB").traffic()
    with daemon(with_metrics() | lake.policy()) as d:
        d.wait()
        (lake.path / "other").read_bytes()
        fetched = pytest.approx((lake.traffic() - before).bytes_of_gets, rel=0.01)
        until(lambda: counters().get("origin_bytes") == fetched)
        assert all(counters()[name] > 0 for name in ("hits", "misses", "evictions"))
