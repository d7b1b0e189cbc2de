"""Flags that several commands have."""

from __future__ import annotations

import argparse
import sys

from ..errors import UsageError
from ..settings.units import parse_duration


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def version_number(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 20):
        raise argparse.ArgumentTypeError(f'"{text}" is not a version number')
    return int(text)


def add_socket(parser: argparse.ArgumentParser) -> None:
    default = "$PREFETCHD_SOCKET, else /run/prefetchd/control.sock"
    parser.add_argument("--socket", metavar="PATH", help=f"the daemon's socket ({default})")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_timeout(parser: argparse.ArgumentParser, default: float | None = None) -> None:
    meaning = "give up after this long, such as 10m"
    parser.add_argument("--timeout", type=duration, default=default, metavar="T", help=meaning)


def add_ttl(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ttl", type=duration, metavar="T", help="when the hold expires (24h)")


def add_own_selection(parser: argparse.ArgumentParser) -> None:
    """Only if any is given, since its parsers would double the time that `wait` takes to start."""
    given = {word.partition("=")[0] for word in sys.argv[2:] if word.startswith("-")}
    if given - set(parser._option_string_actions) or given & {"-h", "--help"}:
        from .selection import add_own_selection

        add_own_selection(parser)


def own_selection(args: argparse.Namespace) -> dict[str, object]:
    if "columns" not in args:
        return {}
    from .selection import checked_choice

    return {key: value for key, value in checked_choice(args).items() if key != "version"}


def add_outcome(parser: argparse.ArgumentParser) -> None:
    add_timeout(parser)
    add_json(parser)
    parser.add_argument(
        "--best-effort", action="store_true", help="exit 0 with a warning unless misused"
    )
    parser.add_argument(
        "--require-verified", action="store_true", help="exit 1 without evidence of warmth"
    )
