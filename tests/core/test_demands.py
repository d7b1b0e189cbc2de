"""What policies, holds and waits cost each other, and what they are told."""

import pytest

from prefetchd.core.commands import Check, Fetch, Look, MakePlan

from .world import BLOCK, World


def warm_world(**options):
    world = World(**options)
    world.commit("a", 4, 4)
    world.watch("a")
    assert world.answer("a").value[0].verified
    return world


@pytest.mark.parametrize("paused", [False, True])
def test_an_eviction_lowers_every_demand_on_those_blocks(paused):
    world = warm_world()
    world.watch("a-half", columns=("x",))
    world.hold("a", 1)
    world.run(5)
    world.configure(paused=paused, rate=1)
    world.evict([min(world.cache)])
    world.run(2.2)
    assert [status.verified for status in world.core.statuses().values()] == [False] * 3
    world.configure(paused=False, rate=None)
    world.run(5)
    assert [status.verified for status in world.core.statuses().values()] == [True] * 3
    assert len(world.fetched) == 9


def test_a_wait_looks_again_even_with_no_sign_of_eviction():
    world = warm_world()
    world.cache.popitem()
    assert world.answer("a").value[0].missing_bytes == BLOCK
    assert len(world.cache) == 8


def test_a_wait_is_answered_while_other_blocks_are_evicted_without_end():
    world = warm_world()
    world.after_step = lambda: setattr(world, "evictions", world.evictions + 1)
    assert world.answer("a", within=1).value[0].verified


def test_a_wait_never_gets_a_version_that_was_cleaned_up():
    world = World()
    world.configure(rate=BLOCK)
    world.commit("a", 7)
    world.watch("a")
    waiting = world.wait("a", held=True)
    while waiting not in world.answers:
        world.commit("a")
        world.clean_up("a", keep=4)
        world.run(0.5, until=lambda: waiting in world.answers)
    assert world.answers[waiting].value[0].warm_version in world.tables["/a"]


def test_a_wait_looks_once_more_for_a_cleanup_that_no_poll_has_shown():
    world = World()
    world.configure(rate=BLOCK)
    world.commit("a", 7)
    world.watch("a")
    waiting = world.wait("a")
    world.run(3)
    world.tables["/a"] = {2: world.plans["/a", 1]}
    world.run(10)
    assert world.answers[waiting].value[0].warm_version == 2


def test_a_hold_on_a_version_that_is_gone_gives_its_room_back():
    world = warm_world()
    world.configure(budget=10 * BLOCK)
    world.hold("a", 1)
    world.commit("a", 8, overwrite=True)
    world.run(5)
    assert world.status("a").state == "over_budget"
    world.clean_up("a")
    world.run(5)
    assert world.status("a").verified and world.status("a", 1).error.kind == "version_gone"


def test_a_version_that_is_warm_costs_no_plan_and_no_read_even_in_a_pause():
    world = warm_world()
    world.configure(paused=True)
    start = world.now
    world.hold("a", 1)
    assert world.answer("a", 1, within=1).value[0].verified
    assert world.times(MakePlan, Fetch, since=start) == []


def test_holds_add_no_call_to_a_commit():
    def calls(holds):
        world = warm_world(latency=1e-3)
        for _ in range(60):
            version = world.commit("a", 1)
            world.run(1)
            if holds:
                world.hold("a", version)
        world.run(10)
        start = world.now
        world.commit("a", 1)
        world.run(10)
        return len(world.times(Look, MakePlan, Check, Fetch, since=start))

    assert calls(holds=True) == calls(holds=False) == 4


@pytest.mark.parametrize("seed", range(10))
def test_two_tables_are_not_both_told_that_there_is_room(seed):
    world = World(seed)
    world.configure(budget=30 * BLOCK)
    world.commit("a", *[2] * 10), world.commit("b", *[2] * 10)
    world.watch("a", "b")
    world.run(10)
    assert [status.state for status in world.core.statuses().values()] == ["warm", "over_budget"]
    assert len(world.fetched) == 20


def test_a_cancelled_warm_counts_only_what_it_read():
    world = World(blind=True)
    world.configure(rate=BLOCK)
    world.commit("a", 20)
    world.watch("a")
    world.run(5.5)
    world.configure(budget=BLOCK)
    world.run(5)
    world.configure(budget=None, rate=None)
    assert world.answer("a").value[0].state == "warm"
    assert len(world.cache) == 20


def test_the_record_does_not_grow_while_a_table_is_over_budget():
    world = World()
    world.configure(budget=BLOCK)
    world.watch("a")
    for _ in range(50):
        world.commit("a", 2, 2, overwrite=True)
        world.run(2)
    assert world.status("a").state == "over_budget" and not world.fetched
    assert len(world.core.caches[1].records) == 2


def test_a_pointer_that_could_not_be_read_is_fetched_and_not_planned_away():
    world = World()
    world.commit("a", 2)
    pointer = world.point("a")
    world.hidden.add(pointer)
    world.watch("a")
    world.run(1, until=lambda: world.status("a").error)
    assert world.status("a").error.kind == "file_missing"
    world.hidden.clear()
    assert world.answer("a").value[0].verified
    assert (pointer, 0) in world.cache
    assert len(world.times(MakePlan)) == 1
