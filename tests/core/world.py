"""Tables, a cache and a clock that exist only in memory, and that carry out the core's commands.

A call takes effect at one random moment and is heard of at a later one, as on real threads. The
world keeps its own account of what the cache holds, and never asks the core for it.
"""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import replace
from functools import cache, partial
from math import inf
from random import Random

from prefetchd.core import commands, events
from prefetchd.core.machine import Core
from prefetchd.core.requests import Answer, Forget, Key, Log, Pin, Setup, Wait
from prefetchd.errors import FileMissingError, NotYetError, ReadError, VersionGoneError
from prefetchd.model import File, Limits, Piece, Policy, Selection, Snapshot, User, Want
from prefetchd.ranges import merge, split

BLOCK = 1000
CONCURRENCY = 3
JOB_PRIORITY = -2 * 10**9


def file_of(name, blocks):
    return File(name, blocks * BLOCK, 0, name)


@cache
def blocks_of(file, ranges):
    return [(file, start // BLOCK) for start, _ in split(ranges, BLOCK)]


def ranges_of(file, selection):
    """A policy with columns wants the first half of each file."""
    return ((0, -(-file.size // (2 * BLOCK)) * BLOCK if selection.columns else file.size),)


class World:
    def __init__(self, seed=0, latency=0.02, capacity=None, blind=False, keeps=False):
        self.random, self.latency = Random(seed), latency
        self.core, self.now = Core(Random(seed), checks_itself=True), 0.0
        self.setup = Setup(Limits(refresh=1e9), {}, mode="follow")
        self.tables = {}  # path: {version: its files}
        self.plans = {}  # the same, with those that were cleaned up
        self.pointers = {}  # path: a file that names its latest version, as a tag does
        self.staged = {}  # path: the files that no version lists yet
        self.staged_seconds = 4  # between two plans of those
        self.capacity, self.blind = capacity, blind  # in blocks
        self.cache, self.mounting, self.evictions = OrderedDict(), 1, 0
        self.keeps, self.kept = keeps, set()
        # As the built-in mount's does, the sign stops counting what is pushed out after a `Keep`.
        self.pushed_out, self.pushed_out_when_kept = 0, None
        self.lost_at, self.signed_at = {}, {}  # by block: its last loss, and the sign's for that
        self.sensed_at = -1  # when the last sign that the core has heard of was read
        self._blocks = {}
        self.hidden = set()  # files that a lagging mount does not show
        self.failing = 0.0  # the share of fetches that fail
        self.dropping = 0.0  # the share of fetched blocks that the cache does not keep
        self.refusing = 0.0  # the share of `Keep`s that fail
        self.keep_failed = False  # the last one that the core has heard of
        self.before_check = lambda command: None
        self.history = []  # each command, with its time
        self.fetched = []  # each block that the store sent, with its time
        self.answers, self.waits = {}, {}
        self.under_way, self.cancelled = {}, set()
        self.after_step = self.after_change = lambda: None
        self._agenda, self._serials, self._signs_read_at = [], itertools.count(1), {}
        self.configure()

    # What users and writers do

    def configure(self, **changes):
        keys = changes.keys() & {"rate", "budget", "job_budget", "refresh"}
        limits = replace(self.setup.limits, **{key: changes.pop(key) for key in keys})
        self.setup = self.setup._replace(limits=limits, **changes)
        self.tell(self._facts(), self.setup)

    def watch(self, *names, priority=0, staged=None, **selection):
        new = [
            Policy(name, f"/{name[0]}", Selection(**selection), priority, staged=staged)
            for name in names
        ]
        self.configure(policies=(*self.setup.policies, *new))

    def hold(self, name, version):
        self.configure(holds=(*self.setup.holds, Key(name, f"/{name[0]}", Pin(version))))

    def start_job(self, name, version, waits=False, **selection):
        """It holds the version at once, or else waits for it. Returns the wait's id."""
        policy = Policy(name, f"/{name[0]}", Selection(user=User(1, ()), **selection), JOB_PRIORITY)
        key, setup = Key(name, policy.path, Pin(version)), self.setup
        self.configure(
            policies=tuple(dict.fromkeys([*setup.policies, policy])),
            holds=setup.holds if waits else (*setup.holds, key),
            job_order=tuple(dict.fromkeys([*setup.job_order, key])),
        )
        return self.wait(name, version, held=True) if waits else None

    def end_job(self, key):
        self.configure(
            holds=tuple(hold for hold in self.setup.holds if hold != key),
            job_order=tuple(job for job in self.setup.job_order if job != key),
        )

    def stage(self, name, *sizes):
        new = (file_of(f"/{name}/{next(self._serials)}", size) for size in sizes)
        self.staged[f"/{name}"] = (*self.staged.get(f"/{name}", ()), *new)

    def commit(self, name, *sizes, overwrite=False, staged=False):
        versions = self.tables.setdefault(path := f"/{name}", {})
        last = max(versions, default=0)
        kept = () if overwrite or not last else versions[last]
        new = [*self.staged.pop(path, ())] if staged else []
        new += (file_of(f"{path}/{next(self._serials)}", size) for size in sizes)
        versions[last + 1] = self.plans[path, last + 1] = (*kept, *new)
        if path in self.pointers:
            self.point(name)
        self._later(partial(self.tell, events.Changed(path)))
        return last + 1

    def point(self, name):
        self.pointers[f"/{name}"] = file_of(f"/{name}/{next(self._serials)}", 1)
        return self.pointers[f"/{name}"]

    def clean_up(self, name, keep=1):
        versions = self.tables[f"/{name}"]
        for version in sorted(versions)[:-keep]:
            del versions[version]
        self._later(partial(self.tell, events.Changed(f"/{name}")))

    def evict(self, blocks):
        for block in list(blocks):
            del self.cache[block]
            self.evictions += 1
            self.lost_at[block] = self.signed_at[block] = self.now

    def scan(self, count):
        """Another reader's blocks come in."""
        self.cache.update({("scanned", next(self._serials)): None for _ in range(count)})
        self._trim()

    def _trim(self):
        excess = 0 if self.capacity is None else max(len(self.cache) - self.capacity, 0)
        for block in list(itertools.islice((b for b in self.cache if b not in self.kept), excess)):
            del self.cache[block]
            self.pushed_out, self.lost_at[block] = self.pushed_out + 1, self.now
            self.signed_at[block] = self.now if self.pushed_out_when_kept is None else inf

    def remount(self):
        self.cache, self.lost_at, self.mounting = OrderedDict(), {}, self.mounting + 1
        self.kept, self.pushed_out_when_kept, self.keep_failed = set(), None, False
        self.tell(events.Unmounted(self.mounting - 1), self._facts())

    def wait(self, name, version=None, held=False):
        id_ = next(self._serials)
        self.waits[id_] = request = Wait(id_, name, None, version, held)
        self.after_change()
        self.tell(request)
        return id_

    def answer(self, name, version=None, within=60):
        id_ = self.wait(name, version)
        self.run(within, until=lambda: id_ in self.answers)
        return self.answers.get(id_)

    # What a test asks

    def status(self, name, version=None):
        return self.core.statuses()[Key(name, f"/{name[0]}", version and Pin(version))]

    def policy(self, name):
        return next(policy for policy in self.setup.policies if policy.name == name)

    def plan(self, name, version):
        """The blocks of each file."""
        if (name, version) not in self._blocks:
            selection, files = self.policy(name).selection, self.plans[f"/{name[0]}", version]
            plan = [blocks_of(file, ranges_of(file, selection)) for file in files]
            self._blocks[name, version] = plan, frozenset(itertools.chain(*plan))
        return self._blocks[name, version][0]

    def blocks(self, name, version):
        self.plan(name, version)
        return self._blocks[name, version][1]

    def times(self, *kinds, since=0):
        return [at for at, command in self.history if isinstance(command, kinds) and at >= since]

    def logged(self):
        return [command.message for _, command in self.history if isinstance(command, Log)]

    # The machinery

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        for _ in range(200_000):
            moment = min(self._agenda[0][0] if self._agenda else end + 1, self.core.due)
            if until():
                return
            if moment > end:
                self.now = end
                return
            self.now = max(self.now, moment)
            if self._agenda and self._agenda[0][0] <= self.now:
                heapq.heappop(self._agenda)[2]()
            else:
                self.tell()
        raise AssertionError("the core is in a busy loop")

    def tell(self, *happened):
        for event in happened:
            if isinstance(event, events.Result):
                self._deliver(self.under_way.pop(event.call), event)
        for command in self.core.handle(happened, self.now):
            self.history.append((self.now, command))
            if isinstance(command, commands.Call):
                self.under_way[command.id] = command
                self._later(partial(self._carry_out, command, self.mounting))
            elif isinstance(command, commands.Cancel):
                self.cancelled.add(command.call)
            elif isinstance(command, Answer):
                self.answers[command.id] = command
                self._later(partial(self.tell, Forget(command.id)))
        self.after_step()

    def _deliver(self, command, event):
        if isinstance(command, commands.Keep) and command.cache == self.mounting:
            self.keep_failed = isinstance(event, events.Failed)
        elif isinstance(event, events.Sensed):
            self.sensed_at = self._signs_read_at.pop(event.call)

    def _facts(self):
        limits, blind = self.setup.limits, "it shows nothing" if self.blind else None
        budgets = () if limits.budget is None else (("m", limits.budget),)
        return events.Mounted(
            self.mounting, CONCURRENCY, limits.rate, budgets, 0.0, blind, keeps=self.keeps
        )

    def _later(self, action, delay=None):
        delay = self.random.uniform(0.1, 1) * self.latency if delay is None else delay
        heapq.heappush(self._agenda, (self.now + delay, next(self._serials), action))

    def _carry_out(self, command, mounting):
        if command.id in self.cancelled or mounting != self.mounting:
            reports = [events.Failed(command.id, None)]
        else:
            reports = getattr(self, f"_{type(command).__name__.lower()}")(command)
        for at, report in enumerate(reports, 1):
            self._later(partial(self.tell, report), (at - self.random.random()) * self.latency)

    def _exists(self, file):
        versions = [files for own in self.tables.values() for files in own.values()]
        versions += self.staged.values()
        return file in self.pointers.values() or any(file in files for files in versions)

    def _absent(self, file, ranges):
        absent = (at for _, at in blocks_of(file, ranges) if (file, at) not in self.cache)
        return merge((at * BLOCK, (at + 1) * BLOCK) for at in absent)

    def _look(self, command):
        versions, found = self.tables.get(command.path, {}), {}
        for reference in command.references:
            version = reference.version or max(versions, default=1)
            if version in versions:
                commit = file_of(f"{command.path}/v{version}", 0)
                snapshot = Snapshot("fake", command.path, version, commit)
                file = None if reference.version else self.pointers.get(command.path)
                wants = (Want(self.mounting, file, *3 * [((0, BLOCK),)]),) if file else ()
                found[reference] = events.Sighting(snapshot, self.mounting, wants, 0.0)
            else:
                kind = NotYetError if version > max(versions, default=0) else VersionGoneError
                found[reference] = kind(f"no version {version}")
        return [events.Looked(command.id, found)]

    def _makeplan(self, command):
        if (files := self.tables[command.path].get(command.snapshot.version)) is None:
            return [events.Failed(command.id, FileMissingError("no manifest"))]
        selection = command.selection
        if selection.where:  # its filter reads the first block of each file
            needed = [Want(self.mounting, file, *3 * [((0, BLOCK),)]) for file in files]
            if not set(needed) <= set(command.resident):
                return [events.Planned(command.id, needed, events.Outline(interim=True))]
        files = self.staged.get(command.path, ()) if selection.staged else files
        wants = [Want(self.mounting, f, *3 * [ranges_of(f, selection)]) for f in files]
        steps = tuple(range(1, len(wants) + 1)) if selection.partial else ()
        outline = events.Outline(steps=steps, narrow_steps=len(steps[:1]))
        if selection.staged:
            outline = outline._replace(valid_seconds=self.staged_seconds)
            return [events.Planned(command.id, wants, outline)]
        return [
            events.Expected(command.id, sum(file.size for file in files)),
            *(events.Found(command.id, [(want, ())], 0, 0) for want in wants),
            events.Planned(command.id, wants, outline),
        ]

    def _survey(self, command):
        seen = []
        for want, unread in command.files:
            absent = unread if self.blind else self._absent(want.file, unread)
            pieces = [Piece(span, BLOCK) for span in split(absent, BLOCK)]
            seen.append(events.Seen(None if self.blind else absent, pieces))
        return [events.Checked(command.id, seen)]

    def _fetch(self, command):
        file, span = command.want.file, command.piece.span
        if file in self.hidden or not self._exists(file):
            return [events.Failed(command.id, FileMissingError(file.path))]
        if self.random.random() < self.failing:
            return [events.Failed(command.id, ReadError(file.path))]
        for block in blocks_of(file, self._absent(file, (span,))):
            self.fetched.append((self.now, block))
            if self.random.random() >= self.dropping:
                self.cache[block] = None
        self._trim()
        self.after_change()
        return [events.Fetched(command.id, span, last=True)]

    def _check(self, command):
        self.before_check(command)
        seen = []
        for want, renew in command.files:
            for block in blocks_of(want.file, want.cover) if renew else ():
                if block in self.cache:
                    self.cache.move_to_end(block)
            seen.append(events.Seen(None if self.blind else self._absent(want.file, want.cover)))
        return [events.Checked(command.id, seen)]

    def _keep(self, command):
        if self.random.random() < self.refusing:
            self.kept = self.random.choice([self.kept, set()])
            return [events.Failed(command.id, ReadError("the mount hung up"))]
        self.kept = {block for want in command.wants for block in blocks_of(want.file, want.cover)}
        self.pushed_out_when_kept = self.pushed_out
        return [events.Kept(command.id)]

    def _sense(self, command):
        self._signs_read_at[command.id], kept = self.now, self.pushed_out_when_kept
        sign = self.evictions + (self.pushed_out if kept is None else kept)
        return [events.Sensed(command.id, sign)]
