"""Its entry point. Each question goes to the table that its subject names."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ...cache import Cache
from ...core.requests import Answer, Count, Key, Settled
from ...core.status import stall
from ...errors import CacheError, DeniedError, PrefetchError
from ...formats import load_planner, opened_by_lance
from ...io.cached import CachedBucket
from ...io.throttle import Throttle
from ...model import Limits, Policy, TableStatus
from ...settings.urls import is_url
from ...system.launch import ignore_notices
from ..messages import Query, Report, Update, answered
from ..serving import serve
from .table import DISK_IS_LOW, OwnTable

_REPORT_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0
_FOR_THE_WORKER = ("examine", "settle", "ask_lance")


class _Worker:
    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send, self._reporting, self._news = send, threading.Lock(), threading.Event()
        self._cache: Cache | PrefetchError | None = None
        self._tables: dict[str, OwnTable] = {}  # by name, in the order of their claims
        self._reported_bytes: dict[OwnTable, int] = {}
        self._limits, self._throttle = Limits(), Throttle(Limits())
        self._preparing: dict[int, tuple[Policy, float]] = {}  # the open questions, and since when

    def receive(self, message: object) -> None:
        def answer(query: Query) -> None:
            def work(*details: object) -> object:
                owner = self if query.name in _FOR_THE_WORKER else self._tables.get(name)
                if owner is None:
                    raise PrefetchError("the worker is new, and does not know the table yet")
                return getattr(owner, query.name)(query.subject, *details)

            name = query.subject.name
            reports = answered(query, work)
            self._preparing.pop(query.id, None)
            self._report()
            for report in reports:
                self._send(report)

        if isinstance(message, Query):
            # The fill tells of its own stalls, and a request to a bucket has its own limits.
            if message.name in ("examine", "settle", "open") and not is_url(message.subject.path):
                self._preparing[message.id] = message.subject, time.monotonic()
            threading.Thread(target=answer, args=(message,), daemon=True).start()

    def run(self) -> NoReturn:
        load_planner(of_views=True)
        while True:
            tables = list(self._tables.values())
            is_over = bool(tables) and all(own.fill and own.fill.is_over for own in tables)
            self._news.wait(_HEARTBEAT_SECONDS if is_over else _REPORT_SECONDS)
            self._news.clear()
            self._report()
            self._give_up_on_silence()
            with contextlib.suppress(OSError):
                for table in tables:
                    table.publish_progress()
                if isinstance(self._cache, Cache):
                    self._cache.give_back()

    def _give_up_on_silence(self) -> None:
        """A call into a hung directory has no time limit of its own."""
        limit = self._limits.stall_after
        for id_, (subject, since) in self._preparing.copy().items():
            table = self._tables.get(subject.name)
            is_silent = table is None or table.source.silent_seconds() > limit
            if is_silent and time.monotonic() > since + limit:
                self._preparing.pop(id_, None)
                self._send(Answer(id_, error=stall(subject.path, limit)))

    def _report(self) -> None:
        with self._reporting:
            statuses, counts = dict[Key, TableStatus](), []
            for name, table in list(self._tables.items()):
                key, total = Key(name, ""), table.source.fetched_bytes
                counts.append(Count(key, "read", total - self._reported_bytes.get(table, 0)))
                self._reported_bytes[table] = total
                statuses |= {key: table.fill.status()} if table.fill else {}
            self._send(Update(statuses, tuple(counts)))

    def _open_cache(self, directory: str, size: int | None) -> Cache | PrefetchError:
        """One that cannot be used fails a later question, so that a job can run without it."""
        try:
            self._cache = self._cache or Cache(directory, size)
        except PrefetchError as error:
            self._cache = error if isinstance(error, DeniedError) else CacheError(str(error))
        return self._cache

    def examine(self, policy: Policy, directory: str, size: int | None) -> dict[str, Any]:
        """For `doctor`: the cache, and whether the store lets us in."""
        opened = self._open_cache(directory, size)
        cache = opened if isinstance(opened, Cache) else None
        problems = [f"a job would run uncached: {opened}"] if cache is None else []
        problems += [DISK_IS_LOW.format(directory)] if cache and cache.is_disk_low else []
        try:
            if CachedBucket(policy.path, None, self._throttle).names(policy.path) is None:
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
        if limits != self._limits:
            self._limits, self._throttle = limits, Throttle(limits)
        cache = self._open_cache(directory, size)
        usable = cache if isinstance(cache, Cache) else None
        source = CachedBucket(policy.path, usable, self._throttle, is_patient)
        earlier = [own for name, own in self._tables.items() if name != policy.name]
        table = OwnTable(source, cache, limits, earlier, self._news.set)
        self._tables[policy.name] = table
        return table.settle(policy)

    def ask_lance(self, policy: Policy) -> Settled:
        version, branch = opened_by_lance(policy.path, policy.selection.reference)
        return Settled(version, branch, ())


def main() -> NoReturn:
    ignore_notices()
    serve(_Worker)
