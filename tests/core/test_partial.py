"""What is admitted of a plan that does not fit, and how that is kept."""

from prefetchd.core.commands import Fetch

from .world import BLOCK, World


def partial_world(budget=10, **options):
    world = World(**options)
    world.commit("a", *[2] * 10)
    world.configure(budget=budget * BLOCK)
    world.watch("a", partial=True)
    world.run(10)
    return world


def admitted(world, name="a"):
    status = world.status(name)
    return status.state, status.admitted_bytes // BLOCK


def test_the_part_moves_only_as_far_as_it_must():
    world = partial_world(keeps=True)
    first = set(world.cache)
    assert admitted(world) == ("partial", 10) and len(first) == 10 and world.kept == first
    world.commit("a", 2)
    world.run(10)
    assert set(world.cache) == first and world.answer("a").value[0].version == 2
    world.configure(budget=13 * BLOCK)
    world.run(10)
    assert admitted(world) == ("partial", 12) and first < world.kept and len(world.fetched) == 12
    world.configure(budget=9 * BLOCK)
    world.run(10)
    assert admitted(world) == ("partial", 8) and world.kept < first and len(world.fetched) == 12
    world.configure(budget=None)
    world.run(10)
    assert admitted(world) == ("warm", 22) and world.status("a").verified


def test_an_append_over_budget_leaves_the_warm_version_where_it_was():
    world = partial_world(budget=21)
    world.commit("a", 2)
    (status,) = world.answer("a").value
    assert (status.state, status.version, status.warm_version, status.verified) == (
        "partial",
        2,
        1,
        False,
    )


def test_a_part_gives_way_to_equals_and_not_to_lower_plans():
    world = partial_world()
    world.commit("b", 4), world.commit("c", 4)
    world.watch("b")
    world.watch("c", priority=-1)
    world.run(10)
    assert [admitted(world, name) for name in "abc"] == [
        ("partial", 6),
        ("warm", 4),
        ("over_budget", 0),
    ]


def test_each_of_two_parts_gets_its_narrow_steps():
    world = partial_world()
    world.commit("b", *[1] * 20)
    world.watch("b", partial=True)
    world.run(10)
    assert [admitted(world, name) for name in "ab"] == [("partial", 8), ("partial", 2)]


def test_kept_blocks_outlast_a_scan_during_a_pause():
    world = partial_world(keeps=True, capacity=12)
    part = set(world.cache)
    world.configure(paused=True)
    world.scan(100)
    assert part <= world.cache.keys()


def test_a_cache_that_cannot_keep_is_not_fought():
    world = partial_world(capacity=12)
    for _ in range(100):
        world.scan(6)
        world.run(3)
    assert world.status("a").state == "partial" and len(world.fetched) == 10
    id_, since = world.wait("a"), world.now
    while id_ not in world.answers:
        world.scan(3)
        world.run(0.02)
    assert world.answers[id_].value[0].state == "partial"
    assert 0 < len(world.times(Fetch, since=since)) <= 30
