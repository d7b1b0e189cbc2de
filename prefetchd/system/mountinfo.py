"""What is mounted where. Reads /proc and /sys alone, so it answers when a mount is hung."""

import contextlib
import os
import re
import select
from collections.abc import Iterable
from typing import NamedTuple

from .source import is_under

_MOUNTINFO = "/proc/self/mountinfo"
_LOCAL_TYPES = frozenset(
    {"btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "rootfs"}
    | {"bcachefs", "squashfs", "tmpfs", "vfat", "xfs", "zfs"}
)
_NETWORK_TYPES = frozenset(
    {"afs", "beegfs", "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2", "panfs"}
    | {"pvfs2", "smb3", "wekafs"}
)


class MountEntry(NamedTuple):
    """One mounting of a filesystem. Mounting it again gives an unequal entry."""

    point: str
    root: str  # the directory of the filesystem that shows at `point`
    type: str
    source: str
    options: tuple[str, ...]
    device: str  # major:minor
    instance: tuple[int, int]

    @property
    def is_local(self) -> bool:
        return self.type in _LOCAL_TYPES

    @property
    def is_fuse(self) -> bool:
        return self.type.partition(".")[0] == "fuse"

    @property
    def is_network(self) -> bool:
        """Any FUSE mount may be, but for the root of a rootless container."""
        return self.type in _NETWORK_TYPES or (self.is_fuse and "overlayfs" not in self.type)

    @property
    def owner(self) -> int | None:
        """The user who made a FUSE mount."""
        return next((int(own[8:]) for own in self.options if own.startswith("user_id=")), None)

    def read_ahead_bytes(self) -> int:
        try:
            with open(f"/sys/class/bdi/{self.device}/read_ahead_kb") as file:
                return int(file.read()) << 10
        except (OSError, ValueError):
            return 128 << 10


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def parse_entry(line: str, generation: int = 0) -> MountEntry:
    head, _, tail = line.partition(" - ")
    mount_id, _, device, root, point, options, *_ = head.split(" ")
    kind, source, more_options = tail.split(" ")[:3]
    entry = MountEntry(
        _unescape(point),
        _unescape(root),
        kind,
        _unescape(source),
        tuple(f"{options},{more_options}".split(",")),
        device,
        (int(mount_id), 0),
    )
    if entry.is_local:
        return entry
    # Successive mounts reuse the id and the device number, but never the inode number of their
    # entry in /sys. Without /sys, any change to the mount table has to count as a remount.
    try:
        serial = os.stat(f"/sys/class/bdi/{device}").st_ino
    except OSError:
        serial = generation if entry.is_fuse else 0
    return entry._replace(instance=(int(mount_id), serial))


class MountTable:
    def __init__(self) -> None:
        self._file = open(_MOUNTINFO, "rb", buffering=0)  # noqa: SIM115
        self._changes = select.poll()
        self._changes.register(self._file, select.POLLPRI)
        self._generation = 0
        self._load()

    def close(self) -> None:
        self._file.close()

    def refresh(self) -> bool:
        """Reads the table again if the kernel says that it changed. Tells whether it did."""
        if changed := bool(self._changes.poll(0)):
            self._load()
        return changed

    def _load(self) -> None:
        self._generation += 1
        self._file.seek(0)
        lines = os.fsdecode(self._file.readall()).split("\n")
        self._by_point = {
            entry.point: entry for entry in (parse_entry(x, self._generation) for x in lines if x)
        }

    def holding(self, path: str) -> MountEntry:
        """The mount that holds `path`, which has no symbolic links in it."""
        by_point = self._by_point
        while path not in by_point and path != "/":
            path = os.path.dirname(path)
        # In a chroot the table may not list the root.
        return by_point.get(path) or MountEntry("/", "/", "unknown", "", (), "0:0", (0, 0))

    def entries(self) -> list[MountEntry]:
        return list(self._by_point.values())

    def resolve_locally(self, path: str) -> str:
        """`path` with the symbolic links that lie on local disks resolved. Cannot block."""
        done, todo, hops = "/", path.split("/"), 0
        while todo and hops < 40:
            step = os.path.normpath(os.path.join(done, todo.pop(0)))
            if self.holding(step).is_local and os.path.islink(step):
                try:
                    target = os.readlink(step)
                except OSError:
                    continue
                todo[:0], hops = target.split("/"), hops + 1
                done = "/" if target.startswith("/") else done
            else:
                done = step
        return done

    def innermost(self, path: str, directories: Iterable[str]) -> str | None:
        """The longest of `directories` that holds `path`, with or without symbolic links."""
        real = self.resolve_locally(path)
        holders = (
            directory
            for directory in directories
            if is_under(path, directory) or is_under(real, self.resolve_locally(directory))
        )
        return max(
            holders, key=lambda directory: len(self.resolve_locally(directory)), default=None
        )


def current_mounts() -> list[MountEntry]:
    with contextlib.closing(MountTable()) as table:
        return table.entries()


def current_mount(path: str) -> MountEntry:
    """The mount that holds `path`, which has no symbolic links in it."""
    with contextlib.closing(MountTable()) as table:
        return table.holding(path)
