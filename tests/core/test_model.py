"""Seeded random histories against a fake cache and clock, with each promise checked throughout."""

import pytest

from prefetchd.core.commands import Call, Fetch, MakePlan, Sense

from .world import BLOCK, CONCURRENCY, World

NAMES = ["a", "a-half", "b", "c", "d", "a-part"]  # the first letter is the table
NOTICE_SECONDS = 2.5  # a loss shows at the next reading of the sign of eviction


def in_order(block):
    return int(block[0].path.rpartition("/")[2]), block[1]


class Judge:
    def __init__(self, world):
        self.world = world
        self.whole = {}  # for each wait: the versions that were all there at some moment of it
        self.seen = 0
        world.after_step, world.after_change = self.step, self.note_whole

    def note_whole(self):
        world = self.world
        for id_, wait in world.waits.items():
            if id_ not in world.answers:
                versions = world.tables[f"/{wait.name[0]}"]
                whole = (v for v in versions if world.blocks(wait.name, v) <= world.cache.keys())
                self.whole.setdefault(id_, set()).update(whole)

    def step(self):
        world, warm = self.world, set()
        self.note_whole()
        for status in world.core.statuses().values():
            blocks = (
                world.blocks(status.name, status.warm_version) if status.warm_version else set()
            )
            warm |= blocks if status.state == "warm" else set()
            assert not status.verified or (status.state == "warm" and not world.blind)
            for block in blocks - world.cache.keys() if status.verified else ():
                assert world.now - world.lost_at[block] < NOTICE_SECONDS, "verified while absent"
            if status.state == "partial":
                assert status.admitted_bytes < status.planned_bytes
                assert status.name in ("d", "a-part")
                assert status.warm_version != status.target_version
                plan = sorted(world.blocks(status.name, status.target_version), key=in_order)
                warm |= set(plan[: status.admitted_bytes // BLOCK])
            assert 0 <= status.done_bytes <= status.planned_bytes
        assert len(warm) * BLOCK <= (world.setup.limits.budget or 1e9), "over budget"
        fetches = [c for c in world.under_way.values() if isinstance(c, Fetch)]
        assert sum(fetch.want.cache == world.mounting for fetch in fetches) <= CONCURRENCY
        plans = [(c.path, c.selection) for c in world.under_way.values() if isinstance(c, MakePlan)]
        assert len(plans) == len(set(plans)), "two calls use one planner"
        for _, command in world.history[self.seen :]:
            assert not (isinstance(command, Fetch) and world.setup.paused), "read during a pause"
            if command is world.answers.get(getattr(command, "id", None)) and command.value:
                (status,) = command.value
                assert not status.verified or status.warm_version in self.whole[command.id]
                assert world.waits[command.id].version in (None, status.version)
        self.seen = len(world.history)


def act(world):
    pick, name = world.random, world.random.choice(NAMES)
    table, sizes = name[0], [pick.randint(1, 4) for _ in range(pick.randint(1, 3))]
    version = pick.choice(list(world.tables[f"/{table}"]))
    actions = {
        lambda: world.commit(table, *sizes): 3,
        lambda: world.commit(table, *sizes, overwrite=True): 3,
        lambda: world.clean_up(table, pick.randint(1, 2)): 2,
        lambda: world.evict(pick.sample(list(world.cache), min(len(world.cache), 3))): 3,
        lambda: world.wait(name): 4,
        lambda: world.wait(name, version, held=pick.random() < 0.5): 2,
        lambda: world.hold(name, version): 1,
        lambda: world.configure(holds=world.setup.holds[1:]): 1,
        lambda: world.configure(paused=pick.random() < 0.4): 2,
        lambda: world.configure(budget=pick.choice([None, 12 * BLOCK, 30 * BLOCK])): 1,
        lambda: world.configure(rate=pick.choice([None, 20 * BLOCK])): 1,
        lambda: world.configure(jitter=pick.choice([0, 3])): 1,
        lambda: setattr(world, "failing", pick.choice([0, 0, 0.3])): 1,
        lambda: setattr(world, "dropping", pick.choice([0, 0, 0.3])): 1,
        lambda: world.scan(pick.randint(1, 30)): 1,
        world.remount: 0.5,
    }
    pick.choices(list(actions), list(actions.values()))[0]()


@pytest.mark.parametrize("seed", range(60))
def test_the_promises_hold_in_any_history(seed):
    world = World(
        seed, capacity=40 if seed % 3 == 1 else None, blind=seed % 10 == 9, keeps=seed % 2 == 0
    )
    for table in "abcd":
        world.commit(table, 2, 3)
    world.point("b")
    world.watch("a", "b")
    world.watch("a-half", columns=("x",))
    world.watch("c", priority=1)
    world.watch("d", "a-part", partial=True)
    Judge(world)
    for _ in range(50):
        act(world)
        world.run(world.random.choice([0.01, 0.05, 0.3, 3]))

    world.failing = world.dropping = 0
    world.configure(paused=False, budget=30 * BLOCK)
    world.run(60)
    assert world.waits.keys() == world.answers.keys(), "a wait was never answered"
    world.capacity = None
    for name in NAMES:
        answer = world.answer(name)
        assert answer.value or answer.error.kind == "over_budget"
        assert answer.error or answer.value[0].version == max(world.tables[f"/{name[0]}"])
    world.after_step = lambda: None
    world.run(600)
    quiet_from = world.now
    world.run(600)
    assert world.times(Call, since=quiet_from) == world.times(Sense, since=quiet_from)
    for status in world.core.statuses().values():
        assert (
            status.state in ("warm", "partial", "over_budget")
            or status.error.kind == "version_gone"
        )
        assert status.state != "warm" or status.verified != world.blind
    if world.keeps:
        assert len(world.kept) <= 30
        whole = [s for s in world.core.statuses().values() if s.state == "warm"]
        assert all(world.blocks(s.name, s.warm_version) <= world.kept for s in whole)

    world.configure(policies=(), holds=())
    world.run(1)
    assert world.kept == set()
    assert [cache.records for cache in world.core.caches.values()] == [{}]
