"""The core's one way in: events and the time go in, and commands come out.

Each step reconciles, if anything that matters has changed, and then lets the schedule fill the
free read slots. To reconcile is to work out from scratch which demands there are, which version
each wants, what is admitted, and which waits can be answered.
"""

from collections.abc import Iterable
from math import inf
from random import Random

from ..errors import PrefetchError
from ..model import TableStatus
from . import events
from .commands import Command
from .context import Context
from .demands import Demand
from .events import Event, Failed
from .keeping import Keeping
from .planning import MOST_PLANS, Planning
from .requests import Answer, Count, Forget, Key, Setup, Wait
from .residency import Cache
from .retries import Failure
from .roster import Roster
from .schedule import Schedule, urgency
from .status import stalled, status_of, with_staged, without_tables
from .tables import Finder, Table
from .terms import Admissions, set_terms
from .waits import Waiter


class Core:
    def __init__(self, random: Random) -> None:
        self._context = context = Context(random)
        self.caches: dict[int, Cache] = {}
        self._roster = Roster(context)
        self._admissions = Admissions(context)
        self._keeping = Keeping(context)
        self._planning = Planning(context, self.caches)
        self._schedule = Schedule(context, self.caches)
        self._waiters: dict[int, Waiter] = {}
        self._lookers: dict[int, Table | Finder] = {}  # the calls under way
        self._silent = events.Silent(frozenset(), frozenset())
        self._reconcile_at = inf
        self.revision = 0  # changes whenever a status may have

    @property
    def due(self) -> float:
        """When to call `handle` again, if no event comes first."""
        return min(self._context.due, self._reconcile_at)

    def handle(self, happened: Iterable[Event], now: float) -> list[Command]:
        context = self._context
        context.now, context.commands = now, []
        for event in happened:
            self._apply(event)
        context.changed |= now >= self._reconcile_at
        while True:
            while context.changed:
                context.changed, context.due = False, inf
                self._reconcile()
                self._reconcile_at = context.due
            context.due = inf
            self._schedule.run()
            if not context.changed:
                break
        for finder in self._roster.finders.values():
            if discover := finder.list_if_due(context):
                self._lookers[discover.id] = finder
                context.emit(discover)
        return context.commands

    def statuses(self) -> dict[Key, TableStatus]:
        context, hung, found = self._context, self._stalled(), dict[Key, TableStatus]()
        silent = self._silent.calls
        jammed = self._schedule.is_jammed(silent)
        jammed |= len(self._planning.calls.keys() & silent) >= MOST_PLANS
        for key, demand in self._roster.demands.items():
            if key.staged:  # these rank last, so their table's status is there
                own = key._replace(staged=False)
                found[own] = with_staged(found[own], demand)
                continue
            found[key] = status = status_of(context, demand)
            if demand in hung or (jammed and status.state == "warming"):
                found[key] = stalled(context, status)
        for name, finder in self._roster.finders.items():
            if not finder.paths:
                status = without_tables(finder)
                hangs = finder.listing in silent
                found[Key(name, status.path)] = stalled(context, status) if hangs else status
        return found

    def _apply(self, event: Event) -> None:
        context = self._context
        match event:
            case Setup():
                if context.setup.paused and not event.paused:
                    self._schedule.evidence.resume()
                context.setup = event
                self._roster.configure()
            case Wait():
                self._waiters[event.id] = Waiter(event, context.stamp())
            case Forget():
                self._waiters.pop(event.id, None)
            case events.Mounted():
                self.caches.setdefault(event.cache, Cache(event)).facts = event
            case events.Unmounted():
                self._roster.unmount(self.caches.pop(event.cache))
            case events.Silent():
                self._silent = event
            case events.Changed():
                if table := self._roster.tables.get(event.path):
                    table.look_after = context.stamp()
                    self._look(table)
                return
            case _:
                self._answered(event)
                return
        context.changed = True

    def _answered(self, event: events.Progress | events.Result) -> None:
        if isinstance(event, Failed):
            self._schedule.withdraw(event.call)
        if isinstance(event, events.Asked):
            self._schedule.asked(event)
        elif event.call in self._lookers:
            assert isinstance(event, events.Discovered | events.Looked | Failed)
            self._looked(self._lookers.pop(event.call), event)
        elif event.call in self._schedule.evidence.senses:
            assert isinstance(event, events.Sensed | Failed)
            self._schedule.evidence.sensed(event)
        elif event.call in self._keeping.calls:
            self._keeping.finish(event.call)
        elif event.call in self._schedule.calls:
            assert isinstance(event, events.Checked | events.Fetched | Failed)
            self._schedule.finish(event)
            self.revision += 1
        elif isinstance(event, events.Expected | events.Found):
            self._planning.progress(event)
            self.revision += 1
        else:
            assert isinstance(event, events.Planned | Failed)
            self._planning.finish(event)

    def _looked(
        self, looker: Table | Finder, event: events.Discovered | events.Looked | Failed
    ) -> None:
        context = self._context
        if isinstance(looker, Finder):
            assert not isinstance(event, events.Looked)
            context.changed |= looker.saw(context, event) or bool(self._waiters)
            return
        assert not isinstance(event, events.Discovered)
        before = looker.found
        changed = looker.saw(context, event, self.caches)
        # A look that finds nothing new, as most do, concerns no other table.
        retrying = any(isinstance(seen, Failure) for seen in looker.found.values())
        context.changed |= changed or retrying or bool(self._waiters) or not looker.references
        if not context.changed:
            self._look(looker)
        for demand in self._roster.demands.values() if changed and retrying else ():
            failure = demand.latest if demand.table is looker else None
            tried = isinstance(failure, Failure) and failure is not before.get(demand.reference)
            if tried and isinstance(failure, Failure) and failure.is_news:
                context.emit(Count(demand.key, "error", 1, failure.error.kind))

    def _look(self, table: Table) -> None:
        if table.references and (look := table.look_if_due(self._context)):
            self._lookers[look.id] = table
            self._context.emit(look)

    def _reconcile(self) -> None:
        context, roster, waiters = self._context, self._roster, list(self._waiters.values())
        self.revision += 1
        for waiter in waiters:
            waiter.choose(roster.finders.get(waiter.request.name), roster.demands)
        roster.update(waiters)
        demands = list(roster.demands.values())
        for demand in demands:
            demand.follow(context, self.caches)
        self._admissions.decide(demands, list(self.caches.values()))
        targets = roster.collect(o.version for w in waiters for o in w.outcomes.values())
        for table in roster.tables.values():
            table.refresh_if_due(context)
        self._keeping.run(demands, list(self.caches.values()))
        set_terms(context, demands, targets, self._stalled())
        for target in targets:
            target.notice_loss(context)
        wanted = sorted((target for target in targets if target.terms), key=urgency)
        self._planning.run(wanted, self._silent.calls)
        self._schedule.set_targets(wanted)
        for waiter in waiters:
            if not waiter.answered and (answer := self._answer(waiter)):
                waiter.answered = context.changed = True
                context.emit(answer)
        for table in roster.tables.values():
            self._look(table)

    def _answer(self, waiter: Waiter) -> Answer | None:
        """Only a caller of the daemon sits out a hung mount."""
        if self._context.setup.mode != "follow" and self._silent.calls:
            errors: list[PrefetchError] = [
                status.error
                for status in self.statuses().values()
                if status.error and status.state == "stalled"
            ]
            if errors:
                return Answer(waiter.request.id, error=errors[0])
        finder = self._roster.finders.get(waiter.request.name)
        return waiter.answer(self._context, finder, self._roster.demands)

    def _stalled(self) -> set[Demand]:
        calls, paths = self._silent.calls, set(self._silent.paths)
        if not calls and not paths:
            return set()
        for working in (self._planning.calls, self._schedule.calls):
            paths |= {working[call].target.series.path for call in calls & working.keys()}
        lookers = (self._lookers.get(call) for call in calls)
        paths |= {looker.path for looker in lookers if isinstance(looker, Table)}
        caches = {self._schedule.evidence.senses.get(call) for call in calls}
        caches |= {self._keeping.calls.get(call) for call in calls}
        return {
            demand
            for demand in self._roster.demands.values()
            if demand.key.path in paths or (demand.working and demand.working.plan.home in caches)
        }
