"""A local disk, whose only cache is the page cache."""

import errno
import os
import re
import threading
from collections import deque
from itertools import islice

from ...model import File, Limits
from ...ranges import Range, Ranges, merge, split
from ...system.mountinfo import MountEntry
from ...system.source import Polling
from ..files import open_for_reading
from ..pool import alive
from .base import Finding, Profile

_RECLAIMED = re.compile(rb"\n(?:pgsteal_file|drop_pagecache) (\d+)")
_MOST_WITNESSES = 1024
_WITNESSES_A_LOOK = 16


class Local(Profile):
    kind = "local"
    default_block_size = 4096
    polling = Polling(may_probe=True, directory_times=True)
    lag_seconds = 0.0
    commit_delay_seconds = 0.0
    caches = True
    pad_windows = 0
    advice_for_partial = None
    evidence = "reads that may not wait for the disk"

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self.capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._is_memory = entry.type in ("tmpfs", "ramfs")
        self._lock = threading.Lock()
        self._witnesses: deque[tuple[File, int]] = deque(maxlen=_MOST_WITNESSES)  # pages once found
        self._drops = 0

    def read(self, file: File, span: Range) -> bytes:
        fd = os.open(file.real_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW)
        try:
            data = os.pread(fd, span[1] - span[0], span[0])
        finally:
            os.close(fd)
        return data if len(data) == span[1] - span[0] else super().read(file, span)

    def seems_missing(self, file: File, ranges: Ranges) -> Ranges | None:
        return () if self._is_memory else None

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        if self._is_memory or not ranges:
            return ()
        if (absent := self._not_in_memory(file, ranges)) == ():
            with self._lock:
                self._witnesses.append((file, ranges[0][0]))
        return absent

    def evictions(self) -> object:
        """The kernel counts the pages that it reclaims. Only a look finds those a user dropped."""
        with self._lock:
            self._witnesses.rotate(_WITNESSES_A_LOOK)
            witnesses = list(islice(self._witnesses, _WITNESSES_A_LOOK))
        if not all(self._has_page(*witness) for witness in witnesses):
            with self._lock:
                self._witnesses.clear()  # the checks that this brings on will name new ones
                self._drops += 1
        with open("/proc/vmstat", "rb") as counters:
            return self._drops, _RECLAIMED.findall(counters.read())

    def _has_page(self, file: File, offset: int) -> bool:
        try:
            return not self._not_in_memory(file, ((offset, offset + 1),))
        except OSError:
            return True  # cleaned up, which is no eviction

    def _not_in_memory(self, file: File, ranges: Ranges) -> Ranges | None:
        absent = []
        buffer = memoryview(bytearray(min(self.step, ranges[-1][1] - ranges[0][0])))
        fd = open_for_reading(file, direct=False)
        try:
            for start, stop in split(ranges, self.step):
                alive()
                try:
                    size = os.preadv(fd, [buffer[: stop - start]], start, os.RWF_NOWAIT)
                except BlockingIOError:
                    size = 0
                absent.append((start + size, stop))
        except OSError as error:
            if error.errno == errno.EOPNOTSUPP:
                return None
            raise
        finally:
            os.close(fd)
        return merge(absent)

    def findings(self) -> list[Finding]:
        return [
            Finding("note", "this is a local filesystem: tables are warmed into the page cache")
        ]
