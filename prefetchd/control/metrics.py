"""Prometheus metrics. A scrape runs in a thread of the library's, and asks the event loop."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

import trio
from prometheus_client import CollectorRegistry, Counter, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..core.requests import Count
from ..errors import ConfigError
from ..model import State, TableStatus

_LABELS = ["table", "path"]
_BUCKETS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900, 3600, 14400)
_IDLE_SECONDS = 10


def _behind(status: TableStatus) -> int | None:
    if status.target_version is None:
        return None
    if status.warm_version is None:
        return max(status.target_version, 1)
    return abs(status.target_version - status.warm_version)


_GAUGES: dict[str, tuple[str, Callable[[TableStatus], float | None]]] = {
    "versions_behind": ("Versions between the wanted one and the warm one", _behind),
    "target_version": ("The wanted version", lambda status: status.target_version),
    "warm_version": ("The last version that was warm", lambda status: status.warm_version),
    "planned_bytes": ("Bytes in the plan", lambda status: status.planned_bytes),
    "admitted_bytes": ("Those that the budget has room for", lambda status: status.admitted_bytes),
    "staged_bytes": ("Bytes warmed in files not yet committed", lambda status: status.staged_bytes),
    "done_bytes": ("Bytes of the plan that are read", lambda status: status.done_bytes),
    "cache_bytes": ("What the plan takes of the budget", lambda status: status.cache_bytes),
    "shortfall_bytes": ("What the budget lacks", lambda status: status.shortfall_bytes),
    "verified": ("1 with evidence that the cache holds the plan", lambda status: status.verified),
}
_OF_A_MOUNT = {
    "hits": "Reads that a built-in mount served from its cache",
    "misses": "Reads and fetches that found a block absent",
    "evictions": "Blocks that it evicted",
    "origin_bytes": "Bytes that it fetched",
}
MountCounters = Mapping[str, Mapping[str, int]]  # by mount point


def _labels(*texts: str) -> list[str]:
    """A file name need not be UTF-8, and a label must."""
    return [text.encode(errors="backslashreplace").decode() for text in texts]


class Metrics:
    def __init__(self, address: tuple[str, int]) -> None:
        self._statuses: Callable[[], list[TableStatus]] = list
        self._mounts: Callable[[], MountCounters] = dict
        self._counted: dict[tuple[str, str], set[str]] = {}  # each table's kinds of error
        registry = CollectorRegistry()
        registry.register(self)  # first, so that it drops series before the others list them
        self._counters = {
            what: Counter(f"prefetchd_{what}_bytes", meaning, _LABELS, registry=registry)
            for what, meaning in {
                "read": "Bytes asked of the mount",
                "refetched": "Bytes that were warm, then found missing",
            }.items()
        }
        self._errors = Counter(
            "prefetchd_errors", "Failures", [*_LABELS, "kind"], registry=registry
        )
        self._latency = Histogram(
            "prefetchd_commit_to_warm_seconds",
            "From a commit's time until it was warm",
            _LABELS,
            buckets=_BUCKETS,
            registry=registry,
        )
        try:
            server, _ = start_http_server(address[1], address[0], registry)
        except OSError as error:
            problem = f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}"
            raise ConfigError(f"{problem}; change metrics under [daemon]") from None
        # Or each idle connection would keep a thread for good, and its end would be logged.
        vars(server).update(handle_error=lambda *_: None)
        server.RequestHandlerClass.timeout = _IDLE_SECONDS  # type: ignore[attr-defined]
        server.socket.listen(128)

    def follow(
        self, statuses: Callable[[], list[TableStatus]], mounts: Callable[[], MountCounters]
    ) -> None:
        """Call from the event loop."""
        token = trio.lowlevel.current_trio_token()

        def current() -> list[TableStatus]:
            self._drop_all_but(found := statuses())
            return found

        self._statuses = lambda: trio.from_thread.run_sync(current, trio_token=token)
        self._mounts = lambda: trio.from_thread.run_sync(mounts, trio_token=token)

    def _drop_all_but(self, statuses: list[TableStatus]) -> None:
        for table in self._counted.keys() - {(status.name, status.path) for status in statuses}:
            labels = _labels(*table)
            for kind in self._counted.pop(table) - {""}:
                self._errors.remove(*labels, kind)
            for metric in (*self._counters.values(), self._latency):
                with contextlib.suppress(KeyError):
                    metric.remove(*labels)

    def count(self, count: Count) -> None:
        labels = _labels(count.key.name, count.key.path)
        self._counted.setdefault(count.key[:2], set()).add(count.kind)
        for counter in self._counters.values():
            counter.labels(*labels)  # from 0, so that an alert sees the first increase
        if count.what == "error":
            self._errors.labels(*labels, count.kind).inc(count.amount)
        elif count.what != "commit_to_warm":
            self._counters[count.what].labels(*labels).inc(count.amount)
        elif count.key.pin is None:
            self._latency.labels(*labels).observe(count.amount)

    def collect(self) -> Iterator[Metric]:
        mounts = self._mounts()
        for name, meaning in _OF_A_MOUNT.items():
            counter = CounterMetricFamily(f"prefetchd_mount_{name}", meaning, labels=["mount"])
            for point, counts in mounts.items():
                counter.add_metric(_labels(point), counts[name])
            yield counter
        tables = [(_labels(status.name, status.path), status) for status in self._statuses()]
        states = GaugeMetricFamily("prefetchd_state", "1 for its state", labels=[*_LABELS, "state"])
        for labels, status in tables:
            for state in get_args(State):
                states.add_metric([*labels, state], state == status.state)
        yield states
        for name, (meaning, value_of) in _GAUGES.items():
            family = GaugeMetricFamily(f"prefetchd_{name}", meaning, labels=_LABELS)
            for labels, status in tables:
                if (value := value_of(status)) is not None:
                    family.add_metric(labels, value)
            yield family
