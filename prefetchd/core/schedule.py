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
from .link import Link
from .residency import UNUSED, Cache, Item
from .targets import Target

CHECKS_AT_ONCE = 16
_FILES_A_CHECK = 32
_FILES_AHEAD = 64  # surveyed and not yet read: more would only take memory


class _Call(NamedTuple):
    target: Target
    command: Survey | Check | Fetch
    items: Sequence[Item]


def urgency(target: Target) -> tuple[int, bool]:
    assert target.terms is not None
    return -target.terms.priority, not target.terms.asked


class Schedule:
    def __init__(self, context: Context, caches: Mapping[int, Cache]) -> None:
        self._context, self._caches = context, caches
        self.evidence = Evidence(context)
        self.calls: dict[int, _Call] = {}
        self._checks: set[int] = set()
        self._cancelled: set[int] = set()
        self._links: dict[Cache, Link] = {}
        self._turns: dict[Target, int] = {}  # the targets with work left, and when each was served

    def set_targets(self, targets: Sequence[Target]) -> None:
        """`targets` are all that have terms."""
        context, evidence = self._context, self.evidence
        running = [
            target for target in targets if not (target.is_halted(context) or target.is_settled)
        ]
        busy = (t for t in running if evidence.is_due(t) or not t.tally.is_read)
        self._turns = {target: self._turns.get(target, 0) for target in busy}
        evidence.keep_only([t for t in self._turns if t.terms and t.terms.may_check])
        for id_, (target, command, items) in list(self.calls.items()):
            wanted = target in self._turns and target.terms and target.terms.may_fetch
            if isinstance(command, Fetch) and not wanted and id_ not in self._cancelled:
                self._cancelled.add(id_)
                if self._link(items[0].cache).withdraw(id_):
                    self.finish(Failed(id_, None))
                else:
                    context.emit(Cancel(id_))
        self._links = {c: link for c, link in self._links.items() if c.facts.cache in self._caches}

    def run(self) -> None:
        evidence, caches = self.evidence, list(self._caches.values())
        for cache in caches:
            self._link(cache).release(cache.facts.rate)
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
        links = self._links.items()
        full += [link.fetches for c, link in links if len(link.fetches) >= c.facts.concurrency]
        return any(calls <= hung for calls in full)

    def _link(self, cache: Cache) -> Link:
        if cache not in self._links:
            self._links[cache] = Link(self._context)
        return self._links[cache]

    def _deal(self, serve: Callable[[Target], bool]) -> None:
        turns = self._turns
        for _, equals in groupby(sorted(turns, key=lambda t: (urgency(t), turns[t])), urgency):
            line = deque(equals)
            while line:
                if serve(target := line.popleft()):
                    turns[target] = self._context.stamp()
                    line.append(target)

    def _may_read(self, target: Target) -> bool:
        """Not during a round, which will tell how much to hold back."""
        terms, last = target.terms, target.refetching
        if not (terms and terms.may_fetch) or target in self.evidence.rounds:
            return False
        if target.tally.is_rekeeping:  # what it lets go may be the only room
            return False
        return bool(terms.asked and not last.rounds) or self._context.reached(last.not_before)

    def _check(self, target: Target) -> bool:
        if len(self._checks) >= CHECKS_AT_ONCE or target.tally.is_rekeeping:
            return False
        if found := self.evidence.next_check(target, _FILES_A_CHECK):
            self._look_for(target, *found)
        return found is not None

    def _survey(self, target: Target) -> bool:
        unseen, ready = target.tally.stages["unseen"], target.tally.stages["ready"]
        full = len(self._checks) >= CHECKS_AT_ONCE or len(ready) >= _FILES_AHEAD
        if full or not unseen or not self._may_read(target):
            return False
        items = list(islice(unseen, max(min(len(unseen) // _FILES_A_CHECK, _FILES_A_CHECK), 1)))
        files = [(item.want, item.unread) for item in items]
        self._look_for(target, Survey(self._context.stamp(), files), items)
        return True

    def _look_for(self, target: Target, command: Survey | Check, items: Sequence[Item]) -> None:
        self.calls[command.id] = _Call(target, command, items)
        self._checks.add(command.id)
        self._context.emit(command)
        for item in items:
            item.checking = command.id
            item.restage()

    def _fetch(self, target: Target) -> bool:
        item = next(iter(target.tally.stages["ready"]), None)
        if item is None or not self._may_read(target):
            return False
        facts, link, last = item.cache.facts, self._link(item.cache), target.refetching
        piece = item.todo[item.taken]
        # Fewer at once after a miss, in case they came faster than the cache's disk took them.
        width = max(facts.concurrency >> min(last.rounds, 2 + last.fruitless), 1)
        own = sum(self.calls[call].target is target for call in link.fetches) if last.rounds else 0
        if len(link.fetches) >= facts.concurrency or own >= width:
            return False
        if piece.cost and link.has_waiting_fetch:
            return False
        item.taken += 1
        if piece.again or subtract((piece.span,), item.record.read):
            assert target.terms is not None
            fetch = Fetch(self._context.stamp(), item.want, piece, target.terms.priority)
            self.calls[fetch.id] = _Call(target, fetch, [item])
            item.fetching += 1
            link.fetches.add(fetch.id)
            link.request(fetch.id, piece.cost, fetch, facts.rate)
        item.restage()
        return True

    def asked(self, event: Asked) -> None:
        if cache := self._caches.get(event.cache):
            self._link(cache).request(
                event.call, event.cost, Permit(event.ticket), cache.facts.rate
            )
        else:
            self._context.emit(Permit(event.ticket))  # its read will fail, or come to nothing

    def withdraw(self, call: int) -> None:
        """A call that has ended waits for no permit."""
        for link in self._links.values():
            link.withdraw(call)

    def finish(self, event: Checked | Fetched | Failed) -> None:
        context, (target, command, items) = self._context, self.calls[event.call]
        if isinstance(event, Fetched):
            items[0].mark_read([event.span])
            target.progressed = event.call
            target.count(context, read=event.span[1] - event.span[0])
            if not event.last:
                return
        elif isinstance(event, Failed) and event.error and event.call not in self._cancelled:
            target.fail(context, event.error, event.call)
        del self.calls[event.call]
        self._checks.discard(event.call)
        self._cancelled.discard(event.call)
        if isinstance(command, Fetch):
            self._link(items[0].cache).fetches.discard(event.call)
            items[0].fetching -= 1
            if isinstance(event, Fetched):
                items[0].mark_read([command.piece.span])
        for at, item in enumerate(items):
            if item.checking == event.call:
                item.checking = 0
                if isinstance(event, Checked) and not isinstance(command, Fetch):
                    self._saw(target, item, command, at, event.seen[at])
            item.restage()

    def _saw(
        self, target: Target, item: Item, command: Survey | Check, at: int, seen: Seen
    ) -> None:
        if seen.error:
            item.checked = 0
            target.fail(self._context, seen.error, command.id)
            if isinstance(seen.error, BadFileError):
                item.mark_lost(item.record.read)
        elif isinstance(command, Check):
            self.evidence.checked(target, item, command, command.files[at][1], seen)
        else:
            if not item.was_lost:
                target.add_missing(None if seen.absent is None else total(seen.absent))
            item.todo, item.taken = seen.pieces, 0
            if spared := subtract(command.files[at][1], merge(p.span for p in seen.pieces)):
                item.renewed = UNUSED
                item.mark_read(spared)
