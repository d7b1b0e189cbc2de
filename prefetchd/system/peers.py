"""Who is at the other end of a local socket, as the kernel tells it."""

import contextlib
import socket
import struct
from typing import Protocol

from ..model import User

_SO_PEERGROUPS = 59
_MOST_BYTES = 1024  # all that Python will ask for: 256 groups


class _Socket(Protocol):
    def getsockopt(self, level: int, option: int, length: int, /) -> bytes: ...


def peer_of(connection: _Socket) -> User:
    _, uid, gid = struct.unpack(
        "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    groups = {gid}
    with contextlib.suppress(OSError):
        groups |= set(
            memoryview(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MOST_BYTES)).cast(
                "I"
            )
        )
    return User(uid, tuple(sorted(groups)))
