"""rclone's cache directory: a sparse file for each file, and a list of the ranges in it."""

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Callable

from inotify_simple import INotify, flags

from ...model import File
from ...ranges import Ranges, merge
from ...system.mountinfo import MountEntry


class CacheDirectory:
    def __init__(self, path: str, entry: MountEntry) -> None:
        self.path, self._entry = path, entry
        # `s3:bucket/x` is cached under `s3/bucket/x`, and a plain directory under `local/`.
        match = re.fullmatch(r"(:?[^:/]+):(.*)", entry.source)
        self._remote = f"{match[1]}/{match[2]}" if match else f"local/{entry.source}"

    def is_readable(self) -> bool:
        try:
            os.close(os.open(f"{self.path}/vfs/{self._remote}", os.O_RDONLY | os.O_DIRECTORY))
        except OSError:
            return False
        return True

    def free_bytes(self) -> int:
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize

    def data_of(self, file: File, tree: str = "vfs") -> str | None:
        """None for a name that rclone would spell in another way."""
        name = f"{self._remote}/{self._entry.root}/{file.real_path[len(self._entry.point) :]}"
        respelled = not name.isprintable() or re.search("[\uff00-\uffef\u201b]", name)
        return None if respelled else f"{self.path}/{tree}/{name}"

    def listed(self, file: File) -> tuple[Ranges, float]:
        """The ranges that rclone believed it had when it last closed the file, and the time."""
        for _ in range(20):
            try:
                with open(self.data_of(file, "vfsMeta") or "", "rb") as listing:
                    saved_at = os.fstat(listing.fileno()).st_mtime
                    spans = json.load(listing)["Rs"] or ()
                return merge((span["Pos"], span["Pos"] + span["Size"]) for span in spans), saved_at
            except ValueError:  # it is rewritten in place at every close
                time.sleep(0.005)
            except (OSError, LookupError, TypeError):
                break
        return (), 0.0

    def serves(self, file: File, read: Callable[[], None]) -> bool:
        """Whether `read`, which goes through the mount, makes anyone read this cache's copy."""
        with contextlib.closing(INotify()) as inotify:
            try:
                inotify.add_watch(self.data_of(file) or "", flags.ACCESS)
            except FileNotFoundError:
                return False
            read()
            return any(event.mask & flags.ACCESS for event in inotify.read(timeout=0))


def extents(path: str, size: int) -> Ranges:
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
