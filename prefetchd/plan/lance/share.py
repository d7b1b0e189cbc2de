"""Which fragments are this node's."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

from ...model import Selection
from ...settings.units import format_size

T = TypeVar("T")


def shard(fragments: Sequence[T], selection: Selection) -> tuple[list[T], str]:
    """What Lance's ShardedFragmentSampler deals to this node's ranks, and a description."""
    assert selection.shard is not None
    (node, nodes), ranks = selection.shard, selection.ranks_per_node
    order = list(range(len(fragments)))
    how = f"{ranks} rank{'s' * (ranks > 1)} a node"
    if selection.shuffle_seed is not None:
        random.Random(selection.shuffle_seed + selection.epoch).shuffle(order)
        how += f", seed {selection.shuffle_seed}, epoch {selection.epoch}"
    ours = sorted(at for turn, at in enumerate(order) if turn % (nodes * ranks) // ranks == node)
    return [fragments[at] for at in ours], f"shard {node}/{nodes} ({how}) has {len(ours)}"


def newest(
    fragments: Sequence[T], limit: int, measure: Callable[[Sequence[T]], list[int]]
) -> tuple[list[T], str]:
    """The longest run from the end of `fragments` that fits, and a description.

    Measuring a fragment reads its footers, so only about as many as will fit are measured.
    """
    rest = list(reversed(fragments))
    kept: list[T] = []
    used = 0
    while rest:
        likely = (limit - used) * len(kept) // max(used, 1)
        count = max(1, min(likely, 8 * len(kept)))
        batch, rest = rest[:count], rest[count:]
        for fragment, size in zip(batch, measure(batch), strict=True):
            if used + size > limit:
                rest = []
                break
            kept.append(fragment)
            used += size
    return kept[::-1], f"the newest {len(kept)} have at most {format_size(limit)} to read"
