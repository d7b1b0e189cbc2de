"""`prefetchd doctor`."""

import argparse
from typing import Any

from ..core.requests import Setup
from ..model import Limits, Policy, Selection
from ..settings.options import absolute_path
from ..settings.units import format_duration, format_size, printable
from ..worker.messages import Query
from ..worker.oneshot import ask_worker
from .flags import add_json, add_timeout
from .output import columns, print_json

_STALL_SECONDS = 20.0


def configure_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a mount, or anything on it")
    add_timeout(parser)
    add_json(parser)


def doctor(args: argparse.Namespace) -> None:
    subject = Policy("", absolute_path(args.path), Selection(), literal=True)
    setup = Setup(Limits(stall_after=_STALL_SECONDS), {})
    report = ask_worker(setup, Query(0, "doctor", subject), args.timeout)
    if args.json:
        print_json(report)
        return
    lines = columns(_facts(report)) if "mount_point" in report else []
    for finding in report["findings"]:
        lines.append(printable(f"{finding['level']}: {finding['message']}"))
        lines += [f"  fix: {finding['fix']}"] if finding["fix"] else []
    print("\n".join(lines))


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    size, delay = report["cache_bytes"], report["commit_delay_seconds"]
    late = "at once" if delay == 0 else delay and f"up to {format_duration(delay)} late"
    return [
        ("mount", f"{report['mount_point']} ({report['type']})"),
        ("profile", report["kind"]),
        ("caches", {True: "yes", False: "no", None: "unknown"}[report["caches"]]),
        ("cache size", "unknown, or no limit" if size is None else format_size(size)),
        ("block size", format_size(report["block_size"])),
        ("evidence", report["evidence"] or 'none, so "warm" means "was read"'),
        ("commits show", late or "unknown"),
        *((name.replace("_", " "), str(value)) for name, value in report["statistics"].items()),
    ]
