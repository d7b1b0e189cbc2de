"""`prefetchd cache list` and `prefetchd cache clear`."""

import argparse
import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..cache.clearing import Clearing, Outcome
from ..cache.inventory import Item, Reason, items
from ..cache.places import cache_directory
from ..cache.progress import warms
from ..cache.visit import Visit, visiting
from ..errors import UsageError
from ..formats import tables_of
from ..job.progress import describe
from ..settings.options import path_or_url
from ..settings.times import NANOSECONDS, format_time
from ..settings.units import format_duration, format_size, printable
from ..settings.urls import as_written, is_url
from ..system.mountinfo import MountTable
from .flags import add_json, duration
from .output import columns, complain, print_json

Tables = dict[str | None, list[Item]]  # under None, what does not say whose it is

_UNKNOWN = "(unknown table)"
_REASONS = {
    Reason.JOB: "a running job uses it",
    Reason.DAEMON: "a daemon has the mount keep it",
    Reason.OLDER_MOUNT: "a mount of an older prefetchd uses it",
    Reason.BUSY: "another process is at work on it, or the disk refused; try again",
}


def configure_cache(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "prefetchd cache list [--json] [--cache-dir DIR]\n"
        "       prefetchd cache clear [URL] [--unused-for T] [--cache-dir DIR]"
    )
    parser.add_argument(
        "action", choices=("list", "clear"), help="clear leaves what jobs and daemons are using"
    )
    parser.add_argument(
        "url", metavar="URL", nargs="?", help="clear only this table, or all under this prefix"
    )
    parser.add_argument(
        "--unused-for", type=duration, metavar="T", help="clear only tables unused for this long"
    )
    default = "$PREFETCHD_CACHE_DIR, else ~/.cache/prefetchd"
    parser.add_argument("--cache-dir", metavar="DIR", help=f"a job's or a mount's ({default})")
    add_json(parser)


def cache(args: argparse.Namespace) -> None:
    if args.action == "list" and (args.url is not None or args.unused_for is not None):
        raise UsageError("`cache list` shows every table; a URL and --unused-for are for `clear`")
    if args.action == "clear" and args.json:
        raise UsageError("--json is for `cache list`")
    if "" in (args.url, args.cache_dir):  # such as a variable that was not set
        raise UsageError(f"{'the URL' if args.url == '' else '--cache-dir'} is empty; name one")
    prefixes = None if args.url is None else _spellings(args.url)
    place = cache_directory(args.cache_dir)
    if place.note:
        complain("warning", place.note)
    with visiting(place.directory) as visit:
        tables = _by_table(items(visit) if visit else [])
        if args.action == "list":
            _list(place.directory, tables, warms(visit.path) if visit else {}, args.json)
        elif visit and (chosen := _chosen(tables, prefixes, args.unused_for)):
            _clear(visit, chosen, args.unused_for)
        else:
            print(printable(_why_nothing(place.directory, tables, prefixes, args.unused_for)))


def _spellings(text: str) -> list[str]:
    """A path may also lead through a link, or through a built-in mount to its origin."""
    if is_url(given := path_or_url(text)):
        return [given]
    with contextlib.closing(MountTable()) as table:
        entry = table.holding(real := table.resolve_locally(given))
    if entry.type != "fuse.prefetchd":
        return [given, real]
    inner = f"{entry.root}/{real.removeprefix(entry.point)}".split("/")
    return [given, real, "/".join([entry.source.rstrip("/"), *filter(None, inner)])]


def _by_table(found: Sequence[Item]) -> Tables:
    """The largest first."""
    known = tables_of({item.name for item in found if item.name}, {item.table for item in found})
    tables: Tables = defaultdict(list)
    for item in found:
        tables[known.get(item.table or item.name)].append(item)
    return dict(sorted(tables.items(), key=lambda pair: (-_size(pair[1]), pair[0] or "")))


def _size(found: Sequence[Item]) -> int:
    return sum(item.size for item in found)


def _used_ns(found: Sequence[Item]) -> int:
    return max(item.used_ns for item in found)


def _ago_ns(seconds: float) -> int:
    return time.time_ns() - int(seconds * NANOSECONDS)


def _list(
    directory: str, tables: Tables, warming: dict[str, dict[str, Any]], as_json: bool
) -> None:
    total = sum(map(_size, tables.values()))
    listed: list[dict[str, Any]] = [
        {
            "table": table and as_written(table),
            "bytes": _size(own),
            "used_at": format_time(_used_ns(own)),
            "in_use": any(item.is_in_use for item in own),
            **({"warming": warming[table]} if table in warming else {}),
        }
        for table, own in tables.items()
    ]
    if as_json:
        print_json({"directory": directory, "bytes": total, "tables": listed})
        return
    rows = [
        (
            format_size(own["bytes"]),
            own["used_at"],
            "yes" if own["in_use"] else "no",
            own["table"] or _UNKNOWN,
            f"warming: {describe([own['warming']])}" if "warming" in own else "",
        )
        for own in listed
    ]
    if rows:
        print("\n".join(columns([("SIZE", "LAST USED", "IN USE", "TABLE", ""), *rows], right=[0])))
    print(printable(f"{format_size(total) if rows else 'nothing is cached'} in {directory}"))


def _chosen(tables: Tables, prefixes: list[str] | None, unused_for: float | None) -> Tables:
    def is_named(*names: str | None) -> bool:
        return starts is None or any(name and f"{name}/".startswith(starts) for name in names)

    starts = None if prefixes is None else tuple(f"{own.rstrip('/')}/" for own in prefixes)
    return {
        table: named
        for table, own in tables.items()
        if unused_for is None or _used_ns(own) <= _ago_ns(unused_for)
        if (named := [item for item in own if is_named(table, item.table, item.name)])
    }


def _why_nothing(
    directory: str, tables: Tables, prefixes: list[str] | None, unused_for: float | None
) -> str:
    subject = f"nothing of {prefixes[0]}" if prefixes else "nothing"
    if unused_for is not None and _chosen(tables, prefixes, None):
        return f"{subject} in {directory} has gone unused for {format_duration(unused_for)}"
    hint = "; `prefetchd cache list` shows what is" if tables else ""
    return f"{subject} is cached in {directory}{hint}"


def _clear(visit: Visit, tables: Tables, unused_for: float | None) -> None:
    since_ns = None if unused_for is None else _ago_ns(unused_for)
    with contextlib.closing(Clearing(visit, since_ns)) as clearing:
        for table, own in tables.items():
            outcome, name = Outcome(), printable(table or "an unknown table")
            for item in own:
                clearing.clear(item, outcome)
            if outcome.cleared or not outcome.left:
                print(f"cleared {format_size(outcome.cleared)} of {name}", flush=True)
            for reason, why in _REASONS.items():
                if size := outcome.left[reason]:
                    print(f"left {format_size(size)} of {name}: {why}", flush=True)
