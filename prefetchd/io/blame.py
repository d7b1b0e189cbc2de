"""A mount can give a reader only an errno. The built-in one tells the store's reason if asked."""

import contextlib
import errno
import os
import time

from ..errors import PrefetchError, ReadError, RefusedError, from_os_error
from ..system import attributes
from ..system.mountinfo import current_mount

_RECENT_SECONDS = 5.0


def store_failure(path: str, since: float) -> PrefetchError | None:
    """The last that the mount of `path` has met, if since that time. It may block."""
    with contextlib.suppress(OSError):
        entry = current_mount(os.path.realpath(path))
        stats = attributes.stats(entry.point) if entry.type == "fuse.prefetchd" else {}
        if (failure := stats.get("last_failure")) and failure["at"] >= since:
            return (RefusedError if failure["is_refusal"] else ReadError)(failure["message"], path)
    return None


def explained(error: OSError, path: str) -> PrefetchError:
    """What a failed call on `path` means. It may block."""
    is_vague = error.errno in (errno.EIO, errno.EACCES)
    reason = store_failure(path, time.time() - _RECENT_SECONDS) if is_vague else None
    return reason or from_os_error(error, path)
