"""Removes objects at a user's word, all but the blocks that someone keeps."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from . import format1
from .inventory import Item, Reason, Users, last_use, old_blocks
from .layout import RECORD, Shape, data_path
from .ledger import Ledger, mark_cleared
from .record import reading
from .shedding import shed
from .visit import Visit


@dataclass(slots=True)
class Outcome:
    cleared: int = 0
    left: Counter[Reason] = field(default_factory=Counter)  # bytes


class _LateLedger:
    """An account takes room, which a full disk has only once something has been cleared."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._ledger: Ledger | None = None
        self._owed: list[tuple[int, int, int]] = []
        self.removed_bytes = 0

    def _opened(self) -> Ledger | None:
        """Where there is no ledger, the next to use the cache counts it."""
        if self._ledger is None and os.path.exists(self.path):
            with contextlib.suppress(OSError):
                self._ledger = Ledger(self.path, None)
        while self._ledger and self._owed:
            self._ledger.add(*self._owed.pop())
        return self._ledger

    @contextlib.contextmanager
    def changing(self, shard: int) -> Iterator[None]:
        ledger = self._opened()
        with ledger.changing(shard) if ledger else contextlib.nullcontext():
            yield

    def add(self, shard: int, size: int, blocks: int) -> bool:
        self.removed_bytes -= size
        if self._ledger:
            return self._ledger.add(shard, size, blocks)
        self._owed.append((shard, size, blocks))
        return True

    def doubt(self, shard: int) -> None:
        if ledger := self._opened():
            ledger.doubt(shard)

    def close(self) -> None:
        if ledger := self._opened() if self._owed else self._ledger:
            ledger.close()


class Clearing:
    def __init__(self, visit: Visit, unused_since_ns: int | None = None) -> None:
        """An object that has been used after that time stays."""
        self._visit, self._since_ns = visit, unused_since_ns
        self._users = Users(visit.path)
        self._ledger = _LateLedger(f"{visit.path}/objects/ledger")

    def close(self) -> None:
        self._users.close()
        self._ledger.close()

    def clear(self, item: Item, outcome: Outcome) -> None:
        """Adds to `outcome`."""
        before = self._ledger.removed_bytes
        outcome.left += self._clear_object(item.shape) if item.shape else self._clear_format_1()
        outcome.cleared += self._ledger.removed_bytes - before

    def _clear_object(self, shape: Shape) -> Counter[Reason]:
        def may_go(number: int, mark: int, used_ns: int) -> bool:
            # Nobody can check the object until we are done. So a claim that is not there yet will
            # find its blocks gone, and so will a daemon that looks again because of the mark.
            if not asked:
                self._users.update()
            goes = self._users.reason(key, number) is None
            if goes and True not in asked:
                mark_cleared(self._ledger.path)
            asked.add(goes)
            return goes

        asked: set[bool] = set()
        key, path = shape.key, data_path(self._visit.path, shape.key)
        with reading(path + RECORD, key) as record:
            is_due = record and (self._since_ns is None or last_use(record) <= self._since_ns)
        if is_due and not _is_linked(path):
            shed(path, shape, self._ledger, range(shape.count), may_go, may_copy=True)
        left: Counter[Reason] = Counter()
        with reading(path + RECORD, key) as record:
            otherwise = Reason.JOB if _is_linked(path) else Reason.BUSY
            for number in record.taken() if record else ():
                left[self._users.reason(key, number) or otherwise] += shape.cost([number])
        return left

    def _clear_format_1(self) -> Counter[Reason]:
        """Whoever vouches for a block has moved it to its object's file, so no mark is needed."""
        left: Counter[Reason] = Counter()
        for block in old_blocks(self._visit.locked_roots):
            left[Reason.OLDER_MOUNT] += block.cost
        for block in old_blocks(self._visit.old_roots):
            self._users.update()
            if reason := self._users.reason(block.key, block.number):
                left[reason] += block.cost
            elif format1.remove(block, self._ledger):
                # It was not counted if an older mount had it then.
                self._ledger.doubt(block.key[0])
            elif os.path.lexists(block.path):
                left[Reason.BUSY] += block.cost
        return left


def _is_linked(path: str) -> bool:
    try:
        return os.lstat(path).st_nlink > 1
    except FileNotFoundError:
        return False
