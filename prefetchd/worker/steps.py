"""Turns the steps of a partial plan into wants that share no byte, so that each counts once."""

from collections.abc import Callable

from ..model import File, FilePlan, Steps, Want
from ..ranges import merge, subtract


def stepped(
    steps: Steps, want_of: Callable[[FilePlan], Want]
) -> tuple[list[Want], tuple[int, ...]]:
    """The wants in order, and how many of them there are after each step."""
    wants: list[Want] = []
    ends = []
    earlier: dict[
        File, tuple[int, Want]
    ] = {}  # where a file's last want is, and all its wants as one
    for step in steps.files:
        for want in map(want_of, step):
            at, before = earlier.get(want.file, (-1, None))
            both = want
            if before:
                both = want._replace(
                    ranges=merge([*before.ranges, *want.ranges]),
                    cover=merge([*before.cover, *want.cover]),
                    footprint=merge([*before.footprint, *want.footprint]),
                )
                want = want._replace(
                    ranges=subtract(want.ranges, before.ranges),
                    cover=subtract(want.cover, before.cover),
                    footprint=subtract(want.footprint, before.footprint),
                )
            if before and not want.cover:  # its blocks came with an earlier step
                wants[at] = wants[at]._replace(ranges=merge([*wants[at].ranges, *want.ranges]))
            else:
                at = len(wants)
                wants.append(want)
            earlier[want.file] = at, both
        ends.append(len(wants))
    return wants, tuple(ends)
