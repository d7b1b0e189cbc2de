"""`prefetchd mount`."""

import argparse
import grp
import importlib.util
import os
import pwd
import re
from collections.abc import Callable

from ..errors import MountError, UsageError
from ..settings import options
from ..settings.units import parse_duration, parse_rate, parse_size
from ..settings.urls import is_url
from ..system.client import variables
from .logs import start_logging
from .selection import add_storage, flag, storage_of

_LARGEST_BLOCK = 64 << 20
_LANCES_FILES = ("*.lance", "*.blob", "*/_deletions/*", "*/_indices/*")


def configure_mount(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "origin",
        metavar="ORIGIN",
        help="s3://BUCKET/PREFIX, gs://, az://, abfss://, or a directory",
    )
    add("point", metavar="MOUNTPOINT", help="where to show it")
    add("--cache-dir", metavar="DIR", required=True, help="an empty directory on a local disk")
    add("--cache-size", metavar="SIZE", help="the most to keep (default: 80%% of the free space)")
    add("--credentials", metavar="FILE", help="variables, read again when the store refuses a key")
    add("--block-size", metavar="SIZE", default="1MiB", help="the unit of fetching (1MiB)")
    add("--revalidate", metavar="T", default="2s", help="how soon a replaced file shows (2s)")
    add(
        "--write-once",
        metavar="GLOB",
        action="append",
        help="files that are never rewritten (Lance's)",
    )
    add_storage(parser)
    add("--allow-other", action="store_true", help="let other users in, as far as modes allow")
    add("--uid", metavar="USER", help="the owner of a bucket's files (default: you)")
    add("--gid", metavar="GROUP", help="their group (default: yours)")
    add("--umask", metavar="OCTAL", help="who may not read them (077: all but the owner)")
    add("--keeper", metavar="USER", action="append", help="another user who may keep blocks")
    add("--keep-for", metavar="T", default="1m", help="how long a keeper may stay away (1m)")
    add("--idle-after", metavar="T", default="1h", help="when an unused block counts as room (1h)")
    add("--slow-origin", nargs=2, metavar=("T", "RATE"), help="for trials: delay and cap fetches")


def require_extra() -> None:
    problem = "is not installed"
    if importlib.util.find_spec("pyfuse3"):
        try:
            importlib.import_module("pyfuse3")
            return
        except ImportError as error:
            problem = f"does not load ({error})"
    raise MountError(
        f"the built-in mount needs pyfuse3, which {problem}; run `apt install fuse3 "
        "libfuse3-dev pkg-config gcc python3-dev`, then install prefetchd with its extra: "
        "`pip install '.[mount]'` (prefetchd[mount])"
    )


def _id(kind: str, look_up: Callable[[str], int]) -> options.Parser:
    def parse(name: str) -> int:
        try:
            return int(options.integer(0, 2**32 - 2)(name) if name.isdigit() else look_up(name))
        except KeyError:
            raise UsageError(f'there is no {kind} "{name}"; give a name or a number') from None

    return parse


def _umask(text: str) -> int:
    if not re.fullmatch(r"0?[0-7]{1,3}", text.strip()):
        raise UsageError(f'expected octal digits, such as 027, not "{text}"')
    return int(text, 8)


def mount(args: argparse.Namespace) -> None:
    user = _id("user", lambda name: pwd.getpwnam(name).pw_uid)
    parsers = {
        "cache_size": options.quantity(parse_size, "4KiB"),
        "block_size": options.quantity(parse_size, "4KiB"),
        "revalidate": options.quantity(parse_duration, "1s"),
        "keep_for": parse_duration,
        "idle_after": parse_duration,
        "uid": user,
        "gid": _id("group", lambda name: grp.getgrnam(name).gr_gid),
        "umask": _umask,
        "keeper": lambda names: tuple(map(user, names)),
    }
    given = {key: getattr(args, key) for key in parsers}
    values = options.parse_values(given, parsers, flag)
    origin, slow = options.path_or_url(args.origin), args.slow_origin
    if values["block_size"] % 4096 or values["block_size"] > _LARGEST_BLOCK:
        raise UsageError("--block-size must be a multiple of 4KiB, and at most 64MiB")
    if not is_url(origin) and (extra := values.keys() & {"uid", "gid", "umask"}):
        raise UsageError(f"a directory has owners and modes of its own; drop --{min(extra)}")
    if is_url(origin) and slow:
        raise UsageError("--slow-origin is for a directory; drop it")
    if args.credentials:
        variables.follow(options.absolute_path(args.credentials))
    for name, value in storage_of(args, origin).items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    require_extra()
    from ..mount.objects import Owner
    from ..mount.server import Settings, serve
    from ..mount.tree import Freshness

    start_logging()
    serve(
        Settings(
            origin=origin,
            point=options.absolute_path(args.point),
            cache_dir=options.absolute_path(args.cache_dir),
            cache_size=values.get("cache_size"),
            block_size=values["block_size"],
            freshness=Freshness(values["revalidate"], tuple(args.write_once or _LANCES_FILES)),
            allow_other=args.allow_other,
            owner=Owner(
                values.get("uid", os.geteuid()),
                values.get("gid", os.getegid()),
                values.get("umask", 0o077),
            ),
            keepers=values.get("keeper", ()),
            keep_for=values["keep_for"],
            idle_after=values["idle_after"],
            slowed=slow and (parse_duration(slow[0]), max(parse_rate(slow[1]), 1)),
        )
    )
    os._exit(0)  # threads may be stuck in the origin
