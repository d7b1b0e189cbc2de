"""What a cache holds, object by object, and who is using it."""

import contextlib
import os
import time
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from . import census, format1
from .claims import Claims
from .eviction import WARMED_NS
from .kept import KeptReader
from .layout import SHARDS, Shape, data_path
from .record import Record
from .visit import Visit


class Reason(Enum):
    """Why a block stays."""

    JOB = auto()  # it is claimed, or a view links its file
    DAEMON = auto()
    OLDER_MOUNT = auto()
    BUSY = auto()  # it is being written or was just used, or its file could not be changed


class Item(NamedTuple):
    """One object, or with no `shape`, all blocks of format 1."""

    shape: Shape | None
    name: str
    table: str  # if whoever fetched it knew
    size: int
    used_ns: int
    is_in_use: bool


class Users:
    """The jobs and daemons that keep blocks, as of the last `update`."""

    def __init__(self, path: str) -> None:
        self._claims, self._kept = Claims(path, bytes), KeptReader(path)
        self.update()

    def update(self) -> None:
        """Removes the views of dead jobs."""
        self._claims.sweep()
        self._kept.update()

    def close(self) -> None:
        self._kept.close()

    def want(self, key: bytes) -> bool:
        return key in self._claims.objects or key in self._kept.files

    def reason(self, key: bytes, number: int) -> Reason | None:
        if self._kept.covers(key, number):
            return Reason.DAEMON
        return Reason.JOB if self._claims.covers(key, number) else None


def old_blocks(roots: list[str]) -> Iterator[format1.OldBlock]:
    for shard in range(SHARDS):
        yield from format1.listed(roots, shard, tidying=False)


def last_use(record: Record) -> int:
    """A warmer's blocks are dated ahead, but each use also changes the record."""
    return min(max(record.uses(), default=0), os.fstat(record.fd).st_mtime_ns, time.time_ns())


def items(visit: Visit) -> list[Item]:
    found = []
    with contextlib.closing(Users(visit.path)) as users:
        for shard in range(SHARDS):
            for record in census.records(visit.path, shard):
                with contextlib.suppress(FileNotFoundError):  # it was evicted meanwhile
                    found.append(_item(visit.path, record, users))
        found.append(_old_item(visit, users))
    return [item for item in found if item.size]


def _item(path: str, record: Record, users: Users) -> Item:
    key, used_ns, is_linked = record.shape.key, last_use(record), False
    with contextlib.suppress(FileNotFoundError):
        data = os.lstat(data_path(path, key))
        is_linked = data.st_nlink > 1
        # Reads through a view leave no trace, but the removal of its link does.
        if record.linked_inode() == data.st_ino:
            used_ns = max(used_ns, min(data.st_ctime_ns, time.time_ns()))
    size, _ = record.held()
    return Item(record.shape, *record.names(), size, used_ns, is_linked or users.want(key))


def _old_item(visit: Visit, users: Users) -> Item:
    size = used_ns = 0
    is_in_use, now = bool(visit.locked_roots), time.time_ns()
    for block in old_blocks([*visit.old_roots, *visit.locked_roots]):
        size += block.cost
        used_ns = max(used_ns, block.used_ns - WARMED_NS * (block.used_ns > now))
        is_in_use = is_in_use or users.want(block.key)
    return Item(None, "", "", size, min(used_ns, now), is_in_use)
