"""`prefetchd doctor`."""

import argparse
from typing import Any

from ..core.requests import Setup
from ..model import Limits, Policy, Selection
from ..settings.options import has_own_cache, path_or_url
from ..settings.units import format_duration, format_size, printable
from ..worker.messages import Query
from ..worker.oneshot import ask_worker
from .flags import add_json, add_timeout
from .output import columns, print_json
from .selection import add_cache, add_storage, cache_of, storage_of

_STALL_SECONDS = 20.0


def configure_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a mount, anything on it, or a bucket's URL")
    add_cache(parser)
    add_storage(parser)
    add_timeout(parser)
    add_json(parser)


def doctor(args: argparse.Namespace) -> None:
    path, cache = path_or_url(args.path), cache_of(args)
    if has_own_cache(path, *cache):
        from ..job.once import diagnose

        report = diagnose(path, cache, storage_of(args, path), args.timeout)
    else:
        subject = Policy("", path, Selection(), literal=True)
        setup = Setup(Limits(stall_after=_STALL_SECONDS), {})
        report = ask_worker(setup, Query(0, "doctor", subject), args.timeout)
    if args.json:
        print_json(report)
        return
    lines = columns(_facts(report)) if "mount_point" in report else []
    lines += columns(_facts_for_a_job(report)) if "cache_dir" in report else []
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


def _facts_for_a_job(report: dict[str, Any]) -> list[tuple[str, str]]:
    facts = [("FUSE", "yes" if report["fuse"] else "no"), ("cache", report["cache_dir"])]
    if report["caches"]:
        used, size = (format_size(report[key]) for key in ("cached_bytes", "cache_bytes"))
        facts.append(("cache size", f"{used} of {size} used"))
    return facts
