"""Views under a daemon, and what a job is given where there can be none."""

import os
import subprocess

import lance
import pyarrow as pa

from ..support import jobs, mounts
from ..support.commands import daemon, run
from ..support.comparing import Reading, digests
from ..support.lakes import ROOT
from ..support.processes import NOBODY, until
from ..support.sites import MIB, NARROW, rows, write
from .test_views import assert_same, of_table, spoil_holes


def for_jobs(place):
    return {"mounts.m": {"path": place.path, "job_budget": "1GiB"}}


def test_a_view_turns_direct_and_outlives_the_daemon_and_the_mount(lake):
    lake.write(fragments=3, count=500)
    run("warm", lake.attach().path / "t.lance", "--manifest-only")
    lake.proxy.set(mode="hang-gets")
    with daemon(lake.policy()) as d, jobs.job("t", "--socket", d.socket) as job:
        dataset = lance.dataset(job.path)
        assert job.cold_names()
        lake.proxy.set(mode="up")
        until(lambda: not job.cold_names())
        spoil_holes(job.path)
        assert_same(digests(of_table(lake)), digests(Reading(str(job.path))))
        d.process.kill(), lake.mount.process.kill(), job.kill_helpers()
        lake.mount.process.wait()
        narrow = of_table(lake, columns=NARROW)
        assert_same(digests(narrow), digests(narrow, dataset))


def test_a_mount_that_restarts_goes_on_linking_and_clears_up(lake, home):
    lake.write(fragments=2, count=1000)
    places = {"at": lake.path, "cache": home / "cache"}
    with daemon(lake.policy(columns=["fat"])) as d:
        d.run("pause")
        with lake.mounted(**places):
            for file in (lake.path / "t.lance/data").iterdir():  # the footers, and no more
                with file.open("rb", buffering=0) as opened:
                    os.pread(opened.fileno(), 10, file.stat().st_size - 10)
            job = jobs.Job("t", "--socket", d.socket)
            links = job.path.parents[1] / "links.jsonl"
            until(lambda: links.exists() and links.read_text().count('.lance": [') == 2)
            assert len(job.cold_names()) == 2
        with lake.mounted(**places):
            d.run("resume")
            until(lambda: not job.cold_names())
            assert_same(digests(of_table(lake)), digests(Reading(str(job.path))))
            job.end()
            until(lambda: not os.listdir(home / "cache/views"))


def some(count, start):
    table = rows(count, start)
    children = [table[name].chunk(0) for name in ("id", "fat")]
    return table.append_column("meta", pa.StructArray.from_arrays(children, ["fps", "big"]))


def test_a_policy_for_part_of_a_struct_holds_up_no_other_column(lake):
    lance.write_dataset(some(400, 0), lake.url, **lake.writing)
    with daemon(lake.attach().policy(columns=["label", "meta.fps"])) as d:
        with jobs.job("t", "--wait", "--socket", d.socket) as job:
            assert job.cold_names() == [] and os.listdir(job.path / "data")
            spoil_holes(job.path)
            assert_same(digests(of_table(lake)), digests(Reading(str(job.path))))


def test_a_branch_its_tag_and_a_struct_are_local_once_waited_for(lake):
    main = lance.write_dataset(some(400, 0), lake.url, **lake.writing)
    branch = lance.write_dataset(some(10, 400), main.create_branch("exp"), mode="append")
    main.tags.create("best", ("exp", branch.version))
    lance.write_dataset(some(50, 1000), lake.url, mode="append", **lake.writing)
    words, own = ["-c", "meta.fps", "--tag", "best", "--wait"], {"columns": ["meta.fps"]}
    with daemon(for_jobs(lake.attach())) as d:
        with jobs.job(lake.path / "t.lance", *words, "--socket", d.socket) as job:
            assert job.cold_names() == []
            lake.mount.process.kill(), lake.mount.process.wait()
            expected = digests(of_table(lake, tag="best", **own))
            for reference in ({}, {"tag": "best"}, {"branch": "exp", "version": job.version}):
                assert_same(expected, digests(Reading(str(job.path), **own, **reference)))
            assert "warning" not in job.end()


def test_a_policy_takes_back_the_room_that_a_jobs_view_holds(lake):
    lake.write(fragments=2, count=500)
    table, lake.url = lake.attach("--cache-size", "16MiB").path / "t.lance", f"{ROOT}/u.lance"
    lake.write(fragments=2, count=500, start=5000)
    with daemon(for_jobs(lake)) as d, jobs.job(table, "--wait", "--socket", d.socket) as job:
        assert job.cold_names() == []
        d.configure(for_jobs(lake) | {"tables.t": {"path": lake.path / "u.lance"}})
        d.run("reload")
        d.reaches(state="warm")
        assert job.cold_names() and mounts.stats(lake.path)["cached_bytes"] <= 16 * MIB
        assert_same(digests(of_table(lake, f"{ROOT}/t.lance")), digests(Reading(str(job.path))))


def test_a_view_lets_in_its_user_alone_and_lends_no_file(home, as_nobody):
    def reads(path, **user):
        return subprocess.run(["cat", path], capture_output=True, **user).returncode == 0

    write(home / "origin/t", fragments=2)
    shut, _ = sorted((home / "origin/t/data").iterdir())
    shut.chmod(0o600)
    with mounts.builtin_mount(home / "origin", "--allow-other") as mount:
        with daemon({"tables.t": {"path": mount.path / "t"}}) as d:
            with jobs.job("t", "--wait", "--socket", d.socket, **as_nobody) as job:
                files = list(job.path.glob("data/*"))
                assert len(job.cold_names()) == 1 and len(files) == 2
                assert sorted(reads(file, **NOBODY) for file in files) == [False, True]
                assert not any(reads(file, **NOBODY | {"user": 4242}) for file in files)
            mount.cache_dir.chmod(0o700)  # as if it were not in the job's container
            with jobs.job("t", "--socket", d.socket, **as_nobody) as job:
                assert job.path == mount.path / "t"


def test_a_branch_gives_its_own_rows_on_every_kind_of_mount(site):
    main = write(site.origin / "t.lance")
    branch = lance.write_dataset(rows(10, 100), main.create_branch("exp"), mode="append")
    main.tags.create("best", ("exp", branch.version))
    write(site.origin / "t.lance", fragments=9, start=1000)
    table, bases = site.attach().path / "t.lance", f"{site.origin}={site.path}"
    with daemon(for_jobs(site)) as d:
        for socket in (d.socket, site.home / "no-daemon"):
            for words in (["--branch", "exp"], ["--tag", "best"]):
                with jobs.job(table, *words, "--map-base", bases, "--socket", socket) as job:
                    assert jobs.is_view(job.path) == (site.kind == "builtin" and socket == d.socket)
                    opened = lance.dataset(job.path, version=job.version)
                    assert opened.to_table(["id"])["id"].to_pylist() == list(range(110))
                    if "--tag" in words:
                        assert lance.dataset(job.path, version="best").count_rows() == 110
                    else:
                        assert opened.checkout_version(("exp", job.version)).count_rows() == 110
