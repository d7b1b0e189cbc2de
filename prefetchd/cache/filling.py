"""Writes absent blocks into an object's file, each once however many processes want it."""

import contextlib
import ctypes
import errno
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zlib_ng.zlib_ng import crc32

from . import locks
from .eviction import Need
from .files import FETCHING, GATE, WRITING, Files, opened
from .floor import Reservation
from .layout import SEGMENT, Shape, data_path, runs
from .record import ABSENT, TORN, write_all
from .shedding import shed
from .space import NoRoom, Space

Fetch = Callable[[int, int], Iterable[Any]]  # gives those bytes as buffers of any lengths
_WRITEBACK_BYTES = 4 << 20
_SYNC_FILE_RANGE_WRITE = 2
_MOST_WAITS = 64
_PATIENCE_FACTOR = 4  # a fetcher also waits for a store and a disk, which many jobs keep busy
_PROGRESS_SECONDS = 0.1
_start_writeback = ctypes.CDLL(None).sync_file_range
_start_writeback.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint


class _FetchFailed(Exception):
    """Carries an error of the origin past the handling of the disk's."""


def _fetched(fetch: Fetch, start: int, stop: int) -> Iterator[memoryview]:
    try:
        for buffer in fetch(start, stop):
            view = memoryview(buffer).cast("B")
            if (start := start + len(view)) > stop:
                break
            yield view
        if start != stop:
            raise OSError(errno.EIO, "the origin sent another number of bytes than was asked for")
    except OSError as error:
        raise _FetchFailed from error


