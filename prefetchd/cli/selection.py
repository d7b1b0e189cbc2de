"""The flags that select a part of a table, and the cache for it."""

import argparse
from collections.abc import Collection
from typing import Any

from ..errors import UsageError
from ..settings import options
from ..settings.storage import is_secret, variables_for
from ..settings.units import parse_size

_SPELLINGS = {"blobs": "--no-blobs", "map_bases": "--map-base"}
_NAME_LISTS = ("columns", "exclude_columns")


def flag(key: str) -> str:
    return _SPELLINGS.get(key, f"--{key.replace('_', '-')}")


def add_selection(
    parser: argparse.ArgumentParser, keys: Collection[str] = options.SELECTION
) -> None:
    group = parser.add_argument_group("selection")
    for key in keys:
        option = options.SELECTION[key]
        how: dict[str, Any] = {"metavar": option.metavar}
        if option.metavar is None:
            how = {"action": "store_false" if key == "blobs" else "store_true", "default": None}
        elif key in (*_NAME_LISTS, "map_bases"):
            how["action"] = "append"
        flags = ["-c", flag(key)] if key == "columns" else [flag(key)]
        group.add_argument(*flags, dest=key, help=option.help, **how)


def add_own_selection(parser: argparse.ArgumentParser) -> None:
    """For a command that has a `--version` of its own."""
    add_selection(parser, [key for key in options.SELECTION if key != "version"])


def chosen_in(args: argparse.Namespace) -> dict[str, Any]:
    chosen = {key: vars(args)[key] for key in options.SELECTION if vars(args).get(key) is not None}
    for key in chosen.keys() & _NAME_LISTS:
        chosen[key] = [name for text in chosen[key] for name in options.split_names(text)]
    return chosen


def checked_choice(args: argparse.Namespace) -> dict[str, Any]:
    return options.parse_choice(chosen_in(args), flag)


def add_limits(parser: argparse.ArgumentParser, keys: Collection[str]) -> None:
    group = parser.add_argument_group("limits")
    for key in keys:
        option = options.LIMITS[key]
        group.add_argument(flag(key), metavar=option.metavar, help=option.help)


def limits_in(args: argparse.Namespace) -> dict[str, Any]:
    given = {key: vars(args).get(key) for key in options.LIMITS}
    return options.parse_values(given, options.parsers_of(options.LIMITS), flag)


def add_cache(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "$PREFETCHD_CACHE_DIR, else $XDG_CACHE_HOME/prefetchd"
    add("--cache-dir", metavar="DIR", help=f"for a URL ({default}); with a path, cache that too")
    add("--cache-size", metavar="SIZE", help="for all of that cache (half of the free space)")


def cache_of(args: argparse.Namespace) -> tuple[str | None, int | None]:
    parsers = {
        "cache_dir": options.absolute_path,
        "cache_size": options.quantity(parse_size, "1MiB"),
    }
    given = options.parse_values({key: getattr(args, key) for key in parsers}, parsers, flag)
    return given.get("cache_dir"), given.get("cache_size")


def add_storage(parser: argparse.ArgumentParser) -> None:
    meaning = "one of Lance's storage_options, but no secret; repeatable"
    parser.add_argument("--storage-option", metavar="KEY=VALUE", action="append", help=meaning)


def storage_of(args: argparse.Namespace, url: str) -> dict[str, str | None]:
    """The changes to the environment that the options come to."""
    given = {}
    for word in args.storage_option or ():
        key, has_value, value = (part.strip() for part in word.partition("="))
        if not (key and has_value):
            raise UsageError("--storage-option takes KEY=VALUE, such as region=eu-west-1")
        if is_secret(key):
            fix = f"set it in the variable {key.upper()}"
            raise UsageError(f"--storage-option {key}: any user can see a command line; {fix}")
        given[key] = value
    return variables_for(url, given) if given else {}
