"""What tells a job's user whether warming helped: a line for each table, and its figures."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..settings.units import format_duration, format_size


class Account(NamedTuple):
    """What a warmer knows of the job's time."""

    fetched_bytes: int | None = None  # for this job
    mount_bytes: int | None = None  # by a mount that it shares with others
    unselected: Sequence[str] = ()
    notes: Sequence[str] = ()


UNCACHED = Account(notes=["the job read the table uncached"])


class Report(NamedTuple):
    table: str
    version: int | None
    variable: str  # that has its path
    opened: bool | None
    account: Account
    selected: Sequence[str]
    status: dict[str, Any] | None  # the last of its warming
    warm_seconds: float | None  # from the start until the warm ended

    def to_json(self) -> dict[str, Any]:
        status = self.status or {}
        return {
            "table": self.table,
            "version": self.version,
            "opened": self.opened,
            "planned_bytes": status.get("planned_bytes", 0),
            "admitted_bytes": status.get("admitted_bytes", 0),
            "fetched_bytes": self.account.fetched_bytes,
            "already_cached_bytes": self._cached_before(),
            "seconds_to_warm": self.warm_seconds and round(self.warm_seconds, 3),
            "unselected": list(self.account.unselected),
        }

    def __str__(self) -> str:
        parts = *self._neglect(), self._traffic(), *self._warming(), *self._hint()
        return "; ".join([*parts, *self.account.notes])

    def _neglect(self) -> list[str]:
        if self.opened is not False:
            return []
        fix = f"have it open that path, or put {{{self.variable}}} in its arguments"
        return [f"the job never opened ${self.variable}, so the cache did not serve it: {fix}"]

    def _cached_before(self) -> int | None:
        fetched, status = self.account.fetched_bytes, self.status
        if fetched is None or not status or status["missing_bytes"] is None:
            return None
        return max(int(status["cache_bytes"] - min(status["missing_bytes"], fetched)), 0)

    def _traffic(self) -> str:
        shared = self.account.mount_bytes
        if (fetched := self.account.fetched_bytes if shared is None else shared) is None:
            return "nothing counted what came from the store"
        text = f"{format_size(fetched)} came from the store"
        text += " (the whole mount's count)" * (shared is not None)
        if (before := self._cached_before()) is not None:
            text += f", and {format_size(before)} was cached already"
        return text

    def _warming(self) -> list[str]:
        if (table := self.status) is None:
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
