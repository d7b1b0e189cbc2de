"""Says in the log what changed for each table, once."""

import logging
import time
from math import inf
from typing import NamedTuple

from ..core.requests import Key
from ..model import TableStatus
from ..settings.units import format_size

log = logging.getLogger(__name__)
_MOST_REMEMBERED = 100_000
_DOUBT_SECONDS = 60.0  # a cache that is always evicting raises a doubt every few seconds


class _Said(NamedTuple):
    news: object = None
    warnings: tuple[str, ...] = ()
    verified: bool = False
    doubted_at: float = -inf


class Journal:
    def __init__(self) -> None:
        self._said: dict[Key, _Said] = {}

    def note(self, key: Key, status: TableStatus | None) -> None:
        """Retries pass through `warming`, so that state is not news; nor is a fault repeated."""
        if len(self._said) > _MOST_REMEMBERED:
            self._said.clear()
        said = self._said.pop(key, _Said())
        if status is None:
            return
        if status.state == "warming" or (status.state == "waiting" and not status.error):
            self._said[key] = said._replace(verified=False)
            return
        for warning in status.warnings:
            if warning not in said.warnings:
                log.warning("%s: %s", key, warning)
        news = (status.state, status.error.kind if status.error else status.version)
        doubts = news == said.news and said.verified and not status.verified
        if doubts and time.monotonic() < said.doubted_at + _DOUBT_SECONDS:
            self._said[key] = said
            return
        doubted_at = time.monotonic() if doubts else said.doubted_at
        self._said[key] = _Said(news, status.warnings, status.verified, doubted_at)
        if status.error and news != said.news:
            level = logging.ERROR if status.state == "failed" else logging.WARNING
            log.log(level, "%s state=%s: %s", key, status.state, status.error)
        elif news != said.news or status.verified != said.verified:
            size, verified = format_size(status.planned_bytes), str(status.verified).lower()
            details = f'version={status.version} planned="{size}" verified={verified}'
            why = f": {status.why_unverified}" if status.why_unverified else ""
            log.info("%s state=%s %s%s", key, status.state, details, why)
