"""What a cache is told to keep, and what follows when it cannot be told."""

from itertools import pairwise

import pytest

from prefetchd.core import events
from prefetchd.core.commands import Fetch, Keep
from prefetchd.errors import BadFileError

from .judge import Judge
from .world import BLOCK, World


def kept_world(budget=None, **options):
    world = World(keeps=True, **options)
    world.commit("a", 2, 2)
    world.configure(budget=budget and budget * BLOCK)
    world.watch("a")
    Judge(world)
    assert world.answer("a").value[0].verified
    return world


def test_a_failed_keep_is_sent_again_ever_later_and_reads_wait_for_it():
    world = kept_world(latency=1e-6)
    world.configure(rate=BLOCK)  # or all would be read while it is still being planned
    world.refusing, start = 1, world.now
    world.commit("a", 8)
    world.run(120)
    delays = [later - earlier for earlier, later in pairwise(world.times(Keep, since=start))]
    assert len(delays) > 8
    for tries, delay in enumerate(delays):
        assert 0.7 <= delay / min(0.25 * 2**tries, 30) <= 1.01
    assert world.status("a").state == "failed" and "what to keep" in str(world.status("a").error)
    assert len(world.times(Fetch, since=start)) <= 1, "more than was in line for the rate"
    world.refusing = 0
    world.run(40)
    assert world.status("a").verified and world.kept == world.blocks("a", 2)


def test_after_a_failed_keep_a_warm_table_is_verified_only_for_whoever_waits():
    world = kept_world()
    world.refusing = 1
    world.commit("b", 2)
    world.watch("b")
    world.run(60)
    assert world.status("a").state == "warm" and "what to keep" in world.status("a").why_unverified
    assert world.answer("a", within=1).value[0].verified
    world.refusing = 0
    assert world.answer("b", within=1).value[0].verified


def test_a_wait_is_told_of_a_keep_that_is_refused_for_good():
    world = kept_world()
    world._keep = lambda command: [events.Failed(command.id, BadFileError("Permission denied"))]
    world.configure(rate=BLOCK)
    world.commit("a", 8)
    world.run(1)
    assert "Permission denied" in str(world.answer("a", within=1).error)


@pytest.mark.parametrize("commits", [1, 3])
def test_the_last_warm_version_stays_kept_while_newer_ones_fail(commits):
    world = kept_world(capacity=12)
    world.failing = 1
    for _ in range(commits):
        world.commit("a", 3, overwrite=True)
        for _ in range(100):
            world.run(0.02)
            world.scan(12)
    assert (world.status("a").state, world.status("a").warm_version) == ("failed", 1)
    assert world.blocks("a", 1) <= world.kept & world.cache.keys()
    world.failing = 0
    world.run(31)
    assert world.kept == world.blocks("a", 1 + commits)


def test_the_last_warm_version_gives_way_where_both_do_not_fit():
    world = kept_world(budget=5)
    world.failing = 1
    world.commit("a", 3, overwrite=True)
    world.run(5)
    assert world.kept == world.blocks("a", 2) and world.status("a").warm_version is None


def test_a_version_over_budget_is_not_kept_while_the_next_is_planned():
    world = kept_world(budget=5)
    for _ in range(2):
        world.commit("a", 6, overwrite=True)
        world.run(5)
    assert world.kept == world.blocks("a", 1)


def test_a_version_that_went_unkept_is_not_verified_when_it_is_admitted_again():
    """The sign says nothing of blocks that were not kept."""
    world = kept_world(budget=5, capacity=6)
    world.configure(rate=BLOCK // 100)
    world.commit("a", 3, overwrite=True)
    world.run(5)
    world.scan(6)
    world.run(5)
    world.hold("a", 1)
    world.run(1)
    assert not world.status("a", 1).verified


def test_staged_files_give_way_even_to_the_last_warm_version_of_a_lower_table():
    world = kept_world(budget=8)
    world.commit("b", 2), world.stage("b", 2, 2)
    world.watch("b", priority=1, staged=60)
    world.commit("a", 7, overwrite=True)
    world.run(10)
    assert (world.status("a").state, world.status("a").warm_version) == ("over_budget", 1)
    assert world.status("b").staged_bytes == 2 * BLOCK and len(world.kept) == 8
