"""A local disk, whose only cache is the page cache."""

import errno
import os

from ...model import File, Limits
from ...ranges import Range, Ranges, merge, split
from ...system.mountinfo import MountEntry
from ...system.source import Polling
from ..files import open_for_reading
from .base import Finding, Profile


class Local(Profile):
    kind = "local"
    default_block_size = 4096
    polling = Polling(may_probe=True, directory_times=True)
    lag_seconds = 0.0
    commit_delay_seconds = 0.0
    caches = True
    pad_windows = 0
    evidence = "reads that may not wait for the disk"

    def __init__(self, entry: MountEntry, limits: Limits) -> None:
        super().__init__(entry, limits)
        self.capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def read(self, file: File, span: Range) -> bytes:
        fd = os.open(file.real_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW)
        try:
            data = os.pread(fd, span[1] - span[0], span[0])
        finally:
            os.close(fd)
        return data if len(data) == span[1] - span[0] else super().read(file, span)

    def missing(self, file: File, ranges: Ranges, was_read: bool) -> Ranges | None:
        if self.entry.type in ("tmpfs", "ramfs"):
            return ()
        if not was_read:
            return None
        absent = []
        buffer = memoryview(bytearray(min(self.step, file.size)))
        fd = open_for_reading(file, direct=False)
        try:
            for start, stop in split(ranges, self.step):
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
