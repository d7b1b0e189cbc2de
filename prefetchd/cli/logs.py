"""Logging for the commands that run as services."""

import logging
import os
import sys

from ..settings.units import printable

_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


class _Formatter(logging.Formatter):
    """One line an event. The journal adds its own time, and takes the priority from a prefix."""

    def __init__(self, journal: bool) -> None:
        super().__init__()
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        if self._journal:
            prefix = f"<{_PRIORITIES.get(record.levelno, 3)}>"
        else:
            prefix = f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S')} {record.levelname.lower()} "
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        lines = [record.getMessage(), *(trace or getattr(record, "trace", "")).splitlines()]
        return "\n".join(prefix + printable(line) for line in lines)


def start_logging() -> None:
    stderr = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    handler.setFormatter(_Formatter(journal))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
