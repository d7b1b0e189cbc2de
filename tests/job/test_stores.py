"""A job on a store that fails, refuses, or answers unlike S3."""

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import lance
import pytest

import prefetchd
from prefetchd.io.bucket import BucketReader
from prefetchd.system.manifests import manifest_name

from ..support import jobs, mounts, s3
from ..support.commands import daemon, run, run_json
from ..support.gateway import Answer, refusal
from ..support.processes import until
from ..support.sites import NARROW, reading, rows, start_reader

SHOW = ("--", "sh", "-c", "echo $PREFETCHD_VERSION $PREFETCHD_PATH")
_IDS = """import lance, os
table = lance.dataset(os.environ["PREFETCHD_PATH"], version=int(os.environ["PREFETCHD_VERSION"]))
print(sum(table.to_table(["id", "fat"])["id"].to_pylist()))"""
SUM = ("--", sys.executable, "-c", _IDS)
IMPATIENT = {"OBJECT_STORE_CLIENT_MAX_RETRIES": "1"}


def sum_of(lake):
    return f"{sum(lake.table().to_table(['id'])['id'].to_pylist())}\n"


def failing(times, answer):
    left = iter(range(times))
    return lambda request: request.forward() if next(left, None) is None else answer


def for_data(rule):
    return lambda r: rule(r) if "/data/" in r.key and not r.is_listing else r.forward()


@pytest.mark.parametrize("answer", [refusal(503, "SlowDown"), None], ids=["503", "reset"])
def test_a_bad_start_is_ridden_out_as_lance_would_or_until_the_timeout(lake, answer):
    lake.write()
    gate = lake.gated()
    gate.rule = failing(5, answer)
    assert run("exec", lake.url, *SHOW, env=lake.env).stdout.startswith("1 /")
    gate.rule = failing(4, answer)
    stderr = run("exec", lake.url, *SHOW, env=lake.env | IMPATIENT, code=5).stderr
    assert lake.url in stderr and "keys" not in stderr and "try again" in stderr
    for words in (("exec", lake.url, "--timeout", "1m", *SHOW), ("plan", lake.url, "--timeout=1m")):
        gate.rule = failing(4, answer)
        run(*words, env=lake.env | IMPATIENT)


def test_a_timeout_says_what_was_waited_for(lake):
    lake.gated().rule = lambda _: refusal(503, "SlowDown")
    stderr = run("exec", lake.url, "--timeout", "8s", *SHOW, env=lake.env, code=3).stderr
    assert "503 SlowDown" in stderr.splitlines()[-1]


@pytest.mark.parametrize("place", ["its own mount", "the node's mount"])
def test_a_job_that_waits_for_the_store_says_why_and_goes_on(lake, place):
    mounts.require_fuse()
    lake.write(count=600)
    table = lake.url if place == "its own mount" else lake.attach().path / "t.lance"
    with jobs.job(table, "-c", "id", "--wait", env=lake.env) as job:
        lake.proxy.set(mode="503")
        reader = start_reader(job.path, ["id", "fat"])
        line = job.process.stderr.readline()
        assert "waiting for s3://lake" in line and "503" in line
        lake.proxy.set(mode="up")
        assert reading(reader) == lake.expected(["id", "fat"])
        assert job.end().count("so far") <= 1


def _listed_as(etag):
    def rule(request):
        answer = request.forward()
        if request.is_listing:
            answer.body = re.sub(rb"<ETag>([^<]*)</ETag>", etag, answer.body)
        return answer

    return rule


def _one_listed_otherwise(request):
    answer = request.forward()
    if request.is_listing and "data" in request.key:
        last = re.findall(rb"<ETag>[^<]*?([0-9a-f]{32})", answer.body)[-1:]
        answer.body = answer.body.replace(*last, last[0][::-1]) if last else answer.body
    return answer


def _with_header(etag, *methods):
    def rule(request):
        answer = request.forward()
        if request.method in methods and (own := answer.headers.pop("etag", None)) and etag:
            answer.headers["etag"] = etag.format(own.strip('"'))
        return answer

    return rule


