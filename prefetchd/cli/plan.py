"""`prefetchd plan`."""

import argparse

from ..errors import UsageError
from ..model import Plan
from ..settings.units import format_size, printable
from ..worker.messages import Query
from ..worker.oneshot import ask_worker
from .flags import add_timeout
from .output import columns, print_json, warn
from .selection import storage_of
from .subject import add_subject, read_subject

_MOST_COLUMNS = 40


def configure_plan(parser: argparse.ArgumentParser) -> None:
    add_subject(parser)
    add_timeout(parser)
    parser.add_argument("--format", choices=("table", "json", "juicefs"), default="table")
    parser.add_argument("--json", dest="format", action="store_const", const="json")


def plan(args: argparse.Namespace) -> None:
    policy, setup = read_subject(args)
    query, variables = (
        Query(0, "plan", policy, (bool(args.timeout),)),
        storage_of(args, policy.path),
    )
    plans: list[Plan] = ask_worker(setup, query, args.timeout, variables=variables, warn=warn)
    for one in plans:
        for warning in one.warnings:
            if warning != str(one.unreachable):
                warn(warning)
        if args.format == "json":
            print_json(one.to_json())
        elif args.format == "juicefs":
            print("\n".join(_juicefs_lines(one)))
        else:
            print("\n".join(_table_lines(one)))
    for one in plans:
        if one.unreachable:
            raise one.unreachable


def _table_lines(plan: Plan) -> list[str]:
    def row(label: str, size: int) -> tuple[str, str, str]:
        return label, format_size(size), f"{size / max(plan.table_bytes, 1):.1%}"

    costs = list(plan.columns)
    if len(costs) > _MOST_COLUMNS:
        costs.sort(key=lambda cost: -cost[1])
        rest = costs[_MOST_COLUMNS:]
        costs[_MOST_COLUMNS:] = [(f"({len(rest)} smaller columns)", sum(size for _, size in rest))]
    rows = [
        ("COLUMN", "BYTES", "OF TABLE"),
        *(row(name, size) for name, size in costs),
        row("(metadata and other)", max(plan.bytes - sum(size for _, size in costs), 0)),
        row("planned", plan.bytes),
        row("whole table", plan.table_bytes),
    ]
    heading = [f"{plan.table}: version {plan.version}, {len(plan.files)} files"]
    heading += [f"share: {plan.share}"] if plan.share else []
    return [*map(printable, heading), *columns(rows, right=(1, 2)), _fit(plan)]


def _fit(plan: Plan) -> str:
    takes = f"in the cache it takes {format_size(plan.cache_bytes)}"
    if plan.budget_bytes is None:
        return f"{takes}; give --budget to see whether that fits"
    budget = f"the budget of {format_size(plan.budget_bytes)}"
    if plan.fits:
        return f"{takes}, which fits {budget}"
    return f"{takes}, which does not fit {budget}; --partial warms the part that does"


def _juicefs_lines(plan: Plan) -> list[str]:
    lines = []
    for file in plan.files:
        # The format has no quoting: lines are trimmed, and a final " [...]" is read as ranges.
        path = file.path
        ambiguous = path != path.strip() or (path.endswith("]") and " [" in path)
        if ambiguous or len(path.splitlines()) != 1:
            raise UsageError(
                f"the juicefs format cannot express the path {path!r}; use --format json", path
            )
        if file.ranges == ((0, file.size),):
            lines.append(path)
        elif file.ranges:
            lines.append(f"{path} [{';'.join(f'{start}-{stop}' for start, stop in file.ranges)}]")
    return lines
