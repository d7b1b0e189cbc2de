"""`prefetchd wait`."""

from __future__ import annotations

import argparse

from ..control import client
from ..errors import PrefetchError, UsageError
from ..settings.units import printable
from . import flags
from .output import conclude, failed, print_json
from .progress import Progress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def configure_wait(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a policy's name, or a table's path")
    parser.add_argument(
        "--version", type=flags.version_number, metavar="N", help="exactly this version"
    )
    parser.add_argument("--hold", metavar="ID", help="also hold the version, under this id")
    flags.add_ttl(parser)
    flags.add_outcome(parser)
    flags.add_socket(parser)
    meaning = "wait so long for a daemon to start"
    parser.add_argument(
        "--connect-timeout", type=flags.duration, default=0, metavar="T", help=meaning
    )
    flags.add_own_selection(parser)


def wait(args: argparse.Namespace) -> None:
    if args.ttl is not None and args.hold is None:
        raise UsageError("--ttl has no effect without --hold; give both")
    request = {
        "command": "wait",
        **client.naming(args.name),
        "selection": flags.own_selection(args),
    }
    details = {"version": args.version, "hold": args.hold, "ttl": args.ttl}
    progress = Progress([{"name": args.name, "warm_version": None, "verified": False}])
    try:
        with progress:
            reply = client.call(
                args.socket, request | details, args.timeout, progress.show, args.connect_timeout
            )
        tables = progress.tables = reply["tables"]
        conclude(tables, args.require_verified)
    except PrefetchError as error:
        if args.json and not isinstance(error, UsageError):
            _print_json([failed(table, error) for table in progress.tables], None)
        raise
    # Several policies may watch one table. The oldest of their versions is warm for sure in one.
    newest_first = sorted(tables, key=client.version_of, reverse=True)
    versions = {table["path"]: client.version_of(table) for table in newest_first}
    only = next(iter(versions.values())) if len(versions) == 1 else None
    if args.json:
        _print_json(tables, only)
    elif only is not None:
        print(only)
    else:
        print("\n".join(f"{versions[path]} {printable(path)}" for path in sorted(versions)))


def _print_json(tables: list[dict[str, Any]], version: int | None) -> None:
    print_json({**(tables[0] if len(tables) == 1 else {}), "version": version, "tables": tables})