ETAGS = {
    "listed empty": _listed_as(b"<ETag></ETag>"),
    "not listed": _listed_as(b""),
    "listed all alike": _listed_as(b'<ETag>"00000000000000000000000000000000-1"</ETag>'),
    "one listed otherwise": _one_listed_otherwise,
    "weak": _with_header('W/"{}"', "GET", "HEAD"),
    "unquoted": _with_header("{}", "GET", "HEAD"),
    "another for a GET": _with_header('"{}-gzip"', "GET"),
    "none for a GET": _with_header(None, "GET"),
    "none for a HEAD": _with_header(None, "HEAD"),
}


@pytest.mark.parametrize("kind", ETAGS)
def test_any_etags_give_the_right_bytes_and_never_a_mix(lake, monkeypatch, kind):
    old, new = (os.urandom(2 << 20) for _ in range(2))
    lake.client.put("train/data/a", b"first")
    lake.client.put("train/data/f", old)
    lake.gated().rule = ETAGS[kind]
    for name, value in lake.env.items():
        monkeypatch.setenv(name, value)
    source = BucketReader("s3://lake/train")
    _, file = source.walk("s3://lake/train/data")
    assert source.read(file, 0, 10) == old[:10]
    directory = lake.attach().path / "data"
    assert sorted(os.listdir(directory)) == ["a", "f"]
    with (directory / "f").open("rb", buffering=0) as opened:
        assert opened.read(10) == old[:10]
        lake.client.put("train/data/f", new)
        with pytest.raises(OSError):
            os.pread(opened.fileno(), 10, len(old) - 10)
    with pytest.raises(prefetchd.PrefetchError, match="replaced"):
        source.read(file, 10, 20)
    until(lambda: (directory / "f").read_bytes() == new, limit=20)


@pytest.mark.parametrize("kind", ["listed empty", "one listed otherwise", "another for a GET"])
def test_a_table_is_cached_whatever_its_etags(lake, way, kind):
    lake.write(fragments=14, count=10, fat_bytes=100)
    (gate := lake.gated()).rule = ETAGS[kind]
    assert run("exec", lake.url, "--wait", *SUM, env=lake.env).stdout == sum_of(lake)
    gate.requests.clear()
    done = run("exec", lake.url, "--wait", *SUM, env=lake.env)
    assert done.stdout == sum_of(lake) and "prefetchd: 0 B came" in done.stderr


def test_a_refusal_gives_the_stores_reason_and_the_users_url(lake):
    lake.write(count=600)
    reason = "not authorized to perform: kms:Decrypt"
    gate, refused = lake.gated(), refusal(403, "AccessDenied", reason)
    gate.rule = for_data(lambda request: refused if request.method == "GET" else request.forward())
    table = lake.attach().path / "t.lance"
    for words in (
        ("warm", lake.url),
        ("warm", table),
        ("plan", table),
        ("exec", lake.url, "--wait", "--where", "id < 5", *SHOW),
    ):
        stderr = run(*words, env=lake.env, code=5).stderr
        assert reason in stderr and f"{lake.url}/data/" in stderr, stderr
        assert not re.search("allow_other|mount's log|prefetchd-job-", stderr)
    gate.rule = for_data(lambda _: refused)
    stderr = run("exec", lake.url, "-c", "id", *SUM, env=lake.env, code=1, tracebacks=True).stderr
    assert re.search(f"prefetchd: .*{lake.url}/data/.*{reason}", stderr)


def _whole(request):
    del request.headers["range"]
    return Answer(200, {"etag": '"x"'}, bytes(100_000))


LASTING = {
    "501 NotImplemented": for_data(lambda _: refusal(501, "NotImplemented")),
    "restore it": for_data(lambda _: refusal(403, "InvalidObjectState")),
    "ignores byte ranges": for_data(lambda r: _whole(r) if "range" in r.headers else r.forward()),
    "no listing": lambda _: Answer(200, {}, b"<html><p>Sign in to this network<br></html>"),
    "redirects in a loop": lambda request: Answer(307, {"location": request.target}),
    "400 InvalidRequest": for_data(lambda _: refusal(400, "InvalidRequest", "needs SSE-C")),
}


