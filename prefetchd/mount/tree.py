"""What the mount knows of the origin's names, and how that is kept fresh.

Every lookup, getattr and listing from the kernel asks the origin. If the origin has not answered
within PATIENCE_SECONDS and we know an older answer, the kernel gets that one instead.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from .origin import Entry, Origin, Path, same_contents

T = TypeVar("T")
ROOT = 1
PATIENCE_SECONDS = 1.0
_HURRY_SECONDS = 0.01  # in place of that patience, once the origin has shown that it is hung
_THREADS = 32
_MOST_NODES = 1_000_000
_ANSWERS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)


@dataclass(slots=True, eq=False)
class Node:
    """A replaced file is a new node with a new inode, so the kernel never mixes their pages."""

    inode: int
    parent: "Node | None"
    path: Path
    entry: Entry
    key: str  # names its blocks in the cache
    children: dict[bytes, "Node"] = field(default_factory=dict)
    listed: bool = False  # whether `children` was ever complete
    current: bool = True
    references: int = 0  # the kernel's

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.entry.stat.st_mode)


@dataclass(slots=True)
class _Question:
    asked_at: float
    done: trio.Event = field(default_factory=trio.Event)
    error: OSError | None = None


class Tree:
    def __init__(self, origin: Origin, root: Entry, block_size: int, nursery: trio.Nursery) -> None:
        self._origin = origin
        self._salt = (origin.root, block_size)
        self._nursery = nursery
        self._limiter = trio.CapacityLimiter(_THREADS)
        self._questions: dict[Hashable, _Question] = {}  # oldest first
        self._answered_at = 0.0
        self._next_inode = ROOT + 1
        self.nodes = {ROOT: Node(ROOT, None, (), root, "", references=1)}
        self.stale_answers = 0

    async def lookup(self, parent: Node, name: bytes) -> Node:
        async def ask() -> None:
            try:
                self._adopt(parent, name, await self._call(self._origin.look, (*parent.path, name)))
            except OSError as error:
                if error.errno in _ANSWERS and name in parent.children:
                    self._retire(parent.children[name])
                raise

        await self._refresh((parent, name), ask, name in parent.children or parent.listed)
        if name not in parent.children:
            raise FileNotFoundError(errno.ENOENT, "")
        return parent.children[name]

    async def revalidate(self, node: Node) -> None:
        """A node that has been replaced keeps its last attributes, for those who have it open."""

        async def ask() -> None:
            node.entry = await self._call(self._origin.look, ())

        try:
            if node.parent is None:
                await self._refresh(ROOT, ask, True)
            elif node.current:
                await self.lookup(node.parent, node.path[-1])
        except OSError as error:
            if error.errno not in _ANSWERS:
                raise

    async def listing(self, node: Node) -> list[Node]:
        async def ask() -> None:
            before = dict(node.children)
            known = {name: child.is_directory for name, child in before.items()}
            entries = await self._call(self._origin.listing, node.path, known)
            for name in before.keys() - entries.keys():
                self._retire(before[name])
            for name, entry in entries.items():
                if entry is not None and node.children.get(name) is before.get(name):
                    self._adopt(node, name, entry)
            node.listed = True

        await self._refresh(node, ask, node.listed)
        return list(node.children.values())

    def forget(self, inode: int, count: int) -> None:
        """Nodes outlive the kernel's interest, to answer from if the origin hangs."""
        if node := self.nodes.get(inode):
            node.references -= count
            crowded = len(self.nodes) > _MOST_NODES and not node.children
            if node.references <= 0 and node.parent and (crowded or not node.current):
                node.parent.listed &= not node.current
                self._retire(node)

    def _adopt(self, parent: Node, name: bytes, entry: Entry) -> None:
        new, node = entry.stat, parent.children.get(name)
        if node is not None:
            old = node.entry.stat
            same = same_contents(old, new) and old.st_ctime_ns == new.st_ctime_ns
            if stat.S_IFMT(old.st_mode) == stat.S_IFMT(new.st_mode) and (node.is_directory or same):
                node.entry = entry
                return
            self._retire(node)
        path = (*parent.path, name)
        # The ctime tells a file from a copy put in its place with the same size and mtime.
        identity = repr((self._salt, path, new.st_size, new.st_mtime_ns, new.st_ctime_ns))
        key = hashlib.sha256(identity.encode()).hexdigest()[:32]
        node = parent.children[name] = Node(self._next_inode, parent, path, entry, key)
        self.nodes[node.inode] = node
        self._next_inode += 1

    def _retire(self, node: Node) -> None:
        if node.parent and node.parent.children.get(node.path[-1]) is node:
            del node.parent.children[node.path[-1]]
        todo = [node]
        while todo:
            gone = todo.pop()
            todo += gone.children.values()
            gone.current, gone.children = False, {}
            if gone.references <= 0:
                self.nodes.pop(gone.inode, None)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        return await trio.to_thread.run_sync(
            function, *arguments, limiter=self._limiter, abandon_on_cancel=True
        )

    async def _refresh(
        self, about: Hashable, ask: Callable[[], Awaitable[None]], known: bool
    ) -> None:
        """Runs `ask`, once for all who want it. If an answer is `known`, waits only so long."""
        patience = self._patience()
        question = self._questions.get(about)
        if question is None and (patience or not known):
            question = self._questions[about] = _Question(trio.current_time())
            self._nursery.start_soon(self._ask, about, question, ask)
        if question is not None:
            with trio.move_on_at(question.asked_at + patience if known else float("inf")):
                await question.done.wait()
            if question.error and (not known or question.error.errno in _ANSWERS):
                raise OSError(question.error.errno or errno.EIO, os.strerror(errno.EIO))
        self.stale_answers += question is None or not question.done.is_set() or bool(question.error)

    def _patience(self) -> float:
        oldest = next(iter(self._questions.values()), None)
        long_ago = trio.current_time() - PATIENCE_SECONDS
        if oldest is None or oldest.asked_at > long_ago or self._answered_at > long_ago:
            return PATIENCE_SECONDS
        return _HURRY_SECONDS if self._limiter.available_tokens else 0

    async def _ask(
        self, about: Hashable, question: _Question, ask: Callable[[], Awaitable[None]]
    ) -> None:
        try:
            await ask()
        except OSError as error:
            question.error = error
        del self._questions[about]
        # The kernel may answer for the origin from its own cache, so a quick answer counts for
        # nothing while an older question is open.
        if not self._questions or next(iter(self._questions.values())).asked_at > question.asked_at:
            self._answered_at = trio.current_time()
        question.done.set()
