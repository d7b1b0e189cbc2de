"""Tells the built-in mount which blocks to keep. They stay kept while this connection lasts."""

import errno
import json
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...errors import os_error
from ...model import File, Want
from ...ranges import Range, Ranges, merge, subtract
from ...system import attributes
from ..pool import alive

_FILES_A_LINE = 256


def key_of(file: File) -> str:
    alive()
    return os.getxattr(file.real_path, attributes.KEY).decode()


class Keeper:
    """Thread-safe."""

    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.connect(f"\0{address}")
        self._lock = threading.RLock()
        self._wants: Sequence[Want] = ()
        self._keys: dict[File, str] = {}
        self._sent: dict[str, Ranges] = {}
        self._confirmed: dict[str, Ranges] = {}  # the same, except while a change is under way

    def keep(self, wants: Iterable[Want]) -> bool:
        """Sends what has changed. False if some file could not be named, and is not kept."""
        with self._lock:
            self._wants = list(wants)
            known, keys, is_all = self._keys, {}, True
            spans: dict[str, list[Range]] = defaultdict(list)
            for want in self._wants:
                try:
                    key = known[want.file] = known.get(want.file) or key_of(want.file)
                except OSError:
                    is_all = False
                else:
                    keys[want.file] = key
                    spans[key] += want.cover
            self._keys = keys
            self._send({key: merge(own) for key, own in spans.items()})
            return is_all

    def keep_again(self) -> bool:
        """The same files, some of which have other keys now."""
        with self._lock:
            self._keys = {}
            return self.keep(self._wants)

    def _send(self, kept: dict[str, Ranges]) -> None:
        changes = [(key, own) for key, own in kept.items() if self._sent.get(key) != own]
        changes += [(key, ()) for key in self._sent.keys() - kept.keys()]  # last, to leave no gap
        self._confirmed = {}
        for at in range(0, len(changes), _FILES_A_LINE):
            line = dict(changes[at : at + _FILES_A_LINE])
            self._socket.sendall(json.dumps(line).encode() + b"\n")
            if not self._socket.recv(1):
                raise os_error(errno.ENOTCONN)
            self._sent |= line
            alive()
        self._sent, self._confirmed = dict(kept), kept

    def is_complete(self, file: File, ranges: Ranges) -> bool:
        """Whether these are kept, and all that is kept of their file is cached."""
        kept, key = self._confirmed, self._keys.get(file)
        if key is None or subtract(ranges, kept.get(key, ())):
            return False
        alive()
        answer = os.getxattr(file.real_path, attributes.COMPLETE)
        return answer.decode() == key and kept is self._confirmed
