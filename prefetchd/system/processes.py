"""Tells a process from a later one with the same id."""

import contextlib


def start_time(pid: int) -> int | None:
    """None once it has ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        # Its other threads may outlast the first, and with them its locks.
        return None if fields[0] == b"Z" and int(fields[17]) <= 1 else int(fields[19])
    return None
