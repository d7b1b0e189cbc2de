"""`prefetchd mount`."""

import argparse
import importlib.util
import os

from ..errors import MountError, UsageError
from ..settings import options
from ..settings.units import parse_duration, parse_rate, parse_size
from .logs import start_logging

_LARGEST_BLOCK = 64 << 20


def configure_mount(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("origin", metavar="ORIGIN", help="the directory to cache")
    add("point", metavar="MOUNTPOINT", help="where to show it")
    add("--cache-dir", metavar="DIR", required=True, help="an empty directory on a local disk")
    add("--cache-size", metavar="SIZE", help="the most to keep (default: 80%% of the free space)")
    add("--block-size", metavar="SIZE", default="1MiB", help="the unit of fetching (1MiB)")
    add("--revalidate", metavar="T", default="2s", help="how soon a replaced file shows (2s)")
    add("--allow-other", action="store_true", help="let other users in, as far as modes allow")
    add("--slow-origin", nargs=2, metavar=("T", "RATE"), help="for trials: delay and cap fetches")


def require_pyfuse3() -> None:
    problem = "is not installed"
    if importlib.util.find_spec("pyfuse3"):
        try:
            importlib.import_module("pyfuse3")
            return
        except ImportError as error:
            problem = f"does not load ({error})"
    raise MountError(
        f"the built-in mount needs pyfuse3, which {problem}; run `apt install fuse3 libfuse3-dev "
        "pkg-config gcc python3-dev`, then install prefetchd with its extra, as in "
        "`pip install '.[mount]'` (prefetchd[mount])"
    )


def mount(args: argparse.Namespace) -> None:
    parsers = {
        "cache_size": options.quantity(parse_size, "4KiB"),
        "block_size": options.quantity(parse_size, "4KiB"),
        "revalidate": options.quantity(parse_duration, "1s"),
    }
    given = {key: getattr(args, key) for key in parsers}
    values = options.parse_values(given, parsers, lambda key: f"--{key.replace('_', '-')}")
    if values["block_size"] % 4096 or values["block_size"] > _LARGEST_BLOCK:
        raise UsageError("--block-size must be a multiple of 4KiB, and at most 64MiB")
    slow = args.slow_origin
    require_pyfuse3()
    from ..mount.server import Settings, serve

    start_logging()
    serve(
        Settings(
            origin=options.absolute_path(args.origin),
            point=options.absolute_path(args.point),
            cache_dir=options.absolute_path(args.cache_dir),
            cache_size=values.get("cache_size"),
            block_size=values["block_size"],
            revalidate=values["revalidate"],
            allow_other=args.allow_other,
            slowed=slow and (parse_duration(slow[0]), max(parse_rate(slow[1]), 1)),
        )
    )
    os._exit(0)  # threads may be stuck in the origin
