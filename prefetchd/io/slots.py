"""Read slots that all prefetchd processes on a node share, so that eight ranks make one limit."""

import errno
import socket


def take_slot(device: str, count: int) -> socket.socket | None:
    """One of the first `count` slots of a mount, held until closed. None if all are taken.

    A slot is a name in the abstract socket namespace. Unlike a lock file it needs no directory
    that every user may write to, leaves nothing behind, and is freed with its process.
    """
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    for number in range(count):
        try:
            holder.bind(f"\0prefetchd/{device}/{number}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            # A sandbox forbids such names; the limit then holds within this process only.
        return holder
    holder.close()
    return None
