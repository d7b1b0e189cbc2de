"""The blocks that keepers have asked the mount not to evict."""

from collections.abc import Mapping

from ..cache.claims import lies_in
from ..cache.eviction import Kept
from ..ranges import Ranges, merge, subtract, total

Key = bytes


class Keeper:
    def __init__(self) -> None:
        self.files: dict[bytes, Ranges] = {}  # whole blocks, as bytes, by the file's key
        self.is_away = False  # it has gone, and may be back after a restart


class KeptBlocks(Kept):
    """Only the event loop changes it. Any thread may ask."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._keepers: tuple[Keeper, ...] = ()
        self._present: dict[Key, Ranges] = {}  # of all that are not away
        self.bytes = 0  # of those
        self.revision = 0
        self._changed: set[Key] = set()

    def join(self) -> Keeper:
        self._keepers = (*self._keepers, keeper := Keeper())
        return keeper

    def change(self, keeper: Keeper, files: Mapping[Key, Ranges]) -> None:
        for key, ranges in files.items():
            keeper.files[key] = ranges
            if not ranges:
                del keeper.files[key]
            self._recount(key)
        self._changed.update(files)
        self.revision += 1

    def mark_away(self, keeper: Keeper) -> None:
        keeper.is_away = True
        for key in keeper.files:
            self._recount(key)
        self.revision += 1

    def leave(self, keeper: Keeper) -> None:
        self._keepers = tuple(other for other in self._keepers if other is not keeper)
        self._changed.update(keeper.files)
        self.revision += 1

    def take_changes(self) -> dict[Key, Ranges]:
        """What is now kept of each file that has changed, also for keepers that are away."""
        changed, self._changed = self._changed, set()
        return {
            key: merge(span for own in self._keepers for span in own.files.get(key, ()))
            for key in changed
        }

    def _recount(self, key: Key) -> None:
        wishes = [own.files[key] for own in self._keepers if key in own.files and not own.is_away]
        ranges = wishes[0] if len(wishes) == 1 else merge(span for own in wishes for span in own)
        self.bytes += total(ranges) - total(self._present.get(key, ()))
        self._present[key] = ranges
        if not ranges:
            del self._present[key]

    @property
    def has_keeper(self) -> bool:
        return any(not own.is_away for own in self._keepers)

    def ranges(self, key: Key) -> Ranges:
        return self._present.get(key, ())

    def keeps(self, key: Key, ranges: Ranges) -> bool:
        return not subtract(ranges, self._present.get(key, ()))

    def is_kept(self, key: Key, number: int) -> bool:
        return lies_in(self._present.get(key, ()), number * self.block_size)

    def was_kept(self, key: Key, number: int) -> bool:
        start = number * self.block_size
        return any(own.is_away and lies_in(own.files.get(key, ()), start) for own in self._keepers)
