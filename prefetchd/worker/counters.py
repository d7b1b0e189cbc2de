"""Reads the built-in mounts' own counters for the metrics, in a thread that a hung one may hold."""

import contextlib
import threading
import time
from typing import NoReturn

from ..io.mounts import Mounts

_SECONDS = 2.0


class MountCounters:
    def __init__(self, mounts: Mounts) -> None:
        self._mounts = mounts
        self.latest: dict[str, dict[str, int]] = {}  # by mount point
        threading.Thread(target=self._run, name="counters", daemon=True).start()

    def _run(self) -> NoReturn:
        while True:
            found = {}
            for mount in self._mounts.refresh():
                with contextlib.suppress(OSError):
                    if mount.profile.kind == "prefetchd":
                        found[mount.entry.point] = mount.profile.statistics()
            self.latest = found
            time.sleep(_SECONDS)
