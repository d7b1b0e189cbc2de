"""When plans are made, and how they enter the residency."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from ..errors import BadFileError
from .commands import Cancel, MakePlan
from .context import Context
from .events import Expected, Failed, Found, Planned
from .residency import Cache, Tally
from .targets import Target

PLANS_AT_ONCE = 5
MOST_PLANS = 8  # with those that go ahead of the others, and those that hang


class _Draft(NamedTuple):
    target: Target
    tally: Tally  # the target's own for its first plan, so that reading can start at once
    priority: int


class Planning:
    def __init__(self, context: Context, caches: Mapping[int, Cache]) -> None:
        self._context, self._caches = context, caches
        self.calls: dict[int, _Draft] = {}
        self._cancelled: set[int] = set()

    def run(self, targets: Sequence[Target], hung: frozenset[int]) -> None:
        """`targets` are all that have terms, the most pressing first."""
        context = self._context
        for call, draft in self.calls.items():
            if draft.target.terms is None and call not in self._cancelled:
                self._cancelled.add(call)
                context.emit(Cancel(call))
        for target in targets:
            terms, series = target.terms, target.series
            assert terms is not None
            context.reached(target.expires_at)
            if not terms.may_plan or series.planning or not target.needs_plan(context.now):
                continue
            if target.is_halted(context) or (context.setup.paused and not terms.asked):
                continue
            busy = [draft.priority for call, draft in self.calls.items() if call not in hung]
            crowded = len(busy) >= PLANS_AT_ONCE and not terms.asked and terms.priority <= min(busy)
            if not crowded and len(self.calls) < MOST_PLANS:
                self._start(target, terms.priority)

    def _start(self, target: Target, priority: int) -> None:
        call, series, outline = self._context.stamp(), target.series, target.outline
        series.planning = True
        self.calls[call] = _Draft(target, Tally() if outline else target.tally, priority)
        anew = bool(outline and target.failure and isinstance(target.failure.error, BadFileError))
        interim = outline and outline.interim and target.tally.proof
        resident = [item.want for item in target.tally.items] if interim else []
        self._context.emit(
            MakePlan(call, series.path, series.selection, target.snapshot, priority, anew, resident)
        )

    def progress(self, event: Expected | Found) -> None:
        context, (target, tally, _) = self._context, self.calls[event.call]
        if event.call in self._cancelled or target.terms is None:
            return
        if isinstance(event, Expected):
            target.expected, context.changed = event.size, True
            return
        caches = len(tally.caches)
        for want, read in event.wants:
            if cache := self._caches.get(want.cache):
                tally.add(want, cache, context.stamp()).mark_read(read)
        context.changed |= len(tally.caches) != caches
        target.count(context, read=event.read_bytes)
        target.add_missing(event.missing_bytes)

    def finish(self, event: Planned | Failed) -> None:
        context, (target, draft, _) = self._context, self.calls.pop(event.call)
        target.series.planning, target.expected, context.changed = False, None, True
        if isinstance(event, Failed):
            if event.error and event.call not in self._cancelled:
                target.fail(context, event.error, event.call)
        elif target.terms and all(want.cache in self._caches for want in event.wants):
            self._adopt(target, event)
        self._cancelled.discard(event.call)
        if draft is not target.tally:
            draft.release()

    def _adopt(self, target: Target, event: Planned) -> None:
        context, old, tally = self._context, target.tally, Tally()
        stamp = context.stamp()
        for want in event.wants:
            tally.add(want, self._caches[want.cache], stamp)
        before, is_planned = target.outline, target.is_planned
        target.outline, target.planned = event.outline, event.call
        target.expires_at = context.now + (event.outline.valid_seconds or inf)
        same_steps = is_planned and before and before.steps == event.outline.steps
        if same_steps and list(tally.items) == list(target.planned_tally.items):
            tally.release()  # so nothing need be admitted, or kept, anew
            return
        if is_planned and tally.items.keys() <= old.items.keys():
            tally.proof = old.proof
        elif before:
            target.warm_since = None  # it has grown, and lost nothing
        target.release()
        target.tally, target.settled = tally, 0
        refused = target.series.refused
        if refused and tally.cache_bytes >= refused[0] and target.failure is None:
            target.failure = refused[1]  # or every commit would fetch it all again
