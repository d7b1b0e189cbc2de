"""Seeded random histories against a fake cache and clock, with each promise checked throughout."""

import pytest

from prefetchd.core.commands import Call, MakePlan, Sense

from .judge import Judge
from .world import BLOCK, World

NAMES = ["a", "a-half", "b", "c", "d", "a-part", "c-where"]  # the first letter is the table
JOBS = {
    "e-job": {},
    "e-exec": {"partial": True},
    "f-job": {},
    "f-exec": {"partial": True, "where": "x"},
    "a-job": {},
}


def start_job(world):
    pick = world.random
    name = pick.choice(list(JOBS))
    version = pick.choice(list(world.tables[f"/{name[0]}"]))
    world.start_job(name, version, **JOBS[name])
    if pick.random() < 0.5:
        world.wait(name, version, held=True)


def race_a_wait(world, name):
    """Just before a lost block is looked for, a reader brings it back and pushes out another."""
    blocks = world.blocks(name, max(world.tables[f"/{name[0]}"]))
    if not blocks <= world.cache.keys():
        return
    lost, checked = world.plan(name, max(world.tables[f"/{name[0]}"]))[-1][0], []

    def before_check(command):
        files = [want.file for want, _ in command.files]
        if lost[0] in files:
            world.before_check = lambda command: None
            if lost not in world.cache and (seen := [b for b in checked if b in world.cache]):
                world.evict(seen[:1])
                world.cache[lost] = None
                world.after_change()
        checked.extend((file, 0) for file in files if (file, 0) in blocks)

    world.evict([lost])
    world.before_check = before_check
    world.wait(name)
    world.run(0.3)
    world.before_check = lambda command: None


def act(world):
    pick, name = world.random, world.random.choice(NAMES)
    table, sizes = pick.choice("aabcdef"), [pick.randint(1, 4) for _ in range(pick.randint(1, 3))]
    version = pick.choice(list(world.tables[f"/{name[0]}"]))
    jobs, holds = world.setup.job_order, world.setup.holds
    actions = {
        lambda: world.commit(table, *sizes, staged=pick.random() < 0.5): 3,
        lambda: world.commit(table, *sizes, overwrite=True, staged=pick.random() < 0.5): 3,
        lambda: world.stage(pick.choice("bc"), *sizes): 2,
        lambda: world.clean_up(table, pick.randint(1, 2)): 2,
        lambda: world.evict(pick.sample(list(world.cache), min(len(world.cache), 3))): 3,
        lambda: world.wait(name): 3,
        lambda: race_a_wait(world, name): 3,
        lambda: world.wait(name, version, held=pick.random() < 0.5): 2,
        lambda: world.hold(name, version): 1,
        lambda: holds and world.end_job(holds[0]): 1,
        lambda: start_job(world): 3,
        lambda: jobs and world.end_job(pick.choice(jobs)): 1,
        lambda: world.configure(paused=pick.random() < 0.4): 2,
        lambda: world.configure(budget=pick.choice([None, 12 * BLOCK, 30 * BLOCK, 45 * BLOCK])): 2,
        lambda: world.configure(job_budget=pick.choice([4, 7, 12]) * BLOCK): 1,
        lambda: world.configure(rate=pick.choice([None, 20 * BLOCK])): 1,
        lambda: world.configure(jitter=pick.choice([0, 3])): 1,
        lambda: setattr(world, "failing", pick.choice([0, 0, 0.3, 1])): 1,
        lambda: setattr(world, "dropping", pick.choice([0, 0, 0.3])): 1,
        lambda: setattr(world, "refusing", pick.choice([0, 0.5, 1])): 1,
        lambda: world.scan(pick.randint(1, 30)): 1,
        world.remount: 0.5,
    }
    pick.choices(list(actions), list(actions.values()))[0]()


def calm_down(world):
    world.failing = world.dropping = world.refusing = 0
    world.configure(paused=False)
    world.run(40)


@pytest.mark.parametrize("seed", range(40))
def test_the_promises_hold_in_any_history(seed):
    world = World(
        seed, capacity=50 if seed % 3 == 1 else None, blind=seed % 10 == 9, keeps=seed % 2 == 0
    )
    for table in "abcdef":
        world.commit(table, 2, 3)
    world.point("b")
    world.configure(job_budget=7 * BLOCK)
    world.watch("a")
    world.watch("b", staged=60)
    world.watch("a-half", columns=("x",))
    world.watch("c", priority=1, staged=60)
    world.watch("d", "a-part", partial=True)
    world.watch("c-where", where="x", columns=("x",))
    judge = Judge(world)
    for _ in range(2):
        for _ in range(30):
            act(world)
            world.run(world.random.choice([0.01, 0.05, 0.3, 3]))
        calm_down(world)
        judge.judge_shares()

    world.capacity, world.staged_seconds = None, 100
    world.configure(budget=30 * BLOCK)
    world.run(30)
    assert world.waits.keys() == world.answers.keys(), "a wait was never answered"
    for name, version in [
        *((name, None) for name in NAMES),
        *((key.name, key.pin.version) for key in world.setup.holds),
    ]:
        answer, versions = world.answer(name, version), world.tables[f"/{name[0]}"]
        if (version := version or max(versions)) in versions:
            assert answer.value or answer.error.kind == "over_budget"
            assert answer.error or answer.value[0].version == version
    world.after_step = lambda: None
    world.run(300)
    quiet_from = world.now
    world.run(300)
    for at, call in world.history:
        if at >= quiet_from and isinstance(call, Call):
            assert isinstance(call, Sense) or (isinstance(call, MakePlan) and call.selection.staged)
    assert judge.judge_shares(), "some work has never ended"
    judge.step()
    for status in world.core.statuses().values():
        assert status.state != "warm" or status.verified != world.blind
        assert status.state != "failed" or status.error.kind == "version_gone"

    world.configure(policies=(), holds=(), job_order=())
    world.run(1)
    assert world.kept == set()
    assert [cache.records for cache in world.core.caches.values()] == [{}]
