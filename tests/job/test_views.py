"""What a job on a bucket's URL is given, with FUSE and without."""

import contextlib
import errno
import os
import signal
import subprocess
import sys

import lance
import pytest

from ..plan.test_histories import History
from ..support import corpus, jobs, mounts, s3, series
from ..support.commands import finish, run, start
from ..support.comparing import Reading, differences, digests, failures
from ..support.lakes import ROOT
from ..support.processes import alive, until
from ..support.sites import MIB, NARROW, rows
from .test_exec import JOB


def of_view(lake, path, **more):
    return Reading(str(path), storage_options=s3.storage_options(lake.proxy), **more)


def of_table(lake, url=None, **more):
    return Reading(url or lake.url, storage_options=s3.storage_options(lake.server), **more)


def assert_same(expected, found):
    assert not failures(expected) and differences(expected, found) == {}


def spoil_holes(view):
    """So that a read of what was never fetched shows."""
    for directory, _, names in os.walk(view, followlinks=True):
        for path in (f"{directory}/{name}" for name in names):
            if os.path.realpath(path).startswith(str(view.parents[1])):
                with open(path, "r+b", buffering=0) as file:
                    _spoil(file.fileno())


def _spoil(fd):
    size = os.fstat(fd).st_size
    while size and (start := os.lseek(fd, 0, os.SEEK_HOLE)) < size:
        try:
            stop = os.lseek(fd, start, os.SEEK_DATA)
        except OSError as error:
            assert error.errno == errno.ENXIO
            stop = size
        os.pwrite(fd, b"\xa5" * (stop - start), start)


def assert_local(lake, job, expected, **what):
    """With none of our processes left, the selection is read with no request."""
    killed = list(job.helpers().values())
    job.kill_helpers()
    until(lambda: not any(map(alive, killed)))
    before = lake.proxy.settle(0.1)
    assert_same(expected, digests(of_view(lake, job.path, **what)))
    assert (lake.proxy.counters() - before).requests == 0


@contextlib.contextmanager
def with_data_held_back(lake, *words, env):
    """A job that has all it needs to start, and can get no data until the store is let go."""
    cache = ("--cache-dir", lake.home / "cache")
    env = env | {"XDG_RUNTIME_DIR": str(lake.home)}
    run("exec", lake.url, *cache, "-c", "_rowid", "--wait", "--", "true", env=env)
    lake.proxy.set(mode="hang-gets")
    try:
        with jobs.job(lake.url, *cache, *words, env=env) as job:
            yield job
    finally:
        lake.proxy.set(mode="up")


_CASES = {
    "nested_2_2": [],
    "blob_v1_2_1": [],
    "blob_v2_2_2": [],
    "blob_managed": [],
    "deletions": [],
    "added_column_legacy": [],
    "scalar_index": ["--indices"],
    "vector_index": ["--indices"],
}


def test_each_kind_of_table_reads_right_and_then_needs_nothing_of_ours(lake, way, home):
    lake.proxy.set(latency=0)
    for name, words in _CASES.items():
        case, url = corpus.build(home / name, name), f"{ROOT}/{name}.lance"
        lake.server.upload(case.table, f"train/{name}.lance")
        columns = ["id", *(case.blob_columns or case.projections[-1])]
        own = {"columns": list(dict.fromkeys(columns)), "queries": case.queries if words else []}
        words = [*words, "-c", ",".join([*columns, *(["text", "num"] if "scalar" in name else [])])]
        with jobs.job(url, *words, "--wait", env=lake.env) as job:
            assert job.path.name == f"{name}.lance" and job.cold_names() == [], name
            spoil_holes(job.path)
            everything = {"queries": case.queries}
            expected = digests(Reading(case.table, **everything))
            assert_same(expected, digests(of_view(lake, job.path, **everything)))
            assert_local(lake, job, digests(Reading(case.table, **own)), **own)


def test_a_random_history_reads_right_from_one_cache(lake, way, maker):
    history = History(maker, seed=len(way))
    for _ in range(5):
        history.step(), history.step()
        lake.server.upload(maker.uri, "train/t.lance")
        columns = list(dict.fromkeys(history.projection()))
        with jobs.job(lake.url, "-c", ",".join(columns), "--wait", env=lake.env) as job:
            spoil_holes(job.path)
            assert_same(digests(Reading(maker.uri)), digests(of_view(lake, job.path)))
            assert_local(lake, job, digests(Reading(maker.uri, columns=columns)), columns=columns)


