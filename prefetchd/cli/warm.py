"""`prefetchd warm` and `prefetchd verify`."""

import argparse
from typing import Any, Literal

from ..core.requests import Wait
from ..errors import OverBudgetError, PrefetchError, UsageError
from ..model import TableStatus
from ..settings.options import has_own_cache
from ..settings.units import format_size, printable
from ..worker.oneshot import ask_worker
from .flags import add_outcome
from .output import conclude, failed, pass_on_warnings, print_json, warn
from .progress import Progress
from .selection import add_cache, cache_of, storage_of
from .subject import add_subject, read_subject


def configure_warm(parser: argparse.ArgumentParser) -> None:
    add_subject(parser)
    add_cache(parser)
    add_outcome(parser)


configure_verify = configure_warm


def warm(args: argparse.Namespace) -> None:
    _once(args, "warm")


def verify(args: argparse.Namespace) -> None:
    _once(args, "verify")


def _once(args: argparse.Namespace, mode: Literal["warm", "verify"]) -> None:
    policy, setup = read_subject(args)
    progress = Progress([TableStatus(policy.name, policy.path).to_json()])
    cache, variables = cache_of(args), storage_of(args, policy.path)

    def show(statuses: list[TableStatus]) -> None:
        progress.show([status.to_json() for status in statuses])

    try:
        with progress:
            if has_own_cache(policy.path, *cache):
                from ..job.once import warm_once

                given = policy, setup.limits, cache, variables, warn
                statuses = [
                    warm_once(
                        *given, verifying=mode == "verify", timeout=args.timeout, progress=show
                    )
                ]
            else:
                setup = setup._replace(policies=(policy,), mode=mode)
                statuses = ask_worker(setup, Wait(0, policy.name), args.timeout, show)
        progress.tables = [status.to_json() for status in statuses]
        conclude(progress.tables, args.require_verified)
    except PrefetchError as error:
        if isinstance(error, OverBudgetError):
            pass_on_warnings(progress.tables)
        for table in progress.tables if args.json and not isinstance(error, UsageError) else ():
            print_json(failed(table, error))
        raise
    for table in progress.tables:
        if args.json:
            print_json(table)
        else:
            print(printable(_summary(table, mode)))


def _summary(table: dict[str, Any], mode: str) -> str:
    evidence = "verified" if table["verified"] else "not verified"
    size, missing = format_size(table["planned_bytes"]), table["missing_bytes"]
    line = f"{table['path']}: version {table['warm_version']} is warm ({size}, {evidence})"
    if table["state"] == "partial":
        part = f"{format_size(table['admitted_bytes'])} of {size}"
        line = f"{table['path']}: version {table['target_version']} is partial ({part})"
    if mode == "warm":
        return line
    if missing is None:
        return f"{line}; this mount does not tell what was missing, so all was read again"
    return f"{line}; {format_size(missing) if missing else 'nothing'} was missing"
