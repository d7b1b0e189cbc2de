"""Its entry point, and the questions that it answers: `settle` first, and `open` or `warm` next."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from ...cache import Cache
from ...core.requests import Answer, Count, Key, Settled
from ...core.status import stall
from ...errors import CacheError, DeniedError, PrefetchError
from ...formats import Planner, load_planner, opened_by_lance, view_planner
from ...io.cached import CachedBucket
from ...model import Limits, Policy, Snapshot, TableStatus
from ...ranges import Range
from ...settings.urls import as_written, is_url
from ...system import attributes
from ...system.launch import ignore_notices
from ..messages import Opened, Query, Report, Update, answered
from ..serving import serve
from ..settling import settle_on
from .fill import Fill, Manner
from .view import OwnView

_REPORT_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0
_DISK_IS_LOW = "the disk of {} is nearly full, so what is not cached yet is read uncached"


class _Worker:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send, self._reporting, self._news = send, threading.Lock(), threading.Event()
        self._cache: Cache | PrefetchError | None = None
        self._source: CachedBucket | None = None
        self._snapshot: Snapshot | None = None
        self._fill: Fill | None = None
        self._reported_bytes = 0
        self._limits = Limits()
        self._preparing: dict[int, tuple[str, float]] = {}  # the open questions, and since when

    def receive(self, message: object) -> None:
        def answer(query: Query) -> None:
            reports = answered(query, lambda *own: getattr(self, query.name)(query.subject, *own))
            self._preparing.pop(query.id, None)
            self._report()
            for report in reports:
                self._send(report)

        if isinstance(message, Query):
            # The fill tells of its own stalls, and a request to a bucket has its own limits.
            if message.name in ("examine", "settle", "open") and not is_url(message.subject.path):
                self._preparing[message.id] = message.subject.path, time.monotonic()
            threading.Thread(target=answer, args=(message,), daemon=True).start()

    def run(self) -> NoReturn:
        load_planner()
        while True:
            is_over = self._fill is not None and self._fill.is_over
            self._news.wait(_HEARTBEAT_SECONDS if is_over else _REPORT_SECONDS)
            self._news.clear()
            self._report()
            self._give_up_on_silence()
            if isinstance(self._cache, Cache):
                with contextlib.suppress(OSError):
                    self._cache.give_back()

    def _give_up_on_silence(self) -> None:
        """A call into a hung directory has no time limit of its own."""
        limit = self._limits.stall_after
        for id_, (path, since) in self._preparing.copy().items():
            is_silent = self._source is None or self._source.silent_seconds() > limit
            if is_silent and time.monotonic() > since + limit:
                self._preparing.pop(id_, None)
                self._send(Answer(id_, error=stall(path, limit)))

    def _report(self) -> None:
        with self._reporting:
            key, total = Key("", ""), self._source.fetched_bytes if self._source else 0
            more, self._reported_bytes = total - self._reported_bytes, total
            statuses = {key: self._fill.status()} if self._fill else {}
            self._send(Update(statuses, (Count(key, "read", more),)))

    def _open_cache(self, directory: str, size: int | None) -> Cache | None:
        """One that cannot be used fails a later question, so that a job can run without it."""
        try:
            self._cache = self._cache or Cache(directory, size)
        except PrefetchError as error:
            self._cache = error if isinstance(error, DeniedError) else CacheError(str(error))
        return self._cache if isinstance(self._cache, Cache) else None

    def _ready(self) -> tuple[Cache, CachedBucket, Snapshot]:
        assert self._cache and self._source and self._snapshot
        if isinstance(self._cache, PrefetchError):
            raise self._cache
        return self._cache, self._source, self._snapshot

    def examine(self, policy: Policy, directory: str, size: int | None) -> dict[str, Any]:
        """For `doctor`: the cache, and whether the store lets us in."""
        cache = self._open_cache(directory, size)
        problems = [f"a job would run uncached: {self._cache}"] if cache is None else []
        problems += [_DISK_IS_LOW.format(directory)] if cache and cache.is_disk_low else []
        try:
            if CachedBucket(policy.path, None).names(policy.path) is None:
                problems.append(f"nothing lies under {policy.path}")
        except PrefetchError as error:
            problems.append(str(error))
        return {
            "caches": cache is not None,
            "cache_bytes": cache and cache.size,
            "cached_bytes": cache and cache.used,
            "findings": [{"level": "problem", "message": own, "fix": None} for own in problems],
        }

    def settle(
        self, policy: Policy, directory: str, size: int | None, limits: Limits, is_patient: bool
    ) -> Settled:
        self._limits = limits
        source = CachedBucket(policy.path, self._open_cache(directory, size), is_patient)
        with self._reporting:
            self._source, self._reported_bytes = source, 0
        settled, self._snapshot = settle_on(source, _as_viewed(policy))
        return settled

    def ask_lance(self, policy: Policy) -> Settled:
        version, branch = opened_by_lance(policy.path, policy.selection.reference)
        return Settled(version, branch, ())

    def open(self, policy: Policy, point: str | None, waits: bool, old: str | None) -> Opened:
        """Starts the fill. With `old`, it goes on with the view that a dead worker left there."""
        cache, source, snapshot = self._ready()
        url, selection = policy.path, _as_viewed(policy).selection
        source.mount_point = point
        planner = view_planner(source, url, selection, snapshot, source.for_lance)
        if planner and not point and planner.needs_indices_without_mount():
            selection = replace(selection, indices=True)
            planner = view_planner(source, url, selection, snapshot, source.for_lance)
        why = planner.obstacle_without_mount() if planner and not point else None
        if not point and (why or planner is None):
            why = f"without FUSE, {why or 'a table of this kind cannot be read from a cache'}"
            return Opened(
                as_written(snapshot.root), None, (f"{why}, so the job reads {url} from the store",)
            )
        warnings = tuple(planner.warnings_without_mount) if planner and not point else ()
        selection = planner.fetched_without_mount if planner and not point else selection
        warnings += (_DISK_IS_LOW.format(cache.directory),) if cache.is_disk_low else ()
        subject = replace(policy, selection=replace(selection, for_view=bool(planner)))
        with _writing_to(cache):
            claim = cache.claim()
            view = OwnView(planner, source, old or claim.directory, url) if planner else None
            self._fill = Fill(source, cache, claim, subject, snapshot, view, self._news.set)
            self._fill.start(Manner(is_beside_a_job=bool(point) and not waits, grows=True))
            if view and old is None:
                view.open(cache.room(), cache.block_size)
        source.outlast_outages()
        path = view.path if view else source.for_lance(snapshot.root)
        return Opened(path, old or claim.directory, warnings)

    def warm(self, policy: Policy, verifying: bool) -> TableStatus:
        """With no job and no view. It fetches what a view would need."""
        cache, source, snapshot = self._ready()
        source.limit(self._limits)
        with _writing_to(cache):
            claim = cache.claim()
        with contextlib.closing(claim):
            subject = _as_viewed(policy)
            self._fill = Fill(source, cache, claim, subject, snapshot, None, self._news.set)
            self._fill.start(Manner(self._limits, verifying))
            return self._fill.wait(outlasts_stalls=False)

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
                found = json.loads(
                    os.getxattr(source.for_lance(directory), attributes.UNKEPT_READS)
                )
                return {name: [(a, b) for a, b, _ in own] for name, own in found.items()}
            return {}

        return Planner(source, policy.path, _as_viewed(policy).selection).unselected(
            snapshot, reads
        )

    def fault(self, policy: Policy) -> str:
        return self._source.last_fault() if self._source else ""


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


def main() -> NoReturn:
    ignore_notices()
    serve(_Worker)
