"""The worker and the mount that all of a job's tables in buckets share."""

import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..cache.places import cache_directory
from ..errors import MountError, PrefetchError
from ..model import Policy, TableStatus
from ..worker.messages import Query
from ..worker.oneshot import OwnWorker
from .ask import Ask, Warn
from .mount import OwnMount, has_fuse

_LONGEST_REST_SECONDS = 30.0
_ENDING_SECONDS = 3.0


class Crew:
    def __init__(self, ask: Ask, tables: Sequence[str], warn: Warn) -> None:
        self._ask, self._warn, self._ids = ask, warn, itertools.count()
        self.place = cache_directory(ask.cache_dir)
        self.cache = self.place.directory, ask.cache_size
        if self.place.note:
            warn(self.place.note)
        self.worker = OwnWorker(None, ask.variables, warn)
        self.generation = 0  # of the worker
        self.mount_died = self._is_mounted = False
        self._rest_until, self._rest_seconds = 0.0, 0.1
        self._mount: OwnMount | None = None
        if has_fuse():
            with contextlib.suppress(OSError):  # such as no directory to mount on
                self._mount = OwnMount(tables, *self.cache, ask.variables, ask.lifeline)

    def query(
        self,
        name: str,
        subject: Policy,
        timeout: float | None,
        *details: object,
        progress: Callable[[list[TableStatus]], None] | None = None,
    ) -> Any:
        return self.worker.ask(Query(next(self._ids), name, subject, details), timeout, progress)

    def mount_point(self) -> str | None:
        """At first it waits for the mount. None if there is none."""
        try:
            if self._mount and not self._is_mounted:
                self._mount.await_mounting(self._ask.seconds_left())
                self._is_mounted = True
        except MountError as error:
            self.end_mount()
            self._warn(f"going on without FUSE: {error}")
        return self._mount.point if self._mount else None

    def mount_stats(self) -> dict[str, Any] | None:
        """None if there is no mount, and empty if it has died."""
        self._relay_warnings()
        return self._mount.stats() if self._mount else None

    def end_mount(self) -> None:
        mount, self._mount = self._mount, None
        if mount:
            mount.close()

    def _relay_warnings(self) -> None:
        for warning in self._mount.warnings() if self._mount else ():
            self._warn(warning)

    def tend(self) -> None:
        """A worker or a mount that has died is replaced, but ever later if they keep dying."""
        self._relay_warnings()
        if time.monotonic() < self._rest_until:
            return
        if has_died := bool(self._mount and self._mount.revive()):
            self.mount_died = True
        try:
            self.worker.listen()
        except PrefetchError:
            has_died, dead = True, self.worker
            dead.close()
            self.worker = OwnWorker(None, self._ask.variables, self._warn)
            self.worker.read_bytes += dead.read_bytes
            self.generation += 1
        if has_died:
            self._rest_until = time.monotonic() + self._rest_seconds
            self._rest_seconds = min(2 * self._rest_seconds, _LONGEST_REST_SECONDS)

    def close(self) -> None:
        self.worker.close(_ENDING_SECONDS)  # it has the views' locks until it is gone
        self.end_mount()
