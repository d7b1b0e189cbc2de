"""JuiceFS: one small read at the start of a block makes it fetch and cache all of that block."""

import os
import threading
import time
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from ...model import File, Limits
from ...ranges import Range, Ranges, intersect, merge, split
from ...source import Polling
from ..files import Advance, touch
from ..mountinfo import MountEntry
from .base import Finding, Profile
from .juicefs_files import CHUNK_BYTES, Block, can_ask, read_config, read_counters, read_layout
from .juicefs_probe import Prober, probe_offset

_LAYOUT_SECONDS = 10.0
_MOST_LAYOUTS = 4096
_COMPACTED_AT = 5  # slices in a chunk from which any read makes JuiceFS rewrite it
_COMPACTION_SECONDS = 10.0
_FLUSH_SECONDS = 0.04


def _slice_of(block: Block) -> str:
    return block.key.partition("_")[0]


def _fragmented(blocks: Sequence[Block]) -> bool:
    slices = {(block.start // CHUNK_BYTES, _slice_of(block)) for block in blocks}
    return any(count >= _COMPACTED_AT for count in Counter(chunk for chunk, _ in slices).values())


class JuiceFS(Profile):
    kind = "juicefs"
    concurrency = 16  # JuiceFS allows 50 or more requests, and our direct reads count for none
    default_block_size = 4 << 20
    lag_seconds = 3.0
    commit_delay_seconds = 0.0
    direct = True

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self._config = config = read_config(entry.point)
        self._cache_dirs: list[str] = []
        self._layouts: OrderedDict[File, tuple[float, list[Block]]] = OrderedDict()
        self._lock = threading.Lock()
        self._prober = Prober(entry.point)
        self._can_ask = can_ask(entry.point)
        self.stride = CHUNK_BYTES if self._can_ask else self.step
        self._compacts = True
        self._last_fetch = 0.0
        may_probe = config is not None and not config.get("NegEntryTimeout")
        self.polling = Polling(may_probe, directory_times=True)
        if config is not None:
            chunk = config["Chunk"]
            self.block_size = chunk.get("BlockSize") or self.block_size
            self.capacity = chunk.get("CacheSize")
            self.caches = self.capacity != 0 and chunk.get("CacheFullBlock", True)
            directories = chunk.get("CacheDir", "memory").split(":")
            if all(d.startswith("/") and os.access(f"{d}/.lock", os.F_OK) for d in directories):
                self._cache_dirs = [f"{directory}/raw" for directory in directories]
        if self._can_ask and self._cache_dirs:
            self.evidence = "the files in its cache directory"
        elif self._can_ask and read_counters(entry.point):
            self.evidence = "a probe of each block, against its count of misses"
        self.cheap_evidence = self.evidence is not None

    def footprint(self, file: File, cover: Ranges) -> Ranges:
        blocks = self._blocks(file, cover)
        return cover if blocks is None else merge((block.start, block.stop) for block in blocks)

    def pieces(self, file: File, ranges: Ranges) -> Iterable[Range]:
        blocks = self._blocks(file, ranges)
        if blocks is None:
            return split(ranges, CHUNK_BYTES)
        return [(block.start, block.stop) for block in blocks]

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

    def missing(self, file: File, ranges: Ranges, was_read: bool) -> Ranges | None:
        blocks = self._blocks(file, ranges)
        absent: list[Block] | None = None
        if blocks is not None and self._cache_dirs:
            absent = self._not_on_disk(blocks, patient=was_read)
        elif blocks is not None and was_read:
            absent = self._prober.missing(file, blocks)
        if absent is None:
            return None
        return intersect(ranges, merge((block.start, block.stop) for block in absent))

    def _not_on_disk(self, blocks: list[Block], patient: bool) -> list[Block]:
        """A block just read may still be queued for the disk, so wait while they keep landing."""
        landed_at = self._last_fetch if patient else 0.0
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
        if self._cache_dirs:  # otherwise `missing` has just read each block
            for block in self._blocks(file, ranges) or ():
                touch(file, probe_offset(block))

    def evictions(self) -> int | None:
        counters = read_counters(self.entry.point)
        return counters.evicts if counters else None

    def _blocks(self, file: File, ranges: Ranges) -> list[Block] | None:
        """The blocks under `ranges`. They count from each slice's start, so not on one grid."""
        layout = self._layout(file) if self._can_ask else None
        if layout is None:
            return None
        found: dict[Block, None] = {}
        for start, stop in ranges:
            at = bisect_right(layout, start, key=lambda block: block.stop)
            while at < len(layout) and layout[at].start < stop:
                found[layout[at]] = None
                at += 1
        return list(found)

    def _layout(self, file: File) -> list[Block] | None:
        asked_at, known = self._layouts.get(file, (-_LAYOUT_SECONDS, []))
        if time.monotonic() < asked_at + _LAYOUT_SECONDS:
            return known
        layout = self._settled_layout(os.stat(file.real_path).st_ino, file.size)
        if layout is not None:
            if len(layout) > 1 and _slice_of(layout[0]) == _slice_of(layout[1]):
                self.block_size = layout[0].size  # `.config` may be unreadable
            with self._lock:
                self._layouts.pop(file, None)
                self._layouts[file] = (time.monotonic(), layout)
                if len(self._layouts) > _MOST_LAYOUTS:
                    self._layouts.popitem(last=False)
        return layout

    def _settled_layout(self, inode: int, size: int) -> list[Block] | None:
        """Waits out the rewrite of its blocks that any look at a fragmented file starts."""
        layout = read_layout(self.entry.point, inode, size)
        deadline, moved = time.monotonic() + _COMPACTION_SECONDS, False
        while layout and self._compacts and _fragmented(layout):
            if time.monotonic() > deadline:
                self._compacts = moved  # do not wait like this for every file
                break
            time.sleep(0.1)
            before, layout = layout, read_layout(self.entry.point, inode, size)
            if layout != before:
                deadline, moved = time.monotonic() + _COMPACTION_SECONDS, True
        return layout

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
