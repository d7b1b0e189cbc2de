"""Selection and limit options, read alike from flags, config keys and Python keywords."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import UsageError, suggestion
from ..model import Limits, Selection
from .units import parse_duration, parse_rate, parse_size
from .urls import bucket_url, is_url

Parser = Callable[[Any], Any]


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"expected some text in quotes, not {value!r}")
    return value


def absolute_path(value: object) -> str:
    """Touches no filesystem, since the path may be on a hung mount."""
    path = text(value)
    if path.startswith("file://"):
        from urllib.parse import unquote

        path = unquote(path.removeprefix("file://"))
    if is_url(path):
        raise UsageError(
            f"this is a URL ({path.partition('://')[0]}://), and a path is needed here; give the "
            "path at which this node mounts it, as `prefetchd mount` can"
        )
    return "/" + os.path.abspath(os.path.expanduser(path)).lstrip("/")


def path_or_url(value: object) -> str:
    return bucket_url(text(value)) if is_url(text(value)) else absolute_path(value)


def has_own_cache(table: str, cache_dir: str | None, cache_size: int | None) -> bool:
    """A path is otherwise left to the cache of its mount."""
    if not is_url(table) and cache_size and not cache_dir:
        raise UsageError(
            "a cache size is for a bucket's URL, and a path has its mount's; to cache a slow "
            "directory like a bucket, name a cache directory too (--cache-dir)"
        )
    return is_url(table) or bool(cache_dir)


def integer(low: int, high: int = 2**64 - 1) -> Parser:
    def parse(value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,20}\s*", value):
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            limits = f"from {low} to {high}" if high < 2**62 else f"of {low} or more"
            raise UsageError(f"expected a whole number {limits}, not {value!r}")
        return value

    return parse


def quantity(parse_text: Callable[[str], float], least: str) -> Parser:
    def parse(value: object) -> float:
        amount = parse_text(str(value))
        if amount < parse_text(least):
            raise UsageError(f'"{value}" is too small; the least is {least}')
        return amount

    return parse


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"expected true or false without quotes, not {value!r}")
    return value


def split_names(value: str) -> list[str]:
    """The names in "a, s.`x,y`"."""
    names = [name.strip() for name in re.findall(r"(?:`[^`]*`|[^,])+", value)]
    if not any(names):
        raise UsageError(f'expected column names, such as "a,b", not {value!r}')
    return [name for name in names if name]


def _names(value: object) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(text(name) for name in value)
    return tuple(split_names(text(value)))


def _columns(value: object) -> tuple[str, ...]:
    if names := _names(value):
        return names
    raise UsageError("the list is empty; leave it out for all columns, or use manifest_only")


def _error_or_warn(value: object) -> str:
    if (word := text(value).strip().lower()) not in ("error", "warn"):
        raise UsageError(f'expected "error" or "warn", not {value!r}')
    return word


def _reference(value: object) -> str:
    name = text(value).strip()
    if {"", ".", ".."} & set(name.split("/")):
        raise UsageError(f'"{name}" cannot be the name of a tag or branch')
    return name


def _bases(value: object) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping):
        return tuple((text(old), absolute_path(new)) for old, new in value.items())
    pairs = value if isinstance(value, list | tuple) else [value]
    # Both sides may hold "=", as in .../date=1, so split where an absolute path begins.
    found = [re.fullmatch(r"(.+?)=([/~].*)|(.+)=(.+)", text(pair)) for pair in pairs]
    if not all(found):
        raise UsageError(f"expected FROM=TO, such as s3://bucket/x=/mnt/x, not {value!r}")
    return _bases({m[1] or m[3]: m[2] or m[4] for m in found if m})


def _from_environment(parse: Parser) -> Parser:
    def lookup(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in os.environ:
            raise UsageError(f"${name} is not set; set it in prefetchd's environment")
        return os.environ[name]

    return lambda value: parse(
        re.sub(r"\$\{(\w+)\}|\$(\w+)", lookup, value) if isinstance(value, str) else value
    )


def _shard(value: object) -> tuple[int, int]:
    written = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", written)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(f'expected I/N with I from 0 to N-1, such as "0/4", not "{written}"')
    return int(match[1]), int(match[2])


def _bound(value: object) -> str:
    from .times import parse_bound

    parse_bound(str(value))  # a TOML date or a datetime prints as an ISO time
    return str(value)


class Option(NamedTuple):
    parse: Parser
    metavar: str | None  # None for a switch
    help: str


SELECTION = {
    "columns": Option(_columns, "A,B", "names, nested paths or globs (default: all)"),
    "exclude_columns": Option(_names, "A,B", "columns to leave out"),
    "missing_columns": Option(_error_or_warn, "error|warn", "if the version lacks a named column"),
    "version": Option(integer(0), "N", "this version (default: the latest)"),
    "tag": Option(_reference, "TAG", "the version that this tag names"),
    "branch": Option(_reference, "BRANCH", "this branch (default: main)"),
    "blobs": Option(switch, None, "blob descriptors only, without their payloads"),
    "indices": Option(switch, None, "also the index files and the indexed columns"),
    "manifest_only": Option(switch, None, "only what opening the table reads"),
    "map_bases": Option(_bases, "FROM=TO", "where a base that the writer recorded is on this node"),
    "reader_block_size": Option(
        quantity(parse_size, "64B"), "SIZE", "the block_size that the job gives Lance (4KiB)"
    ),
    "shard": Option(_from_environment(_shard), "I/N", "only what node I of N reads, from 0"),
    "ranks_per_node": Option(_from_environment(integer(1)), "R", "readers on each node (1)"),
    "shuffle_seed": Option(
        _from_environment(integer(0)), "N", "the sampler's seed, if it shuffles"
    ),
    "epoch": Option(_from_environment(integer(0)), "N", "the shuffling sampler's epoch (0)"),
    "where": Option(text, "SQL", "only what a scan with this filter reads"),
    "newest": Option(
        quantity(parse_size, "1B"), "SIZE", "only the newest fragments, up to this size"
    ),
    "since": Option(_bound, "TIME", "time-series tables: from this time, or age such as 7d"),
    "until": Option(_bound, "TIME", "time-series tables: up to this time or age"),
    "partial": Option(switch, None, "if the plan is over budget, warm as much of it as fits"),
}

LIMITS = {
    "concurrency": Option(integer(1, 1024), "N", "the warm's reads at once (default: 8 or 16)"),
    "rate": Option(quantity(parse_rate, "1kB/s"), "SIZE/s", "the most to warm in a second"),
    "block_size": Option(quantity(parse_size, "4KiB"), "SIZE", "the cache's block, if not known"),
    "pad": Option(
        quantity(parse_size, "0B"), "SIZE", "warm this much past each range, for read-ahead"
    ),
    "budget": Option(quantity(parse_size, "0B"), "SIZE", "the most to keep in the cache"),
    "stall_after": Option(
        quantity(parse_duration, "100ms"), "T", "when a silent mount counts as hung (60s)"
    ),
    "refresh": Option(quantity(parse_duration, "100ms"), "T", "how often to check warm blocks"),
    "job_budget": Option(quantity(parse_size, "1B"), "SIZE", "the most for jobs' own selections"),
}
DAEMONS_LIMITS = ("refresh", "job_budget")  # these are no flags
JOBS_LIMITS = ("rate", "concurrency")
FROM_ENVIRONMENT = ("shard", "ranks_per_node", "shuffle_seed", "epoch")


def parse_values(
    values: Mapping[str, object], parsers: Mapping[str, Parser], place: Callable[[str], str]
) -> dict[str, Any]:
    """Parses each value that is not None. `place` spells a key as the user wrote it."""
    parsed = {}
    for key, value in values.items():
        if key not in parsers:
            raise UsageError(f"{place(key)}: unknown key; {suggestion(key, parsers)}")
        try:
            if value is not None:
                parsed[key] = parsers[key](value)
        except UsageError as error:
            raise UsageError(f"{place(key)}: {error}") from None
    return parsed


def parsers_of(options: Mapping[str, Option]) -> dict[str, Parser]:
    return {key: option.parse for key, option in options.items()}


def as_written(parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Parsed selection options as JSON values that parse to the same."""
    lists = {key: list(value) for key, value in parsed.items() if isinstance(value, tuple)}
    return {**parsed, **lists} | (
        {"map_bases": dict(lists["map_bases"])} if "map_bases" in lists else {}
    )


