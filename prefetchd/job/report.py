"""The one line that tells a job's user whether warming helped."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..settings.units import format_duration, format_size


class Account(NamedTuple):
    """What a warmer knows of the job's time."""

    fetched_bytes: int | None = None
    is_shared: bool = False  # that count is a whole mount's
    unselected: Sequence[str] = ()
    notes: Sequence[str] = ()


UNCACHED = Account(notes=["the job read the table uncached"])


class Report(NamedTuple):
    account: Account
    selected: Sequence[str]
    table: dict[str, Any] | None  # the last status of its warming
    warm_seconds: float | None  # from the start until the warm ended

    def __str__(self) -> str:
        return "; ".join([self._traffic(), *self._warming(), *self._hint(), *self.account.notes])

    def _traffic(self) -> str:
        fetched, table = self.account.fetched_bytes, self.table
        if fetched is None:
            return "nothing counted what came from the store"
        text = f"{format_size(fetched)} came from the store"
        text += " (the whole mount's count)" * self.account.is_shared
        if table and table["missing_bytes"] is not None:
            # A daemon's figure may be of a warm from before this job.
            before = max(table["cache_bytes"] - min(table["missing_bytes"], fetched), 0)
            text += f", and {format_size(before)} was cached already"
        return text

    def _warming(self) -> list[str]:
        if (table := self.table) is None:
            return []
        done, planned, admitted = (
            format_size(table[f"{key}_bytes"]) for key in ("done", "planned", "admitted")
        )
        if table["error"]:
            return [f"warming was {table['state']}: {table['error']['message']}"]
        parts = [
            f"the warm had not ended, at {done}" + f" of {planned}" * bool(table["planned_bytes"])
        ]
        if self.warm_seconds is not None:
            parts = [f"the warm ended after {format_duration(self.warm_seconds)}"]
        if table["shortfall_bytes"]:
            parts.append(f"only {admitted} of {planned} fits, so the job read the rest uncached")
        return parts

    def _hint(self) -> list[str]:
        if not (unselected := self.account.unselected):
            return []
        names = [
            f"`{name}`" if "," in name and "`" not in name else name
            for name in (*self.selected, *unselected)
        ]
        covering = shlex.quote(",".join(dict.fromkeys(names)))
        return [f"read but not selected: {', '.join(unselected)}; use -c {covering}"]