class Filling:
    """One call's work."""

    def __init__(
        self,
        space: Space,
        shape: Shape,
        names: tuple[str, str],
        need: Need | None,
        for_good: bool,
        used_ns: Callable[[int], int],
    ) -> None:
        """With no `need`, nothing is evicted and the size is not looked at."""
        self._space, self._shape, self._names, self._need = space, shape, names, need
        self._for_good, self._used_ns = for_good, used_ns
        self._path = data_path(space.directory, shape.key)
        self._begun: set[int] = set()
        self._reservation = Reservation(space.ledger)
        self._may_be_empty = True
        self._waits = 0  # for other fetchers

    def fill(self, numbers: list[int], fetch: Fetch) -> int:
        """Returns how many bytes were fetched."""
        fetched = 0
        try:
            while numbers:
                numbers, size = self._step(numbers, fetch)
                fetched += size
            return fetched
        except BaseException as error:
            if self._begun or self._may_be_empty:
                ledger = self._space.ledger
                shed(self._path, self._shape, ledger, self._begun, lambda _, mark, __: mark == TORN)
            if isinstance(error, _FetchFailed) and error.__cause__:
                raise error.__cause__ from None
            if isinstance(error, OSError) and not isinstance(error, NoRoom):
                raise self._space.refusal(error) from None
            raise
        finally:
            self._reservation.set(0)

    def _step(self, numbers: list[int], fetch: Fetch) -> tuple[list[int], int]:
        """Writes one run, or waits for one. Returns what is left, and the bytes fetched."""
        self._space.restore()
        with contextlib.ExitStack() as stack:
            try:
                files = stack.enter_context(opened(self._path, self._shape, creating=True))
            except FileNotFoundError:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(os.path.dirname(self._path), 0o700)
                files = stack.enter_context(opened(self._path, self._shape, creating=True))
            right, damaged = files.check(numbers, self._for_good)
            self._space.damaged += damaged
            if not (numbers := [number for number in numbers if number not in right]):
                return [], 0
            run = self._take_run(files, numbers)
            if not run and self._waits >= _MOST_WAITS:
                run = next(runs(numbers))
            if run:
                locks.take(files.fd, locks.SHARED, WRITING + run.start, len(run))
            locks.take(files.fd, locks.FREE, GATE)
            if not run:
                self._wait(files, next(runs(numbers)))
                return numbers, 0
            if not (run := self._reserve(files, run)):
                return numbers, 0
            self._write(files, run, fetch)
        start, stop = self._shape.span(run)
        return [number for number in numbers if number not in run], stop - start

    def _take_run(self, files: Files, numbers: list[int]) -> range:
        """The first neighbours among these that nobody else is fetching."""
        for run in runs(numbers):
            if locks.take(files.fd, locks.EXCLUSIVE, FETCHING + run.start, len(run)):
                return run
            own: list[int] = []
            for number in run:
                if locks.take(files.fd, locks.EXCLUSIVE, FETCHING + number):
                    own.append(number)
                elif own:
                    break
            if own:
                return range(own[0], own[-1] + 1)
        return range(0)

    def _wait(self, files: Files, run: range) -> None:
        def is_over() -> bool:
            return not locks.is_held(files.fd, FETCHING + run.start, len(run))

        def progress() -> object:
            """A fetcher's lock starts at the block that it is at, whose last use it keeps new."""
            start = locks.start_of_other(files.fd, FETCHING + run.start, len(run)) or FETCHING
            return list(files.record.slots([min(max(start - FETCHING, 0), run[-1])]))

        has_ended = locks.wait(is_over, _PATIENCE_FACTOR * locks.PATIENCE_SECONDS, progress)
        self._waits = self._waits + 1 if has_ended else _MOST_WAITS

    def _reserve(self, files: Files, run: range) -> range:
        """The start of `run` that there is room for. None of it if another was quicker."""
        marks = {number: mark for number, mark, _ in files.record.slots(run)}
        if any(mark > TORN for mark in marks.values()):
            return range(0)
        unnamed = os.fstat(files.record.fd).st_size <= self._shape.slot_at(self._shape.count)
        self._may_be_empty = unnamed
        while run:
            new = [number for number in run if marks[number] == ABSENT]
            if not new or self._space.reserve(files.record, new, self._need, self._reservation):
                break
            run = run[: len(run) // 2]
        if not run:
            raise NoRoom(errno.ENOSPC, f"the cache in {self._space.directory} has no room")
        self._begun.update(run)
        if unnamed:
            files.record.write_names(*self._names)
        return run

    def _write(self, files: Files, run: range, fetch: Fetch) -> None:
        """Each block shows as soon as it is whole, since a reader may be waiting for it."""
        shape, fd = self._shape, files.fd
        at, stop = shape.span(run)
        number, flushed, shown_at = run.start, at, time.monotonic()
        seed, block_stop = shape.seed(number), at + shape.length(number)
        sums: list[int] = []
        lacking = 0  # of the last segment in `sums`
        try:
            for view in _fetched(fetch, at, stop):
                write_all(fd, view, at)
                self._reservation.lower_to(stop - at - len(view))
                if (now := time.monotonic()) > shown_at + _PROGRESS_SECONDS:
                    files.record.use(number, time.time_ns())
                    shown_at = now
                while view:
                    if not lacking:
                        sums.append(seed + len(sums))
                        lacking = min(SEGMENT, block_stop - at)
                    part, view = view[:lacking], view[lacking:]
                    sums[-1] = crc32(part, sums[-1])
                    at, lacking = at + len(part), lacking - len(part)
                    if at == block_stop:
                        self._finish(files, number, sums)
                        number, sums = number + 1, []
                        seed, block_stop = shape.seed(number), at + shape.length(number)
                if self._for_good and flushed + _WRITEBACK_BYTES <= at < stop:
                    _start_writeback(fd, flushed, at - flushed, _SYNC_FILE_RANGE_WRITE)
                    flushed = at
        finally:
            files.seal()
        if self._for_good:
            files.sync(run)

    def _finish(self, files: Files, number: int, sums: list[int]) -> None:
        used_ns, packed = self._used_ns(number), struct.pack(f"<{len(sums)}I", *sums)
        files.record.write_slot(number, files.head.written, used_ns, packed)
        locks.take(files.fd, locks.FREE, FETCHING + number)
        self._space.eviction.note(self._shape, number, used_ns)
