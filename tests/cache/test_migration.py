"""Format 1's blocks are carried over as their objects are looked up."""

import fcntl
import os

import pytest

from prefetchd.errors import MountError

from .things import BLOCK, COST, Thing, blocks, start, taken

_KILLED = """
calls = 0
def dying(call):
    def counted(*words, **more):
        global calls
        if (calls := calls + 1) == fatal:
            os.kill(os.getpid(), 9)
        return call(*words, **more)
    return counted
for fatal in range(1, 1000):  # forks are quicker than new processes
    input()
    if not (pid := os.fork()):
        thing = Thing(open_cache(f"{words[0]}-{fatal}"), "a", 2)
        for name in ("pwrite", "unlink", "ftruncate", "utime", "mkdir"):
            setattr(os, name, dying(getattr(os, name)))
        thing.entry.missing(thing.whole)
        os._exit(0)
    print(os.waitpid(pid, 0)[1], flush=True)
"""


def old_blocks(directory):
    return sorted(directory.glob("**/blocks/*/*"))


def test_old_blocks_count_until_they_are_adopted_and_need_no_spare_room(opening, tmp_path):
    Thing(None, "a", more=5).write_format_1(tmp_path / "cache")
    Thing(None, "b").write_format_1(tmp_path / "cache/s3-lake")
    cache = opening(16)
    assert cache.used == 16 * COST + 4096
    for thing in (Thing(cache, "a", more=5), Thing(cache, "b")):
        assert thing.entry.read(BLOCK, BLOCK + 9) == thing.data[BLOCK : BLOCK + 9]
        assert thing.fill() == 0 and thing.entry.link(
            thing.whole, path := tmp_path / thing.path.name
        )
        assert path.read_bytes() == thing.data
    assert not old_blocks(tmp_path) and cache.used == taken(cache.directory)


def test_a_damaged_old_block_is_fetched_again(opening, tmp_path):
    Thing(None, "a").write_format_1(tmp_path / "cache")
    files = old_blocks(tmp_path)
    os.truncate(files[1], 100)
    files[2].write_bytes(files[3].read_bytes())
    thing = Thing(opening(), "a")
    assert thing.entry.missing(thing.whole) == blocks(1, 3) and not old_blocks(tmp_path)


def test_old_blocks_are_evicted_first_unless_they_are_claimed(opening, claiming, tmp_path):
    Thing(first := opening(), "new").fill()
    first.close()
    for name in ("claimed", "old"):
        Thing(None, name).write_format_1(tmp_path / "cache/s3-lake")
    cache = opening(24)
    claiming(cache, (Thing(cache, "claimed"), blocks(0, 8)))
    Thing(cache, "newest").fill()
    assert [len(Thing(cache, name).present()) for name in ("new", "claimed", "old")] == [8, 8, 0]


def test_a_directory_that_an_older_mount_has_locked_is_left_alone(opening, tmp_path, stack):
    Thing(None, "a").write_format_1(inner := tmp_path / "cache/s3-lake")
    stack.callback(os.close, lock := os.open(inner, os.O_RDONLY))
    fcntl.flock(lock, fcntl.LOCK_EX)
    with pytest.raises(MountError, match="older prefetchd"):
        opening(directory=inner)
    assert Thing(opening(8), "a").fill() == 8 * BLOCK
    assert len(old_blocks(inner)) == 8 and sorted(os.listdir(inner)) == [
        "blocks",
        "prefetchd-cache.json",
    ]
    assert "1" in (inner / "prefetchd-cache.json").read_text()


def test_a_kill_at_any_write_loses_no_block_and_no_room(opening, tmp_path, stack):
    killer = start(stack, _KILLED, tmp_path / "cache")
    for fatal in range(1, 1000):
        Thing(None, "a", 2).write_format_1(directory := tmp_path / f"cache-{fatal}")
        print(file=killer.stdin, flush=True)
        status = int(killer.stdout.readline())
        thing = Thing(cache := opening(directory=directory), "a", 2)
        assert thing.entry.link(thing.whole, directory / "views/f"), fatal
        assert (directory / "views/f").read_bytes() == thing.data
        assert (cache.used, old_blocks(directory)) == (2 * COST, []), fatal
        cache.close()
        if status != 9:
            break
    assert status == 0 and fatal > 20
