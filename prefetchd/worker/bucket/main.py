"""Its entry point, and the questions that it answers: `settle`, then `open`, then any other."""

import contextlib
import json
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from ...cache import Cache
from ...core.requests import Count, Key, Settled
from ...errors import CacheError, PrefetchError
from ...formats import Planner, load_planner, view_planner
from ...io.cached import CachedBucket
from ...model import Policy, Snapshot, TableStatus
from ...ranges import Range
from ...settings.urls import is_url
from ...system import attributes
from ..messages import Opened, Query, Report, Update, answered
from ..serving import serve
from ..settling import settle_on
from .fill import Fill
from .view import OwnView

_REPORT_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0


class _Worker:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send, self._reporting, self._news = send, threading.Lock(), threading.Event()
        self._cache: Cache | CacheError | None = None
        self._source: CachedBucket | None = None
        self._snapshot: Snapshot | None = None
        self._view: OwnView | None = None
        self._fill: Fill | None = None
        self._reported_bytes = 0

    def receive(self, message: object) -> None:
        def answer(query: Query) -> None:
            reports = answered(query, lambda *own: getattr(self, query.name)(query.subject, *own))
            self._report()
            for report in reports:
                self._send(report)

        if isinstance(message, Query):
            threading.Thread(target=answer, args=(message,), daemon=True).start()

    def run(self) -> NoReturn:
        load_planner()
        while True:
            is_over = self._fill is not None and self._fill.is_over
            self._news.wait(_HEARTBEAT_SECONDS if is_over else _REPORT_SECONDS)
            self._news.clear()
            self._report()

    def _report(self) -> None:
        with self._reporting:
            key, total = Key("", ""), self._source.fetched_bytes if self._source else 0
            more, self._reported_bytes = total - self._reported_bytes, total
            statuses = {key: self._fill.status()} if self._fill else {}
            self._send(Update(statuses, (Count(key, "read", more),)))

    def settle(self, policy: Policy, directory: str, size: int | None) -> Settled:
        """A cache that cannot be used fails `open`, so that the job can still run without it."""
        try:
            self._cache = self._cache or Cache(directory, size)
        except PrefetchError as error:
            self._cache = CacheError(error.message, directory)
        source = CachedBucket(policy.path, self._cache if isinstance(self._cache, Cache) else None)
        with self._reporting:
            self._source, self._reported_bytes = source, 0
        settled, self._snapshot = settle_on(source, _as_viewed(policy))
        return settled

    def open(self, policy: Policy, point: str | None, waits: bool, old: str | None) -> Opened:
        """Starts the fill. With `old`, it goes on with the view that a dead worker left there."""
        cache, source, snapshot = self._cache, self._source, self._snapshot
        assert cache and source and snapshot
        if isinstance(cache, CacheError):
            raise cache
        url, selection = policy.path, _as_viewed(policy).selection
        source.mount_point = point
        planner = view_planner(source, url, selection, snapshot, source.for_lance)
        if planner and not point and planner.needs_indices_without_mount():
            selection = replace(selection, indices=True)
            planner = view_planner(source, url, selection, snapshot, source.for_lance)
        why = planner.obstacle_without_mount() if planner and not point else None
        if not point and (why or planner is None):
            why = f"without FUSE, {why or 'a table of this kind cannot be read from a cache'}"
            return Opened(snapshot.root, None, (f"{why}, so the job reads {url} from the store",))
        warnings = tuple(planner.warnings_without_mount) if planner and not point else ()
        selection = planner.fetched_without_mount if planner and not point else selection
        try:
            claim = cache.claim()
            if planner:
                self._view = OwnView(planner, source, old or claim.directory, url)
            subject = replace(policy, selection=replace(selection, for_view=bool(planner)))
            fill = Fill(source, cache, claim, subject, snapshot, self._view, self._news.set)
            self._fill = fill
            fill.start(is_alone=waits or not point, is_new=old is None)
        except OSError as error:
            raise CacheError(f"cannot write to {cache.directory}: {error.strerror}") from None
        source.outlast_outages()
        path = self._view.path if self._view else source.for_lance(snapshot.root)
        return Opened(path, old or claim.directory, warnings)

    def wait(self, policy: Policy, outlasts_stalls: bool) -> TableStatus:
        assert self._fill is not None
        return self._fill.wait(outlasts_stalls)

    def show(self, policy: Policy) -> None:
        """Brings the view up to date, for a job that starts before the fill has ended."""
        if self._fill:
            with contextlib.suppress(OSError):
                self._fill.advance()

    def unselected(self, policy: Policy) -> list[str]:
        source, snapshot = self._source, self._snapshot
        assert source and snapshot

        def reads(directory: str) -> dict[str, list[Range]]:
            with contextlib.suppress(OSError):
                found = json.loads(os.getxattr(source.for_lance(directory), attributes.STRAYS))
                return {name: [(a, b) for a, b, _ in own] for name, own in found.items()}
            return {}

        return Planner(source, policy.path, _as_viewed(policy).selection).unselected(
            snapshot, reads
        )

    def fault(self, policy: Policy) -> str:
        return self._source.last_fault() if self._source else ""


def _as_viewed(policy: Policy) -> Policy:
    """A base in a bucket is fetched from there, wherever else this node has it mounted."""
    bases = tuple(pair for pair in policy.selection.map_bases if not is_url(pair[0]))
    return replace(policy, selection=replace(policy.selection, for_view=True, map_bases=bases))


def main() -> NoReturn:
    serve(_Worker)