@pytest.mark.parametrize("cause", LASTING)
def test_what_no_retry_can_mend_is_an_error_at_once(lake, cause):
    lake.write()
    (gate := lake.gated()).rule = LASTING[cause]
    stderr = run("exec", lake.url, "--wait", "--timeout=1m", *SHOW, env=lake.env, code=5).stderr
    assert cause in stderr and len(gate.requests) < 40


def test_a_reader_of_the_mount_is_not_kept_waiting_by_an_answer_that_stays_short(lake):
    def short(request):
        answer = request.forward()
        answer.body = answer.body[:-1]
        return answer

    lake.client.put("train/data/f", bytes(1000))
    gate, path = lake.gated(), lake.attach().path / "data/f"
    gate.rule = for_data(lambda r: short(r) if r.method == "GET" else r.forward())
    with pytest.raises(OSError):
        path.read_bytes()
    assert "too few bytes" in lake.mount.log.read_text()


def test_plain_http_behind_an_https_endpoint_is_named(lake):
    env = lake.env | {"AWS_ENDPOINT": lake.gated().url.replace("http", "https")}
    assert "TLS" in run("plan", lake.url, "--timeout", "1m", env=env, code=5).stderr


def test_versions_are_found_without_listing_them_all(lake):
    lake.write()
    newest = lake.write(start=1000).version
    versions = "train/t.lance/_versions"
    # Old versions, to a listing. They sort after the two that are real.
    names = [f"{versions}/{manifest_name(0, True)[:-9]}.manifest.{n:04}" for n in range(1100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: lake.client.put(key, b"x"), names))
    gate = lake.gated()

    def listings(*words, code=0):
        gate.requests.clear()
        done = run(*words, env=lake.env, code=code)
        return done.stdout + done.stderr, [r.key for r in gate.requests if r.is_listing]

    for table in (lake.url, lake.attach().path / "t.lance"):
        said, listed = listings("exec", table, "--wait", "--version", "1", *SHOW)
        assert (
            said.startswith("1 ") and f"{versions}/" not in listed[1:] + listed[: table == lake.url]
        )
        said, listed = listings("latest", table)
        assert int(said) == newest and listed.count(f"{versions}/") == 1
    gate.requests.clear()
    for _ in range(20):  # as when one job follows another, for longer than an answer is fresh
        for version in (1, newest):
            os.stat(table / "_versions" / manifest_name(version, True))
        time.sleep(0.1)
    assert f"{versions}/" not in [r.key for r in gate.requests if r.is_listing]
    said, listed = listings("exec", lake.url, "--version", "99", "--timeout=1m", *SHOW, code=6)
    assert f"the latest is {newest}" in said and len(listed) <= 2


def test_the_latest_of_names_that_count_up_is_not_taken_from_the_first_page(lake):
    for start in range(11):
        options = {"mode": "append", "enable_v2_manifest_paths": False, **lake.writing}
        lance.write_dataset(rows(1, start, 10), lake.url, **options)
    names = [f"train/t.lance/_versions/10.manifest.{n:04}" for n in range(1000)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: lake.client.put(key, b"x"), names))
    assert run("latest", lake.url, env=lake.env).stdout == "11\n"
    assert run_json("plan", lake.url, "--version", "9", env=lake.env)["version"] == 9


def _only(prefix, may_list, hides_absence):
    def rule(request):
        answer = request.forward()
        is_out = not request.key.startswith(prefix) or (request.is_listing and not may_list)
        is_hidden = hides_absence and answer.status == 404
        return refusal(403, "AccessDenied") if is_out or is_hidden else answer

    return rule


