"""Sizes, rates and durations: strict to parse, short to print."""

from __future__ import annotations

import re

from ..errors import UsageError

_SIZES = {"b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _SIZES |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_DURATIONS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LARGEST_BYTES = 10**6 << 40  # which still fits the kernel's counters
_LONGEST_SECONDS = 36500 * 86400


def _quantity(text: str) -> tuple[float, str]:
    """The number and its lower-case unit; the unit is "?" if this is no quantity at all."""
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]*)\s*", text)
    if not match:
        return 0, "?"
    return (float(match[1]) if "." in match[1] else int(match[1])), match[2].lower()


def parse_size(text: str) -> int:
    """Bytes. A bare number is bytes; "4M" is refused, since it could be either kind of mega."""
    number, unit = _quantity(text)
    if (unit or "b") in _SIZES:
        if (size := int(number * _SIZES[unit or "b"])) > _LARGEST_BYTES:
            raise UsageError(f'"{text}" is over a million TiB; write a smaller size')
        return size
    if unit[0] in "kmgt":
        fix = f'write "{number}{unit[0].upper()}iB" or "{number}{unit[0].upper()}B"'
    else:
        fix = 'write a number and one of B, kB, MB, GB, TB, KiB, MiB, GiB, TiB, such as "4GiB"'
    raise UsageError(f'"{text}" is not a size; {fix}')


def parse_rate(text: str) -> int:
    """Bytes a second."""
    size, slash, per = text.partition("/")
    if slash and per.strip().lower() != "s":
        raise UsageError(f'"{text}" is not a rate; write a size a second, such as "400MiB/s"')
    return parse_size(size)


def parse_duration(text: str) -> float:
    """Seconds. A bare number is seconds."""
    number, unit = _quantity(text)
    if (unit or "s") not in _DURATIONS:
        raise UsageError(
            f'"{text}" is not a duration; write a number and one of ms, s, m, h, d, such as "30s"'
        )
    seconds = float(number * _DURATIONS[unit or "s"])
    if seconds > _LONGEST_SECONDS:
        raise UsageError(f'"{text}" is over 100 years; write a shorter duration')
    return seconds


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    for unit in ("d", "h", "m"):
        if seconds >= 2 * _DURATIONS[unit]:
            return f"{seconds / _DURATIONS[unit]:.0f}{unit}"
    return f"{seconds:.0f}s" if seconds >= 10 else f"{seconds:.2g}s"


def printable(text: str) -> str:
    """`text` as one line that cannot steer a terminal or forge a log entry."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
