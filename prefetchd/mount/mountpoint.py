"""Gets a directory ready to be mounted on, and tunes the kernel's side of the mount."""

import contextlib
import ctypes
import errno
import logging
import os
import shutil
import subprocess
import tempfile

from ..errors import MountError, UsageError
from ..system.mountinfo import MountEntry, current_mount

log = logging.getLogger(__name__)
TYPE = "fuse.prefetchd"
TUNING_SECONDS = 2.0
_BACKGROUND_REQUESTS = 512
_CONNECTIONS = "/sys/fs/fuse/connections"


def mounted_at(point: str) -> MountEntry | None:
    entry = current_mount(point)
    return entry if entry.point == point else None


def require_fuse() -> None:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise MountError(
            "FUSE is not available: /dev/fuse is absent or closed to this user; install fuse3 "
            "and run `modprobe fuse`, or give the container --device /dev/fuse --cap-add SYS_ADMIN"
        )
    if os.geteuid() and not shutil.which("fusermount3"):
        raise MountError("fusermount3 is not installed; run `apt install fuse3`")


def detach(point: str) -> None:
    """Unmounts lazily, which works on a dead or busy mount too."""
    lazily = 2
    if ctypes.CDLL(None).umount2(os.fsencode(point), lazily) and shutil.which("fusermount3"):
        subprocess.run(["fusermount3", "-uz", point], capture_output=True, check=False)


def clear(point: str, quietly: bool = False) -> None:
    """Clears away a mount whose server was killed. Leaves a live one alone."""
    if (entry := mounted_at(point)) and entry.type == TYPE:
        try:
            os.statvfs(point)  # unlike stat, never answered from the kernel's cache
        except OSError as error:
            if error.errno in (errno.ENOTCONN, errno.ECONNABORTED):
                if not quietly:
                    log.warning("%s was left mounted by a server that died; unmounting it", point)
                detach(point)
        if mounted_at(point) == entry:
            raise MountError(f"{point} is already mounted; stop that prefetchd mount first", point)


def make(point: str) -> None:
    try:
        os.makedirs(point, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot mount on {point}: {error.strerror}; name a directory") from None


def raise_request_limit(point: str) -> int | None:
    """By default 12 reads wait at once, so 12 misses would hold up every hit.

    The limit belongs to the mount's user, but only root can mount the fusectl that shows it.
    """
    if (entry := mounted_at(point)) is None:
        return None
    libc, connection = ctypes.CDLL(None), entry.device.partition(":")[2]
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        # Its answer shows that the kernel has agreed its limits, which would overwrite ours.
        os.statvfs(point)
        directory = _CONNECTIONS
        if not os.path.isdir(f"{directory}/{connection}") and not os.geteuid():
            directory = tempfile.mkdtemp(prefix="prefetchd-fusectl-")
            stack.callback(os.rmdir, directory)
            if libc.mount(b"fusectl", os.fsencode(directory), b"fusectl", 0, None) == 0:
                stack.callback(detach, directory)
        limits = {"max_background": 1, "congestion_threshold": 0.75}
        for name, share in limits.items():
            with open(f"{directory}/{connection}/{name}", "w") as file:
                file.write(str(int(_BACKGROUND_REQUESTS * share)))
        with open(f"{directory}/{connection}/max_background") as file:
            return int(file.read())  # the kernel may allow a plain user less
    return None
