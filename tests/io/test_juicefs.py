"""The ways in which a read of JuiceFS can succeed and leave a block cold."""

import os
import shutil
import subprocess
import threading

import pytest

from prefetchd.io.profiles import profile_for
from prefetchd.model import File, Limits
from prefetchd.system.mountinfo import current_mount

from ..support import mounts
from ..support.commands import daemon, run, run_json
from ..support.sites import MIB, write

COLUMNS = "id,label,score"


def copy_in_slices(source, target, slice_bytes):
    """As a writer that pauses would: each flush starts a slice, whose blocks are off the grid."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.lance"))
    for path in source.glob("data/*"):
        with path.open("rb") as old, (target / "data" / path.name).open("wb") as new:
            while data := old.read(slice_bytes):
                new.write(data)
                new.flush()
                os.fsync(new.fileno())


@pytest.mark.parametrize("slice_bytes", [17_100_000, 2_900_000], ids=["few", "compacted"])
def test_blocks_off_the_grid_end_warm(juicefs, home, slice_bytes):
    """From five slices in a chunk on, the first read makes JuiceFS rewrite them as new blocks."""
    write(home / "t", fragments=2, count=4000)
    copy_in_slices(home / "t", juicefs.origin / "t.lance", slice_bytes)
    assert run_json("warm", juicefs.attach().path / "t.lance", "-c", COLUMNS)["verified"]
    juicefs.fetched()
    juicefs.assert_warm("t.lance")


@pytest.mark.root
def test_on_a_read_only_mount_they_end_warm_but_unverified(juicefs, home):
    write(home / "t", fragments=2, count=4000)
    copy_in_slices(home / "t", juicefs.origin / "t.lance", 17_100_000)
    subprocess.run(["mount", "-io", "remount,bind,ro", juicefs.attach().path], check=True)
    assert not run_json("warm", juicefs.path / "t.lance", "-c", COLUMNS)["verified"]
    juicefs.assert_warm("t.lance")
    assert ".control" in run("doctor", juicefs.path).stdout


@pytest.mark.root
@pytest.mark.parametrize("user", ["root", "nobody"])
def test_blocks_that_the_cache_drops_are_fetched_again(juicefs, request, user):
    options = request.getfixturevalue("as_nobody") if user == "nobody" else {}
    write(juicefs.origin / "t.lance", fragments=4, count=4000)
    juicefs.attach("--buffer-size", "32")  # its queue to the disk then holds one block
    result = run_json("warm", juicefs.path / "t.lance", "--concurrency", 48, **options)
    assert result["verified"]
    assert "juicefs_blockcache_drops 0\n" not in (juicefs.path / ".stats").read_text()
    juicefs.assert_warm("t.lance", None)


@pytest.mark.root
@pytest.mark.parametrize("user", ["root", "nobody"])
@pytest.mark.parametrize("option", ["--cache-size=0", "--cache-partial-only"])
def test_a_mount_that_will_not_cache_is_never_warm(juicefs, request, option, user):
    options = request.getfixturevalue("as_nobody") if user == "nobody" else {}
    write(juicefs.origin / "t.lance", count=1000)
    assert run_json("doctor", juicefs.attach(option).path, **options)["caches"] is False
    result = run_json("warm", juicefs.path / "t.lance", code=1, **options)
    assert (result["state"], result["error"]["kind"]) == ("failed", "not_cached")


def test_a_budget_is_no_larger_than_the_cache(juicefs):
    write(juicefs.origin / "t.lance", fragments=2, count=4000)
    table = juicefs.attach("--cache-size", "20").path / "t.lance"
    said = run("warm", table, "--budget", "1GiB", code=4).stderr
    assert "warning: the cache" in said and "the budget of 20.0 MiB" in said
    assert juicefs.fetched() < 9 * MIB


def test_a_cache_of_unknown_size_that_is_too_small_fails_after_a_few_rounds(juicefs, as_nobody):
    write(juicefs.origin / "t.lance", fragments=2, count=4000)
    with daemon(juicefs.attach("--cache-size", "20").policy(columns="*"), **as_nobody) as d:
        assert "does not keep" in d.reaches(state="failed")["error"]["message"]
        assert (before := juicefs.fetched()) < 12 * 80e6
        write(juicefs.origin / "t.lance")
        d.reaches(state="failed", target_version=2)
        assert juicefs.fetched() - before < 2 * MIB


def test_a_plain_user_verifies_on_roots_mount_beside_a_trainer_that_misses(juicefs, as_nobody):
    write(juicefs.origin / "t.lance", fragments=4, count=1500)
    (juicefs.origin / "other").write_bytes(os.urandom(64 * MIB))
    juicefs.attach("--prefetch", "0")
    report = run_json("doctor", juicefs.path, **as_nobody)
    assert report["cache_bytes"] is None and "unknown" in [f["level"] for f in report["findings"]]
    stop = threading.Event()

    def train():
        while not stop.is_set():
            fd = os.open(juicefs.path / "other", os.O_RDONLY | os.O_DIRECT)
            os.pread(fd, 4096, 9 * MIB)  # never cached, with prefetching off
            os.close(fd)

    threading.Thread(target=train).start()
    try:
        with daemon(juicefs.policy(columns=["fat", "id"]), **as_nobody) as d:
            assert d.wait("t", "--require-verified") == 1
        lost = juicefs.evict(every=5)
        result = run_json("verify", juicefs.path / "t.lance", **as_nobody)
    finally:
        stop.set()
    assert result["verified"] and 0 < result["missing_bytes"] < 1.5 * lost
    juicefs.assert_warm("t.lance", None)


def test_a_retry_of_a_first_block_that_has_come_asks_nothing_of_the_store(juicefs):
    """A check misses a block that is still queued for the disk, so it is fetched once more."""
    (juicefs.origin / "f").write_bytes(os.urandom(12 * MIB))
    path = str(juicefs.attach().path / "f")
    profile, file = profile_for(current_mount(path), Limits()), File(path, 12 * MIB, 0, path)
    profile.fetch(file, (0, 4 * MIB), lambda _: None, False)
    before = juicefs.fetched()
    for block in juicefs.cached_blocks():
        if block.name.split("_")[1] == "1":  # read ahead, and kept only if it beat our close
            block.unlink()
    profile.fetch(file, (0, 4 * MIB), lambda _: None, False)
    assert juicefs.fetched() == before > 4 * MIB


def test_a_volume_with_smaller_blocks(juicefs, as_nobody, stack):
    juicefs.volume = stack.enter_context(
        mounts.juicefs_volume(juicefs.store, "--block-size", "512")
    )
    juicefs.origin = stack.enter_context(mounts.juicefs_mount(juicefs.volume, juicefs.store)).path
    write(juicefs.origin / "t.lance", count=3000)
    result = run_json("warm", juicefs.attach().path / "t.lance", "-c", COLUMNS, **as_nobody)
    assert result["verified"] and result["cache_bytes"] <= 3 * MIB
    juicefs.assert_warm("t.lance")


def test_a_directory_of_many_files_is_not_listed_for_each(juicefs, home):
    """JuiceFS lists a file's directory to give its layout. The large files here come last."""
    write(home / "t", fragments=200, count=2)
    write(home / "t", start=1000, count=1000)
    sliced = write(home / "t", start=3000, count=1000).get_fragments()[-1].metadata.files[0].path
    table = juicefs.origin / "t.lance"
    shutil.copytree(home / "t", table, ignore=shutil.ignore_patterns(sliced))
    with (home / "t/data" / sliced).open("rb") as old, (table / "data" / sliced).open("wb") as new:
        while new.write(old.read(3_000_000)):
            new.flush(), os.fsync(new.fileno())
    assert run_json("warm", juicefs.attach().path / "t.lance")["verified"]
    assert juicefs.mount.log.read_text().count("legacy info") < 150
    juicefs.assert_warm("t.lance", None)
    for block in juicefs.cached_blocks():
        block.unlink()
    result = run_json("verify", juicefs.path / "t.lance")
    assert result["missing_bytes"] > 4e6  # the small files; a probe's count can be too low
    juicefs.assert_warm("t.lance", None)
