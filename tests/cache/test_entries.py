"""Filling, reading and linking one object."""

import errno
import json
import os
import queue
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefetchd.cache import NoRoom, filling, locks
from prefetchd.cache.eviction import Need

from ..support import mounts
from ..support.processes import program, require
from .things import BLOCK, COST, Thing, blocks, start, taken

_HALF_WAY = """
thing = Thing(open_cache(words[0]), "a")
def fetch(start, stop):
    yield thing.data[: 2 * BLOCK + 100]
    print(flush=True)
    input()
    yield thing.data[2 * BLOCK + 100 :]
thing.entry.fill((0, thing.size), fetch)
"""


def test_only_absent_runs_are_fetched_into_one_sparse_file(opening, claiming):
    thing = Thing(cache := opening(), "a", more=5)
    assert thing.entry.missing(((5, 6),)) == blocks(0, 1) and not thing.path.parent.exists()
    assert thing.fill(blocks(2, 4)) == 2 * BLOCK
    assert (thing.path.stat().st_size, taken(cache.directory)) == (thing.size, 2 * COST)
    assert thing.entry.read(2 * BLOCK + 7, 4 * BLOCK) == thing.data[2 * BLOCK + 7 : 4 * BLOCK]
    assert thing.entry.read(2 * BLOCK, 4 * BLOCK + 1) is None
    path = Path(claiming(cache).directory, "f")
    assert not thing.entry.link(thing.whole, path) and not path.exists()
    assert thing.fill() == 6 * BLOCK + 5
    assert thing.asked[1:] == [(0, 2 * BLOCK), (4 * BLOCK, thing.size)]
    assert thing.entry.link(thing.whole, path) and path.read_bytes() == thing.data
    assert path.samefile(thing.path) and path.stat().st_mode & 0o777 == 0o644
    assert cache.used == taken(cache.directory)
    names = thing.path.with_suffix(".record").read_bytes().rpartition(b"{")[2]
    assert json.loads(b"{" + names) == {"name": "s3://lake/a", "table": "s3://lake"}


def test_an_empty_object_is_linked(opening, tmp_path):
    assert Thing(opening(), "a", 0).entry.link((), tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b""


@pytest.mark.parametrize("fault", ["fails", "short", "long"])
def test_a_bad_fetch_raises_and_keeps_only_its_whole_blocks(opening, fault):
    def fetch(start, stop):
        yield thing.data[: BLOCK + 9]
        if fault == "fails":
            raise OSError(errno.ENOSPC, "the origin's")
        yield b"" if fault == "short" else thing.data

    thing = Thing(cache := opening(), "a")
    with pytest.raises(OSError) as failure:
        thing.entry.fill((0, thing.size), fetch)
    assert not isinstance(failure.value, NoRoom)
    assert (thing.present(), cache.used, taken(cache.directory)) == ([0], COST, COST)


@pytest.mark.root
def test_a_full_disk_is_no_room(opening):
    def fetch(start, stop):
        (disk / "other").write_bytes(bytes(shutil.disk_usage(disk).free - 3 * BLOCK))
        return thing.fetch(start, stop)

    with mounts.small_disk("1m") as disk:
        thing = Thing(cache := opening(directory=disk / "cache"), "a")
        with pytest.raises(NoRoom, match="No space left"):
            thing.entry.fill(thing.whole[0], fetch)
        assert cache.space.write_errors == 1 and cache.space.ledger.unwritten() == 0
        assert 0 < cache.used == taken(cache.directory) == len(thing.present()) * COST


def test_a_block_is_fetched_once_however_many_want_it(opening, monkeypatch):
    def fetch(start, stop):
        assert all_wait.wait(60)
        return things[0].fetch(start, stop)

    def is_held(*words):
        waiting.add(threading.get_ident())
        if len(waiting) >= len(things) - 1:
            all_wait.set()
        return really(*words)

    things, waiting, all_wait = [Thing(opening(), "a") for _ in range(4)], set(), threading.Event()
    things[0].fill(blocks(0, 1))
    really = locks.is_held
    monkeypatch.setattr(locks, "is_held", is_held)
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 60)
    with ThreadPoolExecutor(4) as pool:
        fetched = pool.map(lambda thing: thing.entry.fill((0, thing.size), fetch), things)
        assert sorted(fetched) == [0, 0, 0, 7 * BLOCK]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_fetch_that_a_stopped_or_killed_process_began_is_taken_over(opening, stack, number):
    thing = Thing(cache := opening(), "a")
    (other := start(stack, _HALF_WAY, cache.directory)).stdout.readline()
    assert thing.entry.read(0, 2 * BLOCK) == thing.data[: 2 * BLOCK], "blocks show one by one"
    other.send_signal(number)
    assert thing.fill() == 6 * BLOCK
    assert thing.entry.link(thing.whole, path := Path(cache.directory, "../f"))
    if number == signal.SIGSTOP:
        other.send_signal(signal.SIGCONT)
        other.communicate("\n")
        assert other.returncode == 0
    assert path.read_bytes() == thing.data and opening().used == 8 * COST


