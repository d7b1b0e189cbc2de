"""Claims, eviction and the count of what the cache holds."""

import fcntl
import os
import random
import threading
from contextlib import closing
from pathlib import Path

import pytest

from prefetchd.cache import Cache, NoRoom, census, eviction, locks, sweep
from prefetchd.cache.eviction import Need
from prefetchd.errors import MountError
from prefetchd.mount.kept import KeptBlocks

from ..support.processes import until
from .things import BLOCK, COST, Thing, blocks, start, taken


def test_admission_takes_the_steps_that_fit_beside_older_claims(opening, claiming):
    first, second = opening(10), opening(10)
    claiming(first, (Thing(first, "a"), blocks(0, 6)))
    a, b, claim = Thing(second, "a").entry, Thing(second, "b").entry, claiming(second)
    assert second.room() == 4 * COST
    shared, own = [(a, ((5, 7 * BLOCK - 5),))], [(b, blocks(0, 2))]
    assert claim.admit([shared, own, [(b, blocks(2, 4))], [(b, blocks(7, 8))]]) == 2
    assert claim.admit([[(b, blocks(0, 3))], [(b, blocks(3, 4))]]) == 1
    assert first.room() == 0
    claim.close()
    assert first.room() == 4 * COST and not os.path.exists(claim.directory)


