"""The one record of what each cache holds, on what evidence, and as of which sign of eviction.

A `Cache` has a `Record` of what was read of each file. An `Item` is some ranges of one file that a
plan wants, and a `Tally` sums up the items of one plan. Plans that want the same ranges share the
item, so whatever is learnt of a file holds for all of them at once. A record lasts as long as some
plan wants its file.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..model import Piece, Want
from ..ranges import Range, Ranges, intersect, merge, subtract, total, within
from .events import Mounted

Stage = Literal["unseen", "ready", "busy", "read"]
UNUSED = -1  # some of it only seemed to be cached


@dataclass(slots=True, eq=False)
class Cache:
    facts: Mounted
    records: dict[tuple[str, int, int], Record] = field(default_factory=dict)
    wanted_bytes: int = 0  # what all records together would take up
    evicted: int = 0  # the stamp of the last sign of eviction; older evidence has expired
    is_rekeeping: bool = False  # it has yet to learn what to keep, so reads wait


@dataclass(slots=True, eq=False)
class Record:
    read: Ranges = ()  # came through this mounting, and is not known to be lost
    items: list[Item] = field(default_factory=list)
    wanted_bytes: int = 0


@dataclass(slots=True, eq=False)
class Item:
    want: Want
    cache: Cache
    record: Record
    planned_bytes: int
    cache_bytes: int
    renewed: int  # the stamp at which it was last used through the mount, or UNUSED
    tallies: list[Tally] = field(default_factory=list)  # never empty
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

    def restage(self) -> None:
        """Call after changing `todo`, `taken`, `fetching` or `checking`."""
        stage: Stage = "read"
        if self.taken < len(self.todo):
            stage = "ready"
        elif self.fetching or (self.unread_bytes and self.checking):
            stage = "busy"
        elif self.unread_bytes:
            stage = "unseen"
        if stage != "ready":
            self.todo, self.taken = (), 0
        if stage != self.stage:
            for tally in self.tallies:
                del tally.stages[self.stage][self]
                tally.stages[stage][self] = None
            self.stage = stage

    def mark_read(self, spans: Iterable[Range]) -> None:
        record = self.record
        if new := subtract(merge(spans), record.read):
            record.read = merge([*record.read, *new])
            for item in record.items:
                item.count(_overlap(item.want.ranges, new), -_overlap(item.want.cover, new))

    def mark_lost(self, spans: Ranges) -> None:
        record = self.record
        if lost := intersect(spans, record.read):
            record.read = subtract(record.read, lost)
            for item in record.items:
                item.was_lost = True
                item.count(-_overlap(item.want.ranges, lost), _overlap(item.want.cover, lost))

    def count(self, done_bytes: int, unread_bytes: int) -> None:
        self.done_bytes += done_bytes
        self.unread_bytes += unread_bytes
        if unread_bytes > 0:
            self.checking = self.checked = 0
        for tally in self.tallies:
            tally.done_bytes += done_bytes
            tally.unread_bytes += unread_bytes
            if unread_bytes > 0:
                tally.proof, tally.losses = None, tally.losses + 1
        self.restage()


def _overlap(ranges: Ranges, spans: Ranges) -> int:
    return sum(stop - start for span in spans for start, stop in within(ranges, span))


class Proof(NamedTuple):
    """All of a plan was read, and then none of it was found missing. The numbers are stamps."""

    since: int  # there was a moment after this one at which all of it was there
    as_of: int  # each file was last looked for after this
    ended: int
    verified: bool  # False if some file gave no evidence, and was only read


class Tally:
    def __init__(self) -> None:
        self.items: dict[Item, None] = {}
        self.caches: set[Cache] = set()
        # Ordered, since a plain dict gets slow when it is emptied from the front.
        self.stages: dict[Stage, dict[Item, None]] = {
            "unseen": OrderedDict(),
            "ready": OrderedDict(),
            "busy": {},
            "read": {},
        }
        self.planned_bytes = self.cache_bytes = self.done_bytes = self.unread_bytes = 0
        self.proof: Proof | None = None  # None whenever anything is unread
        self.losses = 0

    @property
    def is_read(self) -> bool:
        return len(self.stages["read"]) == len(self.items)

    @property
    def evicted(self) -> int:
        return max([cache.evicted for cache in self.caches], default=0)

    @property
    def is_rekeeping(self) -> bool:
        return any(cache.is_rekeeping for cache in self.caches)

    def add(self, want: Want, cache: Cache, stamp: int) -> Item:
        item = _item(want, cache, stamp)
        if item not in self.items:
            self.items[item] = self.stages[item.stage][item] = None
            item.tallies.append(self)
            self.caches.add(cache)
            self.planned_bytes += item.planned_bytes
            self.cache_bytes += item.cache_bytes
            self.done_bytes += item.done_bytes
            self.unread_bytes += item.unread_bytes
        return item

    def release(self) -> None:
        """Forgets the files that no other plan wants: nothing keeps them warm any longer."""
        for item in self.items:
            item.tallies.remove(self)
            if not item.tallies:
                item.record.items.remove(item)
                _weigh(item.record, item.cache)
                if not item.record.items:
                    del item.cache.records[_identity(item.want)]
        self.items = {}

    def forget_reads(self, unless_in: Container[Tally] = ()) -> None:
        for item in self.items:
            if item.record.read:
                others = (o for o in item.record.items if any(t in unless_in for t in o.tallies))
                item.mark_lost(
                    subtract(item.record.read, merge(s for o in others for s in o.want.cover))
                )


def _identity(want: Want) -> tuple[str, int, int]:
    return want.file.real_path, want.file.size, want.file.mtime_ns


def _item(want: Want, cache: Cache, stamp: int) -> Item:
    if (record := cache.records.get(identity := _identity(want))) is None:
        record = cache.records[identity] = Record()
    for item in record.items:
        if item.want is want or item.want == want:
            return item
    item = Item(want, cache, record, total(want.ranges), total(want.footprint), stamp)
    record.items.append(item)
    _weigh(record, cache)
    done = _overlap(want.ranges, record.read)
    item.count(done, total(want.cover) - _overlap(want.cover, record.read))
    return item


def _weigh(record: Record, cache: Cache) -> None:
    before = record.wanted_bytes
    record.wanted_bytes = total(merge(s for item in record.items for s in item.want.footprint))
    cache.wanted_bytes += record.wanted_bytes - before
