"""The FUSE handlers: thin translations onto the tree and the blocks."""

import errno
import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FUSEError, InodeT, RequestContext

from ..system import attributes
from .blocks import Blocks, Handle
from .origin import ACL
from .store import Store
from .tree import PATIENCE_SECONDS, Node, Tree

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
_HELD = re.compile(re.escape(attributes.HELD).encode() + rb"\.([0-9]{1,18})\.([0-9]{1,5})")


def _replying(handler: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """pyfuse3 drops the whole mount on any exception other than FUSEError."""

    @functools.wraps(handler)
    async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await handler(*args, **kwargs)
        except FUSEError:
            raise
        except OSError as error:
            # Those two, passed on from a dead origin, would say that this mount is dead.
            dead = error.errno in (None, errno.ENOTCONN, errno.ECONNABORTED)
            raise FUSEError(errno.EIO if dead else error.errno or 0) from None
        except Exception:
            log.exception("%s failed", handler.__name__)
            raise FUSEError(errno.EIO) from None

    return guarded


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, tree: Tree, blocks: Blocks, store: Store, bound: float, acls: bool) -> None:
        """A change at the origin shows within `bound` seconds."""
        super().__init__()
        self.enable_acl = acls
        self._tree, self._blocks, self._store = tree, blocks, store
        self._bound = bound
        self.request_limit = 12  # the kernel's default
        self._kernel_seconds = max(bound - PATIENCE_SECONDS, 0)
        self._numbers = itertools.count(1)
        self._files: dict[int, Handle] = {}
        self._listings: dict[int, list[Node]] = {}

    def _node(self, inode: int) -> Node:
        if (node := self._tree.nodes.get(inode)) is None:
            raise FUSEError(errno.ESTALE)
        return node

    def _attributes(self, node: Node, seconds: float) -> EntryAttributes:
        found, reply = node.entry.stat, EntryAttributes()
        reply.st_ino = InodeT(node.inode)
        for name in ("mode", "nlink", "uid", "gid", "size", "atime_ns", "mtime_ns", "ctime_ns"):
            setattr(reply, f"st_{name}", getattr(found, f"st_{name}"))
        reply.st_blksize, reply.st_blocks = self._blocks.size, -(-found.st_size // 512)
        reply.entry_timeout = reply.attr_timeout = seconds
        return reply

    @_replying
    async def lookup(
        self, parent_inode: InodeT, name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        node = await self._tree.lookup(self._node(parent_inode), name)
        node.references += 1
        return self._attributes(node, self._kernel_seconds)

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        for inode, count in inode_list:
            self._tree.forget(inode, count)

    @_replying
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        await self._tree.revalidate(node := self._node(inode))
        return self._attributes(node, self._kernel_seconds)

    @_replying
    async def readlink(self, inode: InodeT, ctx: RequestContext) -> bytes:
        if (link := self._node(inode).entry.link) is None:
            raise FUSEError(errno.EINVAL)
        return link

    @_replying
    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        if not (node := self._node(inode)).current:
            raise FUSEError(errno.ESTALE)
        number = next(self._numbers)
        self._listings[number] = await self._tree.listing(node)
        return FileHandleT(number)

    @_replying
    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        listing = self._listings[fh]
        for at in range(start_id, len(listing)):
            if (node := listing[at]).inode not in self._tree.nodes:
                continue
            # A listing does not look at known names again, so the kernel must not keep these.
            if not pyfuse3.readdir_reply(token, node.path[-1], self._attributes(node, 0), at + 1):
                return
            node.references += 1

    async def releasedir(self, fh: FileHandleT) -> None:
        self._listings.pop(fh, None)

    @_replying
    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> pyfuse3.FileInfo:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            raise FUSEError(errno.EROFS)
        if not (node := self._node(inode)).current:
            raise FUSEError(errno.ESTALE)  # the kernel then looks the name up again
        number = next(self._numbers)
        self._files[number] = Handle(node, direct=bool(flags & os.O_DIRECT))
        return pyfuse3.FileInfo(fh=FileHandleT(number), keep_cache=True)

    @_replying
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        handle = self._files[fh]
        try:
            return cast(bytes, await self._blocks.read(handle, off, size))  # any buffer will do
        except OSError as error:
            if error.errno == errno.ESTALE:
                await self._tree.revalidate(handle.node)  # so that the next open gets the new file
            raise

    async def release(self, fh: FileHandleT) -> None:
        self._files.pop(fh, None)

    @_replying
    async def getxattr(self, inode: InodeT, name: bytes, ctx: RequestContext) -> bytes:
        node = self._node(inode)
        if name == ACL and node.entry.acl:
            return node.entry.acl
        if name == attributes.STATS.encode():
            return json.dumps(self._stats()).encode()
        if (asked := _HELD.fullmatch(name)) and int(asked[2]) <= attributes.MOST_HELD:
            return await self._blocks.held(node, int(asked[1]), int(asked[2]))
        raise FUSEError(errno.ENODATA)

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        """`df` shows the cache."""
        reply, store = pyfuse3.StatvfsData(), self._store
        reply.f_bsize = reply.f_frsize = 4096
        reply.f_blocks, reply.f_namemax = store.capacity // 4096, 255
        reply.f_bfree = reply.f_bavail = max(store.capacity - store.used, 0) // 4096
        return reply

    def _stats(self) -> dict[str, float]:
        blocks, store = self._blocks, self._store
        return {
            "schema": 1,
            "block_size": blocks.size,
            "capacity": store.capacity,
            "revalidate_seconds": self._bound,
            "request_limit": self.request_limit,
            "cached_bytes": store.used,
            "cached_blocks": len(store),
            "hits": blocks.hits,
            "misses": blocks.misses,
            "origin_bytes": blocks.origin_bytes,
            "evictions": store.evictions,
            "damaged_blocks": store.damaged,
            "write_errors": store.write_errors,
            "stale_answers": self._tree.stale_answers,
        }
