"""prefetchd's own mount, which says what it holds."""

import contextlib
import errno
import json
import os
from collections.abc import Iterable
from typing import Any

from ...cache.layout import ranges_cost
from ...errors import MountError
from ...model import File, Limits, Want
from ...ranges import Range, Ranges, align, intersect, merge, split, total
from ...settings.urls import is_url
from ...system import attributes
from ...system.mountinfo import MountEntry, current_mount
from ...system.source import Polling
from ..files import Advance
from ..pool import alive
from .base import Finding, Profile
from .builtin_keeper import Keeper
from .rclone_options import Options

_PIECE_BYTES = 4 << 20
_CHECKED_BYTES = 256 << 20
_LOOKS = attributes.LOOK, attributes.LOOK_FILE


class BuiltIn(Profile):
    kind = "prefetchd"
    polling = Polling(may_probe=True, directory_times=False)
    lag_seconds = 60.0  # its origin may be a bucket mount with a directory cache
    caches = True
    evidence = "its own list of blocks"
    concurrency = 16  # 32 fills a slow link better, and doubles the p99 of hits
    direct = True
    pad_windows = 0  # it turns away read-ahead that runs off the end of what it holds

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        stats = self._stats()
        if stats.get("protocol") != attributes.PROTOCOL:
            problem = f"the mount at {entry.point} runs another release of prefetchd"
            fix = "restart it and the daemon: systemctl restart 'prefetchd-mount@*' prefetchd"
            raise MountError(f"{problem}; {fix}", entry.point)
        self.stride = self.block_size = stats["block_size"]
        self.capacity = stats["capacity"]
        self.commit_delay_seconds = 0.0
        if not limits.rate:  # which short steps keep to more evenly
            self.stride *= max(_PIECE_BYTES // self.block_size, 1)
        self._origin, self._address = stats["origin"], stats.get("keep_socket", "")
        self.polling = self.polling._replace(is_priced=is_url(self._origin))
        self._keeper: Keeper | None = None
        self._evictions_when_kept: int | None = None
        self._replaced = stats["replaced_files"]  # when the keeper last knew each file's key
        self.advice_for_partial = f"start the mount with --keeper {os.geteuid()}"
        if os.geteuid() in stats.get("keepers", ()):
            self.advice_for_partial = "run prefetchd in the mount's network namespace"
            with contextlib.suppress(OSError):
                self._keeper, self.keeps = Keeper(self._address), True

    def names(self, directory: str) -> list[str]:
        os.getxattr(f"{directory}/", attributes.LIST)
        return os.listdir(directory)

    def first_names(self, directory: str) -> tuple[list[str], bool]:
        has_more = os.getxattr(f"{directory}/", attributes.LIST_FIRST)
        return os.listdir(directory), not has_more

    def signature(self, path: str, is_file: bool = False) -> object:
        (directory, name), look = os.path.split(path), _LOOKS[is_file]
        try:
            key = os.getxattr(f"{directory}/", f"{look}.{name}")
        except OSError as error:
            # A name too long for an attribute, or a directory that may be entered and not read.
            if error.errno not in (errno.ERANGE, errno.EACCES, errno.ENODATA):
                raise
            key = b""
        return key or super().signature(path)

    def keep(self, wants: Iterable[Want]) -> None:
        is_all = self._keeper and self._keeper.keep(wants)
        self._evictions_when_kept = self._stats()["evictions"] if is_all else None

    def _stats(self) -> dict[str, Any]:
        return attributes.stats(self.entry.point)

    def _naming(self, attribute: str, span: Range) -> str:
        size = self.block_size
        return f"{attribute}.{span[0] // size}.{-((span[0] - span[1]) // size)}"

    def statistics(self) -> dict[str, Any]:
        stats = self._stats()
        return {
            name: stats[name]
            for name in ("cached_bytes", "hits", "misses", "evictions", "origin_bytes")
        }

    def fetched_bytes(self) -> int | None:
        return int(self._stats()["origin_bytes"])

    def outage(self) -> str | None:
        return self._stats().get("outage")

    def origin_url(self) -> str | None:
        return self._origin + self.entry.root.rstrip("/") if is_url(self._origin) else None

    def view_socket(self) -> str | None:
        return self._address if self.keeps else None

    def unkept_reads(self, directory: str, since: float) -> dict[str, list[Range]]:
        files = json.loads(os.getxattr(directory, attributes.UNKEPT_READS))
        late = {
            name: [(a, b) for a, b, at in reads if at >= since] for name, reads in files.items()
        }
        return {name: reads for name, reads in late.items() if reads}

    def overhead(self, footprint: Ranges) -> int:
        return ranges_cost(footprint, self.block_size) - total(footprint)

    def pieces(self, file: File, ranges: Ranges) -> Iterable[Range]:
        return split(align(ranges, self.block_size, file.size), self.stride)

    def fetch(self, file: File, piece: Range, advance: Advance, again: bool) -> None:
        os.getxattr(file.real_path, self._naming(attributes.FETCH, piece))
        advance(piece)

    def missing(self, file: File, ranges: Ranges) -> Ranges | None:
        if self._keeper and self._keeper.is_complete(file, ranges):
            return ()
        return self._absent(file, ranges, attributes.CACHED, attributes.MOST_BLOCKS)

    def damaged(self, file: File, ranges: Ranges) -> Ranges | None:
        most = max(_CHECKED_BYTES // self.block_size, 1)
        return self._absent(file, ranges, attributes.CHECKED, min(most, attributes.MOST_BLOCKS))

    def _absent(self, file: File, ranges: Ranges, attribute: str, most: int) -> Ranges:
        size, absent = self.block_size, []
        for start, stop in split(align(ranges, size, file.size), size * most):
            alive()
            name = self._naming(attribute, (start, stop))
            for at, is_cached in enumerate(os.getxattr(file.real_path, name)):
                if not is_cached:
                    absent.append((start + at * size, start + (at + 1) * size))
        return intersect(ranges, merge(absent))

    def review(self) -> bool:
        self.capacity = self._stats()["capacity"]  # by default an estimate, until all is indexed
        return True

    def evictions(self) -> object:
        """Later evictions take no kept block, so they need not put a warm table in doubt.

        A clear always does, since a full disk may have kept it from learning what is kept.
        """
        stats = self._stats()
        if self._keeper and stats["replaced_files"] != self._replaced:
            if not self._keeper.keep_again():  # before the new sign has them fetched again
                self._evictions_when_kept = None
            self._replaced = stats["replaced_files"]
        kept = self._evictions_when_kept
        lost = (stats["evictions"] if kept is None else kept) + stats["damaged_blocks"]
        return lost, stats["clear_mark"], stats["replaced_files"]

    def _is_over_uncached_rclone(self) -> bool:
        under = current_mount(self.entry.source) if self.entry.source[:1] == "/" else None
        if under is None or under.type != "fuse.rclone":
            return False
        return (Options(under).get("vfs-cache-mode") or "off").lower() != "full"

    def findings(self) -> list[Finding]:
        found, stats = (
            [Finding("note", "commits show as soon as its origin shows them")],
            self._stats(),
        )
        if stats["write_errors"]:
            message = f"{stats['write_errors']} blocks could not be written to its cache"
            found.append(Finding("warning", message, "free or repair the cache's disk"))
        if stats["disk_low"]:
            message = "its cache takes no new blocks, since its disk is nearly full"
            found.append(Finding("warning", message, "free a tenth of that disk, or 10 GiB"))
        if not self.keeps:
            message = "this user's daemon could not have it keep blocks"
            found.append(Finding("note", message, self.advice_for_partial))
        if fault := stats["last_fault"]:
            found.append(Finding("note", f"its last fault at the store: {fault}"))
        if self._is_over_uncached_rclone():
            message = "its origin is rclone without a cache, which fetches several times each block"
            fix = "mount the bucket itself: prefetchd mount s3://BUCKET/PREFIX MOUNTPOINT"
            found.append(Finding("warning", message, fix))
        if stats["request_limit"] <= 12:
            message = "the kernel lets 12 reads wait at once, so many misses can delay hits"
            found.append(Finding("note", message, "mount fusectl on /sys/fs/fuse/connections"))
        return found
