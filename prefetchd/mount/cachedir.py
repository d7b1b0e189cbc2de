"""Claims a cache directory: checks that it is ours, of our format, and not in use."""

import fcntl
import json
import os

from ..errors import MountError, UsageError

FORMAT = 1
MARKER = "prefetchd-cache.json"


def claim(directory: str) -> int:
    """Returns a descriptor that keeps other mounts out of `directory` until it is closed."""
    try:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        names = set(os.listdir(directory)) - {"lost+found", f"{MARKER}.new"}
        if MARKER in names:
            _check_format(directory)
        elif names:
            problem = f'it holds other files, such as "{min(names)}"'
            raise UsageError(f"{directory} is not a prefetchd cache: {problem}; use an empty one")
        else:
            _write_marker(directory)
        os.makedirs(f"{directory}/blocks", mode=0o700, exist_ok=True)
        if os.stat(f"{directory}/blocks").st_uid != os.geteuid():
            raise UsageError(f"{directory} is another user's cache; use one of your own")
        if os.fstat(lock).st_uid == os.geteuid():
            os.fchmod(lock, 0o700)
    except BlockingIOError:
        problem = "is in use by another prefetchd mount; give each its own --cache-dir"
        raise MountError(f"{directory} {problem}", directory) from None
    except OSError as error:
        raise UsageError(f"cannot keep a cache in {directory}: {error.strerror}") from None
    return lock


def _check_format(directory: str) -> None:
    try:
        with open(f"{directory}/{MARKER}", "rb") as file:
            found = json.loads(file.read(4096))["format"]
    except (ValueError, LookupError, TypeError):
        found = "unknown"
    if found != FORMAT:
        raise UsageError(
            f"the cache in {directory} has format {found}, and this prefetchd knows {FORMAT}; "
            "upgrade prefetchd, or empty the directory"
        )


def _write_marker(directory: str) -> None:
    staged = f"{directory}/{MARKER}.new"
    with open(os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump({"format": FORMAT}, file)
        file.flush()
        os.fsync(file.fileno())
    os.rename(staged, f"{directory}/{MARKER}")
