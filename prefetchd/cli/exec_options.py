"""The command line of `prefetchd exec`: several tables, and placeholders in the command."""

import argparse
import re
from collections.abc import Mapping, Sequence

from ..settings import options
from . import flags
from .selection import add_cache, add_limits, add_selection, add_storage

_PLACEHOLDER = re.compile(r"(?<!\$)\{(PREFETCHD_(?:PATH|VERSION|BRANCH)(?:_[0-9]+)?)\}")


def configure_exec(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TABLE [options] [--and TABLE [selection]]... -- COMMAND..."
    parser.epilog = (
        "The command finds its table in $PREFETCHD_PATH, and the second in $PREFETCHD_PATH_2. "
        "In its arguments, write {PREFETCHD_PATH} and {PREFETCHD_PATH_2}."
    )
    add = parser.add_argument
    add("table", metavar="TABLE", help="a bucket's URL, a path, or a policy's name")
    add("--and", metavar="TABLE", help="another table, followed by its own selection")
    add(
        "--wait",
        action=argparse.BooleanOptionalAction,
        help="start the command only once the table is warm (default: for a URL without FUSE)",
    )
    add("--quiet", action="store_true", default=None, help="show no progress")
    add("--report", metavar="FILE", help="write the job's figures there, as JSON")
    add_cache(parser)
    add_storage(parser)
    add(
        "--timeout", type=flags.duration, metavar="T", help="the longest to prepare for the command"
    )
    flags.add_socket(parser)
    add_selection(parser)
    add_limits(parser, options.JOBS_LIMITS)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """The options of the whole command, with each table's own in `tables`."""
    end, groups = words.index("--") if "--" in words else len(words), [list[str]()]
    for word in words[:end]:
        name, has_table, table = word.partition("=")
        if name == "--and":
            groups.append([table] * bool(has_table))
        else:
            groups[-1].append(word)
    args = argparse.Namespace(command=words[end + 1 :], tables=[])
    for group in groups:
        own, extra = parser.parse_known_intermixed_args(group)
        if extra:
            hint = "put the command after --, and another table after --and"
            parser.error(f"unrecognized arguments: {' '.join(extra)}; {hint}")
        args.tables.append(own)
        for key in vars(own).keys() - options.SELECTION.keys():
            before, value = vars(args).get(key), vars(own)[key]
            value = [*before, *value] if isinstance(before, list) and value else value
            setattr(args, key, before if value is None else value)
    return args


def filled_in(words: Sequence[str], variables: Mapping[str, str | None]) -> list[str]:
    """As a shell would have it, a variable that is not set is empty."""

    def value(found: re.Match[str]) -> str:
        return variables.get(found[1], found[0]) or ""

    return [_PLACEHOLDER.sub(value, word) for word in words]


def placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}
