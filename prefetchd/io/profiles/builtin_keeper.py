"""Tells the built-in mount which blocks to keep. They stay kept while this connection lasts."""

import json
import os
import socket
from collections import defaultdict
from collections.abc import Iterable

from ...model import File, Want
from ...ranges import Range, Ranges, merge
from ...system import attributes
from ..pool import alive

_FILES_A_LINE = 256


def key_of(file: File) -> str:
    alive()
    return os.getxattr(file.real_path, attributes.KEY).decode()


class Keeper:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._socket.connect(f"\0{address}")
        self._keys: dict[File, str] = {}
        self._kept: dict[str, Ranges] = {}

    def keep(self, wants: Iterable[Want]) -> bool:
        """Sends what has changed. False if some file could not be named, and is not kept."""
        known, self._keys, is_all = self._keys, {}, True
        spans: dict[str, list[Range]] = defaultdict(list)
        for want in wants:
            try:
                key = self._keys.get(want.file) or known.get(want.file) or key_of(want.file)
            except OSError:
                is_all = False
            else:
                self._keys[want.file] = key
                spans[key] += want.cover
        before, self._kept = self._kept, {key: merge(own) for key, own in spans.items()}
        changes = [(key, own) for key, own in self._kept.items() if before.get(key) != own]
        changes += [(key, ()) for key in before.keys() - self._kept.keys()]  # last, to leave no gap
        for at in range(0, len(changes), _FILES_A_LINE):
            self._socket.sendall(
                json.dumps(dict(changes[at : at + _FILES_A_LINE])).encode() + b"\n"
            )
            is_all &= bool(self._socket.recv(1))
            alive()
        return is_all
