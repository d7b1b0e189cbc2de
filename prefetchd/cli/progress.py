"""Shows a warm in progress on stderr: a bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import sys
import time

from ..job.progress import amounts, describe, say
from ..settings.units import format_duration, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BAR_AFTER_SECONDS = 0.2
_FIRST_LINE_SECONDS = 1.0
_LONGEST_LINE_SECONDS = 30.0
_AWAITED = {
    "waiting": "it to appear",
    "failed": "a retry to succeed",
    "stalled": "the mount to answer",
    "paused": "`prefetchd resume`",
}


class Progress:
    def __init__(self, tables: list[dict[str, Any]]) -> None:
        self.tables = tables  # as last shown
        self._terminal = sys.stderr.isatty()
        self._pause = _BAR_AFTER_SECONDS if self._terminal else _FIRST_LINE_SECONDS
        self._due_at = time.monotonic() + self._pause
        self._bar: Any = None
        self._began = time.monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def show(self, tables: list[dict[str, Any]]) -> None:
        self.tables = tables or self.tables
        behind = next(
            (table for table in tables if table["state"] not in ("warm", "partial")), None
        )
        if behind is None or time.monotonic() < self._due_at:
            return
        state, error = behind["state"], behind["error"]
        text = error["message"] if error else describe(tables)
        if state in _AWAITED:
            waited = format_duration(time.monotonic() - self._began)
            text += f"; waiting for {_AWAITED[state]} ({waited} so far)"
        if self._terminal:
            self._draw(state, printable(text))
        else:
            say(f"{state}: {text}")
            self._pause = min(self._pause * 1.5, _LONGEST_LINE_SECONDS)
            self._due_at = time.monotonic() + self._pause

    def _draw(self, state: str, text: str) -> None:
        if self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=24),
                progress.TextColumn("{task.fields[text]}", markup=False),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task(state, text=text)
            self._bar.start()
        done, planned = amounts(self.tables)
        task = self._bar.task_ids[0]
        self._bar.update(task, description=state, completed=done, total=planned or None, text=text)