def test_blobs_that_were_not_selected_are_never_read_from_a_hole(lake, way, home):
    case = corpus.build(home, "blob_v1_2_1")
    lake.server.upload(case.table, "train/t.lance")
    with jobs.job(lake.url, "--no-blobs", "--wait", env=lake.env) as job:
        spoil_holes(job.path)
        assert_same(digests(Reading(case.table)), digests(of_view(lake, job.path)))
        assert ("warning" in job.end()) == (way == "no fuse")


def test_a_filter_leaves_no_hole_under_a_name_and_is_local(lake, way):
    lake.write(fragments=4, count=300)
    own = {"columns": ["id", "fat"], "where": "id < 400"}
    with jobs.job(lake.url, "-c", "id,fat", "--where", "id < 400", "--wait", env=lake.env) as job:
        spoil_holes(job.path)
        assert_same(digests(of_table(lake)), digests(of_view(lake, job.path)))
        assert_local(lake, job, digests(of_table(lake, **own)), **own)


def test_branches_tags_and_clones_are_cached_like_any_table(lake, way):
    main = lake.write(fragments=2, count=50)
    branch = lance.write_dataset(rows(10, 100), main.create_branch("exp"), mode="append")
    main.tags.create("best", ("exp", branch.version))
    main.tags.create("first", 1)
    main.shallow_clone(clone := f"{ROOT}/a clone.lance", 1, **lake.writing)
    lake.write(fragments=9, start=1000)
    cases = [
        (lake.url, ["--branch", "exp"], {"branch": "exp", "version": branch.version}),
        (lake.url, ["--tag", "best"], {"tag": "best"}),
        (lake.url, ["--tag", "first", "--map-base", f"{ROOT}={lake.home}"], {"tag": "first"}),
        (clone, [], {}),
    ]
    for url, words, reference in cases:
        expected = digests(of_table(lake, url, **reference))
        with jobs.job(url, *words, "--wait", env=lake.env) as job:
            assert_same(expected, digests(of_view(lake, job.path, **reference)))
            assert_same(expected, digests(of_view(lake, job.path, version=job.version)))
            assert_local(lake, job, expected)


def test_with_fuse_a_job_starts_at_once_and_its_open_dataset_turns_direct(lake):
    mounts.require_fuse()
    lake.write(fragments=3, count=500)
    with with_data_held_back(lake, env=lake.env) as job:
        dataset = lance.dataset(job.path, storage_options=s3.storage_options(lake.proxy))
        assert len(job.cold_names()) == 3
        lake.proxy.set(mode="up")
        assert dataset.take([5, 600], ["id"])["id"].to_pylist() == [5, 600]
        until(lambda: not job.cold_names())
        job.kill_helpers()
        with lake.proxy.frozen():
            assert_same(digests(of_table(lake)), digests(of_view(lake, job.path), dataset))


@pytest.mark.parametrize("words", [["--no-wait"], ["--timeout", "10s"]])
def test_without_fuse_a_job_may_start_early_and_later_openings_find_more(lake, words):
    lake.write(fragments=3, count=500).delete("id % 5 = 0")
    env = lake.env | jobs.without_fuse(lake.home)
    with with_data_held_back(lake, *words, env=env) as job:
        early = lance.dataset(job.path, storage_options=s3.storage_options(lake.proxy))
        lake.proxy.set(mode="up")
        expected = digests(of_table(lake))

        def is_local():
            before = lake.proxy.counters()
            assert_same(expected, digests(of_view(lake, job.path)))
            return (lake.proxy.counters() - before).requests == 0

        until(is_local)
        assert_same(expected, digests(of_view(lake, job.path), early))
        assert ("the time is up" in job.end()) == ("--timeout" in words)


def test_what_has_no_room_is_read_from_the_bucket_and_not_through_us(lake, way):
    lake.write(fragments=8, count=1000)
    with jobs.job(lake.url, "--cache-size", "48MiB", "--wait", env=lake.env) as job:
        room = {own.stat().st_ino: own.stat().st_blocks * 512 for own in job.path.glob("data/*")}
        assert 35 * MIB < sum(room.values()) <= 48 * MIB
        spoil_holes(job.path)
        assert_local(lake, job, digests(of_table(lake, columns=NARROW)), columns=NARROW)
        before = lake.traffic()
        dataset = lance.dataset(job.path, storage_options=s3.storage_options(lake.proxy))
        assert dataset.to_table().equals(lake.table().to_table())
        assert 35_000_000 < (lake.traffic() - before).bytes_down < 55_000_000


