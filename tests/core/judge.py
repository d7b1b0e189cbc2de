"""Compares what the core says and orders with the world's own account of the cache."""

from math import inf

from prefetchd.core.commands import Fetch, Keep, MakePlan, Survey
from prefetchd.core.requests import Answer

from .world import BLOCK, CONCURRENCY, blocks_of

NOTICE_SECONDS = 2.5  # a loss shows at the next reading of the sign of eviction


def blocks_in(wants):
    return {block for want in wants for block in blocks_of(want.file, want.cover)}


def union(sets):
    return set().union(*sets)


class Judge:
    def __init__(self, world):
        self.world = world
        self.whole = {}  # for each wait: the versions that were all there at some moment of it
        self.seen = len(world.history)
        self.revision, self.statuses = None, ()
        world.after_step, world.after_change = self.step, self.note_whole

    @property
    def budget(self):
        return (self.world.setup.limits.budget or inf) / BLOCK

    @property
    def job_budget(self):
        return (self.world.setup.limits.job_budget or 0) / BLOCK

    def note_whole(self):
        world = self.world
        for id_ in world.waits.keys() - world.answers.keys():
            name = world.waits[id_].name
            versions = world.tables[f"/{name[0]}"]
            whole = (v for v in versions if world.blocks(name, v) <= world.cache.keys())
            self.whole.setdefault(id_, set()).update(whole)

    def step(self):
        world = self.world
        calls = world.under_way.values()
        keeps = [c.id for c in calls if isinstance(c, Keep) and c.cache == world.mounting]
        if self.revision != world.core.revision:  # a worker asks no more often than this
            self.revision, self.statuses = world.core.revision, world.core.statuses().values()
            self.judge_budgets()
        for status in self.statuses:
            self.judge_status(status, is_told=not keeps and not world.keep_failed)
        fetches = [c for c in calls if isinstance(c, Fetch)]
        assert sum(fetch.want.cache == world.mounting for fetch in fetches) <= CONCURRENCY
        plans = [(c.path, c.selection) for c in calls if isinstance(c, MakePlan)]
        assert len(plans) == len(set(plans)), "two calls use one planner"
        assert len(keeps) <= 1, "two Keeps may overtake each other"
        for _, command in world.history[self.seen :]:
            self.judge_command(command, min(keeps, default=inf))
        self.seen = len(world.history)

    def judge_budgets(self):
        done = [status for status in self.statuses if status.state in ("warm", "partial")]
        assert len(union(map(self.admitted, done))) <= self.budget, "over budget"
        jobs_alone = (status for status in done if status.name[0] in "ef")  # no policy has these
        assert len(union(map(self.admitted, jobs_alone))) <= self.job_budget, "over the job_budget"

    def admitted(self, status):
        if status.state == "over_budget" or status.target_version is None:
            return set()
        plan = self.world.plan(status.name, status.target_version)
        return set([block for file in plan for block in file][: status.admitted_bytes // BLOCK])

    def judge_status(self, status, is_told):
        world = self.world
        assert 0 <= status.done_bytes <= status.planned_bytes
        assert not status.verified or (status.state == "warm" and not world.blind)
        warm = world.blocks(status.name, status.warm_version) if status.warm_version else set()
        for block in warm - world.cache.keys() if status.verified else ():
            assert world.now - world.lost_at[block] < NOTICE_SECONDS, "verified while absent"
            assert world.signed_at[block] >= world.sensed_at, "verified has outlived its sign"
        assert not (status.verified and world.keep_failed), "verified after a failed Keep"
        if world.keeps and is_told and status.state in ("warm", "over_budget", "failed"):
            assert warm <= world.kept, "the last warm version is not kept"
        if status.state == "partial":
            assert status.admitted_bytes < status.planned_bytes
            assert world.policy(status.name).selection.partial
            assert status.warm_version != status.target_version

    def judge_command(self, command, keep):
        world = self.world
        assert not (isinstance(command, Fetch) and world.setup.paused), "read during a pause"
        if isinstance(command, Survey | Fetch):  # a fetch may have been in line for the rate
            assert command.id < keep, "a read began before Keep was answered"
        if isinstance(command, Survey):
            assert not world.keep_failed, "a read began after Keep had failed"
        elif isinstance(command, Keep):
            assert len(blocks_in(command.wants)) <= self.budget, "more is kept than the budget"
        elif isinstance(command, MakePlan) and not world.blind:
            was_cached = world.cache.keys() | world.lost_at.keys()
            assert blocks_in(command.resident) <= was_cached, "a filter reads from the store"
        elif isinstance(command, Answer) and command.value:
            (status,) = command.value
            was_whole = status.warm_version in self.whole[command.id]
            assert was_whole or not status.verified, "verified, and never all there"
            assert world.waits[command.id].version in (None, status.version)

    def judge_shares(self):
        """Once all work has ended, nobody lacks room that only those behind it have taken.

        Tells whether it had ended.
        """
        world, statuses = self.world, self.world.core.statuses()
        statuses = {k: s for k, s in statuses.items() if not (s.error and s.error.exit_code == 6)}
        if any(s.state not in ("warm", "partial", "over_budget") for s in statuses.values()):
            return False
        policies = {key: world.policy(key.name) for key in statuses}
        pointers = {key: self.pointers(key) for key in statuses}
        shares = {
            key: self.admitted(status._replace(admitted_bytes=size)) | pointers[key]
            for key, status in statuses.items()
            if (size := status.admitted_bytes - len(pointers[key]) * BLOCK) >= 0
        }
        of_policies = union(share for key, share in shares.items() if not policies[key].is_job)
        assert len(union(shares.values()) - of_policies) <= self.job_budget, "over the job_budget"
        if any(policies[k].selection.where and s.shortfall_bytes for k, s in statuses.items()):
            return (
                True  # it may be stuck at its interim plan, beside a version that no status shows
            )

        def fits(key, wanted, others):
            used = wanted | pointers[key] | union(shares.get(other, ()) for other in others)
            is_allowed = not policies[key].is_job or len(used - of_policies) <= self.job_budget
            return is_allowed and len(used) <= self.budget

        def rank(key):
            age = world.setup.job_order.index(key) if policies[key].is_job else 0
            return -policies[key].priority, age

        for key, status in statuses.items():
            if status.state != "warm":
                plan = [set(file) for file in world.plan(key.name, status.target_version)]
                ahead = [other for other in statuses if rank(other) <= rank(key)]
                assert not fits(key, union(plan), ahead), "those behind it have taken its room"
                step = next(file for file in plan if not file <= shares.get(key, set()))
                is_cut = status.state == "partial"
                assert not (is_cut and fits(key, step, statuses)), "staged files have its room"
        return True

    def pointers(self, key):
        pointer = None if key.pin else self.world.pointers.get(key.path)
        return {(pointer, 0)} if pointer else set()
