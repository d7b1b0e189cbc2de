"""The one record of what is in each cache, on what evidence, and as of which sign of eviction.

A `Cache` has a `FileRecord` of what was read of each file. A `PlanItem` is some ranges of one file
that a plan wants, and a `FileSet` sums up the items of one plan. Plans that want the same ranges
share the item, so whatever is learnt of a file is true for all of them at once. A record lasts as
long as some plan wants its file.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..model import Piece, Want
from ..ranges import Range, Ranges, intersect, merge, subtract, total, within
from .context import Context
from .events import Mounted
from .retries import Failure

Stage = Literal["unseen", "ready", "busy", "read"]
UNUSED = -1  # some of it only seemed to be cached


@dataclass(slots=True, eq=False)
class Cache:
    facts: Mounted
    records: dict[tuple[str, int, int], FileRecord] = field(default_factory=dict)
    wanted_bytes: int = 0  # what all records together would take up
    overhead_bytes: int = 0  # and its disk beyond that
    evicted: int = 0  # the stamp of the last sign of eviction; older evidence has expired
    is_being_told: bool = False  # a `Keep` is under way
    keep_failure: Failure | None = None  # of the last `Keep`

    def described(self, facts: Mounted) -> None:
        self.facts = facts

    def expire_evidence(self, context: Context) -> None:
        self.evicted = context.stamp()
        context.note_change()

    def keep_sent(self) -> None:
        self.is_being_told = True

    def keep_answered(self, context: Context, failure: Failure | None) -> None:
        if failure or self.keep_failure:
            self.expire_evidence(context)
        self.is_being_told, self.keep_failure = False, failure
        context.note_change()


@dataclass(slots=True, eq=False)
class FileRecord:
    read: Ranges = ()  # came through this mounting, and is not known to be lost
    items: list[PlanItem] = field(default_factory=list)
    wanted_bytes: int = 0
    overhead_bytes: int = 0


@dataclass(slots=True, eq=False)
class PlanItem:
    want: Want
    cache: Cache
    record: FileRecord
    planned_bytes: int
    cache_bytes: int
    used: int  # the stamp at which it was last used through the mount, or UNUSED
    file_sets: list[FileSet] = field(default_factory=list)  # never empty
    done_bytes: int = 0  # of the planned ones
    unread_bytes: int = 0  # of the cover
    todo: Sequence[Piece] = ()
    taken: int = 0  # how many of `todo` have been given out
    fetching: int = 0  # how many of those are under way
    checking: int = 0  # the survey or check that is under way
    checked: int = 0  # the last check that missed nothing; 0 if any of it was read since
    verified: bool = False  # whether that check had evidence
    was_lost: bool = False  # so what a survey finds absent has been counted as missing before
    stage: Stage = "read"

    @property
    def unread(self) -> Ranges:
        return subtract(self.want.cover, self.record.read)

    @property
    def due_stage(self) -> Stage:
        if self.taken < len(self.todo):
            return "ready"
        if self.fetching or (self.unread_bytes and self.checking):
            return "busy"
        return "unseen" if self.unread_bytes else "read"

    def check_began(self, call: int) -> None:
        """A survey counts as a check."""
        self.checking = call
        self._restage()

    def check_ended(self) -> None:
        self.checking = 0
        self._restage()

    def check_passed(self, call: int, verified: bool) -> None:
        self.checked, self.verified = call, verified

    def check_failed(self) -> None:
        self.checked = 0

    def was_used(self, call: int) -> None:
        self.used = call

    def seemed_cached(self, spans: Ranges) -> None:
        """A survey has found no need to read these. Only a use through the mount confirms it."""
        self.used = UNUSED
        self.mark_read(spans)

    def needs_pieces(self, pieces: Sequence[Piece]) -> None:
        self.todo, self.taken = pieces, 0
        self._restage()

    def piece_taken(self, is_fetched: bool) -> None:
        self.taken += 1
        self.fetching += is_fetched
        self._restage()

    def fetch_ended(self) -> None:
        self.fetching -= 1
        self._restage()

    def mark_read(self, spans: Iterable[Range]) -> None:
        record = self.record
        if new := subtract(merge(spans), record.read):
            record.read = merge([*record.read, *new])
            for item in record.items:
                item._count(_overlap(item.want.ranges, new), -_overlap(item.want.cover, new))

    def mark_lost(self, spans: Ranges) -> None:
        record = self.record
        if lost := intersect(spans, record.read):
            record.read = subtract(record.read, lost)
            for item in record.items:
                item.was_lost = True
                item._count(-_overlap(item.want.ranges, lost), _overlap(item.want.cover, lost))

    def _count(self, done_bytes: int, unread_bytes: int) -> None:
        self.done_bytes += done_bytes
        self.unread_bytes += unread_bytes
        if unread_bytes > 0:
            self.checking = self.checked = 0
        for files in self.file_sets:
            files.done_bytes += done_bytes
            files.unread_bytes += unread_bytes
            if unread_bytes > 0:
                files.proof, files.losses = None, files.losses + 1
        self._restage()

    def _restage(self) -> None:
        if (stage := self.due_stage) != "ready":
            self.todo, self.taken = (), 0
        if stage != self.stage:
            for files in self.file_sets:
                del files.stages[self.stage][self]
                files.stages[stage][self] = None
            self.stage = stage


def _overlap(ranges: Ranges, spans: Ranges) -> int:
    return sum(stop - start for span in spans for start, stop in within(ranges, span))


class Proof(NamedTuple):
    """All of a plan was read, and then none of it was found missing. The numbers are stamps."""

    since: int  # there was a moment after this one at which all of it was there
    as_of: int  # each file was last looked for after this
    ended: int
    verified: bool  # False if some file gave no evidence, and was only read


class FileSet:
    def __init__(self) -> None:
        self.items: dict[PlanItem, None] = {}
        self.caches: set[Cache] = set()
        # Ordered, since a plain dict gets slow when it is emptied from the front.
        self.stages: dict[Stage, dict[PlanItem, None]] = {
            "unseen": OrderedDict(),
            "ready": OrderedDict(),
            "busy": {},
            "read": {},
        }
        self.planned_bytes = self.cache_bytes = self.done_bytes = self.unread_bytes = 0
        self.proof: Proof | None = None  # None whenever anything is unread
        self.losses = 0

    @classmethod
    def of(cls, wants: Iterable[Want], caches: Mapping[int, Cache], stamp: int) -> FileSet:
        files = cls()
        for want in wants:
            files.add(want, caches[want.cache], stamp)
        return files

    @property
    def is_read(self) -> bool:
        return len(self.stages["read"]) == len(self.items)

    @property
    def evicted(self) -> int:
        return max([cache.evicted for cache in self.caches], default=0)

    @property
    def awaits_keep(self) -> bool:
        return any(cache.is_being_told for cache in self.caches)

    @property
    def keep_failure(self) -> Failure | None:
        return next((cache.keep_failure for cache in self.caches if cache.keep_failure), None)

    def proven(self, proof: Proof) -> None:
        self.proof = proof

    def forget_proof(self) -> None:
        self.proof = None

    def add(self, want: Want, cache: Cache, stamp: int) -> PlanItem:
        item = _item(want, cache, stamp)
        if item not in self.items:
            self.items[item] = self.stages[item.stage][item] = None
            item.file_sets.append(self)
            self.caches.add(cache)
            self.planned_bytes += item.planned_bytes
            self.cache_bytes += item.cache_bytes
            self.done_bytes += item.done_bytes
            self.unread_bytes += item.unread_bytes
        return item

    def release(self) -> None:
        """Forgets the files that no other plan wants: nothing looks after them any longer."""
        for item in self.items:
            item.file_sets.remove(self)
            if not item.file_sets:
                item.record.items.remove(item)
                _weigh(item.record, item.cache)
                if not item.record.items:
                    del item.cache.records[_identity(item.want)]
        self.items = {}

    def forget_reads(self, unless_in: Container[FileSet] = ()) -> None:
        for item in self.items:
            if item.record.read:
                others = (o for o in item.record.items if any(t in unless_in for t in o.file_sets))
                item.mark_lost(
                    subtract(item.record.read, merge(s for o in others for s in o.want.cover))
                )


def _identity(want: Want) -> tuple[str, int, int]:
    return want.file.real_path, want.file.size, want.file.mtime_ns


def _item(want: Want, cache: Cache, stamp: int) -> PlanItem:
    if (record := cache.records.get(identity := _identity(want))) is None:
        record = cache.records[identity] = FileRecord()
    for item in record.items:
        if item.want is want or item.want == want:
            return item
    item = PlanItem(
        want,
        cache,
        record,
        planned_bytes=total(want.ranges),
        cache_bytes=total(want.footprint),
        used=stamp,
    )
    record.items.append(item)
    _weigh(record, cache)
    done = _overlap(want.ranges, record.read)
    item._count(done, total(want.cover) - _overlap(want.cover, record.read))
    return item


def _weigh(record: FileRecord, cache: Cache) -> None:
    footprint = merge(span for item in record.items for span in item.want.footprint)
    size, overhead = total(footprint), cache.facts.overhead.of(footprint)
    cache.wanted_bytes += size - record.wanted_bytes
    cache.overhead_bytes += overhead - record.overhead_bytes
    record.wanted_bytes, record.overhead_bytes = size, overhead
