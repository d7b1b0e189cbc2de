"""The core's one way in: events and the time go in, and commands come out.

Each step reconciles, if anything that matters has changed, and then lets the schedule fill the
free read slots. To reconcile is to work out from scratch which demands there are, which version
each wants, what is admitted, and which waits can be answered.
"""

from collections.abc import Iterable
from functools import partial
from math import inf
from random import Random

from ..errors import StalledError
from ..model import TableStatus
from . import events
from .commands import Command
from .consistency import check_consistency
from .context import Context
from .demands import Demand
from .events import Event, Failed
from .granting import Admissions, set_permissions
from .history import CoreBug, History
from .keeping import Keeping
from .planning import Planning
from .registry import Registry
from .requests import Answer, Count, Forget, Key, Setup, Wait
from .residency import Cache
from .retries import Failure
from .schedule import Schedule, urgency
from .status import stalled, status_of, with_staged, without_tables
from .tables import Discovery, Table
from .waits import Waiter

_SAMPLE_SECONDS = 0.1


class Core:
    def __init__(self, random: Random, *, checks_itself: bool = False) -> None:
        self._context = context = Context(random)
        self._checks_itself = checks_itself
        self._history = History()
        self.caches: dict[int, Cache] = {}
        self._registry = Registry(context)
        self._admissions = Admissions(context)
        self._keeping = Keeping(context)
        self._planning = Planning(context, self.caches)
        self._schedule = Schedule(context, self.caches)
        self._waiters: dict[int, Waiter] = {}
        self._silent = events.Silent(frozenset(), frozenset())
        self._reconcile_at = inf
        self.revision = 0  # changes whenever a status may have
        self._sampled_revision, self._sampled_at = 0, -inf

    @property
    def due(self) -> float:
        """When to call `handle` again, if no event comes first."""
        return min(self._context.due, self._reconcile_at)

    def handle(self, happened: Iterable[Event], now: float) -> list[Command]:
        context = self._context
        context.begin_step(now)
        revision = self.revision
        try:
            for event in happened:
                self._apply(event)
            self._step()
            if self._checks_itself and self.revision != revision:
                caches = self.caches.values()
                check_consistency(context, caches, self._registry, self._planning, self._schedule)
        except Exception as error:
            raise CoreBug(str(self._history)) from error
        return context.commands

    def statuses(self) -> dict[Key, TableStatus]:
        """As of the last step. It changes nothing."""
        try:
            return self._statuses()
        except Exception as error:
            raise CoreBug(str(self._history)) from error

    def _apply(self, event: Event) -> None:
        context = self._context
        call = context.calls.get(getattr(event, "call", 0))
        self._history.add(context.now, event, call.about if call else None)
        match event:
            case Setup():
                if context.setup.paused and not event.paused:
                    self._schedule.evidence.resume()
                context.configure(event)
                self._registry.configure()
            case Wait():
                self._waiters[event.id] = Waiter(event, context.stamp())
            case Forget():
                self._waiters.pop(event.id, None)
            case events.Mounted():
                self.caches.setdefault(event.cache, Cache(event)).described(event)
            case events.Unmounted():
                self._registry.unmounted(self.caches.pop(event.cache))
            case events.Silent():
                self._silent = event
            case events.Changed():
                if table := self._registry.tables.get(event.path):
                    table.want_look(after=context.stamp())
                    self._look(table)
                return
            case events.Asked():
                self._schedule.asked(event)
                return
            case _:
                if isinstance(event, Failed):
                    self._schedule.withdraw(event.call)
                if isinstance(event, events.Found | events.Checked | events.Fetched):
                    self.revision += 1  # these move the counts of bytes, with no reconciling
                context.report(event)
                return
        context.note_change()

    def _step(self) -> None:
        context = self._context
        if context.now >= self._reconcile_at:
            context.note_change()
        while True:
            while context.take_change():
                context.forget_due()
                self._reconcile()
                self._reconcile_at = context.due
            context.forget_due()
            self._schedule.run()
            if not context.changed:
                break
        for discovery in self._registry.discoveries.values():
            if discover := discovery.list_if_due(context):
                context.call(discover, partial(self._discovered, discovery), about=None)
        is_sample_due = context.now >= self._sampled_at + _SAMPLE_SECONDS
        if is_sample_due and self._sampled_revision != self.revision:
            self._sampled_revision, self._sampled_at = self.revision, context.now
            for demand in self._registry.demands.values():
                demand.sample_speed(context.now)

    def _reconcile(self) -> None:
        """Each part needs those above it. One that changes their input makes all run again."""
        context, registry, waiters = self._context, self._registry, list(self._waiters.values())
        caches = list(self.caches.values())
        self.revision += 1

        # 1. Which demands there are. A wait for a numbered version makes one, so waits go first.
        for waiter in waiters:
            waiter.choose(registry.discoveries.get(waiter.request.name), registry.demands)
        registry.update(waiters)
        demands = list(registry.demands.values())

        # 2. Which version each works on, and then whether there is room for that.
        for demand in demands:
            demand.follow(context, self.caches)
        self._admissions.decide(demands, caches)

        # 3. Those two have let go of versions, so only now is it known which targets are left.
        targets = registry.collect(o.version for w in waiters for o in w.outcomes.values())

        # 4. What each target may do. The verdicts decide that, and what the caches are to keep.
        for table in registry.tables.values():
            table.refresh_if_due(context)
        self._keeping.run(demands, caches)
        set_permissions(context, demands, targets, self._stalled())

        # 5. The work that is permitted. A loss comes first, since it may delay or end that work.
        for target in targets:
            target.notice_loss(context)
        wanted = sorted((target for target in targets if target.permissions), key=urgency)
        self._planning.run(wanted, self._silent.calls)
        self._schedule.set_targets(wanted)

        # 6. Answers speak of all the above. A wait may want one more look, so looks come last.
        for waiter in waiters:
            if not waiter.answered and (answer := self._answer(waiter)):
                waiter.send(context, answer)
        for table in registry.tables.values():
            self._look(table)

    def _look(self, table: Table) -> None:
        if table.references and (look := table.look_if_due(self._context)):
            self._context.call(look, partial(self._looked, table), about=table.path)

    def _looked(self, table: Table, event: events.Looked | Failed) -> None:
        context, before = self._context, table.found
        changed = table.saw(context, event, self.caches)
        # A look that finds nothing new, as most do, concerns no other table.
        retrying = any(isinstance(seen, Failure) for seen in table.found.values())
        if changed or retrying or self._waiters or not table.references:
            context.note_change()
        if not context.changed:
            self._look(table)
        for demand in self._registry.demands.values() if changed and retrying else ():
            failure = demand.latest if demand.table is table else None
            tried = failure is not before.get(demand.reference)
            if tried and isinstance(failure, Failure) and failure.is_news:
                context.emit(Count(demand.key, "error", 1, failure.error.kind))

    def _discovered(self, discovery: Discovery, event: events.Discovered | Failed) -> None:
        if discovery.saw(self._context, event) or self._waiters:
            self._context.note_change()

    def _answer(self, waiter: Waiter) -> Answer | None:
        """Only a caller of the daemon sits out a hung mount."""
        if self._context.setup.mode != "follow" and self._silent.calls:
            for status in self._statuses().values():
                if isinstance(status.error, StalledError):
                    return Answer(waiter.request.id, error=status.error)
        discovery = self._registry.discoveries.get(waiter.request.name)
        return waiter.answer(self._context, discovery, self._registry.demands)

    def _statuses(self) -> dict[Key, TableStatus]:
        context, hung, found = self._context, self._stalled(), dict[Key, TableStatus]()
        silent, demands = self._silent.calls, self._registry.demands
        jammed = self._schedule.is_jammed(silent) or self._planning.is_jammed(silent)
        for key, demand in demands.items():
            if not key.staged:
                found[key] = status = status_of(context, demand)
                if demand in hung or (jammed and status.state == "warming"):
                    found[key] = stalled(context, status)
        for key in (key for key in demands if key.staged):
            own = key._replace(staged=False)
            found[own] = with_staged(found[own], demands[key])
        for name, discovery in self._registry.discoveries.items():
            if not discovery.paths:
                status = without_tables(discovery)
                hangs = discovery.listing in silent
                found[Key(name, status.path)] = stalled(context, status) if hangs else status
        return found

    def _stalled(self) -> set[Demand]:
        calls, silent = self._context.calls, self._silent
        hung = {*silent.paths, *(calls[call].about for call in silent.calls if call in calls)}
        return {
            demand
            for demand in (self._registry.demands.values() if hung else ())
            if demand.key.path in hung
            or (demand.working and demand.working.plan.home.facts.cache in hung)
        }
