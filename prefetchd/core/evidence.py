"""How a plan that was read comes to be warm, and how that expires.

A round checks each file of a plan that has not been checked since the round's floor, and then
reads the cache's sign of eviction. If nothing was missing and the sign is unchanged, the plan has
its proof. If the sign has changed, a second round follows. Should that miss nothing either, each
block was there both before and after the moment between the two, which is proof enough for a
caller, however busily the cache evicts other things.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from ..ranges import total
from .commands import Check, Sense
from .context import Context
from .events import Failed, Seen, Sensed
from .residency import UNUSED, Cache, FileSet, PlanItem, Proof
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
    files: FileSet
    floor: int
    use_after: int
    refill: bool
    pressing: bool
    since: int | None = None  # the floor of the round before, if this is a second one
    losses: int = field(init=False)
    had_proof: bool = field(init=False)
    left: list[PlanItem] = field(init=False)
    out: list[PlanItem] = field(init=False, default_factory=list)
    ended: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.losses, self.had_proof = self.files.losses, self.files.proof is not None
        self.left = list(reversed(self.files.items))

    def needs(self, item: PlanItem) -> bool:
        return not item.unread_bytes and (item.checked <= self.floor or item.used < self.use_after)


class Evidence:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.rounds: dict[Target, _Round] = {}
        self._sensors: dict[Cache, _Sensor] = {}
        self._unprobed: set[Cache] = set()  # gave no evidence, for want of leave to read
        self._audit_began: float | None = None
        self._rest_until = -inf

    def sense(self, caches: Sequence[Cache]) -> None:
        context = self._context
        self._sensors = {c: self._sensors.get(c) or _Sensor() for c in caches if not c.facts.blind}
        for cache, sensor in self._sensors.items():
            wanted = sensor.sensed < sensor.sense_after
            if not sensor.call and (wanted or (cache.records and context.reached(sensor.due_at))):
                sensor.call = context.stamp()
                sense = Sense(sensor.call, cache.facts.cache)
                context.call(sense, partial(self._sensed, cache), about=sense.cache)

    def _sensed(self, cache: Cache, event: Sensed | Failed) -> None:
        if (sensor := self._sensors.get(cache)) is None:
            return
        sign = event.sign if isinstance(event, Sensed) and not cache.keep_failure else object()
        if sensor.sensed and sign != sensor.sign:
            cache.expire_evidence(self._context)
        sensor.sign, sensor.sensed, sensor.call = sign, event.call, 0
        sensor.due_at = self._context.now + _SENSE_SECONDS

    def resume(self) -> None:
        while self._unprobed:
            self._unprobed.pop().expire_evidence(self._context)

    def is_due(self, target: Target) -> bool:
        """Whether it lacks a proof, or the one it has is not good enough."""
        proof = target.files.proof
        return not proof or self._is_pressing(target) or proof.as_of < target.files.evicted

    def _is_pressing(self, target: Target) -> bool:
        proof, permissions = target.files.proof, target.permissions
        assert permissions is not None
        if proof is None or target.failure:
            return True
        return proof.since < permissions.waited or target.used < permissions.use_after

    def drop_rounds_except(self, targets: Sequence[Target]) -> None:
        """Drops the rounds of other targets, and those that a caller would only have to sit out."""
        self.rounds = {
            target: round_
            for target in targets
            if (round_ := self.rounds.get(target))
            and round_.files is target.files
            and (round_.use_after == UNUSED or not self._context.setup.paused)
            and (round_.pressing or not round_.had_proof or not self._has_caller(target))
        }

    def _has_caller(self, target: Target) -> bool:
        proof = target.files.proof
        return bool(proof and target.permissions and proof.since < target.permissions.waited)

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
        if round_.files.losses != round_.losses:
            del self.rounds[target]
            if round_.files.unread_bytes and not round_.had_proof:
                target.round_missed(self._context)
            return True
        round_.ended = round_.ended or self._context.stamp()
        if not self._has_sensed(round_.files, round_.ended):
            return False
        self._end(target, round_)
        return True

    def _has_sensed(self, files: FileSet, after: int) -> bool:
        sensors = [self._sensors[cache] for cache in files.caches if cache in self._sensors]
        for sensor in sensors:
            sensor.sense_after = max(sensor.sense_after, after)
        return all(sensor.sensed >= after for sensor in sensors)

    def _start(self, target: Target) -> bool:
        context, files, permissions = self._context, target.files, target.permissions
        assert permissions is not None
        ready = files.is_read or files.proof is not None
        if not (ready and permissions.may_check and target.outline and self.is_due(target)):
            return False
        if (
            permissions.may_plan
            and target.needs_plan(context.now)
            and (permissions.waited or target.failure)
        ):
            return False
        if target.outline.interim and target.needs_plan(context.now):
            return False
        pressing = self._is_pressing(target)
        if not self._has_sensed(files, 1) or not (pressing or self._may_audit()):
            return False
        if files.proof and pressing:
            target.recheck_began(files.proof)
        floor, refill = max(permissions.waited, files.evicted), target.used < permissions.use_after
        self.rounds[target] = _Round(
            files, floor, use_after=self._use_after(target), refill=refill, pressing=pressing
        )
        return True

    def _use_after(self, target: Target) -> int:
        """A commit may fill a cache whose next sweep would take the table's older files."""
        context, series, files = self._context, target.series, target.files
        assert target.permissions is not None
        use_after, is_new = target.permissions.use_after, target.progressed and not files.proof
        sweeps = any(cache.facts.sweeps for cache in files.caches)
        if use_after == UNUSED or not (is_new and sweeps) or context.now < series.rests_until:
            return use_after
        if any(item.used < target.plan_call for item in files.items):
            series.rest(until=context.now + _REST_FACTOR * _USE_SECONDS * len(files.items))
        return max(use_after, target.plan_call)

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
        files, floor = round_.files, round_.floor
        del self.rounds[target]
        if floor >= files.evicted or round_.since is not None:
            since = floor if round_.since is None else round_.since
            verified = all(item.verified for item in files.items)
            proof = Proof(since, as_of=floor, ended=self._context.stamp(), verified=verified)
            target.proven(self._context, proof, used=round_.use_after)
        elif round_.pressing:
            self.rounds[target] = replace(round_, floor=self._context.stamp(), since=floor)

    def next_check(self, target: Target, most: int) -> tuple[Check, list[PlanItem]] | None:
        if (round_ := self.rounds.get(target)) is None:
            return None
        items: list[PlanItem] = []
        count = max(min(len(round_.left) // most, most), 1)
        while round_.left and len(items) < count:
            if round_.needs(item := round_.left.pop()):
                round_.out.append(item)
                items += [] if item.checking else [item]
        if not items:
            return None
        check = Check(
            self._context.stamp(),
            [(item.want, item.used < round_.use_after) for item in items],
            may_read=not self._context.setup.paused,
            refill=round_.refill,
        )
        return check, items

    def checked(self, target: Target, item: PlanItem, check: Check, used: bool, seen: Seen) -> None:
        if used:
            item.was_used(check.id)
        if item.used == UNUSED and not seen.absent:
            seen = Seen(None)  # only the cache's directory speaks for it
        if seen.absent:
            if item.checked:  # it was there before, so others may be gone too
                item.cache.expire_evidence(self._context)
                target.found_lost(self._context, total(seen.absent))
            item.mark_lost(seen.absent)
            self._context.note_change()
        elif seen.absent is None and not check.may_read and not item.cache.facts.blind:
            # A probe could fetch. Evidence from before the pause stands until it expires.
            item.check_passed(check.id, item.verified and item.checked > item.cache.evicted)
            if not item.verified:
                self._unprobed.add(item.cache)
        else:
            item.check_passed(check.id, verified=seen.absent is not None)
        if seen.pieces:
            item.needs_pieces(seen.pieces)
