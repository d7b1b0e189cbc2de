"""A cache, as one of the processes that use it sees it. Thread-safe."""

import contextlib
import os
import threading

from ..errors import UsageError
from .claims import Claim
from .directory import Directory
from .entry import Entry
from .eviction import Kept, Need
from .layout import Shape
from .space import Space

_SHARE_FOR_JOBS, _SHARE_FOR_A_MOUNT = 0.5, 0.8
_COUNT_SECONDS = 0.1  # a small cache is counted before it is used, and a large one while it is
_LAST_SAVE_SECONDS = 5.0


class Cache:
    def __init__(
        self,
        directory: str | os.PathLike[str],
        size: int | None,
        block_size: int = 1 << 20,
        *,
        kept: Kept | None = None,
        idle_seconds: float = 3600.0,
        lets_others_in: bool = False,
    ) -> None:
        """Other processes cannot see what is `kept`, so with that the directory is ours alone.

        If it `lets_others_in`, they can reach the views that admit them, and nothing else.
        """
        self.directory, self.block_size = os.path.realpath(directory), block_size
        alone = kept is not None
        share = _SHARE_FOR_A_MOUNT if alone else _SHARE_FOR_JOBS
        try:
            with contextlib.ExitStack() as stack:
                self._home = Directory(self.directory, alone, 0o711 if lets_others_in else 0o700)
                stack.callback(self._home.close)
                self.space = Space(self._home, size, share, kept or Kept(), idle_seconds)
                stack.callback(self.space.ledger.close)
                self.sweep()
                self.space.ledger.in_doubt()  # which finds what kills have left
                stack.pop_all()
        except OSError as error:
            problem = f"cannot keep a cache in {self.directory}: {error.strerror}"
            raise UsageError(f"{problem}; name another with --cache-dir") from None
        self._counter = threading.Thread(target=self._count, args=(alone,), daemon=True)
        self._counter.start()
        self._counter.join(_COUNT_SECONDS)

    def _count(self, alone: bool) -> None:
        space = self.space
        with contextlib.suppress(OSError):  # it was closed meanwhile
            with space.ledger.counting() as shards:
                space.recount(shards)
            if alone:  # a job has yet to say what it wants to stay
                space.make_room(0, Need.KEEPER, lambda: space.used <= space.capacity)

    @property
    def is_counting(self) -> bool:
        """Until that ends, the cache may hold more than it knows of."""
        return self._counter.is_alive()

    @property
    def size(self) -> int:
        """The one that was given, or the default."""
        return self.space.capacity

    @property
    def capacity(self) -> int:
        """What it can hold just now: its size, or less if its disk is short."""
        return max(self.space.limit(), 0)

    @property
    def used(self) -> int:
        return self.space.used

    @property
    def is_disk_low(self) -> bool:
        """Whether less than a tenth of it or 10 GiB is free, whichever is smaller."""
        return self.space.floor.is_crossed

    def give_back(self) -> None:
        """Evicts unclaimed blocks while the disk is low, for about half a second at most."""
        with contextlib.suppress(OSError):  # the disk fails, or the cache was closed
            self.space.give_back()

    def room(self) -> int:
        """What a new claim could be admitted. Each block costs a page more than its bytes."""
        return self.space.room()

    def entry(self, key: bytes, size: int, name: str, table: str = "") -> Entry:
        """`name` is the object's URL or path."""
        return Entry(self.space, Shape(key, size, self.block_size), name, table)

    def claim(self) -> Claim:
        self.space.restore()
        if not os.path.isdir(f"{self.directory}/views"):
            self._home.prepare()
        return Claim(self.directory, self.space.ledger, self.space.admit)

    def sweep(self) -> None:
        """Removes the claims that nobody holds, with their views."""
        self.space.claims.sweep()

    def close(self) -> None:
        self.space.uses.save(_LAST_SAVE_SECONDS)
        self.space.ledger.close()
        self._home.close()