def options_of(selection: Selection) -> dict[str, Any]:
    """Those that are not at their defaults, as they would be written."""
    values = ((key, getattr(selection, key)) for key in SELECTION)
    return as_written({key: value for key, value in values if value != getattr(Selection(), key)})


def parse_limits(values: Mapping[str, object], place: Callable[[str], str] = str) -> Limits:
    return Limits(**parse_values(values, parsers_of(LIMITS), place))


def parse_selection(values: Mapping[str, object], place: Callable[[str], str] = str) -> Selection:
    return checked_selection(parse_values(values, parsers_of(SELECTION), place), place)


def parse_choice(values: Mapping[str, object], place: Callable[[str], str] = str) -> dict[str, Any]:
    """Just the options that are given, with variables and paths resolved, to send elsewhere."""
    checked_selection(parsed := parse_values(values, parsers_of(SELECTION), place), place)
    return as_written(parsed)


def checked_selection(parsed: Mapping[str, Any], place: Callable[[str], str]) -> Selection:
    for other in ("version", "branch"):
        if "tag" in parsed and other in parsed:
            raise UsageError(f"{place('tag')} already names a {other}; drop {place(other)}")
    needs = {"ranks_per_node": "shard", "shuffle_seed": "shard", "epoch": "shuffle_seed"}
    for key, needed in needs.items():
        if key in parsed and needed not in parsed:
            raise UsageError(f"{place(key)} has no effect without {place(needed)}; give both")
    return Selection(**parsed)