def test_no_process_evicts_a_claim_until_its_last_holder_is_gone(opening, stack):
    code = """
cache = open_cache(words[0], 8)
thing, claim = Thing(cache, "a"), cache.claim()
claim.admit([[(thing.entry, thing.whole)]]), thing.fill()
os.mkdir(view := claim.directory + "/view"), thing.entry.link(thing.whole, view + "/f")
os.chmod(view, 0o555), print(claim.directory, flush=True), input()
"""
    other = Thing(cache := opening(8), "b")
    directory = (filler := start(stack, code, cache.directory)).stdout.readline().strip()
    fcntl.flock(job := os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    filler.kill(), filler.wait()
    with pytest.raises(NoRoom):
        other.fill(blocks(0, 1))
    assert sweep(cache.directory) == [directory] and not other.path.exists()
    os.close(job)
    assert other.fill() == other.size and not os.path.exists(directory)
    assert cache.used == taken(cache.directory) == 8 * COST


def test_a_file_that_was_ever_linked_is_copied_and_not_punched(opening, claiming):
    thing, other = Thing(cache := opening(8), "a"), Thing(cache, "b")
    thing.fill()
    path = Path((claim := claiming(cache)).directory, "f")
    assert thing.entry.link(thing.whole, path)
    with path.open("rb") as blob:
        with pytest.raises(NoRoom):
            other.fill(blocks(0, 1))  # it counts until its last link goes
        claim.close()
        thing.path.chmod(0o600)
        claiming(cache, (thing, blocks(2, 4)))
        other.fill(blocks(0, 6))
        assert blob.read() == thing.data and not os.fstat(blob.fileno()).st_nlink
    assert thing.entry.missing(thing.whole) == blocks(0, 2) + blocks(4, 8)
    assert cache.used == taken(cache.directory) == 8 * COST


def test_an_earlier_jobs_columns_cannot_take_the_room_of_a_claim(opening, claiming):
    things = [Thing(cache := opening(12), "a"), Thing(cache, "b"), Thing(cache, "c")]
    for own in (blocks(0, 4), blocks(4, 8)):
        claim = claiming(cache, *((thing, own) for thing in things))
        for number, thing in enumerate(things):
            thing.fill(own)
            assert thing.entry.link(own, Path(claim.directory, str(number)))
        claim.close()


def test_unclaimed_blocks_in_a_linked_file_take_no_promised_room(opening, claiming):
    thing, other = Thing(cache := opening(8), "a"), Thing(cache, "b")
    claim = claiming(cache, (thing, blocks(0, 1)), (other, blocks(0, 5)))
    thing.fill(blocks(0, 1))
    assert thing.entry.link(blocks(0, 1), Path(claim.directory, "f"))
    with pytest.raises(NoRoom):
        thing.fill(need=Need.SEQUENTIAL)
    assert (thing.present(), cache.room()) == ([0, 1, 2], 0)
    assert other.fill(blocks(0, 5)) == 5 * BLOCK


@pytest.mark.parametrize("seed", range(3))
def test_a_small_cache_evicts_exactly_the_oldest_that_is_not_kept(opening, seed):
    pick, keeping = random.Random(seed), KeptBlocks(BLOCK)
    cache, keeper, order, kept = opening(40, kept=keeping), keeping.join(), {}, {}
    things = [Thing(cache, name, 20) for name in "abcd"]
    for _ in range(600):
        block = thing, number = pick.choice(things), pick.randrange(20)
        if pick.random() < 0.05:
            kept[thing] = number // 3
            keeping.change(keeper, {thing.key: blocks(0, number // 3) if number > 2 else ()})
            continue
        if order.pop(block, False):
            assert thing.entry.read(number * BLOCK, number * BLOCK + 1)
        else:
            thing.fill(blocks(number, number + 1), need=Need.SEQUENTIAL, for_good=False)
            if len(order) == 40:
                del order[next(own for own in order if own[1] >= kept.get(own[0], 0))]
        order[block] = True
        assert {(own, n) for own in things for n in own.present()} == order.keys()
    assert cache.used == taken(cache.directory) == 40 * COST


def test_a_large_cache_evicts_from_its_oldest_fifth(tmp_path, stack):
    def store(name):
        entry = cache.entry(random.Random(name).randbytes(16), 40 * 4096, "")
        entry.fill((0, entry.size), lambda start, stop: [bytes(stop - start)], for_good=False)
        return entry

    stack.callback((cache := Cache(tmp_path, 300 * 40 * 8192, 4096)).close)
    entries = [store(name) for name in range(310)]
    lost = [n for n, entry in enumerate(entries) if len(entry.present(list(range(40)))) < 40]
    assert len(lost) >= 10 and max(lost) < 60


def test_opening_walks_only_what_a_kill_has_left_in_doubt(opening, stack, monkeypatch):
    code = """
from prefetchd.cache.record import Record
Record.mark = lambda self, numbers, mark: list(numbers) and os.kill(os.getpid(), 9)
Thing(open_cache(words[0]), "b").fill()
"""
    Thing(cache := opening(), "a").fill()
    assert start(stack, code, cache.directory).wait() == -9 and cache.used == 16 * COST
    listed, really = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(Path(path)) or really(path))
    assert opening().used == 8 * COST
    torn = Thing(cache, "b").path
    assert {path for path in listed if "objects" in path.parts} == {torn.parent}
    assert not torn.exists()


def test_files_that_someone_else_removed_stop_counting(opening):
    (thing := Thing(cache := opening(8), "a")).fill()
    thing.path.unlink(), thing.path.with_suffix(".record").unlink()
    assert Thing(cache, "b").fill() == 8 * BLOCK and cache.used == 8 * COST


def test_jobs_and_a_standalone_mount_do_not_share(opening):
    job = opening()
    with pytest.raises(MountError, match="in use"):
        opening(kept=KeptBlocks(BLOCK))
    job.close()
    opening(kept=KeptBlocks(BLOCK))
    with pytest.raises(MountError, match="in use"):
        opening()


def test_a_scan_through_the_room_beside_a_claim_walks_the_cache_once(
    opening, claiming, monkeypatch
):
    kept, scanned = Thing(cache := opening(10), "a"), Thing(cache, "b", 40)
    claiming(cache, (kept, kept.whole))
    kept.fill()
    listed, really = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(Path(path)) or really(path))
    monkeypatch.setattr(eviction, "_LASTING_SECONDS", 3600)
    for number in range(40):
        scanned.fill(blocks(number, number + 1), need=Need.SEQUENTIAL, for_good=False)
    assert scanned.present() == [38, 39] and listed.count(kept.path.parent) == 1


def test_of_two_that_open_an_uncounted_cache_one_counts_it(opening, stack, monkeypatch):
    def held_up(*words):
        counters.add(threading.get_ident())
        assert may_count.wait(60)
        return really(*words)

    Thing(cache := opening(), "a").fill()
    for shard in range(256):
        cache.space.ledger.doubt(shard)
    counters, may_count, really = set(), threading.Event(), census.records
    monkeypatch.setattr(census, "records", held_up)
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 3600)
    both = [stack.enter_context(closing(Cache(cache.directory, None))) for _ in range(2)]
    assert all(own.is_counting for own in both)
    may_count.set()
    until(lambda: not any(own.is_counting for own in both))
    assert len(counters) == 1 and not cache.space.ledger.in_doubt() and cache.used == 8 * COST


def test_a_count_that_has_stopped_is_taken_over(opening, monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.01)
    (ledger := opening().space.ledger).doubt(7)
    with ledger.counting() as shards:
        assert shards == [7] and not opening().space.ledger.in_doubt()
