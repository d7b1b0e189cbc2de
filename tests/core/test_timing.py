"""Back-off, rate and jitter, exactly, on a fake clock."""

from itertools import pairwise

import pytest

from prefetchd.core.commands import Fetch, Look, MakePlan, Survey

from .world import BLOCK, World


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_failed_reads_are_retried_ever_later_and_then_recover():
    world = World(latency=1e-6)
    world.failing = 1
    world.commit("a", 1)
    world.watch("a")
    world.run(300)
    delays = gaps(world.times(Fetch))
    assert len(delays) > 12
    for tries, delay in enumerate(delays):
        longest = min(0.25 * 2**tries, 30)
        assert 0.7 * longest <= delay <= longest + 1e-3
    world.failing = 0
    world.run(30.1)
    assert world.status("a").verified


def test_an_absent_table_is_looked_for_once_a_poll():
    world = World(latency=1e-6)
    world.configure(poll=5)
    world.watch("a")
    world.run(51)
    assert gaps(world.times(Look)) == pytest.approx([5] * 10, abs=1e-3)


@pytest.mark.parametrize("idle", [0, 3600])
def test_the_rate_is_never_exceeded_and_is_used_in_full(idle):
    world = World()
    world.configure(rate=10 * BLOCK)
    world.watch("a", "b")
    world.commit("a", 1), world.commit("b", 1)
    world.run(idle)
    world.commit("a", 60, 40), world.commit("b", 100)
    start = world.now
    world.run(60)
    times = world.times(Fetch, since=start)
    assert len(times) == (200 if idle else 202)
    assert all(count * 0.1 <= at - start + 0.05 for count, at in enumerate(times, 1))
    assert times[-1] - times[0] == pytest.approx(0.1 * (len(times) - 1), abs=0.06)


def test_jitter_spreads_a_fleet_evenly_and_nothing_is_read_before_its_end():
    starts = []
    for node in range(200):
        world = World(node, latency=1e-6)
        world.configure(jitter=100)
        world.commit("a", 1)
        world.watch("a")
        world.run(100.1)
        assert world.status("a").verified
        starts.append(world.times(MakePlan, Survey, Fetch)[0])
    assert all(30 < sum(low <= at < low + 25 for at in starts) < 70 for low in (0, 25, 50, 75))


@pytest.mark.parametrize("version", [None, 2])
def test_a_wait_cuts_the_jitter_short(version):
    world = World()
    world.configure(jitter=36_000)
    world.commit("a", 1)
    world.watch("a")
    assert world.answer("a", within=1).value
    if version is None:
        world.commit("a", 1)
    waiting = world.wait("a", version)
    world.run(5)
    world.commit("a", 1)
    world.run(2)
    assert world.answers[waiting].value[0].warm_version == 2


def test_a_cache_that_keeps_losing_a_table_gets_it_again_ever_later():
    world = World(latency=1e-3)
    world.commit("a", 4)
    world.watch("a")
    for _ in range(600):
        world.run(1)
        if world.status("a").verified:
            world.evict(world.cache)
    delays = gaps([at for at, (_, block) in world.fetched if block == 0])
    assert 7 <= len(delays) <= 10 and delays[0] < 3.1
    assert all(delay > 0.7 * 2**tries for tries, delay in enumerate(delays[1:], 1))
    assert "has lost blocks" in world.logged()[0]


def test_a_cache_that_keeps_nothing_fails_and_goes_quiet():
    world = World()
    world.dropping = 1
    world.commit("a", 10)
    world.watch("a")
    world.run(60)
    assert world.status("a").error.kind == "not_cached" and len(world.fetched) == 40
    world.commit("a", 1)
    world.run(3600)
    assert world.status("a").error.kind == "not_cached" and len(world.fetched) <= 41


def test_a_full_cache_that_takes_a_few_blocks_back_each_round_is_outlasted():
    """As JuiceFS does, which evicts at random: the rounds gain nothing for a while."""
    world, taken = World(), [7, 2, 3, 2, 2, 1, 1, 1, 1]

    def evict():
        if taken and len(world.cache) == 15:
            world.evict(list(world.cache)[: taken.pop(0)])

    world.commit("a", 15)
    world.after_change = evict
    world.watch("a")
    world.run(60)
    assert world.status("a").verified and len(world.fetched) == 35
