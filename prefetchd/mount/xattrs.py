"""Answers the extended attributes that `system/attributes.py` describes."""

import errno
import json
import os
import re
from collections.abc import Callable

from ..cache import Cache
from ..errors import os_error
from ..system import attributes
from .blocks import Blocks
from .tree import Node, Tree
from .unkept import UnkeptReads

_OF_BLOCKS = re.compile(r"(.+)\.([0-9]{1,9})\.([0-9]{1,5})")

_LOOK = re.compile(rf"({attributes.LOOK}|{attributes.LOOK_FILE})\.((?!\.\.?\Z)[^/]+)")


class Attributes:
    def __init__(
        self, tree: Tree, blocks: Blocks, cache: Cache, facts: Callable[[], dict[str, object]]
    ) -> None:
        """`facts` are the statistics that only the server knows."""
        self._tree, self._blocks, self._cache, self._facts = tree, blocks, cache, facts
        self.unkept_reads = UnkeptReads(cache)

    async def get(self, node: Node, name: str, caller: int) -> bytes:
        if name == attributes.STATS:
            return json.dumps(self._stats()).encode()
        if not name.startswith(attributes.PREFIX):
            raise os_error(errno.ENODATA)
        if not node.current:
            raise os_error(errno.ESTALE)  # the kernel then looks the name up again
        if node.is_directory:
            return await self._of_directory(node, name, caller)
        if name == attributes.KEY:
            return node.key.hex().encode()
        if name == attributes.COMPLETE:
            await self._confirm(node)
            return node.key.hex().encode() if await self._blocks.has_all_kept(node) else b""
        if (blocks := _OF_BLOCKS.fullmatch(name)) and int(blocks[3]) <= attributes.MOST_BLOCKS:
            return await self._of_blocks(node, blocks[1], int(blocks[2]), int(blocks[3]))
        raise os_error(errno.ENODATA)

    async def _of_directory(self, node: Node, name: str, caller: int) -> bytes:
        if name == attributes.UNKEPT_READS:
            self._cache.space.claims.update()
            return self.unkept_reads.under(node)
        if name in (attributes.LIST, attributes.LIST_FIRST):
            is_all = await self._tree.list_for(node, caller, name == attributes.LIST_FIRST)
            return b"" if is_all else b"more"
        if look := _LOOK.fullmatch(name):
            is_file, inner = look[1] == attributes.LOOK_FILE, os.fsencode(look[2])
            found = await self._tree.lookup(node, inner, strictly=True, is_file=is_file)
            return found.key.hex().encode() if found.is_file else b""
        raise os_error(errno.ENODATA)

    async def _of_blocks(self, node: Node, name: str, first: int, count: int) -> bytes:
        if name in (attributes.CACHED, attributes.CHECKED):
            await self._confirm(node)
            return await self._blocks.cached(node, first, count, name == attributes.CACHED)
        if name != attributes.FETCH:
            raise os_error(errno.ENODATA)
        try:
            await self._blocks.warm(node, first, count)
        except OSError as error:
            if error.errno == errno.ESTALE:
                await self._tree.revalidate(node)
            raise
        return b""

    async def _confirm(self, node: Node) -> None:
        """What is said of its blocks is evidence, so it must still be the origin's file."""
        if node.parent and not self._tree.fresh_for(node, strictly=True):
            await self._tree.lookup(node.parent, node.path[-1], strictly=True)
        if not node.current:
            raise os_error(errno.ESTALE)
        self._tree.replaced.note_check(node.path, node.key)

    def _stats(self) -> dict[str, object]:
        blocks, cache, space = self._blocks, self._cache, self._cache.space
        cached_bytes, cached_blocks = space.ledger.totals()
        return {
            "schema": 1,
            "protocol": attributes.PROTOCOL,
            "block_size": blocks.size,
            "capacity": cache.size,
            "cached_bytes": cached_bytes,
            "cached_blocks": cached_blocks,
            "hits": blocks.hits,
            "misses": blocks.misses,
            "origin_bytes": blocks.fetches.origin_bytes,
            "evictions": space.eviction.evictions,
            "replaced_files": self._tree.replaced.count(),
            "clear_mark": space.ledger.clear_mark(),
            "disk_low": cache.is_disk_low,
            "damaged_blocks": space.damaged,
            "write_errors": space.write_errors,
            "stale_answers": self._tree.requests.stale_answers,
            "kept_bytes": space.kept.bytes,
            "indexing": cache.is_counting,
            **self._facts(),
        }
