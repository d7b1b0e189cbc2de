"""Claims: the ranges that jobs keep, each listed in a directory that is locked while in use."""

import contextlib
import fcntl
import json
import os
import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from ..ranges import Ranges, merge
from .layout import Shape, ranges_cost
from .ledger import Ledger

if TYPE_CHECKING:
    from .entry import Entry

Steps = Sequence[Sequence[tuple["Entry", Ranges]]]
Claimed = dict[bytes, tuple[Shape, Ranges]]  # whole blocks, by the object's key
_TOKEN = re.compile(r"[0-9a-f]{24}")
_LIST = ".claim"  # a line of JSON for each admission
_AS_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def lies_in(ranges: Ranges, offset: int) -> bool:
    at = bisect_right(ranges, (offset, 2**64))
    return at > 0 and offset < ranges[at - 1][1]


def _lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove_tree(path: str) -> None:
    """A view's directories refuse writes, and its links may lead into a hung mount."""
    os.chmod(path, 0o700)
    with os.scandir(path) as entries:
        found = [(entry.path, entry.is_dir(follow_symlinks=False)) for entry in entries]
    for inner, is_directory in found:
        with contextlib.suppress(FileNotFoundError):
            (_remove_tree if is_directory else os.unlink)(inner)
    os.rmdir(path)


def _remove_unless_live(path: str) -> bool:
    """Returns whether it is live."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(path, _AS_DIRECTORY))
        if not _lock(fd, fcntl.LOCK_EX):
            return _lock(fd, fcntl.LOCK_SH)  # or else someone else is removing it
        _remove_tree(path)
    return False


def sweep(directory: str | os.PathLike[str]) -> list[str]:
    """Removes the claims that nobody holds, with their views. Returns the others' directories."""
    try:
        names = os.listdir(views := f"{os.fspath(directory)}/views")
    except OSError:
        return []
    paths = (f"{views}/{name}" for name in names if _TOKEN.fullmatch(name))
    return [path for path in paths if _remove_unless_live(path)]


class Claims:
    """All live claims together, as last read. Thread-safe."""

    def __init__(self, directory: str, news: Callable[[], bytes]) -> None:
        """What `news` gives changes whenever a claim does."""
        self._directory, self._latest_news = directory, news
        self._lock = threading.Lock()
        self._read_to: dict[str, int] = {}  # of each claim's list
        self._news = b""
        self.objects: Claimed = {}
        self.cost = 0
        self.revision = 0

    def covers(self, key: bytes, number: int) -> bool:
        own = self.objects.get(key)
        return own is not None and lies_in(own[1], number * own[0].block_size)

    @property
    def is_outdated(self) -> bool:
        """Only a sweep tells of those that ended with a kill."""
        return self._news != self._latest_news()

    def update(self) -> None:
        if self.is_outdated:
            self.sweep()

    def sweep(self) -> None:
        with self._lock:
            news, live = self._latest_news(), sweep(self._directory)
            has_ended = bool(self._read_to.keys() - live)
            objects, cost = ({}, 0) if has_ended else (self.objects, self.cost)
            read_to = {path: 0 if has_ended else self._read_to.get(path, 0) for path in live}
            has_grown = False
            for path in live:
                for line in _lines(path, read_to[path]):
                    read_to[path] += len(line)
                    cost += _add(objects, line)
                    has_grown = True
            self.objects, self.cost, self._read_to, self._news = objects, cost, read_to, news
            self.revision += has_ended or has_grown


def _lines(directory: str, offset: int) -> list[bytes]:
    try:
        with open(f"{directory}/{_LIST}", "rb") as file:
            file.seek(offset)
            return [line for line in file if line.endswith(b"\n")]
    except FileNotFoundError:
        return []


def _add(objects: Claimed, line: bytes) -> int:
    """Returns how much more they cost."""
    cost = 0
    with contextlib.suppress(ValueError):  # a line that a full disk cut short
        for name, size, block_size, spans in json.loads(line):
            key = bytes.fromhex(name)
            shape, before = objects.get(key) or (Shape(key, size, block_size), ())
            objects[key] = shape, (after := merge([*before, *map(tuple, spans)]))
            cost += ranges_cost(after, block_size) - ranges_cost(before, block_size)
    return cost


class Claim:
    """It lives while any process has a shared `flock` on its directory."""

    def __init__(
        self,
        cache_directory: str,
        ledger: Ledger,
        admit: Callable[[Steps, Callable[[Claimed], None]], int],
    ) -> None:
        self._ledger, self._admit = ledger, admit
        while True:  # a sweep may get to it before we do
            self.directory = f"{cache_directory}/views/{os.urandom(12).hex()}"
            os.mkdir(self.directory, 0o700)
            with contextlib.suppress(FileNotFoundError):
                self.descriptor = os.open(self.directory, _AS_DIRECTORY)
                if _lock(self.descriptor, fcntl.LOCK_SH) and os.path.isdir(self.directory):
                    break
                os.close(self.descriptor)
        try:  # now, since the directory may be made read-only
            os.close(os.open(f"{self.directory}/{_LIST}", os.O_WRONLY | os.O_CREAT, 0o600))
        except OSError:
            self.close()
            raise

    def admit(self, steps: Steps) -> int:
        """Adds as many of the first steps as fit beside all live claims. Returns how many."""
        try:
            return self._admit(steps, self._write)
        except OSError:  # the disk is full, or the cache was cleared
            return 0

    def _write(self, added: Mapping[bytes, tuple[Shape, Ranges]]) -> None:
        rows = [(key.hex(), own.size, own.block_size, spans) for key, (own, spans) in added.items()]
        with open(os.open(f"{self.directory}/{_LIST}", os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(f"\n{json.dumps(rows)}\n")
        self._ledger.announce()

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
            _remove_unless_live(self.directory)
            with contextlib.suppress(OSError):
                self._ledger.announce()
