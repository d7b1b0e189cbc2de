"""Has the built-in mount make a view. Every failure is an OSError."""

import base64
import errno
import json
import socket
from collections.abc import Mapping
from itertools import islice
from typing import Any

from ...model import FilePlan
from ..pool import alive
from .builtin_keeper import key_of

_PIECE_BYTES = 4 << 20
_NAMES_A_LINE = 256


class MountsView:
    """Names are from the directory that holds the view."""

    def __init__(self, address: str, uid: int) -> None:
        self._address = address
        self.directory: str = self._ask("make", uid)["directory"]

    def write(self, name: str, data: bytes) -> None:
        for at in range(0, len(data) or 1, _PIECE_BYTES):
            piece = base64.b64encode(data[at : at + _PIECE_BYTES]).decode()
            self._ask("write", self.directory, [name, piece, at + _PIECE_BYTES >= len(data)])

    def point(self, targets: Mapping[str, str]) -> None:
        self._in_lines("point", targets)

    def link(self, links: Mapping[str, tuple[str, Mapping[str, FilePlan]]]) -> None:
        """Each name, with its target and contents, is linked as soon as the cache holds those."""
        described = {
            name: [target, {n: [key_of(p.file), p.size, p.ranges] for n, p in contents.items()}]
            for name, (target, contents) in links.items()
        }
        self._in_lines("link", described)

    def check(self) -> None:
        """Fails once the view is gone."""
        self._ask("point", self.directory, {})

    def _in_lines(self, verb: str, values: Mapping[str, Any]) -> None:
        left = iter(values.items())
        while some := dict(islice(left, _NAMES_A_LINE)):
            self._ask(verb, self.directory, some)

    def _ask(self, *request: object) -> dict[str, Any]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as link:
            link.connect(f"\0{self._address}")
            link.sendall(json.dumps(request).encode() + b"\n")
            with link.makefile("rb") as lines:
                reply: dict[str, Any] = json.loads(lines.readline() or '{"error": "it hung up"}')
        alive()
        if "error" in reply:
            raise OSError(errno.EIO, reply["error"])
        return reply
