"""The ways in which rclone and its cache directory can disagree."""

import contextlib
import os
import subprocess
import time

import pytest

from ..support import mounts
from ..support.commands import daemon, run, run_json
from ..support.processes import clean_environment, free_port, program, running, until
from ..support.sites import MIB, write


def test_files_that_were_uploaded_again_are_fetched_again(rclone):
    write(rclone.origin / "t.lance", fragments=2, count=500)
    with (
        mounts.rclone_mount(rclone.proxy, "--webdav-vendor", "owncloud", at=rclone.path),
        daemon(rclone.policy(columns="*")) as d,
    ):
        d.wait()
        for path in (rclone.origin / "t.lance").glob("data/*"):
            os.utime(path, (later := int(time.time()) + 60, later))
        until(lambda: (rclone.path / "t.lance/data" / path.name).stat().st_mtime == later)
        d.wait("t", "--require-verified")
        rclone.assert_warm("t.lance", None)


def test_a_sweep_after_a_commit_takes_idle_files_and_not_the_table(rclone):
    write(rclone.origin / "t.lance", fragments=6, count=630)
    for number in range(6):
        (rclone.origin / f"other{number}").write_bytes(os.urandom(10 * MIB))
    rclone.attach("--vfs-cache-max-size", "100M", "--vfs-cache-poll-interval", "4s")
    with daemon(rclone.policy(columns="*")) as d:
        d.wait()
        for path in rclone.path.glob("other*"):
            path.read_bytes()
        write(rclone.origin / "t.lance", fragments=4, count=630)
        d.reaches(state="warm", warm_version=2)
        d.run("pause")
        until(
            lambda: sum(p.name.startswith("other") for p in rclone.cached_blocks()) < 6, "a sweep"
        )
        rclone.assert_warm("t.lance", None)


def test_two_mounts_with_one_cache_directory(rclone, stack):
    write(rclone.origin / "t.lance", count=4000)
    first = stack.enter_context(rclone.mounted())
    rclone.attach(cache=first.cache_dir)
    run("plan", rclone.path / "t.lance")  # from now on it has its own idea of what is cached
    for mount in (first, rclone.mount):
        run("warm", mount.path / "t.lance", "--require-verified")
    rclone.assert_warm("t.lance", None)


@pytest.mark.root
def test_a_full_cache_disk_fails_and_goes_quiet(rclone, stack):
    disk = stack.enter_context(mounts.small_disk("20m"))
    write(rclone.origin / "t.lance", fragments=2, count=2500)
    with daemon(rclone.attach(cache=disk / "cache").policy(columns="*")) as d:
        until(lambda: (d.status()["error"] or {}).get("kind") == "not_cached")
        before = rclone.proxy.settle(1).bytes_down
        time.sleep(3)
        assert rclone.fetched() - before < MIB and d.status()["state"] == "failed"


def test_the_grant_that_doctor_names_gives_a_plain_user_evidence(rclone, as_nobody):
    write(rclone.origin / "t.lance")
    table = rclone.attach("--allow-other", "--umask", "022").path / "t.lance"
    assert "CAP_DAC_READ_SEARCH" in run("doctor", rclone.path, **as_nobody).stdout
    assert "cache directory" in run("warm", table, "--require-verified", code=1, **as_nobody).stderr
    grant = ["--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=+dac_read_search"]
    grant += ["--ambient-caps=+dac_read_search", as_nobody["command"]]
    rclone.fetched(), rclone.evict(every=1)
    run(*grant, "warm", table, "--require-verified", command="setpriv")
    rclone.assert_warm("t.lance", None)


@contextlib.contextmanager
def started(rclone, home, how):
    """Mounts with a cache whose place no command line gives."""
    env, port = clean_environment(home), free_port()
    env |= {"RCLONE_CONFIG_W_TYPE": "webdav", "RCLONE_CONFIG_W_URL": rclone.proxy.url}
    argv, point = [program("rclone"), "mount", "w:", rclone.path], rclone.path
    if how == "rcd":
        argv = [argv[0], "rcd", "--rc-no-auth", "--rc-addr", f"127.0.0.1:{port}"]
    else:
        env |= {"RCLONE_VFS_CACHE_MODE": "full", "TMPDIR": str(home)}
        env.pop("HOME" if how == "no home" else "", None)
    ask = [argv[0], "rc", "--url", f"http://127.0.0.1:{port}", "mount/mount", "fs=w:"]
    ask += [f"mountPoint={point}", 'vfsOpt={"CacheMode": 3}']

    def is_mounted():
        if how == "rcd":
            subprocess.run(ask, env=env, capture_output=True)
        return mounts.mount_line(point)

    point.mkdir()
    try:
        with running(argv, home / "log", is_mounted, env=env):
            yield
    finally:
        mounts.unmount(point)


@pytest.mark.parametrize("how", ["environment", "no home", "rcd"])
def test_the_cache_is_found_however_rclone_was_started(rclone, home, how):
    write(rclone.origin / "t.lance")
    with started(rclone, home, how):
        run("warm", rclone.path / "t.lance", "--require-verified")
        rclone.assert_warm("t.lance")


def test_another_rclone_that_names_the_mount_point_is_not_its_server(rclone, home):
    write(rclone.origin / "t.lance")
    argv = [program("rclone"), "serve", "http", rclone.attach().path, "--addr", "127.0.0.1:0"]
    with running(argv, home / "log", lambda: True, env=clean_environment(home)):
        assert run_json("warm", rclone.path / "t.lance")["verified"]


@pytest.mark.root
def test_a_stale_cache_directory_is_no_evidence(rclone, home):
    """As in a container, where the same path is another directory than the server's."""
    write(rclone.origin / "t.lance", count=4000)
    with rclone.mounted(cache=home / "stale") as mount:
        run("warm", mount.path / "t.lance")
    hidden = ["unshare", "-m", "sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"']
    rclone.attach(cache=home / "cache")
    words = [*hidden[1:], home / "stale", home / "cache", mounts.PREFETCHD, "warm"]
    assert not run_json(*words, rclone.path / "t.lance", command="unshare")["verified"]
    rclone.assert_warm("t.lance", None)
