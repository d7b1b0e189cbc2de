"""How far each warm is, posted in the directory of its claim for `cache list`."""

import contextlib
import json
import os
import time
from typing import Any

from ..model import TableStatus
from .claims import sweep

_NAME = ".progress"
_KEYS = ("planned_bytes", "admitted_bytes", "done_bytes", "bytes_per_second", "seconds_left")
_POST_SECONDS = 1.0
_STALE_SECONDS = 15.0  # its writer was stopped or killed


class Notice:
    def __init__(self, claim_directory: str) -> None:
        self._path, self._posted_at = f"{claim_directory}/{_NAME}", 0.0

    def post(self, status: TableStatus) -> None:
        """Raises OSError."""
        if status.state not in ("warming", "stalled"):
            posted_at, self._posted_at = self._posted_at, 0.0
            if posted_at:
                os.unlink(self._path)
        elif status.planned_bytes and time.monotonic() > self._posted_at + _POST_SECONDS:
            self._posted_at = time.monotonic()
            with open(f"{self._path}.new", "w") as file:
                json.dump([status.path, {key: getattr(status, key) for key in _KEYS}], file)
            os.rename(file.name, self._path)


def warms(cache_directory: str) -> dict[str, dict[str, Any]]:
    """By table. Of several warms of one, that which has the most left to do."""
    found = []
    for claim in sweep(cache_directory):
        with contextlib.suppress(OSError, ValueError), open(f"{claim}/{_NAME}") as file:
            if os.fstat(file.fileno()).st_mtime > time.time() - _STALE_SECONDS:
                found.append(json.load(file))
    return dict(sorted(found, key=lambda own: own[1]["admitted_bytes"] - own[1]["done_bytes"]))
