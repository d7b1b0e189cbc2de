"""`prefetchd cache` beside real jobs, mounts and daemons, and the room that a job leaves."""

import shutil
import signal

import lance
import pytest

from ..support import jobs, mounts
from ..support.commands import daemon, run, run_json
from ..support.processes import send, until
from ..support.sites import MIB, NARROW, reading, start_reader, write


def listed(*words, **options):
    tables = run_json("cache", "list", *words, **options)["tables"]
    return {own["table"]: own["in_use"] for own in tables}


def test_a_clear_leaves_a_stopped_jobs_table_until_the_job_has_ended(lake, way):
    lake.write(fragments=2)
    with jobs.job(lake.url, "--wait", env=lake.env) as job:
        send(helpers := job.helpers().values(), signal.SIGSTOP)
        try:
            assert listed(env=lake.env) == {lake.url: True}
            said = run("cache", "clear", env=lake.env).stdout
            assert f"of {lake.url}: a running job uses it" in said
            assert lance.dataset(job.path).to_table() == lake.table().to_table()
        finally:
            send(helpers, signal.SIGCONT)
    until(lambda: listed(env=lake.env) == {lake.url: False})
    assert run("cache", "clear", f"{lake.url}/", env=lake.env).stdout.startswith("cleared ")
    assert listed(env=lake.env) == {}


def test_a_clear_under_a_running_mount_leaves_what_the_daemon_keeps(home):
    kept, other = home / "origin/kept", home / "origin/other"
    write(kept), write(other)
    with mounts.builtin_mount(home / "origin", "--keep-for", "1ms") as mount:
        there = "--cache-dir", mount.cache_dir
        run("warm", mount.path / "other")
        with daemon({"tables.t": {"path": mount.path / "kept", "columns": NARROW}}) as d:
            d.reaches(state="warm", verified=True)
            assert listed(*there) == {str(kept): True, str(other): False}
            assert f" of {other}\n" in run("cache", "clear", mount.path / "other", *there).stdout
            assert "a daemon has the mount keep it" in run("cache", "clear", *there).stdout
            assert listed(*there) == {str(kept): True}
        until(lambda: listed(*there) == {str(kept): False})
        run("cache", "clear", *there)
        assert mounts.stats(mount.path)["cached_bytes"] == 0
        assert lance.dataset(mount.path / "other").to_table() == lance.dataset(other).to_table()


def test_a_daemon_notices_a_clear_that_took_its_blocks(home):
    write(home / "origin/t")
    with mounts.builtin_mount(home / "origin") as mount:
        with daemon({"tables.t": {"path": mount.path / "t"}}) as d:
            d.reaches(state="warm", verified=True)
            fetched = mounts.stats(mount.path)["origin_bytes"]
            # As if the disk refused the list of what is kept.
            (mount.cache_dir / "objects/kept.new").mkdir()
            (mount.cache_dir / "objects/kept").unlink()
            run("cache", "clear", "--cache-dir", mount.cache_dir)
            until(lambda: mounts.stats(mount.path)["origin_bytes"] > 1.9 * fetched)
            d.reaches(state="warm", verified=True)


@pytest.mark.root
@pytest.mark.parametrize(
    ("size", "checkpoint", "least"), [((), 30, 35), (("--cache-size", "1TiB"), 9, 70)]
)
def test_a_table_larger_than_the_disk_leaves_room_for_a_checkpoint(
    lake, way, stack, size, checkpoint, least
):
    lake.write(fragments=22, count=500)
    disk = stack.enter_context(mounts.small_disk("100m"))
    words = lake.url, "--wait", "--cache-dir", disk / "cache", *size
    with jobs.job(*words, env=lake.env) as job:
        assert shutil.disk_usage(disk).used >= least * MIB
        assert reading(start_reader(job.path, ["id", "fat"], None, lake.env))
        (disk / "checkpoint").write_bytes(bytes(checkpoint * MIB))
        job.end()
