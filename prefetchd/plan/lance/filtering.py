"""Runs one filter's calls in a helper that it has to itself, so that it alone pays for its end."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ...errors import PrefetchError, ReadError, UsageError
from ...settings.units import format_size
from ...system.source import Source
from ..helper import CRASHES, Helper, HelperLost, Pending
from . import scanning

T = TypeVar("T")
Start = Callable[[Helper], Pending[T]]

_AT_ONCE = 8
_TURN_SECONDS = 0.2
_BUSY_SECONDS = 0.02  # of CPU in a turn: less, and the helper is waiting for the mount

_lock = threading.Lock()
_idle: list[Helper] = []  # one at most, since importing pylance takes a second


class Subject(NamedTuple):
    """The arguments of `scanning.open_table`."""

    table: str
    where: str
    uri: str
    version: int
    manifest: bytes | None


class _Ended(Exception):
    def __init__(self, code: int | None) -> None:
        self.code = code


def run_filter(
    source: Source, path: str, subject: Subject, starts: Callable[[bool], Sequence[Start[T]]]
) -> list[T]:
    """The results of these calls, within the limit of the mount that holds `path`.

    If the helper dies they get a new one, one at a time, and `starts` is told to be frugal.
    """
    try:
        return _attempt(source, path, subject, starts(False), _AT_ONCE, _take_idle())
    except _Ended as ended:
        if ended.code == -signal.SIGPROF:
            raise _verdict(subject, ended.code) from None
    try:
        return _attempt(source, path, subject, starts(True), 1, Helper(scanning.VARIABLES))
    except _Ended as ended:
        raise _verdict(subject, ended.code) from None


def _verdict(subject: Subject, code: int | None) -> PrefetchError:
    table = subject.table
    name, fix = f'the filter "{subject.where[:200]}" on {table}', "simplify it, or leave it out"
    if code == -signal.SIGPROF:
        return UsageError(f"{name} takes more CPU time than a filter may; {fix}", table)
    if code in CRASHES:
        limit = format_size(scanning.MEMORY_BYTES)
        problem = f"needs more than the {limit} of memory that a filter may have, or crashes Lance"
        return UsageError(f"{name} {problem}; {fix}", table)
    problem = f"the process that runs {name} ended twice; if it was out of memory, {fix}"
    return (UsageError if code == -signal.SIGKILL else ReadError)(problem, table)


def _take_idle() -> Helper:
    with _lock:
        return _idle.pop() if _idle else Helper(scanning.VARIABLES)


def _attempt(
    source: Source,
    path: str,
    subject: Subject,
    starts: Sequence[Start[T]],
    width: int,
    helper: Helper,
) -> list[T]:
    with _using(helper):
        _in_turns(source, path, helper, [lambda own: own.start(scanning.open_table, *subject)], 1)
        # The first goes alone, so that a bad filter fails once and an index is loaded once.
        results = _in_turns(source, path, helper, starts[:1], 1)
        results += _in_turns(source, path, helper, starts[1:], width)
        helper.start(scanning.close_table).result()
    return results


@contextlib.contextmanager
def _using(helper: Helper) -> Iterator[None]:
    try:
        yield
    except HelperLost:
        raise _Ended(helper.end(patience=10)) from None
    except BaseException:
        helper.end(patience=0)  # it may still be at work
        raise
    with _lock:
        spare, _idle[:] = list(_idle), [helper]
    for own in spare:
        own.end(patience=0)


def _in_turns(
    source: Source, path: str, helper: Helper, starts: Sequence[Start[T]], width: int
) -> list[T]:
    """A call keeps a read slot while it waits for the mount, but not while it computes.

    So other tables get their turns, the work can be cancelled, and only a hung mount is a stall.
    """
    left = deque(enumerate(starts))
    running: dict[int, tuple[int, Pending[T]]] = {}  # by lane
    results: list[Any] = [None] * len(starts)
    losses: list[HelperLost] = []

    def take_turn(lane: int) -> None:
        until = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < until and not losses:
            if lane not in running:
                try:
                    at, start = left.popleft()
                except IndexError:
                    return
                running[lane] = at, start(helper)
            (at, pending), used = running[lane], helper.cpu_seconds()
            while not pending.is_over(_TURN_SECONDS):
                before, used = used, helper.cpu_seconds()
                if used - before > _BUSY_SECONDS:
                    return
            del running[lane]
            try:
                results[at] = pending.result()
            except HelperLost as error:  # raised here, it would cancel the whole plan
                losses.append(error)

    try:
        while left or running:
            source.each(take_turn, range(width) if left else list(running), lambda _: path)
            if losses:
                raise losses[0]
    finally:
        for _, pending in running.values():
            pending.drop()
    return results
