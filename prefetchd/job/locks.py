"""The locks that keep a job's directories: that of its view and claim, and that of its mount."""

import fcntl
import os
import tempfile


def runtime_directory() -> str:
    given = os.environ.get("XDG_RUNTIME_DIR", "")
    return os.path.realpath(given if os.access(given, os.W_OK) else tempfile.gettempdir())


def hold(directory: str) -> int | None:
    """A descriptor that keeps it while any process has that open. None if it is out of reach."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if os.fstat(descriptor).st_nlink:
            return descriptor
    except OSError:
        pass  # it is being removed
    os.close(descriptor)
    return None
