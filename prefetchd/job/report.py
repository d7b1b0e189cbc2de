"""The one line that tells a job's user whether warming helped."""

import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..model import Traffic
from ..settings.units import format_size


class Report(NamedTuple):
    traffic: Traffic | None
    is_alone: bool  # whether nobody else used the mount meanwhile
    selected: Sequence[str]
    unselected: Sequence[str]
    tables: Sequence[dict[str, Any]]  # the last status of its warming
    fault: str | None

    def __str__(self) -> str:
        parts = ["this mount does not tell what came from the store"]
        if self.traffic:
            fetched, hit, missed = self.traffic
            # What the kernel serves from its page cache never reaches a mount.
            share = (
                f"{100 * hit // (hit + missed)}% of the mount's reads"
                if hit + missed
                else "all reads"
            )
            whose = "" if self.is_alone else " (these counts are the whole mount's)"
            came = f"{format_size(fetched)} came from the store"
            parts = [f"{came}, and {share} were served from cache{whose}"]
        for table in self.tables[:1]:
            done, planned = (format_size(table[key]) for key in ("done_bytes", "planned_bytes"))
            if table["error"]:
                parts.append(f"warming was {table['state']}: {table['error']['message']}")
            elif table["shortfall_bytes"]:
                parts.append(
                    f"only {format_size(table['admitted_bytes'])} of {planned} fits the budget"
                )
            elif not self.traffic:
                parts.append(f"{done} of {planned} was warmed")
        if self.unselected:
            names = [
                f"`{name}`" if "," in name and "`" not in name else name
                for name in (*self.selected, *self.unselected)
            ]
            covering = shlex.quote(",".join(dict.fromkeys(names)))
            parts.append(f"read but not selected: {', '.join(self.unselected)}; use -c {covering}")
        parts += [f"the last fault at the store: {self.fault}"] if self.fault else []
        return "; ".join(parts)
