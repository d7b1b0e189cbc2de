"""Tables, a cache and a clock that exist only in memory, and that carry out the core's commands.

A call takes effect at one random moment and is heard of at a later one, as on real threads. The
world keeps its own account of what the cache holds, and never asks the core for it.
"""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from random import Random

from prefetchd.core import commands, events
from prefetchd.core.machine import Core
from prefetchd.core.requests import Answer, Forget, Key, Log, Pin, Setup, Wait
from prefetchd.errors import FileMissingError, NotYetError, ReadError, VersionGoneError
from prefetchd.model import File, Limits, Piece, Policy, Selection, Snapshot, Want
from prefetchd.ranges import merge, split

BLOCK = 1000
CONCURRENCY = 3


def file_of(name, blocks):
    return File(name, blocks * BLOCK, 0, name)


def blocks_of(file, ranges):
    return [(file, start // BLOCK) for start, _ in split(ranges, BLOCK)]


def ranges_of(file, selection):
    """A policy with columns wants the first half of each file."""
    return ((0, -(-file.size // (2 * BLOCK)) * BLOCK if selection.columns else file.size),)


class World:
    def __init__(self, seed=0, latency=0.02, capacity=None, blind=False, keeps=False):
        self.random, self.latency = Random(seed), latency
        self.core, self.now = Core(Random(seed)), 0.0
        self.setup = Setup(Limits(refresh=1e9), {}, mode="follow")
        self.tables = {}  # path: {version: its files}
        self.plans = {}  # the same, with those that were cleaned up
        self.pointers = {}  # path: a file that names its latest version, as a tag does
        self.capacity, self.blind = capacity, blind  # in blocks
        self.cache, self.mounting, self.evictions = OrderedDict(), 1, 0
        self.keeps, self.kept = keeps, set()
        self.lost_at = {}
        self.hidden = set()  # files that a lagging mount does not show
        self.failing = 0.0  # the share of fetches that fail
        self.dropping = 0.0  # the share of fetched blocks that the cache does not keep
        self.history = []  # each command, with its time
        self.fetched = []  # each block that the store sent, with its time
        self.answers, self.waits = {}, {}
        self.under_way, self.cancelled = {}, set()
        self.after_step = self.after_change = lambda: None
        self._agenda, self._serials = [], itertools.count(1)
        self.configure()

    # What users and writers do

    def configure(self, **changes):
        keys = changes.keys() & {"rate", "budget", "refresh"}
        limits = replace(self.setup.limits, **{key: changes.pop(key) for key in keys})
        self.setup = self.setup._replace(limits=limits, **changes)
        self.tell(self._facts(), self.setup)

    def watch(self, *names, priority=0, columns=(), partial=False):
        new = [
            Policy(name, f"/{name[0]}", Selection(columns, partial=partial), priority)
            for name in names
        ]
        self.configure(policies=(*self.setup.policies, *new))

    def hold(self, name, version):
        self.configure(holds=(*self.setup.holds, Key(name, f"/{name[0]}", Pin(version))))

    def commit(self, name, *sizes, overwrite=False):
        versions = self.tables.setdefault(path := f"/{name}", {})
        last = max(versions, default=0)
        kept = () if overwrite or not last else versions[last]
        new = (file_of(f"{path}/{next(self._serials)}", size) for size in sizes)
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
            self.evictions, self.lost_at[block] = self.evictions + 1, self.now

    def scan(self, count):
        """Another reader's blocks come in."""
        self.cache.update({("scanned", next(self._serials)): None for _ in range(count)})
        self._trim()

    def _trim(self):
        excess = 0 if self.capacity is None else max(len(self.cache) - self.capacity, 0)
        self.evict(itertools.islice((b for b in self.cache if b not in self.kept), excess))

    def remount(self):
        self.cache, self.lost_at, self.mounting = OrderedDict(), {}, self.mounting + 1
        self.kept = set()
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

    def blocks(self, name, version):
        selection = next(p.selection for p in self.setup.policies if p.name == name)
        files = self.plans[f"/{name[0]}", version]
        return {block for file in files for block in blocks_of(file, ranges_of(file, selection))}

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
                del self.under_way[event.call]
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
        versions = (files for own in self.tables.values() for files in own.values())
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
        wants = [Want(self.mounting, f, *3 * [ranges_of(f, command.selection)]) for f in files]
        steps = tuple(range(1, len(wants) + 1)) if command.selection.partial else ()
        return [
            events.Expected(command.id, sum(file.size for file in files)),
            *(events.Found(command.id, [(want, ())], 0, 0) for want in wants),
            events.Planned(
                command.id, wants, events.Outline(steps=steps, narrow_steps=len(steps[:1]))
            ),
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
        for block in blocks_of(file, self._absent(file, [span])):
            self.fetched.append((self.now, block))
            if self.random.random() >= self.dropping:
                self.cache[block] = None
        self._trim()
        self.after_change()
        return [events.Fetched(command.id, span, last=True)]

    def _check(self, command):
        seen = []
        for want, renew in command.files:
            for block in blocks_of(want.file, want.cover) if renew else ():
                if block in self.cache:
                    self.cache.move_to_end(block)
            seen.append(events.Seen(None if self.blind else self._absent(want.file, want.cover)))
        return [events.Checked(command.id, seen)]

    def _keep(self, command):
        self.kept = {block for want in command.wants for block in blocks_of(want.file, want.cover)}
        return [events.Kept(command.id)]

    def _sense(self, command):
        return [events.Sensed(command.id, self.evictions)]
