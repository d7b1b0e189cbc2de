"""rclone: sparse cache files with no block grid, filled by one sequential read for each range."""

import errno
import json
import os
import re
import time
from collections.abc import Iterable

from ...model import File, Limits
from ...ranges import Range, Ranges, align, merge, split, subtract
from ...settings.units import format_duration, format_size
from ...system.mountinfo import MountEntry
from ...system.source import Polling
from ..files import Advance, open_for_reading, touch
from ..removals import Removals
from .arguments import owner_of, server_arguments
from .base import Finding, Profile

_DEFAULTS = {
    "vfs-cache-mode": "off",
    "vfs-cache-max-age": "1h",
    "vfs-cache-max-size": "off",
    "vfs-read-ahead": "0",
    "buffer-size": "16M",
    "dir-cache-time": "5m",
}
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SECONDS |= {"M": 30 * 86400, "y": 365 * 86400}
# Each piece costs one over-read, so ranges are split only for a huge file to be read in parallel.
_PIECE_BYTES = 256 << 20
_FAST_LINK = 120e6  # bytes a second on one connection
_FLAG_SINCE_1_68 = b"vfs_read_chunk_streams"


def _size(text: str | None) -> int | None:
    match = re.fullmatch(r"([0-9]+\.?[0-9]*)([bkmgtp]?)(?:i?b?)", (text or "").lower())
    return int(float(match[1]) * 1024 ** "bkmgtp".index(match[2] or "k")) if match else None


def _seconds(text: str | None) -> float | None:
    parts = re.findall(r"([0-9]+\.?[0-9]*)(ms|[smhdwMy]?)", text or "")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else None


