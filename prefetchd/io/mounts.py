"""The mounts that a worker has met, each with its profile and its readers."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import from_os_error
from ..model import Limits
from ..system.mountinfo import MountEntry, MountTable
from .pool import Pool
from .profiles import Profile, profile_for


@dataclass(slots=True, eq=False)
class Mount:
    entry: MountEntry
    configured_as: str | None
    limits: Limits
    profile: Profile
    pool: Pool
    alive: bool = True  # False once it is unmounted, mounted over, or has other settings


class Mounts:
    def __init__(self) -> None:
        self._table = MountTable()
        self._lock = threading.Lock()
        self._known: dict[tuple[MountEntry, str | None], Mount] = {}
        self._limits: Mapping[str, Limits] = {}
        self._paused = False

    def configure(self, limits: Mapping[str, Limits], paused: bool = False) -> None:
        """`limits` is by directory. Other mounts get their kind's defaults."""
        with self._lock:
            self._limits, self._paused = limits, paused
            for key, mount in list(self._known.items()):
                new = limits.get(mount.configured_as or "", Limits())
                reassigned = self._table.innermost(mount.configured_as or mount.entry.point, limits)
                reshaped = (new.block_size, new.pad) != (mount.limits.block_size, mount.limits.pad)
                if reshaped or reassigned != mount.configured_as:
                    self._known.pop(key).alive = False
                mount.limits = new
                mount.pool.configure(new.concurrency or mount.profile.concurrency, new.rate, paused)

    def refresh(self) -> None:
        """Marks the mounts that are gone."""
        with self._lock:
            if self._table.refresh():
                for key, mount in list(self._known.items()):
                    if self._table.holding(mount.entry.point) != mount.entry:
                        self._known.pop(key).alive = False

    def entry(self, real_path: str) -> MountEntry:
        return self._table.holding(real_path)

    def configured(self, real_path: str) -> str | None:
        return self._table.innermost(real_path, self._limits)

    def holding(self, real_path: str) -> Mount:
        self.refresh()
        key = entry, configured_as = self.entry(real_path), self.configured(real_path)
        if mount := self._known.get(key):
            return mount
        limits = self._limits.get(configured_as or "", Limits())
        try:
            profile = profile_for(entry, limits)  # asks the mount, so outside the lock
        except OSError as error:
            raise from_os_error(error, entry.point) from None
        concurrency = limits.concurrency or profile.concurrency
        with self._lock:
            pool = Pool(entry.device, concurrency, limits.rate, self._paused)
            mount = Mount(entry, configured_as, limits, profile, pool)
            mount.alive = self._table.holding(entry.point) == entry
            return self._known.setdefault(key, mount) if mount.alive else mount
