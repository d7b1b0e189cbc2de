"""Results on stdout, and all else on stderr."""

from __future__ import annotations

import json

from ..control.client import unverified
from ..errors import PrefetchError, UnverifiedError
from ..job.progress import say
from ..settings.units import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


def complain(level: str, message: str) -> None:
    say(f"{level}: {message}")


def warn(message: str) -> None:
    complain("warning", message)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps({"schema": 1, **value}), flush=True)


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """`rows` as aligned lines. The columns numbered in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at])
            for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def pass_on_warnings(tables: Sequence[dict[str, Any]]) -> None:
    for warning in dict.fromkeys(text for table in tables for text in table.get("warnings", ())):
        complain("warning", warning)


def conclude(tables: Sequence[dict[str, Any]], require_verified: bool) -> None:
    """Passes on the warnings of tables that are warm, and says if that is not verified."""
    for table in tables:
        pass_on_warnings([table])
        if not table["verified"]:
            message = f"not verified: {unverified(table)}"
            if require_verified:
                raise UnverifiedError(message, table["path"])
            if table["state"] != "partial":  # its warnings have said so
                complain("warning", message)


def failed(table: dict[str, Any], error: PrefetchError) -> dict[str, Any]:
    """`table` as the JSON for a command that ends in `error`."""
    state = table.get("state", "waiting")
    if error.kind not in ("timeout", "unverified") and not table.get("error"):
        state = {"over_budget": "over_budget", "stalled": "stalled"}.get(error.kind, "failed")
    return {**table, "state": state, "error": error.to_json()}
