"""Says now and then how far a warm is, in whole lines, since the job may be writing too."""

from __future__ import annotations

import contextlib
import sys
import time

from ..settings.units import format_duration, format_size, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FIRST_SECONDS = 3.0
_LONGEST_PAUSE_SECONDS = 60.0


def amounts(tables: list[dict[str, Any]]) -> tuple[int, int]:
    """The bytes that are read, and those that are to be."""
    wanted = sum(table.get("admitted_bytes") or table["planned_bytes"] for table in tables)
    return sum(table["done_bytes"] for table in tables), wanted


def describe(tables: list[dict[str, Any]]) -> str:
    """Such as "1.0 GiB of 4.0 GiB, 200.0 MiB/s, 15s left"."""
    (done, planned), rate = amounts(tables), sum(t["bytes_per_second"] or 0 for t in tables)
    text = f"{format_size(done)} of {format_size(planned)}"
    if rate:
        text += f", {format_size(rate)}/s, {format_duration((planned - done) / rate)} left"
    return text


def say(text: str, beside_a_job: bool = False) -> None:
    """In one write. On a terminal, a job's own bar may have left the cursor in mid-line."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # a closed stderr, or none
        start = "\n" * (beside_a_job and sys.stderr.isatty())
        sys.stderr.write(f"{start}prefetchd: {printable(text)}\n")
        sys.stderr.flush()


class Bulletins:
    def __init__(self) -> None:
        self._pause = _FIRST_SECONDS
        self._due_at = time.monotonic() + self._pause
        self._has_spoken = False
        self._error: object = None

    def show(self, tables: list[dict[str, Any]]) -> None:
        behind = [table for table in tables if table["state"] not in ("warm", "partial")]
        if behind and time.monotonic() >= self._due_at:
            error = next((table["error"] for table in behind if table["error"]), None)
            if not error:
                say(f"warming: {describe(tables)}", beside_a_job=True)
            elif error != self._error:  # which may last as long as the job
                say(f"not warm yet: {error['message']}", beside_a_job=True)
            self._error = error
            self._pause, self._has_spoken = min(2 * self._pause, _LONGEST_PAUSE_SECONDS), True
            self._due_at = time.monotonic() + self._pause
        elif tables and not behind and self._has_spoken:
            say(f"the warm has ended, with {format_size(amounts(tables)[0])}", beside_a_job=True)
            self._has_spoken = False
