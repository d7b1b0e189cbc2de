"""JuiceFS: one small read at the start of a block makes it fetch and cache all of that block."""

import os
import time
from collections.abc import Iterable

from ...model import File, Limits
from ...ranges import Range, Ranges, intersect, merge, split
from ...system.mountinfo import MountEntry
from ...system.source import Polling
from ..files import Advance, touch
from ..removals import Removals
from .base import Finding, Profile
from .juicefs_files import CHUNK_BYTES, Block, can_ask, read_config, read_counters
from .juicefs_layout import Layouts
from .juicefs_probe import Prober, probe_offset

_FLUSH_SECONDS = 0.04


def _under(ranges: Ranges, blocks: list[Block]) -> Ranges:
    return intersect(ranges, merge((block.start, block.stop) for block in blocks))


class JuiceFS(Profile):
    kind = "juicefs"
    concurrency = 16  # JuiceFS allows 50 or more requests, and our direct reads count for none
    default_block_size = 4 << 20
    lag_seconds = 3.0
    commit_delay_seconds = 0.0
    direct = True
    pad_windows = 1  # it has slots to spare

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self._config = config = read_config(entry.point)
        self._cache_dirs: list[str] = []
        self._prober = Prober(entry.point)
        self._can_ask = can_ask(entry.point)
        self.stride = CHUNK_BYTES if self._can_ask else self.step
        self._last_fetch = 0.0
        may_probe = config is not None and not config.get("NegEntryTimeout")
        self.polling = Polling(may_probe, directory_times=True)
        if config is not None:
            chunk = config["Chunk"]
            self.block_size = chunk.get("BlockSize") or self.block_size
            self.capacity = chunk.get("CacheSize")
            self.caches = self.capacity != 0 and chunk.get("CacheFullBlock", True)
            directories = chunk.get("CacheDir", "memory").split(":")
            if all(d.startswith("/") and os.access(f"{d}/.lock", os.R_OK) for d in directories):
                self._cache_dirs = [f"{directory}/raw" for directory in directories]
        self._layouts = Layouts(entry.point, self.block_size)
        if self._can_ask and self._cache_dirs:
            self.evidence = "the files in its cache directory"
        elif self._can_ask and read_counters(entry.point):
            self.evidence = "a probe of each block, against its count of misses"
        self._removals = Removals()
        self._evicts_before: int | None = None  # as of the first block that has no watched file

    def footprint(self, file: File, cover: Ranges) -> Ranges:
        blocks = self._blocks(file, cover)
        return cover if blocks is None else merge((block.start, block.stop) for block in blocks)

    def pieces(self, file: File, ranges: Ranges) -> Iterable[Range]:
        blocks = self._blocks(file, ranges)
        if blocks is None:
            return split(ranges, CHUNK_BYTES)
        # A read of byte 0 starts a fetch of the second block that our close then aborts, along
        # with any read that joined it. So that read goes last.
        return sorted(((block.start, block.stop) for block in blocks), key=lambda span: not span[0])

    def fetch(self, file: File, piece: Range, advance: Advance, again: bool) -> None:
        if self._blocks(file, (piece,)) is None:
            self._fetch_blindly(file, piece, advance)
            return
        # On a descriptor of its own, or JuiceFS reads ahead. Anywhere but at a block's first
        # byte it would fetch just the bytes asked for, and the block only if it had time.
        touch(file, piece[0], min(4096, piece[1] - piece[0]))
        self._last_fetch = time.monotonic()
        advance(piece)

    def _fetch_blindly(self, file: File, piece: Range, advance: Advance) -> None:
        """Without the layout: read it all, twice, and again while the cache drops blocks."""
        self._stream(file, piece, advance, direct=True)
        for _ in range(4):
            before = read_counters(self.entry.point)
            self._stream(file, piece, lambda span: advance((span[0], span[0])), direct=True)
            after = read_counters(self.entry.point)
            if before is None or after is None or after.drops == before.drops:
                return

    def seems_missing(self, file: File, ranges: Ranges) -> Ranges | None:
        return self._missing(file, ranges, patient=False)

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        return self._missing(file, ranges, patient=True)

    def _missing(self, file: File, ranges: Ranges, patient: bool) -> Ranges | None:
        if (blocks := self._blocks(file, ranges)) is None:
            return None
        if self._are_listed(blocks):
            return _under(ranges, self._not_on_disk(blocks, patient))
        if self._evicts_before is None:
            self._evicts_before = self._evicts()
        if file.size <= self.block_size and (summary := self._layouts.summary(file)):
            return ranges if summary.missing_bytes else ()
        return None

    def probe(self, file: File, ranges: Ranges) -> Ranges | None:
        blocks = self._blocks(file, ranges)
        absent = None if blocks is None else self._prober.missing(file, blocks)
        return None if absent is None else _under(ranges, absent)

    def _are_listed(self, blocks: list[Block]) -> bool:
        return bool(self._cache_dirs) and all(block.key for block in blocks)

    def _not_on_disk(self, blocks: list[Block], patient: bool) -> list[Block]:
        """A block just read may still be queued for the disk, so wait while they keep landing."""
        landed_at = self._last_fetch if patient else 0.0
        for parent in {block.key.rpartition("/")[0] for block in blocks}:
            for directory in self._cache_dirs:
                self._removals.watch(f"{directory}/{parent}")
        while True:
            absent = [
                block
                for block in blocks
                if not any(os.access(f"{d}/{block.key}", os.F_OK) for d in self._cache_dirs)
            ]
            now = time.monotonic()
            if not absent or now > landed_at + _FLUSH_SECONDS:
                return absent
            landed_at, blocks = now if len(absent) < len(blocks) else landed_at, absent
            time.sleep(0.003)

    def renew(self, file: File, ranges: Ranges) -> None:
        blocks = self._blocks(file, ranges) or []
        if self._are_listed(blocks) or file.size <= self.block_size:  # else just probed
            for block in blocks:
                touch(file, probe_offset(block))

    def evictions(self) -> object:
        """Its own count costs it milliseconds, so that is read only where no directory tells."""
        evicted = 0 if self._evicts_before is None else self._evicts() - self._evicts_before
        return evicted, self._removals.sign()

    def _evicts(self) -> int:
        counters = read_counters(self.entry.point)
        return counters.evicts if counters else 0

    def _blocks(self, file: File, ranges: Ranges) -> list[Block] | None:
        blocks = self._layouts.blocks(file, ranges) if self._can_ask else None
        self.block_size = self._layouts.block_size
        return blocks

    def findings(self) -> list[Finding]:
        found = []
        if not self._can_ask:
            message = "its .control cannot be written, so block layouts and warmth are unknown"
            found.append(Finding("warning", message, "give prefetchd a read-write view of it"))
        if self._config is None:
            message = ".config is unreadable: cache size, partial-only and read-ahead are unknown"
            fix = "set budget under [mounts] to 90% of --cache-size, or run doctor as root"
            return [*found, Finding("unknown", message, fix)]
        chunk = self._config["Chunk"]
        if self.capacity == 0:
            found.append(Finding("problem", "its cache is off", "mount with --cache-size above 0"))
        elif not chunk.get("CacheFullBlock", True):
            fix = "mount without --cache-partial-only"
            found.append(Finding("problem", "it caches only partial blocks", fix))
        if chunk.get("Readahead", 0) > self.block_size:
            message = "a warm scan still makes it read ahead into columns that nobody wants"
            found.append(Finding("note", message, "mount with --max-readahead 1"))
        if chunk.get("CacheExpire"):
            message = f"unused blocks expire after {chunk['CacheExpire'] / 1e9:.0f}s"
            found.append(Finding("warning", message, "keep refresh below --cache-expire"))
        if self._config.get("NegEntryTimeout"):
            message = "it remembers missing names, so each commit costs a listing"
            found.append(Finding("note", message, "mount with --negative-entry-cache 0"))
        return found
