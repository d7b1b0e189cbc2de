"""The free space that a cache leaves on its disk."""

import os
import shutil
from types import SimpleNamespace

import pytest

from prefetchd.cache import NoRoom
from prefetchd.cache.eviction import Need
from prefetchd.cache.floor import Floor

from ..support import mounts
from ..support.processes import until
from .things import BLOCK, COST, Thing, blocks, start

FLOOR = 10 * BLOCK


@pytest.fixture
def disk(stack):
    return stack.enter_context(mounts.small_disk(10 * FLOOR))


def free(disk):
    return shutil.disk_usage(disk).free


def leave(disk, size):
    (disk / "other").unlink(missing_ok=True)
    (disk / "other").write_bytes(bytes(free(disk) - size))


@pytest.mark.parametrize(("size", "floor"), [(50, 5), (100, 10), (4000, 10)])
def test_the_floor_is_a_tenth_or_ten_gib(size, floor):
    disk = SimpleNamespace(f_blocks=size, f_bavail=20, f_frsize=1 << 30)
    ledger = SimpleNamespace(disk=lambda: disk, unwritten=lambda: 0)
    assert Floor(ledger).spare() == (20 - floor) << 30


@pytest.mark.root
def test_what_is_admitted_can_be_filled_and_leaves_the_floor(opening, claiming, disk):
    thing = Thing(cache := opening(directory=disk / "cache"), "a", 100)
    room = cache.room()
    count = claiming(cache).admit([[(thing.entry, blocks(n, n + 1))] for n in range(100)])
    assert 80 <= count == room // COST and thing.fill(blocks(0, count)) == count * BLOCK
    assert free(disk) >= FLOOR and not cache.is_disk_low and cache.size == 1000 * COST


@pytest.mark.root
def test_new_blocks_take_the_place_of_old_ones_at_the_floor(opening, disk):
    thing = Thing(opening(directory=disk / "cache"), "a", 120)
    for number in range(120):
        thing.fill(blocks(number, number + 1), need=Need.SEQUENTIAL, for_good=False)
        assert free(disk) >= FLOOR
    assert len(found := thing.present()) >= 85 and found == list(range(found[0], 120))


@pytest.mark.root
def test_only_unclaimed_blocks_are_given_back_and_no_more_than_needed(opening, claiming, disk):
    kept, spare = Thing(cache := opening(directory=disk / "cache"), "a"), Thing(cache, "b")
    claim = claiming(cache, (kept, kept.whole))
    kept.fill(blocks(0, 7)), spare.fill()
    cache.give_back()
    assert len(spare.present()) == 8
    leave(disk, FLOOR - 2 * BLOCK)
    assert cache.is_disk_low
    cache.give_back()
    assert not cache.is_disk_low and spare.present() == [2, 3, 4, 5, 6, 7]
    leave(disk, BLOCK)
    until(lambda: cache.give_back() or not spare.present())
    assert cache.is_disk_low and len(kept.present()) == 7
    assert cache.room() == 0 and claim.admit([[(spare.entry, blocks(0, 1))]]) == 0
    assert not kept.entry.has_room(7, Need.KEEPER)
    with pytest.raises(NoRoom):
        kept.fill()
    (disk / "other").unlink()
    assert kept.fill() == BLOCK


@pytest.mark.root
def test_blocks_that_another_has_yet_to_write_count_until_it_dies(opening, stack, disk):
    code = """
thing = Thing(cache := open_cache(words[0]), "a", 60)
thing.entry.fill(thing.whole[0], lambda start, stop: (print(flush=True), input()))
"""
    thing = Thing(cache := opening(directory=disk / "cache"), "b", 50)
    claim = cache.claim()
    stack.callback(claim.close)
    assert claim.admit([[(thing.entry, thing.whole)]])
    other = start(stack, code, cache.directory)
    assert other.stdout.readline()
    with pytest.raises(NoRoom):
        thing.fill()
    assert free(disk) >= FLOOR + 60 * BLOCK
    other.kill(), other.wait()
    assert thing.fill() and len(thing.present()) == 50


@pytest.mark.root
def test_a_disk_that_shows_nothing_of_evictions_does_not_cost_the_whole_cache(opening, stack, disk):
    cache = opening(directory=disk / "cache")
    things = [Thing(cache, str(name), 1) for name in range(30)]
    for thing in things:
        thing.fill()
        stack.callback(os.close, os.open(thing.path, os.O_RDONLY))
    leave(disk, FLOOR + BLOCK // 2)
    with pytest.raises(NoRoom):
        Thing(cache, "new", 1).fill()
    assert sum(len(thing.present()) for thing in things) >= 25
