"""JuiceFS's cache on this node: its size, its directories, and the signs that it evicts."""

import os
import time
from collections.abc import Sequence
from typing import Any

from ..removals import Removals
from .juicefs_files import Block, read_counters

_FLUSH_SECONDS = 0.04
_CROWDED = 0.8


class DiskCache:
    def __init__(self, root: str, chunk: dict[str, Any]) -> None:
        """`chunk` is that part of `.config`, or empty."""
        self._root = root
        self.size: int | None = chunk.get("CacheSize")
        self._free_ratio = chunk.get("FreeSpace", 0.1)
        directories = chunk.get("CacheDir", "memory").split(":")
        seen = all(
            d.startswith("/") and os.access(f"{d}/.lock", os.R_OK, effective_ids=True)
            for d in directories
        )
        self.directories = directories if seen else []
        self._removals = Removals()
        self._evicts_before: int | None = None  # as of the first block that has no watched file
        self.fetched_at = self._settled_at = 0.0

    def capacity(self) -> int | None:
        """JuiceFS evicts to keep a share of its disk free, whatever --cache-size says."""
        disks = {os.stat(d).st_dev: os.statvfs(d) for d in self.directories}.values()
        spare = sum((d.f_bavail - d.f_blocks * self._free_ratio) * d.f_frsize for d in disks)
        if not disks or self.size is None or spare >= self.size:
            return self.size
        counters = read_counters(self._root)
        return min(max(int(spare) + (counters.bytes if counters else 0), 0), self.size)

    def lacks(self, blocks: Sequence[Block]) -> list[Block]:
        """A block that has a file may still be unknown to this mount, if another wrote it."""
        places = [f"{directory}/raw" for directory in self.directories]
        return [b for b in blocks if not any(os.path.exists(f"{p}/{b.key}") for p in places)]

    def await_landing(self, blocks: Sequence[Block]) -> list[Block]:
        """A block just read may still be queued for the disk, so wait while they keep landing."""
        landed_at = self.fetched_at
        while True:
            for parent in {block.key.rpartition("/")[0] for block in blocks}:
                for directory in self.directories:
                    self._removals.watch(f"{directory}/raw/{parent}")
            absent, now = self.lacks(blocks), time.monotonic()
            if not absent or now > landed_at + _FLUSH_SECONDS:
                return absent
            landed_at, blocks = now if len(absent) < len(blocks) else landed_at, absent
            time.sleep(0.003)

    def count_evictions(self) -> None:
        """Its own count costs it milliseconds, so that is read only where no directory tells."""
        if self._evicts_before is None:
            counters = read_counters(self._root)
            self._evicts_before = counters.evicts if counters else 0
            if counters is None:
                self._removals.give_up()

    def sign(self, capacity: int | None) -> object:
        fetched_at, before = self.fetched_at, self._evicts_before
        is_recent = fetched_at > max(self._settled_at, time.monotonic() - 1)
        counters = read_counters(self._root) if is_recent or before is not None else None
        if is_recent and counters and counters.bytes > _CROWDED * (capacity or 0):
            # It evicts just after it has stored a block, which may be after our check.
            for _ in range(5):
                time.sleep(_FLUSH_SECONDS)
                last, counters = counters, read_counters(self._root) or counters
                if (last.writes, last.evicts) == (counters.writes, counters.evicts):
                    break
        self._settled_at = fetched_at
        return (
            counters.evicts - before if counters and before is not None else 0,
            self._removals.sign(),
        )
