"""The FUSE handlers: thin translations onto the tree and the blocks."""

import errno
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FUSEError, InodeT, ModeT, RequestContext

from ..cache import Cache
from .blocks import Blocks
from .callers import Callers, session_of
from .handle import Handle
from .origin import ACL
from .tree import Node, Tree
from .xattrs import Attributes

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")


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

    def __init__(
        self, tree: Tree, blocks: Blocks, cache: Cache, xattrs: Attributes, acls: bool
    ) -> None:
        super().__init__()
        self.enable_acl = acls
        self._tree, self._blocks, self._cache, self._xattrs = tree, blocks, cache, xattrs
        self.callers = Callers()
        self._numbers = itertools.count(1)
        self._files: dict[int, Handle] = {}
        self._listings: dict[int, list[Node]] = {}

    def _node(self, inode: int) -> Node:
        if (node := self._tree.nodes.get(inode)) is None:
            raise FUSEError(errno.ESTALE)
        return node

    def _attributes(self, node: Node, seconds: float) -> EntryAttributes:
        found, reply = node.entry, EntryAttributes()
        reply.st_ino, reply.st_mode, reply.st_nlink = (
            InodeT(node.inode),
            ModeT(found.mode),
            found.nlink,
        )
        reply.st_uid, reply.st_gid, reply.st_size = found.uid, found.gid, found.size
        reply.st_atime_ns, reply.st_mtime_ns, reply.st_ctime_ns = (
            found.atime_ns,
            found.mtime_ns,
            found.ctime_ns,
        )
        reply.st_blksize, reply.st_blocks = self._blocks.size, -(-found.size // 512)
        reply.entry_timeout = reply.attr_timeout = seconds
        return reply

    @_replying
    async def lookup(
        self, parent_inode: InodeT, name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        parent = self._node(parent_inode)
        node = parent.children.get(name)
        if node is None or not (seconds := self._tree.fresh_for(node)):
            with self.callers.waiting(ctx.pid):
                node = await self._tree.lookup(parent, name)
            seconds = 0 if node.entry.is_guess else self._tree.trust
        node.references += 1
        return self._attributes(node, seconds)

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        for inode, count in inode_list:
            self._tree.forget(inode, count)

    @_replying
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        seconds = self._tree.fresh_for(node := self._node(inode))
        if not seconds:
            await self._tree.revalidate(node)  # which waits a second at most
        return self._attributes(node, seconds or self._tree.trust)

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
        with self.callers.waiting(ctx.pid):
            self._listings[number] = await self._tree.listing(node, ctx.pid)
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
        direct = bool(flags & os.O_DIRECT)
        session, is_ours = session_of(ctx.pid) if direct else None, bool(flags & os.O_NONBLOCK)
        self._files[number] = Handle(node, direct, ctx.pid, session, direct and is_ours)
        return pyfuse3.FileInfo(fh=FileHandleT(number), keep_cache=True)

    @_replying
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        handle = self._files[fh]
        node = handle.node = handle.node.successor or handle.node
        self._xattrs.unkept_reads.note(handle, off, size)
        if not handle.is_ours:
            self._blocks.fetches.job_read_at = time.monotonic()
        if (data := self._blocks.hit(handle, off, size)) is not None:
            node.has_served = True
            return cast(bytes, data)  # any buffer will do
        try:
            with self.callers.waiting(handle.opener, handle.session):
                late = await self._blocks.read(handle, off, size)
        except OSError as error:
            if error.errno != errno.ESTALE or not await self._tree.replace(node):
                raise
        if node.successor:
            return await self.read(fh, off, size)
        node.has_served = True
        return cast(bytes, late)

    async def release(self, fh: FileHandleT) -> None:
        self._files.pop(fh, None)

    @_replying
    async def getxattr(self, inode: InodeT, name: bytes, ctx: RequestContext) -> bytes:
        node = self._node(inode)
        if name == ACL and node.entry.acl:
            return node.entry.acl
        with self.callers.waiting(ctx.pid):
            return await self._xattrs.get(node, os.fsdecode(name), ctx.pid)

    @_replying
    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        """`df` shows the cache."""
        reply, cache = pyfuse3.StatvfsData(), self._cache
        reply.f_bsize = reply.f_frsize = 4096
        reply.f_blocks, reply.f_namemax = cache.size // 4096, 255
        reply.f_bfree = reply.f_bavail = max(cache.size - cache.used, 0) // 4096
        return reply
