"""`--since` and `--until`, as index values."""

import time
from typing import NamedTuple

from ...errors import UsageError
from ...model import Selection
from ...settings.times import NANOSECONDS, Bound, format_time, parse_bound


class Window(NamedTuple):
    """Both ends count as inside: a query may use `<` or `<=`."""

    first: int | None
    last: int | None
    valid_seconds: float | None  # for an age: how long until it has moved enough to plan again
    description: str

    def overlaps(self, first: int, last: int) -> bool:
        return (self.first is None or last >= self.first) and (
            self.last is None or first <= self.last
        )


def window_now(selection: Selection, table: str, is_time: bool) -> Window:
    since, until = (
        None if text is None else _bound(text, table, is_time)
        for text in (selection.since, selection.until)
    )
    now = time.time_ns()
    first, last = (
        None if bound is None else now - bound.value if bound.kind == "age" else bound.value
        for bound in (since, until)
    )
    if since and until and since.kind == until.kind and (first or 0) > (last or 0):
        raise UsageError(f'since "{selection.since}" is after until "{selection.until}"; swap them')
    ends = [(word, end) for word, end in (("from", first), ("to", last)) if end is not None]
    description = " ".join(f"{word} {format_time(end) if is_time else end}" for word, end in ends)
    ages = [bound.value / NANOSECONDS for bound in (since, until) if bound and bound.kind == "age"]
    valid = min(max(min(ages) / 100, 1.0), 60.0) if ages else None
    if until and last is not None and is_time:
        # Rows enter at a moving end, so it runs ahead of the clock until the next plan is warm.
        last += int(2 * valid * NANOSECONDS) if valid and until.kind == "age" else 999
    return Window(first, last, valid, description)


def _bound(text: str, table: str, is_time: bool) -> Bound:
    bound = parse_bound(text)
    if is_time == (bound.kind == "integer"):
        index, fix = ("time", "2026-01-31 or 7d") if is_time else ("integer", "1000")
        raise UsageError(f'"{text}" does not fit the {index} index of {table}; write such as {fix}')
    return bound
