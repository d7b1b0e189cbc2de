"""Several jobs on one cache, none of which depends on another."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys

import lance
import pytest

from ..support import jobs, mounts, s3, slurm
from ..support.commands import finish, run, start
from ..support.comparing import digests
from ..support.lakes import ROOT
from ..support.processes import PREFETCHD, alive, family, free_port, send, until
from ..support.sites import MIB, write
from .test_exec import JOB, READER, mounts_under, reader, reads
from .test_views import assert_same, of_table, of_view, with_data_held_back

TRAIN = ["--", sys.executable, "-c", JOB, "id", "fat"]


def total(count):
    return f"1 {sum(range(0, count, 3))}\n"


def requests_to_read(lake, job):
    before = lake.proxy.counters()
    assert lance.dataset(job.path, storage_options=s3.storage_options(lake.proxy)).to_table()
    return (lake.proxy.counters() - before).requests


def test_a_job_goes_on_when_all_of_the_first_ones_processes_are_killed(lake, way):
    lake.write(fragments=3, count=300)
    first = reader(lake.url, "-c", "id", env=lake.env)
    second = reader(lake.url, "-c", "id", env=lake.env)
    send(family(first.pid), signal.SIGKILL)
    finish(first, code=-signal.SIGKILL)
    assert reads(second) > 9_000_000
    finish(second)


@pytest.mark.root
def test_a_job_goes_on_when_slurm_ends_the_first(lake):
    def step():
        argv = ["--immediate=60", "--unbuffered", "--ntasks=1", PREFETCHD, "exec", lake.url]
        argv += ["-c", "id", "--", sys.executable, "-c", READER]
        own = start(*argv, command="srun", env=env, stdin=subprocess.PIPE)
        assert jobs.is_view(own.stdout.readline().strip())
        return own

    lake.write(fragments=3, count=300)
    places = dict.fromkeys(["XDG_CACHE_HOME", "XDG_RUNTIME_DIR"], str(lake.home))
    with slurm.cluster(lake.env | places) as env:
        first, second = step(), step()
        subprocess.run(["scancel", "--signal=KILL", "1"], env=env, check=True)
        assert finish(first, code=None).returncode
        assert reads(second) > 9_000_000
        finish(second)


def test_a_job_takes_over_what_a_stopped_one_had_begun(lake, way):
    lake.write(fragments=3, count=1000)
    before = lake.proxy.counters()
    with with_data_held_back(lake, "--no-wait", env=lake.env) as first:
        held = lake.traffic()
        assert (held - before).bytes_down < 20 * MIB
        stopped = family(first.process.pid)
        send(stopped, signal.SIGSTOP)
        try:
            lake.proxy.set(mode="up")
            assert run("exec", lake.url, "--timeout", "30s", *TRAIN, env=lake.env).stdout == total(
                3000
            )
            with jobs.job(lake.url, "--wait", env=lake.env) as second:
                assert requests_to_read(lake, second) == 0
        finally:
            send(stopped, signal.SIGCONT)
        assert_same(digests(of_table(lake)), digests(of_view(lake, first.path)))


def test_each_job_uses_its_own_keys(lake, way, stack):
    lake.write(fragments=2, count=300)
    lake.client.put("train/u.lance/_versions/1.manifest", b"never cached")
    expiring = stack.enter_context(lake.another_proxy())
    with jobs.job(lake.url, "-c", "id", env=lake.env | s3.variables(expiring)):
        expiring.set(mode="403")
        assert run("exec", lake.url, "--wait", *TRAIN, env=lake.env).stdout == total(600)
    with jobs.job(lake.url, env=lake.env):
        wrong = lake.env | {"AWS_SECRET_ACCESS_KEY": "wrong"}
        for url in (lake.url, f"{ROOT}/u.lance"):
            assert (
                "SignatureDoesNotMatch" in run("exec", url, "--", "true", env=wrong, code=5).stderr
            )


@pytest.mark.root
def test_sixteen_tasks_in_namespaces_of_their_own_fetch_the_table_once(lake, way, stack):
    lake.write(fragments=4, count=1000)
    # In memory, since other tests' syncs can stall the disk, and a stalled fetch is taken over.
    lake.env["PREFETCHD_CACHE_DIR"] = str(stack.enter_context(mounts.small_disk("256m")) / "cache")
    alone = ["--mount", "--pid", "--fork", "--mount-proc", PREFETCHD, "exec", lake.url, "--wait"]
    before = lake.traffic()
    tasks = [start(*alone, "--", "true", command="unshare", env=lake.env) for _ in range(16)]
    for task in tasks:
        assert "warning" not in finish(task, limit=240).stderr
    assert 40_000_000 < (lake.traffic() - before).bytes_down < 1.1 * 40_000_000


@pytest.mark.root
def test_a_job_in_another_network_namespace_answers(lake, way):
    lake.write()
    write(lake.home / "slow/t")
    alone = {"command": "unshare", "env": lake.env}
    with jobs.job(lake.url, env=lake.env):
        run("--net", PREFETCHD, "exec", lake.url, "--", "true", **alone, code=5)
        words = ["exec", lake.home / "slow/t", "--cache-dir", lake.home / "cache", *TRAIN]
        assert run("--net", PREFETCHD, *words, **alone).stdout == total(100)
        assert len(mounts_under(lake.home)) == (way == "fuse")


def test_jobs_of_other_endpoints_and_buckets_run_side_by_side(lake, way):
    lake.write()
    lake.server.make_bucket("other")
    clone = lake.table().shallow_clone("s3://other/t.lance", 1, **lake.writing).uri
    with jobs.job(lake.url, "-c", "id", env=lake.env):
        variants = [{"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}, s3.variables(lake.server)]
        for url, env in ((lake.url, variants[0]), (lake.url, variants[1]), (clone, {})):
            done = run("exec", url, "-c", "id", *TRAIN, env=lake.env | env)
            assert done.stdout == total(100) and "warning" not in done.stderr


def test_the_first_job_keeps_its_room_and_the_others_grow_when_it_ends(lake, way):
    own = []
    with contextlib.ExitStack() as stack:
        for number in range(4):
            lake.url = f"{ROOT}/{number}.lance"
            lake.write(fragments=4, count=1020, start=10_000 * number)
            words = lake.url, "--wait", "--cache-size", "60MiB"
            own.append(stack.enter_context(jobs.job(*words, env=lake.env)))
        assert [requests_to_read(lake, job) > 0 for job in own] == [False, True, True, True]
        assert ["is partial" in job.end() for job in own[:3]] == [False, True, True]
        until(lambda: requests_to_read(lake, own[3]) == 0)
        assert_same(digests(of_table(lake)), digests(of_view(lake, own[3].path)))


def test_a_notice_to_all_of_a_jobs_processes_ends_none(lake, way):
    lake.write(fragments=2, count=500)
    with with_data_held_back(lake, "--no-wait", env=lake.env) as job:
        helpers = {name: pid for name, pid in job.helpers().items() if name != "exec"}
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGRTMIN + 1):
            send(helpers.values(), number)
        lake.proxy.set(mode="up")
        until(lambda: requests_to_read(lake, job) == 0 and not job.cold_names())
        assert all(map(alive, helpers.values())) and "died" not in job.end()


@pytest.mark.parametrize("helper", ["exec", "attendant", "worker"])
def test_a_job_goes_on_when_one_helper_is_killed_during_the_warm(lake, way, helper):
    lake.write(fragments=2, count=500)
    with with_data_held_back(lake, "--no-wait", env=lake.env) as job:
        dataset = lance.dataset(job.path, storage_options=s3.storage_options(lake.proxy))
        helpers = job.helpers()
        os.kill(helpers[helper], signal.SIGKILL)
        until(lambda: not alive(helpers[helper]))
        lake.proxy.set(mode="up")
        assert_same(digests(of_table(lake)), digests(of_view(lake, job.path), dataset))
    until(lambda: not any(map(alive, helpers.values())) and not mounts_under(lake.home))


@pytest.mark.root
def test_on_a_full_disk_the_job_runs_uncached(lake, way):
    lake.write()
    with mounts.small_disk("8m") as disk:
        for words in (["--cache-dir", disk / "new"], ["--cache-dir", disk / "used"]):
            if words[1].name == "used":
                (disk / "filler").unlink()
                run("warm", lake.url, "--manifest-only", *words, env=lake.env)
            subprocess.run(["cp", "/dev/zero", disk / "filler"], capture_output=True)
            done = run("exec", lake.url, *words, *TRAIN, env=lake.env)
            assert done.stdout == total(100) and re.search("warning: .*uncached", done.stderr)


def test_after_the_cache_is_removed_under_a_job_later_jobs_start_afresh(lake, way):
    lake.write(fragments=2)
    with jobs.job(lake.url, "--wait", env=lake.env):
        before = lake.traffic()
        shutil.rmtree(lake.home / "cache")
        assert (lake.traffic() - before).requests == 0
        for _ in range(2):
            done = run("exec", lake.url, "--wait", *TRAIN, env=lake.env)
            assert done.stdout == total(200) and "warning" not in done.stderr
    assert " 0 B came from the store" in done.stderr


@pytest.mark.root
def test_a_cache_is_never_on_a_network_disk(lake, rclone):
    lake.write()
    shared, env = rclone.attach().path, lake.env | {"XDG_RUNTIME_DIR": str(lake.home)}
    (link := lake.home / "link").symlink_to(shared)
    for words in (["exec", lake.url, "--", "true"], ["warm", lake.url], ["doctor", lake.url]):
        said = run(*words[:2], "--cache-dir", link / "c", *words[2:], env=env, code=2).stderr
        assert "fuse.rclone" in said and "local disk" in said
    assert (
        "local disk"
        in run("mount", lake.url, lake.path, "--cache-dir", link / "c", env=env, code=2).stderr
    )
    private = ["--mount", "sh", "-ec", 'mount -t tmpfs none /var/tmp; exec "$@"', "sh", PREFETCHD]
    with jobs.job(
        lake.url,
        before=private,
        command="unshare",
        env=env | {"HOME": str(shared), "XDG_CACHE_HOME": ""},
    ) as job:
        assert job.path.is_relative_to("/var/tmp/prefetchd-0")
        assert "network disk (fuse.rclone), so the cache is in /var/tmp/prefetchd-0" in job.end()
    assert os.listdir(shared) == []


@pytest.mark.root
def test_another_users_directory_is_refused(lake, way):
    lake.write()
    run("warm", lake.url, env=lake.env)
    os.chown(lake.home / "cache", 4242, -1)
    assert "another user" in run("exec", lake.url, "--", "true", env=lake.env, code=2).stderr
    (lake.home / "cache").rename(lake.home / "prefetchd")
    env = lake.env | {"PREFETCHD_CACHE_DIR": "", "XDG_CACHE_HOME": str(lake.home)}
    with jobs.job(lake.url, env=env) as job:  # nobody named it, so the job is not failed for it
        assert job.path == lake.url and "another user" in job.end()
