"""The packed index and the order of eviction, against plain dictionaries."""

import random

import pytest

from prefetchd.mount.eviction import Claim, Eviction
from prefetchd.mount.index import PAGE, Index, block_of
from prefetchd.mount.keeping import Keeping
from prefetchd.mount.store import Store

MS = 10**6


@pytest.mark.parametrize("seed", range(5))
def test_a_small_cache_evicts_exactly_the_oldest_that_is_not_kept(seed):
    pick, index, keeping = random.Random(seed), Index(), Keeping(1)
    eviction, keeper, model, kept = Eviction(index, keeping, 0), keeping.join(), {}, {}
    keys = [pick.randbytes(16) for _ in range(4)]
    for now in range(MS, 1500 * MS, MS):
        key, number, action = pick.choice(keys), pick.randrange(30), pick.random()
        block = block_of(key, number)
        if action < 0.6 and block in model:
            index.use(block, now, False)
        elif action < 0.6:
            index.add(block, PAGE, now)
            eviction.note(block)
        elif action < 0.65:
            kept[key] = {block_of(key, own) for own in range(number)}
            keeping.change(keeper, {key: ((0, number),) if number else ()})
        else:
            oldest = min(model.keys() - set().union(*kept.values()), key=model.get, default=None)
            assert eviction.victim(Claim.WARMER, now) == oldest
            if oldest:
                assert index.remove(oldest) == PAGE and model.pop(oldest) and oldest not in index
        if action < 0.6:
            model[block] = now
        assert index.count == len(model)


def test_a_large_cache_evicts_from_its_oldest_tenth():
    index, ages = Index(), {block_of(bytes(16), n): n for n in range(50_000)}
    for block, age in ages.items():
        index.add(block, PAGE, age * MS)
    eviction = Eviction(index, Keeping(1), 0)
    for _ in range(1000):
        victim = eviction.victim(Claim.WARMER, 0)
        assert ages[victim] < 5000
        index.remove(victim)


def test_blocks_are_served_before_they_are_indexed_and_counted_once(tmp_path):
    blocks = [block_of(bytes([first]) * 16, 3) for first in (0, 7, 255)]
    first = Store(str(tmp_path), 1 << 20, Keeping(1), 0)
    assert all(first.put(block, memoryview(block), Claim.WARMER) for block in blocks)
    second = Store(str(tmp_path), 1 << 20, Keeping(1), 0)
    assert second.get(blocks[1], 20, 0, 20, wait=True) == blocks[1] and second.holds(blocks[2], 20)
    assert second.is_loading and len(second) == 2
    second.load()
    assert (second.is_loading, len(second), second.used) == (False, 3, first.used)
