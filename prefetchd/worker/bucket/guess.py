"""Which part of a large table will fit, told from a few footers. A wrong guess costs only speed."""

from collections import Counter
from operator import attrgetter

from ...plan.steps import NARROW
from ...plan.views import Item, ViewPlanner
from ...ranges import total
from ...system.source import Source

_FRAGMENTS = 8


def guess(planner: ViewPlanner, source: Source, room: int, block_size: int) -> set[Item]:
    """In the order of admission: narrow columns everywhere, and then the oldest fragments."""
    columns = sorted((i for i in planner.items if i.column is not None), key=attrgetter("fragment"))
    fragments = sorted({item.fragment for item in columns})
    sampled = set(fragments[:: -(-len(fragments) // _FRAGMENTS) or 1])
    sample = [item for item in columns if item.fragment in sampled]
    costs: dict[Item, int] = {}

    def measure(item: Item) -> None:
        costs[item] = sum(total(plan.ranges) for plan in planner.needs(item) or ())

    source.each(measure, sample, attrgetter("path"))
    sizes, rows = Counter[int | None](), Counter[int | None]()
    for item, cost in costs.items():
        sizes[item.column] += cost
        rows[item.column] += item.rows

    def row_bytes(item: Item) -> float:
        return sizes[item.column] / max(rows[item.column], 1)

    chosen = {item for item in planner.items if item.column is None}
    room -= sum(
        {i.path: min(i.size or block_size, block_size) for i in columns}.values()
    )  # footers
    for item in sorted(columns, key=lambda item: row_bytes(item) > NARROW[-1]):
        if (room := room - int(row_bytes(item) * item.rows)) < 0:
            break
        chosen.add(item)
    return chosen
