"""The profile for a filesystem of which nothing is known. The others refine it."""

import errno
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from ...model import File, Limits, Want
from ...ranges import Range, Ranges, align, split
from ...system.mountinfo import MountEntry
from ...system.source import Polling
from ..files import REQUEST_BYTES, Advance, chunks, fresh_signature


class Finding(NamedTuple):
    """Something that `doctor` has to say."""

    level: Literal["problem", "warning", "unknown", "note"]
    message: str
    fix: str | None = None


class Profile:
    """Methods that take a file may block, and may raise OSError."""

    kind = "generic"
    concurrency = 8  # of the 12 requests that FUSE allows by default; the trainer needs some
    default_block_size = 1 << 20
    polling = Polling(may_probe=False, directory_times=False)
    lag_seconds = 60.0  # how much later than its manifest a file may show
    commit_delay_seconds: float | None = None  # how late a commit from elsewhere shows
    capacity: int | None = None
    caches: bool | None = None
    evidence: str | None = None  # how `missing` or `probe` knows
    whole_files = False  # whether any read fetches all of its file
    sweeps = False  # whether it evicts some time after it has filled
    validates_on_use = False  # whether it finds a cached file stale only when that is opened
    keeps = False  # whether `keep` can spare blocks from eviction
    advice_for_partial: str | None = "put `prefetchd mount` over it, which can keep a part"
    # The kernel reads up to two windows past a job's range. The job waits for the first, if it
    # shares a request with bytes that the job wants. The second takes up one of the mount's slots.
    pad_windows = 2
    direct = False  # O_DIRECT is no safe default: it bypasses NFS's FS-Cache

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        self.entry = entry
        self.block_size = limits.block_size or self.default_block_size
        self.pad = self.pad_windows * entry.read_ahead_bytes() if limits.pad is None else limits.pad
        self.step = REQUEST_BYTES if entry.is_fuse else 1 << 20
        self.stride = self.step  # the most that `fetch` brings in before it first advances

    def names(self, directory: str) -> list[str]:
        return os.listdir(directory)

    def first_names(self, directory: str) -> tuple[list[str], bool]:
        """At least those that sort first, and whether that is all."""
        return self.names(directory), True

    def signature(self, path: str, is_file: bool = False) -> object:
        """A value that changes when `path` does. With `is_file`, a directory may be overlooked."""
        return fresh_signature(path)

    def cover(self, file: File, ranges: Ranges) -> Ranges:
        """What must be cached for reads of `ranges` not to wait for the store."""
        return align(ranges, self.block_size, file.size, self.pad)

    def footprint(self, file: File, cover: Ranges) -> Ranges:
        """What the cache holds once `cover` is fetched."""
        return cover

    def overhead(self, footprint: Ranges) -> int:
        """What that takes of `capacity` beyond its own size."""
        return 0

    def pieces(self, file: File, ranges: Ranges) -> Iterable[Range]:
        """The fetches that bring in `ranges`. Iterating the result does not block."""
        return split(ranges, max(self.block_size, 8 << 20))

    def fetch(self, file: File, piece: Range, advance: Advance, again: bool) -> None:
        """Calls `advance` with each part as it arrives. `again`: it may be in the page cache."""
        if again and self.entry.is_fuse and not self.direct:
            # Pages that the kernel kept would hide from the mount that we want them.
            try:
                return self._stream(file, piece, advance, direct=True)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
        return self._stream(file, piece, advance, self.direct)

    def _stream(self, file: File, piece: Range, advance: Advance, direct: bool) -> None:
        for span, _ in chunks(file, piece, direct, self.step):
            advance(span)

    def read(self, file: File, span: Range) -> bytes:
        """Metadata, for the planner."""
        return b"".join([data for _, data in chunks(file, span, self.direct, self.step)])

    def seems_missing(self, file: File, ranges: Ranges) -> Ranges | None:
        """Before `ranges` was read: what needs fetching, if asking costs less than fetching."""
        return self.missing(file, ranges)

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        """The part of `ranges` that the cache lacks, or None if there is no telling.

        This fetches nothing, so it needs no read slot, and may run during a pause.
        """
        return None

    def damaged(self, file: File, ranges: Ranges) -> Ranges | None:
        """The same, for `verify`: with all that is there read, if the cache has checksums."""
        return None

    def probe(self, file: File, ranges: Ranges) -> Ranges | None:
        """The same, for when `missing` cannot tell, found by reads that could fetch."""
        return None

    def use(self, file: File, ranges: Ranges) -> None:
        """Has the mount serve some of `ranges`, so that it evicts other things first."""

    def keep(self, wants: Iterable[Want]) -> None:
        """Has the mount spare these from eviction, in place of those that it was given before."""

    def review(self) -> bool:
        """Brings what may drift up to date. False if the mount's server is no longer the same."""
        return True

    def evictions(self) -> object:
        """A value that changes when the cache evicts anything that was looked for."""
        return None

    def blindness(self) -> str | None:
        """Why there is no evidence, if there is none."""
        why = f"{self.entry.point} does not show what it has cached; see prefetchd doctor"
        return None if self.evidence else why

    def statistics(self) -> dict[str, Any]:
        """The mount's own counters, for `doctor`."""
        return {}

    def fetched_bytes(self) -> int | None:
        """From the store, since it was mounted."""
        return None

    def outage(self) -> str | None:
        """Why reads are waiting for the store just now, if they are. None if it never tells."""
        return None

    def origin_url(self) -> str | None:
        """The place in a bucket that its mount point shows, if that is known."""
        return None

    def view_socket(self) -> str | None:
        """Where to ask for a view, if it makes them for this user."""
        return None

    def unkept_reads(self, directory: str, since: float) -> dict[str, list[Range]]:
        """Some of the reads since that time of blocks that nobody keeps, by file."""
        return {}

    def findings(self) -> list[Finding]:
        what = f"{self.entry.type} is not a filesystem that prefetchd knows"
        fix = "if it has no cache of its own, put `prefetchd mount` over it"
        return [Finding("unknown", f'{what}, so "warm" can only mean "was read"', fix)]

    def refusal(self) -> str | None:
        """Why warming is of no use here, if that is known."""
        if self.caches is not False:
            return None
        problem = next(finding for finding in self.findings() if finding.level == "problem")
        return f"{self.entry.point}: {problem.message}; {problem.fix}"
