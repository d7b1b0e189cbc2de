"""One table's questions: `settle` first, and `open` or `warm` next."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...cache import Cache, Claim, progress
from ...core.requests import Settled
from ...errors import CacheError, PrefetchError
from ...formats import Planner, view_planner
from ...io.cached import CachedBucket
from ...model import Limits, Policy, Snapshot, TableStatus
from ...ranges import Range
from ...settings.urls import as_written, is_url
from ...system import attributes
from ..messages import Opened
from ..settling import settle_on
from .fill import Fill, Manner
from .view import OwnView

DISK_IS_LOW = "the disk of {} is nearly full, so what is not cached yet is read uncached"


class OwnTable:
    def __init__(
        self,
        source: CachedBucket,
        cache: Cache | PrefetchError,
        limits: Limits,
        earlier: Sequence["OwnTable"],
        on_end: Callable[[], None],
    ) -> None:
        """The job's `earlier` tables get their room, and their bytes, first."""
        self.source, self._cache, self._limits = source, cache, limits
        self._earlier, self._on_end = earlier, on_end
        self._snapshot: Snapshot | None = None
        self._notice: progress.Notice | None = None
        self._most_bytes = 0
        self.fill: Fill | None = None

    def settle(self, policy: Policy) -> Settled:
        settled, self._snapshot = settle_on(self.source, _as_viewed(policy))
        return settled

    def _ready(self) -> tuple[Cache, Snapshot]:
        assert self._snapshot
        if isinstance(self._cache, PrefetchError):
            raise self._cache
        return self._cache, self._snapshot

    def _start(self, claim: Claim, policy: Policy, view: OwnView | None, manner: Manner) -> Fill:
        (cache, snapshot), earlier = self._ready(), [t.fill for t in self._earlier if t.fill]
        self.fill = Fill(self.source, cache, claim, policy, snapshot, view, self._on_end)
        self._notice = progress.Notice(claim.directory)
        self.fill.start(manner._replace(earlier=earlier))
        return self.fill

    def open(self, policy: Policy, point: str | None, waits: bool, old: str | None) -> Opened:
        """Starts the fill. With `old`, it goes on with the view that a dead worker left there."""
        (cache, snapshot), source = self._ready(), self.source
        url, selection = policy.path, _as_viewed(policy).selection
        source.mount_point = point
        planner = view_planner(source, url, selection, snapshot, source.for_lance)
        if planner and not point and planner.needs_indices_without_mount():
            selection = replace(selection, indices=True)
            planner = view_planner(source, url, selection, snapshot, source.for_lance)
        why = planner.obstacle_without_mount() if planner and not point else None
        if not point and (why or planner is None):
            why = f"without FUSE, {why or 'a table of this kind cannot be read from a cache'}"
            warning = f"{why}, so the job reads {url} from the store"
            return Opened(as_written(snapshot.root), None, (warning,))
        warnings = tuple(planner.warnings_without_mount) if planner and not point else ()
        selection = planner.fetched_without_mount if planner and not point else selection
        warnings += (DISK_IS_LOW.format(cache.directory),) if cache.is_disk_low else ()
        subject = replace(policy, selection=replace(selection, for_view=bool(planner)))
        manner = Manner(self._limits, is_beside_a_job=bool(point) and not waits, grows=True)
        with _writing_to(cache):
            claim = cache.claim()
            view = OwnView(planner, source, old or claim.directory, url) if planner else None
            self._most_bytes = view.most_bytes if view else 0
            unclaimed = [t for t in self._earlier if t.fill and not t.fill.is_admitted]
            room = cache.room() - sum(own._most_bytes for own in unclaimed)
            # If it can do without the plan, the job's start need not compete with planning.
            is_plain = not point or 0 < self._most_bytes <= room
            if view and old is None and is_plain:
                view.open(max(room, 0), cache.block_size)
            self._start(claim, subject, view, manner)
            if view and old is None and not is_plain:
                view.open(max(room, 0), cache.block_size)
        source.outlast_outages()
        path = view.path if view else source.for_lance(snapshot.root)
        is_all = not (selection.where or selection.newest or selection.shard)
        size = self._most_bytes if is_all and planner and not planner.has_blob_files else 0
        return Opened(path, old or claim.directory, warnings, size)

    def warm(self, policy: Policy, verifying: bool) -> TableStatus:
        """With no job and no view. It fetches what a view would need."""
        with _writing_to(cache := self._ready()[0]):
            claim = cache.claim()
        with contextlib.closing(claim):
            fill = self._start(claim, _as_viewed(policy), None, Manner(self._limits, verifying))
            return fill.wait(outlasts_stalls=False)

    def publish_progress(self) -> None:
        if self.fill and self._notice:
            self._notice.post(self.fill.status())

    def wait(self, policy: Policy, outlasts_stalls: bool) -> TableStatus:
        assert self.fill is not None
        return self.fill.wait(outlasts_stalls)

    def show(self, policy: Policy) -> None:
        """Brings the view up to date, for a job that starts before the fill has ended."""
        if self.fill:
            with contextlib.suppress(OSError):
                self.fill.advance()

    def unselected(self, policy: Policy) -> list[str]:
        def reads(directory: str) -> dict[str, list[Range]]:
            with contextlib.suppress(OSError):
                path = self.source.for_lance(directory)
                found = json.loads(os.getxattr(path, attributes.UNKEPT_READS))
                return {name: [(a, b) for a, b, _ in own] for name, own in found.items()}
            return {}

        if self._snapshot is None:
            return []
        planner = Planner(self.source, policy.path, _as_viewed(policy).selection)
        return planner.unselected(self._snapshot, reads)

    def fault(self, policy: Policy) -> str:
        return self.source.last_fault()


@contextlib.contextmanager
def _writing_to(cache: Cache) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(f"cannot write to {cache.directory}: {error.strerror}") from None


def _as_viewed(policy: Policy) -> Policy:
    """A base in a bucket is fetched from there, wherever else this node has it mounted."""
    bases = tuple(pair for pair in policy.selection.map_bases if not is_url(pair[0]))
    return replace(policy, selection=replace(policy.selection, for_view=True, map_bases=bases))
