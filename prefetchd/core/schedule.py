"""What to read next: what is admitted and not resident, by priority, and in turns among equals."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from ..errors import BadFileError
from ..ranges import merge, subtract, total
from .commands import Cancel, Check, Fetch, Permit, Survey
from .context import Context
from .events import Asked, Checked, Failed, Fetched, Seen
from .evidence import Evidence
from .rate import RateLimiter
from .residency import Cache, PlanItem
from .targets import Target

CHECKS_AT_ONCE = 16
_FILES_A_CHECK = 32
_FILES_AHEAD = 64  # surveyed and not yet read: more would only take memory


class ReadCall(NamedTuple):
    target: Target
    command: Survey | Check | Fetch
    items: Sequence[PlanItem]

    @property
    def is_fetch(self) -> bool:
        return isinstance(self.command, Fetch)


def urgency(target: Target) -> tuple[int, bool]:
    assert target.permissions is not None
    return -target.permissions.priority, not target.permissions.waited


class Schedule:
    def __init__(self, context: Context, caches: Mapping[int, Cache]) -> None:
        self._context, self._caches = context, caches
        self.evidence = Evidence(context)
        self.calls: dict[int, ReadCall] = {}
        self._checks: set[int] = set()
        self._cancelled: set[int] = set()
        self._fetches: dict[Cache, set[int]] = {}  # under way, or waiting for the rate
        self._limiters: dict[Cache, RateLimiter] = {}
        self._turns: dict[Target, int] = {}  # the targets with work left, and when each was served

    def set_targets(self, targets: Sequence[Target]) -> None:
        """`targets` are all that have permissions."""
        context, evidence = self._context, self.evidence
        running = [
            target for target in targets if not (target.is_halted(context) or target.has_given_up)
        ]
        busy = (t for t in running if evidence.is_due(t) or not t.files.is_read)
        self._turns = {target: self._turns.get(target, 0) for target in busy}
        evidence.drop_rounds_except(
            [t for t in self._turns if t.permissions and t.permissions.may_check]
        )
        for id_, (target, command, items) in list(self.calls.items()):
            wanted = target in self._turns and target.permissions and target.permissions.may_fetch
            if isinstance(command, Fetch) and not wanted and id_ not in self._cancelled:
                self._cancelled.add(id_)
                if self._limiter(items[0].cache).withdraw(id_):
                    context.report(Failed(id_, None))
                else:
                    context.emit(Cancel(id_))
        for cache in [c for c in self._limiters if c.facts.cache not in self._caches]:
            del self._limiters[cache]
            self._fetches.pop(cache, None)

    def run(self) -> None:
        evidence, caches = self.evidence, list(self._caches.values())
        for cache in caches:
            self._limiter(cache).release(cache.facts.rate)
        evidence.sense(caches)
        more = bool(self._turns)
        while more and not self._context.changed:
            self._deal(self._check)
            advanced = [evidence.advance(target) for target in self._turns]
            more = any(advanced) or evidence.end_audit_if_over()
        if not self._context.changed and not self._context.setup.paused:
            self._deal(self._survey)
            self._deal(self._fetch)
        evidence.end_audit_if_over()
        evidence.sense(caches)

    def is_jammed(self, hung: frozenset[int]) -> bool:
        """Whether calls that hang leave no room for any other."""
        full = [self._checks] if len(self._checks) >= CHECKS_AT_ONCE else []
        full += [own for c, own in self._fetches.items() if len(own) >= c.facts.concurrency]
        return any(calls <= hung for calls in full)

    def _limiter(self, cache: Cache) -> RateLimiter:
        if cache not in self._limiters:
            self._limiters[cache] = RateLimiter(self._context)
        return self._limiters[cache]

    def _deal(self, serve: Callable[[Target], bool]) -> None:
        turns = self._turns
        for _, equals in groupby(sorted(turns, key=lambda t: (urgency(t), turns[t])), urgency):
            line = deque(equals)
            while line:
                if serve(target := line.popleft()):
                    turns[target] = self._context.stamp()
                    line.append(target)

    def _may_read(self, target: Target) -> bool:
        """Not during a round, which will tell how much to slow down."""
        permissions, last = target.permissions, target.refetching
        if not (permissions and permissions.may_fetch) or target in self.evidence.rounds:
            return False
        if target.files.awaits_keep or target.files.keep_failure:
            return False
        return bool(permissions.waited and not last.rounds) or self._context.reached(
            last.not_before
        )

    def _check(self, target: Target) -> bool:
        if len(self._checks) >= CHECKS_AT_ONCE or target.files.awaits_keep:
            return False
        if found := self.evidence.next_check(target, _FILES_A_CHECK):
            self._look_for(target, *found)
        return found is not None

    def _survey(self, target: Target) -> bool:
        unseen, ready = target.files.stages["unseen"], target.files.stages["ready"]
        full = len(self._checks) >= CHECKS_AT_ONCE or len(ready) >= _FILES_AHEAD
        if full or not unseen or not self._may_read(target):
            return False
        items = list(islice(unseen, max(min(len(unseen) // _FILES_A_CHECK, _FILES_A_CHECK), 1)))
        files = [(item.want, item.unread) for item in items]
        self._look_for(target, Survey(self._context.stamp(), files), items)
        return True

    def _look_for(self, target: Target, command: Survey | Check, items: Sequence[PlanItem]) -> None:
        self.calls[command.id] = ReadCall(target, command, items)
        self._checks.add(command.id)
        self._context.call(command, self._heard, about=target.series.path)
        for item in items:
            item.check_began(command.id)

    def _fetch(self, target: Target) -> bool:
        item = next(iter(target.files.stages["ready"]), None)
        if item is None or not self._may_read(target):
            return False
        facts, limiter, last = item.cache.facts, self._limiter(item.cache), target.refetching
        piece, fetches = item.todo[item.taken], self._fetches.setdefault(item.cache, set())
        # Fewer at once after a miss, in case they came faster than the cache's disk took them.
        width = max(facts.concurrency >> min(last.rounds, 2 + last.fruitless), 1)
        own = sum(self.calls[call].target is target for call in fetches) if last.rounds else 0
        if len(fetches) >= facts.concurrency or own >= width:
            return False
        if piece.cost and limiter.has_waiting_fetch:
            return False
        is_needed = piece.again or bool(subtract((piece.span,), item.record.read))
        item.piece_taken(is_fetched=is_needed)
        if is_needed:
            assert target.permissions is not None
            fetch = Fetch(self._context.stamp(), item.want, piece, target.permissions.priority)
            self.calls[fetch.id] = ReadCall(target, fetch, [item])
            fetches.add(fetch.id)
            self._context.open_call(fetch, self._heard, about=target.series.path)
            limiter.request(fetch.id, piece.cost, fetch, facts.rate)
        return True

    def asked(self, event: Asked) -> None:
        if cache := self._caches.get(event.cache):
            self._limiter(cache).request(
                event.call, event.cost, Permit(event.ticket), cache.facts.rate
            )
        else:
            self._context.emit(Permit(event.ticket))  # its read will fail, or come to nothing

    def withdraw(self, call: int) -> None:
        """A call that has ended waits for no permit."""
        for limiter in self._limiters.values():
            limiter.withdraw(call)

    def _heard(self, event: Checked | Fetched | Failed) -> None:
        context, (target, command, items) = self._context, self.calls[event.call]
        if isinstance(event, Fetched):
            items[0].mark_read([event.span])
            target.fetched(context, event.call, event.span[1] - event.span[0])
            if not event.last:
                return
        elif isinstance(event, Failed) and event.error and event.call not in self._cancelled:
            target.failed(context, event.error, event.call)
        del self.calls[event.call]
        self._checks.discard(event.call)
        self._cancelled.discard(event.call)
        if isinstance(command, Fetch):
            self._fetches.get(items[0].cache, set()).discard(event.call)
            if isinstance(event, Fetched):
                items[0].mark_read([command.piece.span])
            items[0].fetch_ended()
            return
        for at, item in enumerate(items):
            if item.checking == event.call:  # or a loss has overtaken this call
                if isinstance(event, Checked):
                    self._saw(target, item, command, at, event.seen[at])
                item.check_ended()

    def _saw(
        self, target: Target, item: PlanItem, command: Survey | Check, at: int, seen: Seen
    ) -> None:
        if seen.error:
            item.check_failed()
            target.failed(self._context, seen.error, command.id)
            if isinstance(seen.error, BadFileError):
                item.mark_lost(item.record.read)
        elif isinstance(command, Check):
            self.evidence.checked(target, item, command, command.files[at][1], seen)
        else:
            if not item.was_lost:
                target.found_missing(None if seen.absent is None else total(seen.absent))
            item.needs_pieces(seen.pieces)
            if cached := subtract(command.files[at][1], merge(p.span for p in seen.pieces)):
                item.seemed_cached(cached)
