"""How jobs share their budget."""

from itertools import product

import pytest

from .world import BLOCK, World


def job_world():
    world = World()
    world.configure(job_budget=5 * BLOCK)
    world.commit("e", 2, 2), world.commit("e", 2, 2, overwrite=True), world.commit("f", 2, 2)
    return world


@pytest.mark.parametrize("old_is_partial,new_is_partial,waits", [*product([False, True], repeat=3)])
def test_the_older_job_keeps_the_room(old_is_partial, new_is_partial, waits):
    world = job_world()
    world.start_job("e", 1, partial=old_is_partial)
    world.run(5)
    world.start_job("f", 1, waits=waits, partial=new_is_partial)
    world.configure(policies=world.setup.policies[::-1], holds=world.setup.holds[::-1])
    world.run(5)
    assert world.status("e", 1).verified and len(world.fetched) == 4


def test_a_new_version_is_not_as_old_as_its_selection():
    world = job_world()
    world.configure(job_budget=8 * BLOCK)
    for name, version in [("e", 1), ("f", 1), ("e", 2)]:
        world.start_job(name, version)
        world.run(5)
    assert world.status("f", 1).verified and world.status("e", 2).state == "over_budget"


def test_a_job_that_waits_is_older_than_a_later_hold():
    world = job_world()
    world.configure(rate=BLOCK)
    waiting = world.start_job("e", 1, waits=True)
    world.run(1)
    world.start_job("f", 1)
    world.run(10)
    assert world.answers[waiting].value[0].verified
