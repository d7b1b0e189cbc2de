"""`prefetchd status`."""

from __future__ import annotations

import argparse
import json
import sys
import time

from ..control import client
from ..job.progress import describe
from ..settings.units import format_size, printable
from .flags import add_json, add_socket
from .output import columns, print_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def configure_status(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="one policy or table")
    parser.add_argument("--watch", action="store_true", help="keep showing it as it changes")
    add_json(parser)
    add_socket(parser)


def status(args: argparse.Namespace) -> None:
    request = {"command": "status", **(client.naming(args.name) if args.name else {})}
    shown = None
    while True:
        reply = client.call(args.socket, request)
        if reply != shown and args.json:
            print_json(reply)
        elif reply != shown:
            clear = "\033[H\033[2J" if args.watch and sys.stdout.isatty() else ""
            print(clear + "\n".join(_lines(reply["tables"])), flush=True)
        if not args.watch:
            return
        shown = reply
        time.sleep(0.5)


def _lines(tables: list[dict[str, Any]]) -> list[str]:
    rows = [("NAME", "STATE", "TARGET", "WARM", "BYTES", "VERIFIED", "PATH")]
    for table in tables:
        versions = ("-" if table[key] is None else str(table[key]) for key in _VERSIONS)
        size = describe([table]) if table["state"] == "warming" else None
        if table["state"] == "partial":
            size = " of ".join(
                format_size(table[key]) for key in ("admitted_bytes", "planned_bytes")
            )
        size = size or format_size(table["planned_bytes"])
        verified = "yes" if table["verified"] else "no"
        rows.append(
            (
                table["name"],
                table["state"],
                next(versions),
                next(versions),
                size,
                verified,
                table["path"],
            )
        )
    heading, *body = columns(rows)
    lines = [heading]
    for line, table in zip(body, tables, strict=True):
        lines += [line, *(f"  {printable(note)}" for note in _notes(table))]
    return lines


_VERSIONS = ("target_version", "warm_version")


def _plain(value: object) -> str:
    return (
        ", ".join(map(str, value))
        if isinstance(value, list)
        else json.dumps(value, ensure_ascii=False)
    )


def _notes(table: dict[str, Any]) -> list[str]:
    why = table.get("why_unverified")
    notes = [table["error"]["message"]] if table["error"] else []
    notes += [f"not verified: {why}"] if why and table["state"] != "partial" else []
    if "selection" in table:
        chosen = {"columns": ["all"]} | table["selection"]
        notes.append("; ".join(f"{key}: {_plain(value)}" for key, value in chosen.items()))
    notes += [f"staged: {format_size(size)}"] if (size := table.get("staged_bytes")) else []
    notes += [f"share: {table['share']}"] if table["share"] else []
    notes += [f"warning: {warning}" for warning in table["warnings"]]
    for hold in table.get("holds", ()):
        cause = f": {hold['error']['message']}" if hold["error"] else ""
        held = f"version {hold['version']} until {hold['expires']}"
        notes.append(f"hold {hold['id']}: {held}, {hold['state']}{cause}")
    return notes
