"""rclone: sparse cache files with no block grid, filled by one sequential read for each range."""

import errno
import os
import threading
import time
from collections.abc import Iterable

from ...errors import NotCachedError
from ...model import File, Limits
from ...ranges import Range, Ranges, align, intersect, split, subtract, total
from ...settings.units import format_duration, format_size
from ...system.mountinfo import MountEntry, current_mounts
from ...system.source import Polling
from ..files import Advance, open_for_reading, touch
from ..removals import Removals
from .base import Finding, Profile
from .rclone_cache import CacheDirectory, extents
from .rclone_options import Options

# Each piece costs one over-read, so ranges are split only for a huge file to be read in parallel.
_PIECE_BYTES = 256 << 20
_FAST_LINK = 120e6  # bytes a second on one connection
_EVIDENCE = "the sparse files in its cache directory"
_GRANT = (
    "run prefetchd as rclone's user; or let it read all files, with `systemctl edit prefetchd` and "
    "AmbientCapabilities=CAP_DAC_READ_SEARCH and CapabilityBoundingSet=CAP_DAC_READ_SEARCH"
)


class Rclone(Profile):
    kind = "rclone"
    default_block_size = 4096
    polling = Polling(may_probe=True, directory_times=False)
    direct = True
    validates_on_use = True
    advice_for_partial = (
        "mount rclone with --buffer-size 0 --vfs-read-chunk-size 128k, or better, use "
        "`prefetchd mount` on the bucket"
    )

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self._refresh = limits.refresh
        self._options = options = Options(entry)
        mode = options.get("vfs-cache-mode")
        self.caches = None if mode is None else mode.lower() == "full"
        self.capacity = options.size("vfs-cache-max-size") or None
        self.sweeps = self.capacity is not None or options.get("vfs-cache-max-size") is None
        self.commit_delay_seconds = delay = options.seconds("dir-cache-time")
        self.lag_seconds = (300 if delay is None else delay) + 2
        self._buffer, ahead = (
            options.size(name) or 0 for name in ("buffer-size", "vfs-read-ahead")
        )
        # In an old rclone even a hit starts a fetch of whatever is absent from the buffer's length
        # after it, and the next open of that file waits for the fetch. So that window is part of
        # being warm.
        spared = not self._buffer or limits.pad is not None or options.is_1_68_or_later()
        self._window = 0 if spared else self._buffer
        self.pad += self._window + (ahead if limits.pad is None else 0)
        # Measured: 2 to 4 MiB on a slow link, and all of this when the link outruns the reader.
        self._over_read = self._buffer + ahead + (1 << 20)
        places = [] if self.caches is False else options.cache_directories()
        guesses = (CacheDirectory(place, entry) for place in places)
        self._guesses = [guess for guess in guesses if guess.is_readable()]
        self._cache: CacheDirectory | None = None  # once the mount is seen to serve from it
        self.evidence = _EVIDENCE if self._guesses else None
        self._is_shared = self._has_twin()
        self._removals = Removals()
        self._lock = threading.Lock()
        self._fetched_at = 0.0
        self._coming: dict[int, int] = {}  # what each thread's fetch will yet add to the disk

    def _has_twin(self) -> bool:
        """Another mount of the remote may fill the same directory, unknown to this one."""
        entry = self.entry
        same = (m for m in current_mounts() if (m.type, m.source) == (entry.type, entry.source))
        return any(mount.device != entry.device for mount in same)

    def review(self) -> bool:
        self._is_shared = self._is_shared or self._has_twin()
        return True

    def footprint(self, file: File, cover: Ranges) -> Ranges:
        return align(cover, self.block_size, file.size, self._over_read)

    def pieces(self, file: File, ranges: Ranges) -> Iterable[Range]:
        return split(ranges, _PIECE_BYTES)

    def fetch(self, file: File, piece: Range, advance: Advance, again: bool) -> None:
        def advanced(span: Range) -> None:
            self._coming[key] = max(self._coming[key] - (span[1] - span[0]), 0)
            advance(span)

        key, (position, stop) = threading.get_ident(), piece
        cached = self._cache.data_of(file) if self._cache and not self._is_shared else None
        try:
            self._coming[key] = self._growth(file, piece)
            # On a full disk every read, the trainer's too, waits for a sweep and starts over.
            if self._guesses and sum(self._coming.copy().values()) > self._guesses[0].free_bytes():
                raise OSError(errno.ENOSPC, "")
            if cached is None or not self._window or file.size - stop <= 4 << 20:
                self._stream(file, piece, advanced, direct=True)
                position = stop
            while cached and position < stop:
                position = self._read_until_buffered(file, cached, (position, stop), advanced)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            problem = "the disk of its cache is full; free some space, or set --vfs-cache-max-size"
            raise NotCachedError(f"{self.entry.point}: {problem}", file.path) from None
        finally:
            self._coming.pop(key, None)
            self._fetched_at = time.time()
        self._settle_directory(file, piece[0])

    def _growth(self, file: File, piece: Range) -> int:
        data = self._guesses[0].data_of(file) if self._guesses else None
        return total(subtract(self.footprint(file, (piece,)), extents(data or "", file.size)))

    def _read_until_buffered(self, file: File, cached: str, span: Range, advance: Advance) -> int:
        """Stops where closing the file should flush the rest of `span` from rclone's buffer.

        On a link that outruns us that buffer is full, and reading on would fetch a second window.
        """
        fd = open_for_reading(file, direct=True)  # waits until the last close has flushed
        try:
            absent = subtract((span,), extents(cached, file.size))
            start = position = absent[0][0] if absent else span[1]
            advance((span[0], start))
            seconds, lead = 0.0, 0
            while position + lead < span[1]:
                started, end = time.monotonic(), min(position + self.step, span[1])
                os.pread(fd, end - position, position)
                seconds += time.monotonic() - started if position > start else 0
                advance((position, position := end))
                fast = position - start > max(2 << 20, seconds * _FAST_LINK)
                lead = self._window if fast else 1 << 20
            return position
        finally:
            os.close(fd)

    def seems_missing(self, file: File, ranges: Ranges) -> Ranges | None:
        cache = next(iter(self._guesses), None)
        if cache is None or self._is_shared or (data := cache.data_of(file)) is None:
            return None
        return subtract(ranges, intersect(extents(data, file.size), cache.listed(file)[0]))

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        if self._cache is None or (data := self._cache.data_of(file)) is None:
            return None
        self._removals.watch(os.path.dirname(data))
        held, (listed, saved_at) = extents(data, file.size), self._cache.listed(file)
        # rclone believes its own list, which it saves only when the file closes.
        is_current = saved_at > self._fetched_at and not self._is_shared
        return subtract(ranges, intersect(held, listed) if is_current else held)

    def probe(self, file: File, ranges: Ranges) -> Ranges | None:
        if ranges:
            self._settle_directory(file, ranges[0][0])
        if not self._guesses:  # so what seemed to be cached was in some other mount's directory
            return ranges
        return self.missing(file, ranges)

    def _settle_directory(self, file: File, offset: int) -> None:
        """A directory counts as the mount's cache only once a read is seen to come from it."""
        with self._lock:
            if self._cache or not self._guesses or not self._guesses[0].data_of(file):
                return
            touch(file, offset)
            serving = (
                own for own in self._guesses if own.serves(file, lambda: touch(file, offset))
            )
            self._cache = next(serving, None)
            self._guesses = [self._cache] if self._cache else []
            self.evidence = _EVIDENCE if self._cache else None

    def use(self, file: File, ranges: Ranges) -> None:
        if ranges:  # rclone expires whole files, by their last use
            touch(file, ranges[0][0])

    def evictions(self) -> object:
        return self._removals.sign()

    def blindness(self) -> str | None:
        why = (
            f"this user cannot see the cache directory of {self.entry.point}; see prefetchd doctor"
        )
        return None if self.evidence else why

    def findings(self) -> list[Finding]:
        found = []
        full = "mount with --vfs-cache-mode full"
        if self.caches is None:
            message = "rclone's options cannot be read, so its cache mode is unknown"
            found.append(Finding("unknown", message, f"{full}, or run doctor as rclone's user"))
        elif not self.caches:
            found.append(Finding("problem", "rclone does not cache reads in this mode", full))
        if self.caches is not False and not self.evidence:
            message = 'its cache directory is unreadable, so "warm" can only mean "was read"'
            found.append(Finding("unknown", message, _GRANT))
        if self._is_shared:
            message = "another rclone mounts this remote, so what seems cached is read again"
            found.append(Finding("note", message, "never give two mounts one --cache-dir"))
        if self._options.get("vfs-read-chunk-streams") not in (None, "0"):
            message = "each read starts several downloads, which the rate does not count"
            found.append(Finding("warning", message, "mount with --vfs-read-chunk-streams 0"))
        delay, fix = self.commit_delay_seconds, "mount with --dir-cache-time 5s"
        if delay is None:
            found.append(Finding("unknown", "by default, commits show up to 5m late", fix))
        elif delay > 10:
            message = f"listings are cached, so commits show up to {format_duration(delay)} late"
            found.append(Finding("warning", message, fix))
        if (age := self._options.seconds("vfs-cache-max-age")) and self.caches:
            message = f"files unused for {format_duration(age)} are evicted"
            fix = "raise --vfs-cache-max-age, or keep the daemon's refresh below it"
            found.append(Finding("warning" if age <= self._refresh else "note", message, fix))
        if self._buffer and self.caches:
            message = f"it fetches up to {format_size(self._buffer)} more after each range"
            found.append(Finding("note", message, "mount with --buffer-size 0"))
        return found
