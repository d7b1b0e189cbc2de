"""Sets of bytes, as sorted tuples of disjoint half-open ranges."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

Range = tuple[int, int]
Ranges = tuple[Range, ...]


def merge(spans: Iterable[Range], gap: int = 0) -> Ranges:
    """Sorts `spans`, drops empty ones, and joins those at most `gap` bytes apart."""
    merged: list[Range] = []
    for start, stop in sorted(spans):
        if stop <= start:
            continue
        if not merged or start > merged[-1][1] + gap:
            merged.append((start, stop))
        elif stop > merged[-1][1]:
            merged[-1] = (merged[-1][0], stop)
    return tuple(merged)


def total(ranges: Iterable[Range]) -> int:
    return sum([stop - start for start, stop in ranges])


def within(ranges: Ranges, span: Range) -> Iterator[Range]:
    """The parts of `ranges` that lie inside `span`."""
    low, high = span
    for index in range(max(bisect_left(ranges, (low, low)) - 1, 0), len(ranges)):
        start, stop = ranges[index]
        if start >= high:
            return
        if stop > low:
            yield max(start, low), min(stop, high)


def intersect(ranges: Ranges, other: Ranges) -> Ranges:
    return tuple(part for span in ranges for part in within(other, span))


def subtract(ranges: Ranges, other: Ranges) -> Ranges:
    rest: list[Range] = []
    for start, stop in ranges:
        for low, high in within(other, (start, stop)):
            if low > start:
                rest.append((start, low))
            start = high
        if start < stop:
            rest.append((start, stop))
    return tuple(rest)


def align(ranges: Iterable[Range], block_size: int, file_size: int, pad: int = 0) -> Ranges:
    """The whole blocks that `ranges` touch once each is `pad` bytes longer."""
    return merge(
        (start - start % block_size, min(-(-(stop + pad) // block_size) * block_size, file_size))
        for start, stop in ranges
    )


def split(ranges: Iterable[Range], size: int) -> Iterator[Range]:
    """`ranges` in pieces of at most `size` bytes."""
    for start, stop in ranges:
        for low in range(start, stop, size):
            yield low, min(low + size, stop)