def test_a_waiter_sees_the_progress_of_its_fetcher_and_of_no_other(opening, monkeypatch):
    def wait(is_ready, seconds, progress=None):
        if is_ready():
            return True
        seen = [progress()]
        for step in (lambda: thing.fill(blocks(6, 8)), *[lambda: advance(100)] * 2):
            step()
            seen.append(progress())
        assert seen[0] == seen[1] != seen[2] != seen[3]
        sizes.put(4 * BLOCK)
        return bool(fetcher.result())

    def advance(size):
        sizes.put(size)
        written.get(timeout=60)

    def fetch(start, stop):
        while start < stop:
            written.put(None)
            yield thing.data[start : (start := min(start + sizes.get(timeout=60), stop))]

    thing, sizes, written = Thing(opening(), "a"), queue.Queue(), queue.Queue()
    monkeypatch.setattr(filling, "_PROGRESS_SECONDS", -1)
    with ThreadPoolExecutor() as pool:
        fetcher = pool.submit(thing.entry.fill, (0, 4 * BLOCK), fetch)
        written.get(timeout=60)
        monkeypatch.setattr(locks, "wait", wait)
        assert thing.fill(blocks(3, 4)) == 0
        assert fetcher.result() == 4 * BLOCK


def test_a_filler_whose_file_was_unlinked_vouches_for_nothing_in_the_next(opening, stack):
    thing = Thing(cache := opening(), "a")
    (other := start(stack, _HALF_WAY, cache.directory)).stdout.readline()
    thing.path.unlink()
    thing.fill(blocks(0, 1))
    with thing.path.open("r+b") as file:  # so that no hole gives it away
        before = thing.path.stat()
        os.pwrite(file.fileno(), b"x" * 7 * BLOCK, BLOCK)
    os.utime(thing.path, ns=(0, before.st_mtime_ns))
    other.communicate("\n")
    assert other.returncode == 0
    assert not thing.entry.link(blocks(3, 4), Path(cache.directory, "../f"))
    assert thing.entry.missing(thing.whole) == blocks(1, 8)


def test_a_copy_of_the_cache_is_checked_before_it_is_linked(opening, tmp_path):
    (thing := Thing(cache := opening(), "a")).fill()
    shutil.copytree(cache.directory, tmp_path / "copy")
    copy = Thing(opening(directory=tmp_path / "copy"), "a")
    with copy.path.open("r+b") as file:
        os.pwrite(file.fileno(), b"as if it was copied too early", 3 * BLOCK)
    shutil.copystat(thing.path, copy.path)
    assert not copy.entry.link(copy.whole, tmp_path / "f")
    assert copy.fill() == BLOCK and copy.entry.link(copy.whole, tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == thing.data


def test_a_linked_file_that_was_cut_is_not_lengthened_under_its_reader(opening, tmp_path):
    (thing := Thing(opening(), "a")).fill()
    assert thing.entry.link(thing.whole, tmp_path / "f")
    os.truncate(thing.path, BLOCK)
    thing.fill(blocks(7, 8))
    assert (tmp_path / "f").read_bytes() == thing.data[:BLOCK]


def test_a_cleared_cache_starts_afresh(opening):
    (thing := Thing(cache := opening(), "a")).fill()
    shutil.rmtree(cache.directory)
    assert thing.entry.missing(thing.whole) == thing.whole and thing.entry.read(0, 1) is None
    assert thing.fill(blocks(0, 2)) == 2 * BLOCK
    assert cache.used == opening().used == 2 * COST


@pytest.mark.root
def test_writes_that_a_power_cut_drops_are_never_linked(opening, tmp_path, stack):
    """A copy of a mounted disk's image has what was synced, and little else."""

    def mount(image):
        (point := image.with_suffix("")).mkdir()
        done = subprocess.run(["mount", "-o", "loop,commit=600", image, point], capture_output=True)
        require(done.returncode == 0, "a loop device is needed")
        stack.callback(subprocess.run, ["umount", "-l", point], check=True)
        return point / "cache"

    (image := tmp_path / "before.img").touch()
    os.truncate(image, 16 << 20)
    subprocess.run([program("mkfs.ext4"), "-q", "-b", "4096", image], check=True)
    cache = opening(directory=mount(image))
    synced, unsynced = Thing(cache, "a"), Thing(cache, "b")
    synced.fill()
    unsynced.fill(need=Need.WARMER, for_good=False)
    for thing in (synced, unsynced):  # the worst order: the records reach the disk first
        with thing.path.with_suffix(".record").open() as record:
            os.fsync(record.fileno())
    shutil.copyfile(image, tmp_path / "after.img")
    cache = opening(directory=mount(tmp_path / "after.img"))
    for name in "ab":
        thing, path = Thing(cache, name), Path(cache.directory, "..", name)
        assert len(thing.present()) == 8
        is_linked = thing.entry.link(thing.whole, path)
        assert is_linked or name == "b"
        if not is_linked:
            assert thing.fill() and thing.entry.link(thing.whole, path)
        assert path.read_bytes() == thing.data


def test_bytes_are_synced_before_their_marks_and_marks_cleared_before_their_bytes_go(
    opening, monkeypatch
):
    def sync(fd):
        marks = thing.path.with_suffix(".record").read_bytes()[64:72]
        name = Path(os.readlink(f"/proc/self/fd/{fd}")).suffix or "data"
        seen.append((name, marks, taken(cache.directory)))

    thing, seen = Thing(cache := opening(2), "a"), []
    monkeypatch.setattr(os, "fdatasync", sync)
    thing.fill(blocks(0, 1))
    synced = thing.path.with_suffix(".record").read_bytes()[64:72]
    assert [(name, marks != synced) for name, marks, _ in seen] == [("data", True)]
    thing.fill(blocks(1, 2), for_good=False)
    assert len(seen) == 1
    assert thing.entry.missing(blocks(1, 2)) == () and seen[1][0] == "data"
    thing.fill(blocks(2, 3), for_good=False)
    assert seen[2:] == [(".record", (1).to_bytes(8, "little"), 2 * COST)]
    assert thing.present() == [1, 2]
