"""Where the daemon listens, unless told otherwise."""

from __future__ import annotations

import os

DEFAULT_SOCKET = "/run/prefetchd/control.sock"


def socket_path(given: str | None = None) -> str:
    return os.path.expanduser(given or os.environ.get("PREFETCHD_SOCKET") or DEFAULT_SOCKET)
