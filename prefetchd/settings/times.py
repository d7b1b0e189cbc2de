"""The bounds of a time window, as people write them."""

import re
from datetime import datetime, timedelta, timezone
from typing import Literal, NamedTuple

from dateutil.parser import isoparse

from ..errors import UsageError
from .units import parse_duration

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
NANOSECONDS = 10**9


class Bound(NamedTuple):
    kind: Literal["time", "age", "integer"]
    value: int  # nanoseconds since 1970, nanoseconds before now, or an index value


def parse_time(text: str) -> int:
    """Nanoseconds since 1970, to the microsecond below. No zone means UTC. Raises ValueError."""
    cleaned = re.sub(r"\s*(Z|UTC)$", "+00:00", " ".join(text.upper().split()))
    moment = isoparse(re.sub(r" (?=[+-]\d)", "", cleaned))
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=timezone.utc)
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def parse_bound(text: str) -> Bound:
    if re.fullmatch(r"\s*-?[0-9]{1,20}\s*", text):
        return Bound("integer", int(text))
    try:
        if re.fullmatch(r"\s*[0-9.]+\s*[A-Za-z]+\s*", text):
            return Bound("age", int(parse_duration(text) * NANOSECONDS))
        return Bound("time", parse_time(text))
    except (ValueError, OverflowError):
        raise UsageError(
            f'"{text}" is not a time; write 2026-01-31, "2026-01-31 12:00+01:00", '
            "an age such as 7d, or a number for a table with an integer index"
        ) from None


def format_time(nanoseconds: int) -> str:
    moment = _EPOCH + timedelta(seconds=nanoseconds // NANOSECONDS)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ")
