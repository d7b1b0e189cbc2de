"""`prefetchd check`."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..core.requests import Setup
from ..errors import ConfigError, NotYetError, PrefetchError, UsageError
from ..model import Limits, Policy
from ..settings.config import Config, load_config
from ..settings.units import printable
from ..worker.messages import Query
from ..worker.oneshot import ask_worker
from .flags import add_json, add_timeout
from .output import print_json

_MOST_COLUMNS = 12


def configure_check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", required=True)
    add_timeout(parser, default=15.0)
    add_json(parser)


def check(args: argparse.Namespace) -> None:
    """An absent table or mount is no fault of the config: the daemon waits for it."""
    config = load_config(args.config)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda policy: _tables(config, policy, args.timeout), config.policies)
    tables = [table for own in found for table in own]
    if args.json:
        listed = [t | {"error": t["error"].to_json() if "error" in t else None} for t in tables]
        print_json({"tables": listed})
    else:
        print("\n".join(printable(_line(table)) for table in tables) or "no tables are configured")
    problems: list[PrefetchError] = []
    for table in tables:
        error, place = table.get("error"), f"{args.config}: tables.{table['name']}"
        if isinstance(error, UsageError) or table.get("warnings"):
            key = "" if error and error.kind != "column" else ".columns"
            problems.insert(0, ConfigError(f"{place}{key}: {error or table['warnings'][0]}"))
        elif error and not _is_absent(error):
            problems.append(error)
    if problems:
        raise problems[0]


def _is_absent(error: PrefetchError) -> bool:
    return isinstance(error, NotYetError) or error.exit_code in (3, 5)


def _tables(config: Config, policy: Policy, timeout: float) -> list[dict[str, Any]]:
    try:
        found = ask_worker(Setup(Limits(), config.mounts), Query(0, "check", policy), timeout)
    except PrefetchError as error:
        found = [{"path": policy.path, "error": error}]
    return [{"name": policy.name, **table} for table in found]


def _line(table: dict[str, Any]) -> str:
    start = f"{table['name']}: {table['path']}"
    if error := table.get("error"):
        return f"{start}: {'waiting' if _is_absent(error) else 'failed'}: {error}"
    names = table["columns"]
    more = f" and {len(names) - _MOST_COLUMNS} more" if len(names) > _MOST_COLUMNS else ""
    return f"{start}: version {table['version']}: {', '.join(names[:_MOST_COLUMNS])}{more}"
