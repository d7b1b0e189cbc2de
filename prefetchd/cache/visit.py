"""Opens a cache to list or clear it, whoever is using it. Nothing is created or converted."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import DeniedError, UsageError
from .directory import MARKER, OF_A_BUCKET, checked_format, format_of

_AS_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class Visit(NamedTuple):
    path: str  # which leads there only for this process, and while the visit lasts
    old_roots: list[str]  # the directories of format 1's blocks
    locked_roots: list[str]  # more of those, which an older mount is using


@contextlib.contextmanager
def visiting(directory: str) -> Iterator[Visit | None]:
    """None if there is no such directory. Root acts as the cache's owner until the visit ends."""
    try:
        with contextlib.ExitStack() as stack:
            try:
                stack.callback(os.close, fd := os.open(directory, _AS_DIRECTORY))
            except FileNotFoundError:
                yield None
                return
            path = f"/proc/self/fd/{fd}"  # its owner may not be able to reach it by its name
            checked_format(path, directory, "name a cache's directory with --cache-dir")
            _become_owner(path, directory, stack)
            yield Visit(path, *_old_roots(path, stack))
    except BrokenPipeError:
        raise
    except PermissionError:
        raise _denied(directory) from None
    except OSError as error:
        problem = f"cannot use the cache in {directory}: {error.strerror}"
        raise UsageError(f"{problem}; name a cache's directory with --cache-dir") from None


def _denied(directory: str) -> DeniedError:
    return DeniedError(f"{directory} is another user's cache; run this as that user, or as root")


def _become_owner(path: str, directory: str, stack: contextlib.ExitStack) -> None:
    """So a file that is copied stays the owner's, and no link in the cache lends root's rights."""
    names = sorted(set(os.listdir(path)) - {"lost+found"})
    telling = [name for name in ("objects", "blocks", MARKER) if name in names]
    if not (telling := telling or list(filter(OF_A_BUCKET.fullmatch, names))):
        return
    found = os.lstat(f"{path}/{telling[0]}")
    if found.st_uid == os.geteuid():
        return
    if os.geteuid():
        raise _denied(directory)
    with contextlib.suppress(PermissionError):  # as in some user namespaces
        groups = os.getgroups()
        os.setgroups([])
        stack.callback(os.setgroups, groups)
    stack.callback(os.setegid, os.getegid())
    os.setegid(found.st_gid)
    stack.callback(os.seteuid, 0)
    os.seteuid(found.st_uid)


def _old_roots(path: str, stack: contextlib.ExitStack) -> tuple[list[str], list[str]]:
    """Those that are free stay locked, so that no older mount starts on them meanwhile."""
    free: list[str] = []
    locked: list[str] = []
    inner = sorted(filter(OF_A_BUCKET.fullmatch, os.listdir(path)))
    for home in (path, *(f"{path}/{name}" for name in inner)):
        with contextlib.suppress(OSError):
            if format_of(home) == 1:
                stack.callback(os.close, fd := os.open(home, _AS_DIRECTORY))
                try:
                    fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    locked.append(f"{home}/blocks")
                    continue
            elif home != path:
                continue
            if os.path.isdir(f"{home}/blocks"):
                free.append(f"{home}/blocks")
    return free, locked
