"""Walks the cache's objects, and corrects the ledger by what is there."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from . import format1, locks
from .files import GATE, unlink
from .layout import RECORD, STAGED, data_path
from .ledger import Ledger
from .record import Record, reading
from .shedding import shed

_KEY = re.compile(rf"([0-9a-f]{{32}})({re.escape(RECORD)}|{re.escape(STAGED)})?")
_ROUNDS = 3


def records(directory: str, shard: int) -> Iterator[Record]:
    """Each is open until the next is asked for. Removes the files that kills have left over."""
    try:
        names = os.listdir(f"{directory}/objects/{shard:02x}")
    except OSError:
        return
    known = set(names)
    for name in filter(None, map(_KEY.fullmatch, names)):
        path = data_path(directory, key := bytes.fromhex(name[1]))
        with contextlib.suppress(OSError):
            if name[2] == RECORD:
                with reading(path + RECORD, key) as record:
                    if record:
                        yield record
                    else:
                        _remove_unless_open(path, key, whole=True)
            elif name[2] or name[1] + RECORD not in known:
                _remove_unless_open(path, key, whole=not name[2])


def _remove_unless_open(path: str, key: bytes, whole: bool) -> None:
    """A copy that was begun, or else the `whole` of an object that has no valid record."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if locks.take(fd, locks.EXCLUSIVE, GATE, 0) and os.fstat(fd).st_nlink:
            with reading(path + RECORD, key) as record:
                unlink(path + STAGED, *([path + RECORD, path] if whole and not record else []))
    finally:
        os.close(fd)


def recount(
    directory: str, old_roots: Sequence[str], ledger: Ledger, shards: Iterable[int]
) -> None:
    """A shard that keeps changing gets an estimate, and stays in doubt."""
    empty = []

    def count(shard: int) -> tuple[int, int]:
        size = blocks = 0
        for record in records(directory, shard):
            cost, taken = record.held()
            size, blocks = size + cost, blocks + taken
            if not taken:
                empty.append(record.shape)
        for block in format1.listed(old_roots, shard):
            size, blocks = size + block.cost, blocks + 1
        return size, blocks

    for left in reversed(range(_ROUNDS)):
        shards = [shard for shard in shards if not ledger.recount(shard, count, not left)]
    for shape in empty:
        shed(data_path(directory, shape.key), shape, ledger, (), lambda *_: False)
