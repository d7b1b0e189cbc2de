"""Says in the log what changed for each table, once."""

import logging

from ..model import TableStatus
from ..settings.units import format_size
from ..worker.messages import Key

log = logging.getLogger(__name__)
_MOST_REMEMBERED = 100_000


class Journal:
    def __init__(self) -> None:
        self._said: dict[Key, tuple[object, tuple[str, ...]]] = {}

    def note(self, key: Key, status: TableStatus) -> None:
        """Retries pass through `warming`, so that state is not news; nor is a fault repeated."""
        if status.state == "warming" or (status.state == "waiting" and not status.error):
            return
        news = (status.state, status.error.kind if status.error else status.warm_version)
        said, warned = self._said.get(key, (None, ()))
        if len(self._said) > _MOST_REMEMBERED:
            self._said.clear()
        self._said[key] = (news, status.warnings)
        table = f"table={key.name} path={key.path}" + (f" pin={key.pin.version}" if key.pin else "")
        for warning in status.warnings:
            if warning not in warned:
                log.warning("%s: %s", table, warning)
        if news == said:
            return
        if status.error:
            level = logging.ERROR if status.state == "failed" else logging.WARNING
            log.log(level, "%s state=%s: %s", table, status.state, status.error)
        else:
            size, verified = format_size(status.planned_bytes), str(status.verified).lower()
            details = f'version={status.warm_version} planned="{size}" verified={verified}'
            log.info("%s state=%s %s", table, status.state, details)
