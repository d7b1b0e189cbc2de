"""JuiceFS as sites run it: shared caches, full disks, bind mounts and swapped servers."""

import os
import subprocess

import lance
import pytest

from prefetchd.io.mounts import Mounts

from ..support import mounts
from ..support.commands import daemon, run, run_json
from ..support.processes import until
from ..support.sites import MIB, NARROW, write

COLUMNS = ",".join(NARROW)


@pytest.mark.parametrize("columns", [NARROW, None])
def test_a_block_that_another_mount_cached_is_not_taken_for_this_ones(juicefs, stack, columns):
    write(juicefs.origin / "t.lance", fragments=3, count=2000)
    first = stack.enter_context(juicefs.mounted())
    juicefs.attach(cache=first.cache_dir)
    for mount in (first, juicefs.mount):
        run("warm", mount.path / "t.lance", "-c", ",".join(columns or "*"), "--require-verified")
    juicefs.assert_warm("t.lance", columns)


def test_a_cache_that_is_full_of_other_data_is_never_falsely_verified(juicefs):
    write(juicefs.origin / "t.lance", fragments=3, count=2080)
    (juicefs.origin / "other").write_bytes(os.urandom(110 * MIB))
    juicefs.attach("--cache-size", "100")
    for _ in range(12):
        mounts.juicefs_warmup("--evict", juicefs.path / "t.lance")
        mounts.juicefs_warmup(juicefs.path / "other")
        run("warm", juicefs.path / "t.lance", "--require-verified")
        gets = juicefs.proxy.settle(0.1).gets
        mounts.drop_page_cache(juicefs.path / "t.lance")
        with juicefs.proxy.frozen(limit=5):
            assert lance.dataset(juicefs.path / "t.lance").to_table().num_rows == 6240
        assert juicefs.proxy.counters().gets == gets


@pytest.mark.root
@pytest.mark.parametrize(("filled", "room"), [(0, 50), (70, 0)])
def test_the_budget_is_what_the_disk_can_keep(juicefs, stack, filled, room):
    disk = stack.enter_context(mounts.small_disk("100m"))
    (disk / "filler").write_bytes(bytes(filled * MIB))
    write(juicefs.origin / "t.lance", fragments=2, count=3000)
    juicefs.attach("--free-space-ratio", "0.5", cache=disk / "cache")
    assert run_json("doctor", juicefs.path)["cache_bytes"] == pytest.approx(room * MIB, abs=MIB)
    run("warm", juicefs.path / "t.lance", code=4)
    if room:
        run("warm", juicefs.path / "t.lance", "-c", COLUMNS, "--require-verified")
        juicefs.assert_warm("t.lance")


def bind(stack, source, home):
    (point := home / "bound").mkdir()
    subprocess.run(["mount", "--bind", source, point], check=True)
    stack.callback(subprocess.run, ["umount", "-l", point])
    return point


@pytest.mark.root
@pytest.mark.parametrize("root_shows", [True, False])
def test_a_bound_subdirectory_with_files_named_like_juicefss_own(juicefs, home, stack, root_shows):
    write(juicefs.origin / "team/t.lance", fragments=2, count=2000)
    (juicefs.origin / "team/.config").mkdir()
    (juicefs.origin / "team/.stats").write_text("juicefs_blockcache_miss 0\n")
    juicefs.attach()
    juicefs.origin, root = juicefs.origin / "team", juicefs.path
    juicefs.path = bind(stack, root / "team", home)
    if not root_shows:
        mounts.unmount(root)
    assert run_json("warm", juicefs.path / "t.lance", "-c", COLUMNS)["verified"] == root_shows
    juicefs.assert_warm("t.lance")
    run("warm", juicefs.path / "t.lance", "--require-verified")
    juicefs.assert_warm("t.lance", None)


def test_a_users_own_control_file_is_never_written(juicefs):
    write(juicefs.origin / "t.lance")
    juicefs.attach("--prefix-internal")
    (juicefs.path / ".control").write_text("mine")
    run("warm", juicefs.path / "t.lance", "--require-verified")
    assert (juicefs.path / ".control").read_text() == "mine"


def test_a_volume_whose_name_ends_in_chunks(juicefs, stack):
    juicefs.volume = stack.enter_context(mounts.juicefs_volume(juicefs.store, name="video-chunks"))
    juicefs.origin = stack.enter_context(mounts.juicefs_mount(juicefs.volume, juicefs.store)).path
    write(juicefs.origin / "t.lance")
    run("warm", juicefs.attach().path / "t.lance", "--require-verified")
    juicefs.assert_warm("t.lance")


def test_doctor_gives_the_delay_of_cached_metadata(juicefs):
    juicefs.attach("--attr-cache", "600", "--entry-cache", "600")
    assert "up to 10m" in run("doctor", juicefs.path).stdout
    assert run_json("doctor", juicefs.path)["commit_delay_seconds"] == 600


def test_a_server_that_is_swapped_under_the_mount_is_read_anew(juicefs, stack):
    write(juicefs.origin / "t.lance", count=1000)
    with daemon(juicefs.attach().policy(columns="*")) as d:
        d.wait()
        line = mounts.mount_line(juicefs.path)
        stack.enter_context(juicefs.mounted("--cache-size", "5", at=juicefs.path))
        until(lambda: juicefs.mount.process.poll() is not None, "the old server to hand over")
        assert mounts.mount_line(juicefs.path) == line
        d.reaches(state="over_budget", verified=False)


def test_servers_that_started_in_the_same_second_are_told_apart(juicefs, stack, monkeypatch):
    monkeypatch.setattr("prefetchd.io.profiles.juicefs.fresh_signature", lambda path: "the same")
    profile = Mounts().holding(str(juicefs.attach().path)).profile
    assert profile.review()
    stack.enter_context(juicefs.mounted(at=juicefs.path))
    until(lambda: juicefs.mount.process.poll() is not None, "the old server to hand over")
    assert not profile.review()


@pytest.mark.root
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_warming_cached_columns_again_takes_nothing_from_the_store(juicefs, request, user):
    options = request.getfixturevalue("as_nobody") if user == "nobody" else {}
    write(juicefs.origin / "t.lance", fragments=2, count=2000)
    words = ["warm", juicefs.attach().path / "t.lance", "-c", COLUMNS, "--require-verified"]
    run(*words, **options)
    subprocess.run(["find", juicefs.mount.cache_dir, "-name", "*_1_4194304", "-delete"], check=True)
    gets = juicefs.proxy.settle(0.25).gets
    run(*words, **options)
    assert juicefs.proxy.settle(0.25).gets == gets
