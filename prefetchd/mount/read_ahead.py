"""Requests that were turned away, and what they leave behind.

Their pages stay in the kernel, empty. Whoever wants them later, through whichever descriptor, asks
for them one at a time, so passing each through would cost a row several round trips.
"""

from collections import OrderedDict, deque

from ..ranges import Range
from .tree import Node

_MOST_FILES = 1024
_MOST_OF_A_FILE = 64
_MOST_FETCHED = 64


class RefusedReadAhead:
    def __init__(self) -> None:
        self._spans: OrderedDict[int, deque[Range]] = OrderedDict()  # by inode
        self._fetched: deque[tuple[int, int, memoryview]] = deque(maxlen=_MOST_FETCHED)

    def note(self, node: Node, start: int, stop: int) -> None:
        self._spans.setdefault(node.inode, deque(maxlen=_MOST_OF_A_FILE)).append((start, stop))
        self._spans.move_to_end(node.inode)
        if len(self._spans) > _MOST_FILES:
            self._spans.popitem(last=False)

    def end_of(self, node: Node, start: int) -> int | None:
        """Where the empty pages from `start` on end, if it is one of them."""
        spans = self._spans.get(node.inode, ())
        return max((stop for first, stop in spans if first <= start < stop), default=None)

    def fill(self, node: Node, start: int, data: memoryview) -> None:
        self._fetched.append((node.inode, start, data))

    def filled(self, node: Node, start: int, stop: int) -> memoryview | None:
        for inode, first, data in reversed(self._fetched):
            if inode == node.inode and first <= start and stop <= first + len(data):
                return data[start - first : stop - first]
        return None
