"""Prometheus metrics, served over HTTP from the daemon's own event loop."""

import contextlib
import socket
from collections.abc import Callable, Iterator
from typing import NoReturn, get_args

import trio
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from ..errors import ConfigError
from ..model import State, TableStatus
from ..worker.messages import Count

_LABELS = ["table", "path"]
_BUCKETS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900, 3600, 14400)
_MOST_CLIENTS = 16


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
    "done_bytes": ("Bytes of the plan that are read", lambda status: status.done_bytes),
    "cache_bytes": ("What the plan takes of the budget", lambda status: status.cache_bytes),
    "shortfall_bytes": ("What the budget lacks", lambda status: status.shortfall_bytes),
    "verified": ("1 with evidence that the cache holds the plan", lambda status: status.verified),
}


def _labels(name: str, path: str) -> list[str]:
    """A file name need not be UTF-8, and a label must."""
    return [text.encode(errors="backslashreplace").decode() for text in (name, path)]


class Metrics:
    def __init__(self, statuses: Callable[[], list[TableStatus]]) -> None:
        self._statuses = statuses
        self._registry = registry = CollectorRegistry()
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
        registry.register(self)

    def count(self, count: Count) -> None:
        labels = _labels(count.key.name, count.key.path)
        if count.what == "error":
            self._errors.labels(*labels, count.kind).inc(count.amount)
        elif count.what != "commit_to_warm":
            self._counters[count.what].labels(*labels).inc(count.amount)
        elif count.key.pin is None:
            self._latency.labels(*labels).observe(count.amount)

    def collect(self) -> Iterator[GaugeMetricFamily]:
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

    async def serve(self, listener: socket.socket) -> NoReturn:
        room = trio.Semaphore(_MOST_CLIENTS)

        async def answer(stream: trio.SocketStream) -> None:
            with (
                trio.move_on_after(5),
                contextlib.suppress(trio.BrokenResourceError, trio.WouldBlock),
            ):
                room.acquire_nowait()
                try:
                    await self._answer(stream)
                finally:
                    room.release()

        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(listener))]
        await trio.serve_listeners(answer, listeners)

    async def _answer(self, stream: trio.SocketStream) -> None:
        request = b""
        while b"\r\n\r\n" not in request and b"\n\n" not in request:
            data = await stream.receive_some(8192)
            if not data or len(request := request + data) > 32768:
                return
        found = request.startswith((b"GET /metrics ", b"GET /metrics?", b"GET / "))
        body = generate_latest(self._registry) if found else b"see /metrics\n"
        head = (
            f"HTTP/1.1 {'200 OK' if found else '404 Not Found'}\r\nConnection: close\r\n"
            f"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        await stream.send_all(head.encode() + body)


def metrics_listener(address: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        problem = f"cannot serve metrics on {address[0]}:{address[1]}: {error.strerror}"
        raise ConfigError(f"{problem}; change metrics under [daemon]") from None
