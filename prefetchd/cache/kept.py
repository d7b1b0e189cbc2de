"""The list in which a standalone mount tells `cache clear` what its keepers keep.

It counts only while the mount has it locked. Each line replaces the ranges of some objects.
"""

import contextlib
import json
import os
import threading
from collections.abc import Mapping

from ..ranges import Ranges
from . import locks
from .claims import lies_in
from .files import unlink
from .layout import STAGED
from .record import write_all

_LEAST_REWRITTEN_BYTES = 1 << 20


def _path(directory: str) -> str:
    return f"{directory}/objects/kept"


class KeptWriter:
    """Thread-safe."""

    def __init__(self, directory: str, block_size: int) -> None:
        self._path, self._block_size = _path(directory), block_size
        self._lock = threading.Lock()
        self._files: dict[bytes, Ranges] = {}
        self._fd: int | None = None
        self._size = self._most = 0  # of the list, which is written anew beyond that
        self._is_behind = False

    def write(self, changes: Mapping[bytes, Ranges]) -> None:
        """Also makes up for a write that the disk refused, and for a list that was removed."""
        with self._lock:
            for key, ranges in changes.items():
                self._files[key] = ranges
                if not ranges:
                    del self._files[key]
            try:
                fd = self._fd
                if not self._files:
                    self._remove()
                elif fd is None or not self._may_append(fd):
                    self._rewrite()
                elif changes:
                    write_all(fd, line := self._line(changes), self._size)
                    self._size += len(line)
                self._is_behind = False
            except OSError:
                self._is_behind = True

    def close(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._remove()

    def _may_append(self, fd: int) -> bool:
        return not self._is_behind and self._size < self._most and os.fstat(fd).st_nlink > 0

    def _line(self, files: Mapping[bytes, Ranges]) -> bytes:
        named = {key.hex(): ranges for key, ranges in files.items()}
        return json.dumps([self._block_size, named]).encode() + b"\n"

    def _remove(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)
            unlink(self._path)

    def _rewrite(self) -> None:
        line, staged = self._line(self._files), self._path + STAGED
        fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        try:
            locks.take(fd, locks.EXCLUSIVE, 0)
            write_all(fd, line, 0)
            os.rename(staged, self._path)
        except OSError:
            os.close(fd)
            unlink(staged)
            raise
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._size = fd, len(line)
        self._most = max(4 * len(line), _LEAST_REWRITTEN_BYTES)


class KeptReader:
    """What the list said at the last `update`."""

    def __init__(self, directory: str) -> None:
        self._path = _path(directory)
        self._fd: int | None = None
        self._read_to = self._block_size = 0
        self.files: dict[bytes, Ranges] = {}

    def covers(self, key: bytes, number: int) -> bool:
        return lies_in(self.files.get(key, ()), number * self._block_size)

    def update(self) -> None:
        while True:
            if self._fd is None:
                try:
                    self._fd = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
                except FileNotFoundError:
                    return
            # In this order, since a list is unlocked only after the next has taken its name.
            is_live, found = locks.is_held(self._fd, 0), os.fstat(self._fd)
            if found.st_nlink:
                break
            self.close()
        if not is_live:
            self.close()
            return
        new = os.pread(self._fd, max(found.st_size - self._read_to, 0), self._read_to)
        for line in new.split(b"\n")[:-1]:
            self._read_to += len(line) + 1
            self._block_size, named = json.loads(line)
            for name, spans in named.items():
                self.files[key := bytes.fromhex(name)] = tuple(map(tuple, spans))
                if not spans:
                    del self.files[key]

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self._read_to, self.files = None, 0, {}
