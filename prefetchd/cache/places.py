"""Where a job's cache is. Nothing here touches a network disk, which may be hung."""

import contextlib
import os
import tempfile
from typing import NamedTuple

from ..errors import UsageError
from ..system.mountinfo import MountTable


class Place(NamedTuple):
    directory: str
    note: str | None = None  # why it is not where the user would look
    is_named: bool = True  # or else it is a default


def _resolved(path: str) -> tuple[str, str | None]:
    """With the type of its filesystem, if that is a network's."""
    with contextlib.closing(MountTable()) as table:
        entry = table.holding(real := table.resolve_locally(os.path.abspath(path)))
    return real, entry.type if entry.is_network else None


def refuse_network(directory: str) -> str:
    """Returns it with its symbolic links resolved."""
    real, kind = _resolved(directory)
    if kind:
        raise UsageError(
            f"{directory} is on a network or FUSE filesystem ({kind}), where the locks that let "
            "jobs share a cache do not hold between nodes; give --cache-dir one on a local disk"
        )
    return real


def cache_directory(given: str | None) -> Place:
    if named := given or os.environ.get("PREFETCHD_CACHE_DIR"):
        return Place(refuse_network(os.path.expanduser(named)))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    real, kind = _resolved(usual := os.path.join(home, "prefetchd"))
    if not kind:
        return Place(real, is_named=False)
    # Schedulers empty $TMPDIR after each job, so it comes last.
    for parent in ("/var/tmp", "/tmp", None):
        real, other = _resolved(f"{parent or tempfile.gettempdir()}/prefetchd-{os.geteuid()}")
        if not other and os.access(os.path.dirname(real), os.W_OK):
            break
    note = f"{usual} is on a network disk ({kind}), so the cache is in {real}"
    return Place(real, f"{note}; set PREFETCHD_CACHE_DIR to choose another local one", False)
