"""How a plan that was read comes to be warm, and how that expires.

A round checks each file of a plan that has not been checked since the round's floor, and then
reads the cache's sign of eviction. If nothing was missing and the sign is unchanged, the plan has
its proof. If the sign has changed, a second round follows. Should that miss nothing either, each
block was there both before and after the moment between the two, which is proof enough for a
caller, however busily the cache evicts other things.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from ..ranges import total
from .commands import Check, Sense
from .context import Context
from .events import Failed, Seen, Sensed
from .residency import UNUSED, Cache, Item, Proof, Tally
from .targets import Target

_SENSE_SECONDS = 2.0
# Rounds that only an eviction calls for take a tenth of the time. Until then it is "not verified".
_REST_FACTOR = 9
_LEAST_REST_SECONDS = 1.0
_USE_SECONDS = 0.001  # about what it takes to open a file through a mount


@dataclass(slots=True)
class _Sensor:
    sign: object = None
    call: int = 0  # under way
    sensed: int = 0
    sense_after: int = 1
    due_at: float = -inf


@dataclass(slots=True)
class _Round:
    tally: Tally
    floor: int
    renew: int
    refill: bool
    pressing: bool
    since: int | None = None  # the floor of the round before, if this is a second one
    losses: int = field(init=False)
    had_proof: bool = field(init=False)
    left: list[Item] = field(init=False)
    out: list[Item] = field(default_factory=list)
    ended: int = 0

    def __post_init__(self) -> None:
        self.losses, self.had_proof = self.tally.losses, self.tally.proof is not None
        self.left = list(reversed(self.tally.items))

    def needs(self, item: Item) -> bool:
        return not item.unread_bytes and (item.checked <= self.floor or item.renewed < self.renew)


class Evidence:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.rounds: dict[Target, _Round] = {}
        self.senses: dict[int, Cache] = {}  # the calls under way
        self._sensors: dict[Cache, _Sensor] = {}
        self._unprobed: set[Cache] = set()  # gave no evidence, for want of leave to read
        self._audit_began: float | None = None
        self._rest_until = -inf

    def expire(self, cache: Cache) -> None:
        cache.evicted, self._context.changed = self._context.stamp(), True

    def sense(self, caches: Sequence[Cache]) -> None:
        context = self._context
        self._sensors = {c: self._sensors.get(c) or _Sensor() for c in caches if not c.facts.blind}
        for cache, sensor in self._sensors.items():
            wanted = sensor.sensed < sensor.sense_after
            if not sensor.call and (wanted or (cache.records and context.reached(sensor.due_at))):
                sensor.call = context.stamp()
                self.senses[sensor.call] = cache
                context.emit(Sense(sensor.call, cache.facts.cache))

    def sensed(self, event: Sensed | Failed) -> None:
        cache = self.senses.pop(event.call)
        if (sensor := self._sensors.get(cache)) is None:
            return
        sign = event.sign if isinstance(event, Sensed) else object()
        if sensor.sensed and sign != sensor.sign:
            self.expire(cache)
        sensor.sign, sensor.sensed, sensor.call = sign, event.call, 0
        sensor.due_at = self._context.now + _SENSE_SECONDS

    def resume(self) -> None:
        while self._unprobed:
            self.expire(self._unprobed.pop())

    def is_due(self, target: Target) -> bool:
        """Whether it lacks a proof, or the one it has is not good enough."""
        proof = target.tally.proof
        return not proof or self._is_pressing(target) or proof.as_of < target.tally.evicted

    def _is_pressing(self, target: Target) -> bool:
        proof, terms = target.tally.proof, target.terms
        assert terms is not None
        if proof is None or target.failure:
            return True
        return proof.since < terms.asked or target.renewed < terms.renew

    def keep_only(self, targets: Sequence[Target]) -> None:
        """Drops the rounds of other targets, and those that a caller would only have to sit out."""
        self.rounds = {
            target: round_
            for target in targets
            if (round_ := self.rounds.get(target))
            and round_.tally is target.tally
            and (round_.renew == UNUSED or not self._context.setup.paused)
            and (round_.pressing or not round_.had_proof or not self._has_caller(target))
        }

    def _has_caller(self, target: Target) -> bool:
        proof = target.tally.proof
        return bool(proof and target.terms and proof.since < target.terms.asked)

    def advance(self, target: Target) -> bool:
        """Starts or ends a round if it is time to. Tells whether there is more to do at once."""
        if (round_ := self.rounds.get(target)) is None:
            return self._start(target)
        while not round_.left and round_.out and not round_.needs(round_.out[-1]):
            round_.out.pop()
        if not round_.left and round_.out and not round_.out[-1].checking:
            round_.left, round_.out = round_.out, []  # another round's check came to nothing
            return True
        if round_.left or round_.out:
            return False
        if round_.tally.losses != round_.losses:
            del self.rounds[target]
            if round_.tally.unread_bytes and not round_.had_proof:
                target.miss(self._context)
            return True
        round_.ended = round_.ended or self._context.stamp()
        if not self._has_sensed(round_.tally, round_.ended):
            return False
        self._end(target, round_)
        return True

    def _has_sensed(self, tally: Tally, after: int) -> bool:
        sensors = [self._sensors[cache] for cache in tally.caches if cache in self._sensors]
        for sensor in sensors:
            sensor.sense_after = max(sensor.sense_after, after)
        return all(sensor.sensed >= after for sensor in sensors)

    def _start(self, target: Target) -> bool:
        context, tally, terms = self._context, target.tally, target.terms
        assert terms is not None
        ready = tally.is_read or tally.proof is not None
        if not (ready and terms.may_check and target.outline and self.is_due(target)):
            return False
        if terms.may_plan and target.needs_plan(context.now) and (terms.asked or target.failure):
            return False
        if target.outline.interim and target.needs_plan(context.now):
            return False
        pressing = self._is_pressing(target)
        if not self._has_sensed(tally, 1) or not (pressing or self._may_audit()):
            return False
        if tally.proof and pressing:
            target.missing_bytes = 0 if tally.proof.verified else None
        floor, refill = max(terms.asked, tally.evicted), target.renewed < terms.renew
        self.rounds[target] = _Round(tally, floor, self._use_since(target), refill, pressing)
        return True

    def _use_since(self, target: Target) -> int:
        """A commit may fill a cache whose next sweep would take the table's older files."""
        context, series, tally = self._context, target.series, target.tally
        assert target.terms is not None
        renew, is_new = target.terms.renew, target.progressed and not tally.proof
        sweeps = any(cache.facts.sweeps for cache in tally.caches)
        if renew == UNUSED or not (is_new and sweeps) or context.now < series.rests_until:
            return renew
        if any(item.renewed < target.planned for item in tally.items):
            series.rests_until = context.now + _REST_FACTOR * _USE_SECONDS * len(tally.items)
        return max(renew, target.planned)

    def _may_audit(self) -> bool:
        """All that have expired are looked at together, and then all rest."""
        if self._audit_began is None and self._context.reached(self._rest_until):
            self._audit_began = self._context.now
        return self._audit_began == self._context.now

    def end_audit_if_over(self) -> bool:
        began, now = self._audit_began, self._context.now
        if began is None or not all(round_.pressing for round_ in self.rounds.values()):
            return False
        self._audit_began = None
        self._rest_until = now + max(_REST_FACTOR * (now - began), _LEAST_REST_SECONDS)
        return True

    def _end(self, target: Target, round_: _Round) -> None:
        tally, floor = round_.tally, round_.floor
        del self.rounds[target]
        if floor >= tally.evicted or round_.since is not None:
            since = floor if round_.since is None else round_.since
            verified = all(item.verified for item in tally.items)
            tally.proof = Proof(since, floor, self._context.stamp(), verified)
            target.renewed = max(target.renewed, round_.renew)
            target.succeed(self._context)
        elif round_.pressing:
            again = self._context.stamp()
            self.rounds[target] = _Round(tally, again, round_.renew, round_.refill, True, floor)

    def next_check(self, target: Target, most: int) -> tuple[Check, list[Item]] | None:
        if (round_ := self.rounds.get(target)) is None:
            return None
        items: list[Item] = []
        count = max(min(len(round_.left) // most, most), 1)
        while round_.left and len(items) < count:
            if round_.needs(item := round_.left.pop()):
                round_.out.append(item)
                items += [] if item.checking else [item]
        if not items:
            return None
        files = [(item.want, item.renewed < round_.renew) for item in items]
        return Check(
            self._context.stamp(), files, not self._context.setup.paused, round_.refill
        ), items

    def checked(self, target: Target, item: Item, check: Check, renewed: bool, seen: Seen) -> None:
        if renewed:
            item.renewed = check.id
        if item.renewed == UNUSED and not seen.absent:
            seen = Seen(None)  # only the cache's directory speaks for it
        if seen.absent:
            if item.checked:  # it was there before, so others may be gone too
                self.expire(item.cache)
                if target.tally.proof:
                    target.missing_bytes = 0
                target.add_missing(total(seen.absent))
                target.count(self._context, refetched=total(seen.absent))
            item.mark_lost(seen.absent)
            self._context.changed = True
        elif seen.absent is None and not check.may_read and not item.cache.facts.blind:
            # A probe could fetch. Evidence from before the pause stands until it expires.
            item.verified, item.checked = (
                item.verified and item.checked > item.cache.evicted,
                check.id,
            )
            if not item.verified:
                self._unprobed.add(item.cache)
        else:
            item.verified, item.checked = seen.absent is not None, check.id
        if seen.pieces:
            item.todo, item.taken = seen.pieces, 0
