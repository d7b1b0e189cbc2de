"""The mounts that a worker has met, each with its profile, its slots and its reading threads."""

import itertools
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import MountError, from_os_error
from ..model import Limits, Overhead
from ..system.mountinfo import MountEntry, MountTable
from .pool import Pool
from .profiles import Profile, profile_for
from .slots import Slots

# Caches evict before they are quite full, and the trainer reads other things too.
_SHARE_OF_CACHE = 0.9


@dataclass(slots=True, eq=False)
class Mount:
    id: int
    entry: MountEntry
    configured_as: str | None
    limits: Limits
    profile: Profile
    slots: Slots
    pool: Pool
    alive: bool = True  # False once it is unmounted, mounted over, or has other settings

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        self.slots.count = self.pool.size = limits.concurrency or self.profile.concurrency

    def budgets(self) -> tuple[tuple[str, int], ...]:
        """Each that its blocks count against: a name, and bytes."""
        given, size = self.limits.budget, self.profile.capacity
        budgets = [] if given is None else [(self.configured_as or "", given)]
        if size is not None and given is None:
            budgets.append((self.entry.device, int(size * _SHARE_OF_CACHE)))
        if size is not None:
            budgets.append((self.overhead.budget, size))
        return tuple(budgets)

    @property
    def overhead(self) -> Overhead:
        return Overhead(f"the disk of {self.entry.device}", self.profile.overhead)


class Mounts:
    def __init__(self) -> None:
        self._table = MountTable()
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._known: dict[tuple[MountEntry, str | None], Mount] = {}
        self.limits: Mapping[str, Limits] = {}
        self._private_slot = False

    def configure(self, limits: Mapping[str, Limits], private_slot: bool = False) -> None:
        """`limits` is by directory. Other mounts get their kind's defaults."""
        with self._lock:
            self.limits, self._private_slot = limits, private_slot
            for key, mount in list(self._known.items()):
                new = limits.get(mount.configured_as or "", Limits())
                reassigned = self._table.innermost(mount.configured_as or mount.entry.point, limits)
                reshaped = (new.block_size, new.pad) != (mount.limits.block_size, mount.limits.pad)
                if reshaped or reassigned != mount.configured_as:
                    self._known.pop(key).alive = False
                mount.set_limits(new)

    def refresh(self) -> list[Mount]:
        """Marks the mounts that are gone, and returns the others. Never blocks on one."""
        with self._lock:
            if self._table.refresh():
                for key, mount in list(self._known.items()):
                    if self._table.holding(mount.entry.point) != mount.entry:
                        self._known.pop(key).alive = False
            return list(self._known.values())

    def retire(self, mount: Mount) -> None:
        """It then counts as mounted anew."""
        with self._lock:
            self._known = {key: own for key, own in self._known.items() if own is not mount}
            mount.alive = False

    def entry(self, real_path: str) -> MountEntry:
        return self._table.holding(real_path)

    def configured(self, real_path: str) -> str | None:
        return self._table.innermost(real_path, self.limits)

    def holding(self, real_path: str) -> Mount:
        self.refresh()
        key = entry, configured_as = self.entry(real_path), self.configured(real_path)
        if mount := self._known.get(key):
            return mount
        limits = self.limits.get(configured_as or "", Limits())
        try:
            profile = profile_for(entry, limits)  # asks the mount, so outside the lock
        except OSError as error:
            raise from_os_error(error, entry.point) from None
        with self._lock:
            if self._table.holding(entry.point) != entry:
                raise MountError(f"{entry.point} was unmounted while it was read", entry.point)
            slots, pool = Slots(entry.device, 0, self._private_slot), Pool("reader", 0)
            mount = Mount(next(self._ids), entry, configured_as, limits, profile, slots, pool)
            mount.set_limits(self.limits.get(configured_as or "", limits))
            return self._known.setdefault(key, mount)
