"""The blocks that keepers have asked the mount not to evict."""

from bisect import bisect_right
from collections.abc import Mapping

from ..ranges import Ranges, merge, total
from .index import Block, number_of


class Keeper:
    def __init__(self) -> None:
        self.files: dict[bytes, Ranges] = {}  # whole blocks, as bytes, by the file's key
        self.is_away = False  # it has gone, and may be back after a restart


class Keeping:
    """Only the event loop changes it. Any thread may ask."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._keepers: tuple[Keeper, ...] = ()
        self._present: dict[bytes, Ranges] = {}  # of all that are not away
        self.bytes = 0  # of those
        self.revision = 0

    def join(self) -> Keeper:
        self._keepers = (*self._keepers, keeper := Keeper())
        return keeper

    def change(self, keeper: Keeper, files: Mapping[bytes, Ranges]) -> None:
        for key, ranges in files.items():
            keeper.files[key] = ranges
            if not ranges:
                del keeper.files[key]
            self._recount(key)
        self.revision += 1

    def mark_away(self, keeper: Keeper) -> None:
        keeper.is_away = True
        for key in keeper.files:
            self._recount(key)
        self.revision += 1

    def leave(self, keeper: Keeper) -> None:
        self._keepers = tuple(other for other in self._keepers if other is not keeper)
        self.revision += 1

    def _recount(self, key: bytes) -> None:
        wishes = [own.files[key] for own in self._keepers if key in own.files and not own.is_away]
        ranges = wishes[0] if len(wishes) == 1 else merge(span for own in wishes for span in own)
        self.bytes += total(ranges) - total(self._present.get(key, ()))
        self._present[key] = ranges
        if not ranges:
            del self._present[key]

    def is_kept(self, block: Block) -> bool:
        return self._lies_in(self._present, block)

    def was_kept(self, block: Block) -> bool:
        """By a keeper that is away."""
        return any(own.is_away and self._lies_in(own.files, block) for own in self._keepers)

    def _lies_in(self, files: Mapping[bytes, Ranges], block: Block) -> bool:
        if not (ranges := files.get(block[:16])):
            return False
        start = number_of(block) * self.block_size
        at = bisect_right(ranges, (start, 2**64))
        return at > 0 and start < ranges[at - 1][1]