def _extents(path: str, size: int) -> Ranges:
    """The parts of a sparse file that hold data; none if it is absent or of another size."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return ()
    found, position = [], 0
    try:
        while position < size == os.fstat(fd).st_size:
            start = os.lseek(fd, position, os.SEEK_DATA)
            position = os.lseek(fd, start, os.SEEK_HOLE)
            found.append((start, position))
    except OSError as error:
        if error.errno != errno.ENXIO:  # only a hole is left
            raise
    finally:
        os.close(fd)
    return tuple(found)


class Rclone(Profile):
    kind = "rclone"
    default_block_size = 4096
    polling = Polling(may_probe=True, directory_times=False)
    direct = True

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self._refresh = limits.refresh
        programs = ("rclone", "rclonefs", "mount.rclone")
        self._arguments = server_arguments(programs, entry.point, owner_of(entry.options))
        mode = self._option("vfs-cache-mode")
        self.caches = None if mode is None else mode.lower() == "full"
        self.capacity = _size(self._option("vfs-cache-max-size"))
        self.commit_delay_seconds = _seconds(self._option("dir-cache-time"))
        delay = self.commit_delay_seconds
        self.lag_seconds = (300 if delay is None else delay) + 2
        self._buffer, ahead = (
            _size(self._option(name) or _DEFAULTS[name]) or 0
            for name in ("buffer-size", "vfs-read-ahead")
        )
        # In an old rclone even a hit starts a fetch of whatever is absent from the buffer's length
        # after it, and the next open of that file waits for the fetch. So that window is part of
        # being warm. Running another's binary for its version is unsafe; its text tells as much.
        arguments = self._arguments if self._buffer else None
        is_new = arguments is not None and arguments.program_contains(_FLAG_SINCE_1_68)
        self._window = 0 if is_new or limits.pad is not None else self._buffer
        self.pad += self._window + (ahead if limits.pad is None else 0)
        self._cache_dir = self._find_cache()
        if self._cache_dir:
            self.evidence = "the sparse files in its cache directory"
        self._removals = Removals()
        # Measured: 2 to 4 MiB on a slow link, and all of this when the link outruns the reader.
        self._over_read = self._buffer + ahead + (1 << 20)

    def _option(self, name: str) -> str | None:
        """None if unknown: the option may be in an environment that we cannot read."""
        if self._arguments is None:
            return None
        given, environment = self._arguments.get(name), self._arguments.environment
        if given is not None or environment is None:
            return given
        return environment.get(f"RCLONE_{name.upper().replace('-', '_')}", _DEFAULTS.get(name))

    def _find_cache(self) -> str | None:
        if self._arguments is None or not self.caches:
            return None
        environment = self._arguments.environment or {}
        caches = environment.get("XDG_CACHE_HOME") or f"{environment.get('HOME', '/root')}/.cache"
        directory = os.path.join(
            self._arguments.directory, self._option("cache-dir") or f"{caches}/rclone"
        )
        readable = os.access(f"{directory}/vfs/{self._remote()}", os.R_OK | os.X_OK)
        return directory if readable else None

    def _remote(self) -> str:
        """`s3:bucket/x` is cached under `s3/bucket/x`, and a plain directory under `local/`."""
        match = re.fullmatch(r"(:?[^:/]+):(.*)", self.entry.source)
        return f"{match[1]}/{match[2]}" if match else f"local/{self.entry.source}"

    def footprint(self, file: File, cover: Ranges) -> Ranges:
        return align(cover, self.block_size, file.size, self._over_read)

    def pieces(self, file: File, ranges: Ranges) -> Iterable[Range]:
        return split(ranges, _PIECE_BYTES)

    def fetch(self, file: File, piece: Range, advance: Advance, again: bool) -> None:
        position, stop = piece
        cached = self._cached_as(file, "vfs")
        if cached is None or not self._window or file.size - stop <= 4 << 20:
            self._stream(file, piece, advance, direct=True)
            return
        while position < stop:
            position = self._read_until_buffered(file, cached, (position, stop), advance)

    def _read_until_buffered(self, file: File, cached: str, span: Range, advance: Advance) -> int:
        """Stops where closing the file should flush the rest of `span` from rclone's buffer.

        On a link that outruns us that buffer is full, and reading on would fetch a second window.
        """
        fd = open_for_reading(file, direct=True)  # waits until the last close has flushed
        try:
            absent = subtract((span,), _extents(cached, file.size))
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
        absent, listing = self.missing(file, ranges), self._cached_as(file, "vfsMeta")
        if absent is None or listing is None:
            return None
        # rclone believes its own list of ranges, which it saves only when the file closes.
        return merge([*absent, *subtract(ranges, self._listed(listing))])

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        if (data := self._cached_as(file, "vfs")) is None:
            return None
        self._removals.watch(os.path.dirname(data))
        return subtract(ranges, _extents(data, file.size))

    def evictions(self) -> object:
        return self._removals.sign()

    def _cached_as(self, file: File, tree: str) -> str | None:
        name = f"{self._remote()}/{self.entry.root}/{file.real_path[len(self.entry.point) :]}"
        respelled = not name.isprintable() or re.search("[\uff00-\uffef\u201b]", name)
        return f"{self._cache_dir}/{tree}/{name}" if self._cache_dir and not respelled else None

    @staticmethod
    def _listed(path: str) -> Ranges:
        for _ in range(20):
            try:
                with open(path, "rb") as file:
                    listed = json.load(file)["Rs"] or ()
                return merge((span["Pos"], span["Pos"] + span["Size"]) for span in listed)
            except ValueError:  # it is rewritten in place at every close
                time.sleep(0.005)
            except (OSError, LookupError, TypeError):
                break
        return ()

    def renew(self, file: File, ranges: Ranges) -> None:
        if ranges:  # rclone expires whole files, by their last use
            touch(file, ranges[0][0])

    def findings(self) -> list[Finding]:
        found = []
        full = "mount with --vfs-cache-mode full"
        if self.caches is None:
            message = "rclone's options cannot be read, so its cache mode is unknown"
            found.append(Finding("unknown", message, f"{full}, or run doctor as rclone's user"))
        elif not self.caches:
            found.append(Finding("problem", "rclone does not cache reads in this mode", full))
        elif self._cache_dir is None:
            message = 'its cache directory is unreadable, so "warm" can only mean "was read"'
            found.append(Finding("unknown", message, "run prefetchd as rclone's user"))
        delay, fix = self.commit_delay_seconds, "mount with --dir-cache-time 5s"
        if delay is None:
            found.append(Finding("unknown", "by default, commits show up to 5m late", fix))
        elif delay > 10:
            message = f"listings are cached, so commits show up to {format_duration(delay)} late"
            found.append(Finding("warning", message, fix))
        if (age := _seconds(self._option("vfs-cache-max-age"))) and self.caches:
            message = f"files unused for {format_duration(age)} are evicted"
            fix = "raise --vfs-cache-max-age, or keep the daemon's refresh below it"
            found.append(Finding("warning" if age <= self._refresh else "note", message, fix))
        if self._buffer and self.caches:
            message = f"it fetches up to {format_size(self._buffer)} more after each range"
            found.append(Finding("note", message, "mount with --buffer-size 0"))
        return found