@pytest.mark.parametrize("hides_absence", [False, True], ids=["S3", "older Ceph"])
def test_keys_for_the_tables_prefix_alone_do_for_every_command(lake, hides_absence):
    lake.write().tags.create("prod", 1)
    lake.gated().rule = _only("train/t.lance/", True, hides_absence)
    for words in (["plan"], ["latest", "--tag=prod"], ["warm"], ["verify"], ["doctor"]):
        done = run(words[0], lake.url, *words[1:], env=lake.env)
        assert "403" not in done.stdout + done.stderr
    done = run("exec", lake.url, "-c", "id", "--wait", *SUM, env=lake.env)
    assert done.stdout == sum_of(lake) and "403" not in done.stderr
    assert (
        "no version 7" in run("exec", lake.url, "--version=7", *SHOW, env=lake.env, code=6).stderr
    )
    with mounts.builtin_mount(lake.url, env=lake.env) as mount:
        with daemon({"tables.t": {"path": mount.path, "columns": NARROW}}) as d:
            assert d.wait() == 1
            d.reaches(state="warm", warm_version=lake.write(start=1000).version)


def test_a_given_version_needs_only_the_right_to_get_objects(lake, way):
    lake.write(fragments=14, count=10, fat_bytes=200_000 // (1 + 99 * (way != "fuse")))
    lake.table().delete("id = 3")
    lake.gated().rule = _only("train/t.lance/", False, True)
    done = run("exec", lake.url, "-c", "id", "--version", "2", "--wait", *SUM, env=lake.env)
    assert done.stdout == sum_of(lake) and "403" not in done.stderr
    assert run_json("plan", lake.url, "--version", "2", env=lake.env)["complete"]
    stderr = run("plan", lake.url, "--version", "3", env=lake.env, code=5).stderr
    assert "403" in stderr and "no version 3" in stderr


def test_a_scheme_that_cannot_be_cached_runs_on_its_url(lake, tmp_path):
    table = lance.write_dataset(rows(10, 0, 10), tmp_path / "t.lance")
    lance.write_dataset(rows(10, 10, 10), table.create_branch("trial"), mode="append")
    url = f"file-object-store://{tmp_path}/t.lance"
    done = run("exec", url, *SHOW)
    assert done.stdout == f"1 {url}\n" and "running uncached" in done.stderr
    assert run("exec", url, "--branch", "trial", *SHOW).stdout == f"2 {url}/tree/trial\n"
    assert run("latest", url).stdout == "1\n"
    assert "drop --wait" in run("exec", url, "--wait", *SHOW, code=2).stderr
    done = run("exec", "nowhere://x/t.lance", *SHOW, env={"PREFETCHD_VERSION": "9"})
    assert done.stdout == "nowhere://x/t.lance\n" and "no version is chosen" in done.stderr


def test_a_store_that_only_lance_can_read_runs_uncached(lake):
    def rule(request):
        answer = request.forward()
        for name in ("etag", "last-modified"):
            answer.headers.pop(name, None)
        return answer

    lake.write()
    lake.gated().rule = rule
    done = run("exec", lake.url, "--version", "1", *SUM, env=lake.env)
    assert done.stdout == sum_of(lake) and re.search("uncached: .*neither ETags", done.stderr)


def test_storage_options_reach_every_process_and_the_job(lake, way, monkeypatch):
    lake.write(count=600)
    env = lake.env | {"AWS_ENDPOINT": os.environ["AWS_ENDPOINT"]}  # a closed port
    option = ("--storage-option", f"endpoint={lake.proxy.url}")
    assert run("exec", lake.url, "-c", "id", *option, *SUM, env=env).stdout == sum_of(lake)
    if way == "fuse":
        return
    for command in ("plan", "latest", "warm", "verify", "doctor"):
        assert "cannot" not in run(command, lake.url, *option, env=env).stdout
    for bad in ("aws_secret_access_key=hush", "hush"):
        assert "hush" not in run("plan", lake.url, "--storage-option", bad, code=2).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    given, before = {"storage_options": s3.storage_options(lake.proxy)}, dict(os.environ)
    assert prefetchd.plan_table(lake.url, **given).version == 1
    assert prefetchd.warm(lake.url, ["id"], **given).verified and os.environ == before
    with prefetchd.use(lake.url, ["id"], **given) as table:
        assert lance.dataset(table.path, **given).to_table() == lake.table().to_table()
