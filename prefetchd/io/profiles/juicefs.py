"""JuiceFS: one small read at the start of a block makes it fetch and cache all of that block."""

import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from ...model import File, Limits
from ...ranges import Range, Ranges, intersect, merge, split
from ...settings.units import format_duration, format_size
from ...system.mountinfo import MountEntry, current_mounts
from ...system.source import Polling
from ..files import Advance, fresh_signature, touch
from ..pool import alive
from . import juicefs_files
from .base import Finding, Profile
from .juicefs_cache import DiskCache
from .juicefs_files import CHUNK_BYTES, Block, read_counters
from .juicefs_layout import Layouts
from .juicefs_probe import Prober, probe_offset

_CAPACITY_SECONDS = 30.0
_TIMEOUTS = ("AttrTimeout", "EntryTimeout", "DirEntryTimeout", "NegEntryTimeout")


def _under(ranges: Ranges, blocks: list[Block]) -> Ranges:
    return intersect(ranges, merge((block.start, block.stop) for block in blocks))


class JuiceFS(Profile):
    kind = "juicefs"
    concurrency = 16  # JuiceFS allows 50 or more requests, and our direct reads count for none
    default_block_size = 4 << 20
    lag_seconds = 3.0
    direct = True
    pad_windows = 1  # it has slots to spare
    advice_for_partial = (
        "mount JuiceFS with --prefetch 0 --max-readahead 1 --cache-eviction none, or use "
        "`prefetchd mount` on the bucket"
    )

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        # A container often sees a subdirectory, or a read-only view. Any other view will do.
        views = [entry, *(other for other in current_mounts() if other.device == entry.device)]
        self._root = next((view.point for view in views if view.root == "/"), entry.point)
        self._control = next((v.point for v in views if juicefs_files.can_ask(v.point)), None)
        self._server = self._server_signature()
        self._config = config = juicefs_files.read_config(self._root)
        chunk = config["Chunk"] if config else {}
        self._cache, self._prober = DiskCache(self._root, chunk), Prober(self._root)
        self.stride = CHUNK_BYTES if self._control else self.step
        self.polling = Polling(bool(config and not config.get("NegEntryTimeout")), True)
        self.block_size = chunk.get("BlockSize") or self.block_size
        self.capacity, self._measured_at = self._cache.capacity(), time.monotonic()
        if config is not None:
            self.caches = self._cache.size != 0 and chunk.get("CacheFullBlock", True)
            timeouts = [config["Meta"].get("OpenCache"), *map(config.get, _TIMEOUTS)]
            self.commit_delay_seconds = max(filter(None, timeouts), default=0) / 1e9
            self.lag_seconds += config.get("NegEntryTimeout", 0) / 1e9
        can_check = bool(self._control and juicefs_files.can_check(self._control, config))
        self._layouts = Layouts(self._control or "", self.block_size, can_check)
        self._begun: deque[str] = deque(maxlen=256)  # the latest files whose byte 0 we read
        self._can_probe = juicefs_files.own_file(self._root, "stats") is not None
        if can_check and self._cache.directories:
            self.evidence = "its cache directory, where its own count of a file's blocks agrees"
        elif self._control and self._can_probe:
            self.evidence = "a probe of each block, against its count of misses"
        elif can_check:
            self.evidence = "its count of a file's blocks, which vouches only for whole files"

    def _server_signature(self) -> object:
        """Its own files bear the second in which the server started, which two can share."""
        path = juicefs_files.own_file(self.entry.point, "control")
        config = juicefs_files.read_config(self._root) or {}
        return path and (fresh_signature(path), config.get("Pid"))

    def review(self) -> bool:
        """Mounting again in the same place swaps the server, and its options, under the mount."""
        if self._server_signature() != self._server:
            return False
        if time.monotonic() > self._measured_at + _CAPACITY_SECONDS:
            self._measured_at, now = time.monotonic(), self._cache.capacity()
            if abs((now or 0) - (self.capacity or 0)) > 0.02 * (self.capacity or 0):
                self.capacity = now
        return True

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
        if (blocks := self._blocks(file, (piece,))) is None:
            self._fetch_blindly(file, piece, advance)
            return
        if not piece[0] and piece[1] < file.size and self._is_surely_cached(file, blocks):
            advance(piece)  # even a hit at byte 0 would ask the store for the next block
            return
        # On a descriptor of its own, or JuiceFS reads ahead. Anywhere but at a block's first
        # byte it would fetch just the bytes asked for, and the block only if it had time.
        touch(file, piece[0], min(4096, piece[1] - piece[0]))
        self._cache.fetched_at = time.monotonic()
        if not piece[0]:
            self._begun.append(file.path)
        advance(piece)

    def _fetch_blindly(self, file: File, piece: Range, advance: Advance) -> None:
        """Without the layout: read it all, twice, and again while the cache drops blocks."""
        self._stream(file, piece, advance, direct=True)
        for _ in range(4):
            before = read_counters(self._root)
            self._stream(file, piece, lambda span: advance((span[0], span[0])), direct=True)
            after = read_counters(self._root)
            if before is None or after is None or after.drops == before.drops:
                return

    def _is_surely_cached(self, file: File, blocks: list[Block]) -> bool:
        if not self._can_probe:
            return False
        if self._are_listed(blocks):  # it has no file, but may be queued for the disk
            return file.path in self._begun and self._prober.missing(file, blocks) == []
        summary = self._layouts.summary(file)
        has_some = summary is not None and file.size - summary.missing_bytes >= blocks[0].size
        return has_some and self._prober.missing(file, blocks) == []

    def seems_missing(self, file: File, ranges: Ranges) -> Ranges | None:
        if (blocks := self._blocks(file, ranges)) is None:
            return None
        if not self._are_listed(blocks):
            summary = self._layouts.summary(file)
            return (
                None if summary is None else {0: (), file.size: ranges}.get(summary.missing_bytes)
            )
        absent = self._cache.lacks(blocks)
        return _under(ranges, absent) if absent == blocks or self._agrees(file) else ranges

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        if (blocks := self._blocks(file, ranges)) is None:
            return None
        if self._are_listed(blocks):
            absent = self._cache.await_landing(blocks)
            return _under(ranges, absent) if absent or self._agrees(file) else None
        self._cache.count_evictions()
        if (summary := self._layouts.summary(file)) is None:
            return None
        if not summary.missing_bytes:
            return ()
        held = file.size - summary.missing_bytes
        too_few = held < sum(block.size for block in blocks) and not (held and self._can_probe)
        return ranges if too_few else None

    def _agrees(self, file: File) -> bool:
        """It serves only blocks that have a file, so with equal counts it serves them all."""
        if (summary := self._layouts.summary(file)) is None or not summary.missing_bytes:
            return summary is not None
        lacking = self._cache.lacks(self._blocks(file, ((0, file.size),)) or [])
        return summary.missing_bytes == sum(block.size for block in lacking)

    def probe(self, file: File, ranges: Ranges) -> Ranges | None:
        blocks = self._blocks(file, ranges) if self._can_probe else None
        absent = None if blocks is None else self._prober.missing(file, blocks)
        return None if absent is None else _under(ranges, absent)

    def _are_listed(self, blocks: list[Block]) -> bool:
        return bool(self._cache.directories) and all(block.key for block in blocks)

    def use(self, file: File, ranges: Ranges) -> None:
        for block in self._blocks(file, ranges) or ():
            alive()
            touch(file, probe_offset(block))

    def evictions(self) -> object:
        return self._cache.sign(self.capacity)

    def blindness(self) -> str | None:
        why = (
            f"{self.entry.point}/.control is read-only, or of an old release; see prefetchd doctor"
        )
        return None if self.evidence else why

    def statistics(self) -> dict[str, Any]:
        if (own := read_counters(self._root)) is None:
            return {}
        counts = {"cached_bytes": own.bytes, "hits": own.hits, "misses": own.miss}
        return counts | {"hit_bytes": own.hit_bytes, "miss_bytes": own.miss_bytes}

    def fetched_bytes(self) -> int | None:
        return juicefs_files.read_fetched(self._root) if read_counters(self._root) else None

    def _blocks(self, file: File, ranges: Ranges) -> list[Block] | None:
        blocks = self._layouts.blocks(file, ranges) if self._control else None
        self.block_size = self._layouts.block_size
        return blocks

    def findings(self) -> list[Finding]:
        found = []
        if not self._control:
            message = "its .control cannot be written, so block layouts and warmth are unknown"
            found.append(Finding("warning", message, "give prefetchd a read-write view of it"))
        elif not self._can_probe:
            message = "only a subdirectory shows, so only files that are cached whole are verified"
            found.append(Finding("warning", message, "let prefetchd see the volume's root too"))
        if self._config is None:
            message = ".config is unreadable: cache size, partial-only and read-ahead are unknown"
            fix = "set budget under [mounts] to 90% of --cache-size, or run doctor as root"
            return [*found, Finding("unknown", message, fix)]
        chunk = self._config["Chunk"]
        if self.capacity is not None and self.capacity < (self._cache.size or 0):
            message = f"its disk can keep only {format_size(self.capacity)} of its --cache-size"
            fix = "free space on that disk, or lower --free-space-ratio"
            found.append(Finding("note" if self.capacity else "problem", message, fix))
        if (delay := self.commit_delay_seconds or 0) > 10:
            message = (
                f"it caches metadata, so a moved tag shows up to {format_duration(delay)} late"
            )
            fix = "lower --attr-cache, --entry-cache, --dir-entry-cache and --open-cache"
            found.append(Finding("warning", message, fix))
        if self._cache.size == 0:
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