@pytest.mark.root  # without fusectl, a plain user's mount lets only 12 reads wait
def test_misses_are_asked_for_at_once_as_on_the_bucket(lake, way):
    lake.write(fragments=48, count=20, fat_bytes=2000)
    script = "import os, lance; table = lance.dataset(os.environ['PREFETCHD_PATH'])\n"
    script += "print(flush=True); input(); print(len(table.take(range(0, 960, 20), ['fat'])))"
    words = [lake.url, "--manifest-only", "--wait", "--", sys.executable, "-c", script]
    job = start("exec", *words, stdin=subprocess.PIPE, env=lake.env)
    job.stdout.readline()
    before = lake.traffic()
    with lake.proxy.frozen(limit=120):
        print(file=job.stdin, flush=True)
        until(lambda: (lake.proxy.counters() - before).gets >= 48)
    assert finish(job).stdout == "48\n"


def test_a_cache_with_no_room_at_all_still_gives_the_table(lake, way):
    lake.write(fragments=2, count=300).delete("id < 7")
    with jobs.job(lake.url, "--cache-size", "1MiB", env=lake.env) as job:
        assert_same(digests(of_table(lake)), digests(of_view(lake, job.path)))


def test_a_cache_that_cannot_be_used_leaves_the_job_its_url(lake, way):
    lake.write().create_branch("exp")
    (lake.home / "cache").write_text("not a directory")
    for words, path in (([], lake.url), (["--branch", "exp"], f"{lake.url}/tree/exp")):
        with jobs.job(lake.url, *words, env=lake.env) as job:
            assert job.path == path and "running uncached" in job.end()
    assert "cache" in run("exec", lake.url, "--wait", "--", "true", env=lake.env, code=2).stderr


def test_a_time_series_table_is_read_through_the_mount_or_else_from_its_url(lake, way, home):
    series.append_days(series.create(home / "t"), range(2))
    lake.server.upload(home / "t", "train/t")
    with jobs.job(f"{ROOT}/t", "--wait", env=lake.env) as job:
        if way == "no fuse":
            assert job.path == f"{ROOT}/t" and "from the store" in job.end()
            return
        with lake.proxy.frozen():
            for file in (home / "t").rglob("*.parquet"):
                assert (job.path / file.relative_to(home / "t")).read_bytes() == file.read_bytes()


def test_a_worker_or_a_mount_that_dies_is_replaced_and_the_warm_ends(lake):
    mounts.require_fuse()
    lake.write(fragments=3, count=500)
    with with_data_held_back(lake, "-c", "fat", env=lake.env) as job:
        first = job.helpers()
        os.kill(first["worker"], signal.SIGKILL), os.kill(first["mount"], signal.SIGKILL)
        lake.proxy.set(mode="up")
        until(lambda: not job.cold_names())
        expected = digests(of_table(lake))
        until(lambda: not differences(expected, digests(of_view(lake, job.path))))
        assert "the job's mount died" in job.end()
    assert not list(lake.home.glob("prefetchd-job-*"))


def test_a_view_refuses_writes_and_is_never_used_again(lake, way):
    lake.write()
    with jobs.job(lake.url, "-c", "id", "--wait", env=lake.env) as job:
        dataset = lance.dataset(job.path, storage_options=s3.storage_options(lake.proxy))
        with pytest.raises((OSError, ValueError)):
            lance.write_dataset(rows(5), dataset, mode="append")
        assert lake.table().version == lance.dataset(job.path).version == 1
    with jobs.job(lake.url, "-c", "fat", "--wait", env=lake.env) as later:
        assert later.path != job.path and not job.path.exists()
        with pytest.raises((OSError, ValueError)):
            dataset.to_table(["id"])


def test_a_plain_user_without_dev_fuse_trains_from_disk(lake, as_nobody):
    lake.write(fragments=3, count=1000)
    (cache := lake.home / "cache").mkdir()
    os.chown(cache, 65534, -1)
    no_device = "mount -t tmpfs -o mode=755 none $0; cp -a /dev/null /dev/urandom $0; "
    no_device += (
        'mount --bind $0 /dev; exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"'
    )
    (devices := lake.home / "dev").mkdir()
    words = ["--mount", "sh", "-ec", no_device, devices, as_nobody["command"], "exec", lake.url]
    words += [
        "-c",
        "id,fat",
        "--",
        as_nobody["command"].with_name("python"),
        "-c",
        JOB,
        "id",
        "fat",
    ]
    for most_bytes in (32_000_000, 50_000):
        before = lake.traffic()
        done = run(*words, command="unshare", env=lake.env | {"XDG_CACHE_HOME": str(cache)})
        assert done.stdout == f"1 {sum(range(0, 3000, 3))}\n" and "warning" not in done.stderr
        assert (lake.traffic() - before).bytes_down < most_bytes
