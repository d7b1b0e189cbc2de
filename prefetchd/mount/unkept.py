"""A sample of the reads outside all kept blocks, from which a job learns what it missed."""

import json
import os
import time
from collections import OrderedDict

from ..cache import Cache
from .handle import Block, Handle
from .tree import Node

_MOST_BLOCKS = 4096
_MOST_BYTES = 60_000  # of an extended attribute


def _is_shown(node: Node, directory: Node) -> bool:
    """Also one level further down, if whoever may list `directory` may list that too."""
    inner = node.parent
    if inner is None or inner is directory:
        return inner is directory
    rights = ((own.mode, own.uid, own.gid, own.acl) for own in (inner.entry, directory.entry))
    return inner.parent is directory and len(set(rights)) == 1


class UnkeptReads:
    def __init__(self, cache: Cache) -> None:
        self._space, self._block_size = cache.space, cache.block_size
        self._reads: OrderedDict[Block, tuple[Node, int, int, float]] = OrderedDict()

    def note(self, handle: Handle, offset: int, size: int) -> None:
        block = handle.node.key, offset // self._block_size
        if not handle.direct and not self._space.is_kept(*block):
            self._reads[block] = handle.node, offset, offset + size, time.time()
            self._reads.move_to_end(block)
            if len(self._reads) > _MOST_BLOCKS:
                self._reads.popitem(last=False)

    def under(self, directory: Node) -> bytes:
        """The last read in each block, newest first, of the files in `directory`."""
        files: dict[str, list[tuple[int, int, float]]] = {}
        size = 0
        for block, (node, start, stop, at) in reversed(self._reads.items()):
            # A job may have read it before its claim was made, or known here.
            if _is_shown(node, directory) and not self._space.claims.covers(*block):
                name = os.fsdecode(b"/".join(node.path[len(directory.path) :]))
                if (
                    size := size + 56 + (0 if name in files else len(json.dumps(name)) + 8)
                ) > _MOST_BYTES:
                    break
                files.setdefault(name, []).append((start, stop, round(at, 3)))
        return json.dumps(files).encode()
