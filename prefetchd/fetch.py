"""Fetches what a ledger lacks, then looks for it in the cache, until it is all there."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from .errors import NotCachedError, from_os_error
from .io.mounts import Mount
from .io.pool import Batch, Lane, current_batch
from .ledger import Claim, Ledger
from .model import File, FilePlan
from .ranges import Range, Ranges, subtract, total
from .settings.units import format_size

_MOST_ROUNDS = 12
_FRUITLESS_ROUNDS = 3


@dataclass(slots=True)
class Tally:
    """Bytes, since the table was first watched."""

    read: int = 0
    refetched: int = 0  # were warm, and then found missing
    lock: threading.Lock = field(default_factory=threading.Lock)


class Pass:
    def __init__(
        self,
        ledger: Ledger,
        lane: Lane,
        tally: Tally,
        renewing: bool,
        outdated: Callable[[File], bool],
    ) -> None:
        """A `renewing` pass takes nothing on trust, and marks all blocks as recently used."""
        self._outdated = outdated
        self._ledger, self._lane, self._tally, self._renewing = ledger, lane, tally, renewing
        self._fetches = Batch(lane)
        self._queued: set[Claim] = set()
        self.streaming = False  # whether files are fetched as soon as they are planned
        self.missing_bytes: int | None = 0
        self.found_loss = False
        self.audit_seconds: float | None = None  # set if every block was looked for

    def cancel(self) -> None:
        self._fetches.cancel()

    def prepare(self, plan: FilePlan, mount: Mount) -> Claim:
        """Works out what the cache must hold for `plan`. Runs in the pool."""
        claim = self._ledger.claim(plan.file, mount)
        if claim.plan != plan:
            cover = mount.profile.cover(plan.file, plan.ranges)
            self._ledger.want(claim, plan, cover, mount.profile.footprint(plan.file, cover))
        claim.plan = plan
        if self.streaming and not claim.settled:
            self._queued.add(claim)
            self._queue_pieces(self._fetches, claim, first_round=True)
        return claim

    def fetch_for_planner(self, file: File, span: Range, mount: Mount) -> None:
        """Brings metadata into the cache the way that data is, so that it is fetched once."""
        claim = self._ledger.claim(file, mount)
        for piece in self._pieces(claim, mount.profile.cover(file, (span,)), first_round=True):
            self._fetch(claim, piece)

    def fetch(self, claims: Sequence[Claim], wants_audit: Callable[[], bool]) -> None:
        """Reads until the cache holds all of `claims`, or shows that it will not."""
        fresh = [claim for claim in claims if not claim.settled or claim in self._queued]
        start = partial(self._queue_pieces, self._fetches, first_round=True)
        self._add(self._fetches, start, [claim for claim in fresh if claim not in self._queued])
        self._fetches.wait()
        audit = self._renewing or wants_audit() or len(fresh) == len(claims)
        # Each round looks at all of these, since a refetch may evict what was found before.
        suspects = claims if audit else fresh
        least, fruitless = None, 0
        for round_ in range(1, _MOST_ROUNDS + 1):
            started = time.monotonic()
            self._run(self._check, suspects)
            self.audit_seconds = time.monotonic() - started if audit else None
            if not (lost := [claim for claim in suspects if not claim.settled]):
                break
            size = sum(total(subtract(claim.cover, claim.read)) for claim in lost)
            fruitless = fruitless + 1 if least is not None and size > 0.9 * least else 0
            least = size if least is None else min(least, size)
            if fruitless == _FRUITLESS_ROUNDS or round_ == _MOST_ROUNDS:
                raise NotCachedError(
                    f"the cache of {lost[0].mount.entry.point} does not keep what is read: "
                    f"{format_size(size)} still missing after {round_} rounds; see `prefetchd "
                    "doctor`, and give the cache more room or the mount a smaller budget",
                    lost[0].file.path,
                )
            # Blocks are dropped when they arrive faster than the cache's disk takes them.
            time.sleep(0.05 * (4**fruitless - 1))
            width = max(lost[0].mount.pool.concurrency >> min(round_, 2 + fruitless), 1)
            self._fetches = Batch(self._lane, width)
            self._add(self._fetches, partial(self._queue_pieces, self._fetches), lost)
            self._fetches.wait()
        if self._renewing:
            self._run(lambda claim: claim.mount.profile.renew(claim.file, claim.cover), claims)

    def _add(self, batch: Batch, work: Callable[[Claim], None], claims: Iterable[Claim]) -> None:
        by_mount: dict[Mount, list[Claim]] = {}
        for claim in claims:
            by_mount.setdefault(claim.mount, []).append(claim)
        for mount, own in by_mount.items():
            batch.add(mount.pool, (partial(naming, c.file, work, c) for c in own))

    def _run(self, work: Callable[[Claim], None], claims: Iterable[Claim]) -> None:
        batch = Batch(self._lane)
        self._add(batch, work, claims)
        batch.wait()

    def _pieces(self, claim: Claim, cover: Ranges, first_round: bool) -> Iterable[Range]:
        profile, todo = claim.mount.profile, subtract(cover, claim.read)
        if todo and first_round:
            absent = profile.missing(claim.file, todo, was_read=False)
            if absent is None and self._renewing:
                absent = profile.missing(claim.file, todo, was_read=True)
            self._count_missing(absent)
            if absent is not None:
                self._ledger.mark_read(claim, subtract(todo, absent))
                todo = absent
        return profile.pieces(claim.file, todo) if todo else ()

    def _queue_pieces(self, batch: Batch, claim: Claim, first_round: bool = False) -> None:
        pieces = self._pieces(claim, claim.cover, first_round)
        tasks = (partial(naming, claim.file, self._fetch, claim, piece) for piece in pieces)
        batch.add(claim.mount.pool, tasks, first=current_batch() is batch)

    def _fetch(self, claim: Claim, piece: Range) -> None:
        pool, profile = claim.mount.pool, claim.mount.profile

        def advance(span: Range) -> None:
            self._ledger.mark_read(claim, [span])
            size = span[1] - span[0]
            with self._tally.lock:
                self._tally.read += size
            if span[1] < piece[1]:
                pool.pace(size)

        length = piece[1] - piece[0]
        over_read = max(total(profile.footprint(claim.file, (piece,))) - length, 0)
        pool.pace(min(length, profile.stride) + over_read)
        profile.fetch(claim.file, piece, advance, again=self._renewing)

    def _check(self, claim: Claim) -> None:
        absent = claim.mount.profile.missing(claim.file, claim.cover, was_read=True)
        if absent and not self._outdated(claim.file):
            if claim.settled and claim not in self._queued:
                self._queued.add(claim)
                self.found_loss = True
                self._count_missing(absent)
                with self._tally.lock:
                    self._tally.refetched += total(absent)
            self._ledger.mark_lost(claim, absent)
            return
        if absent is None and self._renewing and claim.settled and claim not in self._queued:
            # No evidence: reading it all again is the only way to refill what was evicted.
            self._queued.add(claim)
            self._count_missing(None)
            for piece in claim.mount.profile.pieces(claim.file, claim.cover):
                self._fetch(claim, piece)
        self._ledger.mark_read(claim, claim.cover)  # a hole in the file has no piece
        claim.settled, claim.verified = True, absent is not None

    def _count_missing(self, absent: Ranges | None) -> None:
        with self._tally.lock:
            known = absent is not None and self.missing_bytes is not None
            self.missing_bytes = (self.missing_bytes or 0) + total(absent or ()) if known else None


def naming(file: File, work: Callable[..., object], *arguments: object) -> None:
    """Runs `work`, and blames `file` for its OSError."""
    try:
        work(*arguments)
    except OSError as error:
        raise from_os_error(error, file.path) from None
