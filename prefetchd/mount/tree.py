"""What the mount knows of the origin's names, and how that is kept fresh.

A lookup, getattr or listing from the kernel asks the origin, unless a recent answer vouches for
the name. If the origin has not answered within PATIENCE_SECONDS and we know an older answer, the
kernel gets that one instead.
"""

import contextlib
import errno
import stat
from dataclasses import dataclass, field

import trio

from .. import cache
from ..cache.layout import key_of
from .origin import Entry, Origin, Path
from .questions import ANSWERS, PATIENCE_SECONDS, Questions

ROOT = 1
_MOST_NODES = 1_000_000
_MOST_ABSENT = 32
# A prefix that is gone shows as an empty directory at worst, and asking costs a listing.
_DIRECTORY_TRUST = 30


@dataclass(slots=True, eq=False)
class Node:
    """A replaced file is a new node with a new inode, so the kernel never mixes their pages."""

    inode: int
    parent: "Node | None"
    path: Path
    entry: Entry
    key: bytes  # names its blocks in the cache
    seen_at: float  # when the question was put that `entry` answers
    children: dict[bytes, "Node"] = field(default_factory=dict)
    absent: tuple[bytes, ...] = ()  # the last few names that were not found in it
    listed: bool = False  # whether `children` was ever complete
    current: bool = True
    references: int = 0  # the kernel's
    cached: cache.Entry | None = None  # made when it is first needed

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.entry.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.entry.mode)


@dataclass(slots=True)
class _Interest:
    """The files of one directory that were looked up lately."""

    since: float
    names: set[bytes] = field(default_factory=set)
    renewing: bool = False


class Tree:
    def __init__(
        self, origin: Origin, root: Entry, block_size: int, bound: float, nursery: trio.Nursery
    ) -> None:
        """A change at the origin shows within `bound` seconds."""
        self._origin, self._block_size, self._nursery = origin, block_size, nursery
        self.trust = max(bound - PATIENCE_SECONDS, 0)  # how long an answer may be used
        self.questions = Questions(nursery)
        self._interests: dict[Node, _Interest] = {}
        self._next_inode = ROOT + 1
        self.nodes = {ROOT: Node(ROOT, None, (), root, b"", 0, references=1)}

    def vouched(self, node: Node) -> float:
        """For how much longer `node` needs no question to the origin. Counts as a lookup."""
        if not (self._origin.vouches and node.parent and node.current):
            return 0
        now = trio.current_time()
        if node.is_directory:
            return min(max(node.seen_at + _DIRECTORY_TRUST * self.trust - now, 0), self.trust)
        self._note_interest(node.parent, node.path[-1], now)
        return max(node.seen_at + self.trust - now, 0)

    async def lookup(self, parent: Node, name: bytes) -> Node:
        async def ask() -> None:
            asked_at, known = trio.current_time(), parent.children.get(name)
            try:
                path = (*parent.path, name)
                entry = await self.questions.call(self._origin.look, path, known and known.entry)
            except OSError as error:
                if error.errno in ANSWERS:
                    parent.absent = (*(n for n in parent.absent[-_MOST_ABSENT:] if n != name), name)
                    if name in parent.children:
                        self._retire(parent.children[name])
                raise
            self._adopt(parent, name, entry, asked_at)
            if self._origin.vouches and stat.S_ISREG(entry.mode):
                # New files come in groups, except where names are probed for.
                is_new = self.trust > 0 and not (known or parent.absent)
                self._note_interest(parent, name, trio.current_time(), is_new)

        known = name in parent.children or parent.listed or name in parent.absent
        await self.questions.put((parent, name), ask, known)
        if name not in parent.children:
            raise FileNotFoundError(errno.ENOENT, "")
        return parent.children[name]

    async def revalidate(self, node: Node) -> None:
        """A node that has been replaced keeps its last attributes, for those who have it open."""

        async def ask() -> None:
            node.entry = await self.questions.call(self._origin.look, (), node.entry)

        try:
            if node.parent is None:
                await self.questions.put(ROOT, ask, True)
            elif node.current:
                await self.lookup(node.parent, node.path[-1])
        except OSError as error:
            if error.errno not in ANSWERS:
                raise

    async def listing(self, node: Node) -> list[Node]:
        async def ask() -> None:
            asked_at, before = trio.current_time(), dict(node.children)
            known = {name: child.is_directory for name, child in before.items()}
            try:
                entries = await self.questions.call(self._origin.listing, node.path, known)
            except FileNotFoundError:
                if node.parent:
                    self._retire(node)
                raise
            for name in before.keys() - entries.keys():
                self._retire(before[name])
            for name, entry in entries.items():
                if entry is not None:
                    self._adopt(node, name, entry, asked_at)
            node.listed = True

        await self.questions.put(node, ask, node.listed)
        return list(node.children.values())

    def _note_interest(
        self, directory: Node, name: bytes, now: float, is_new: bool = False
    ) -> None:
        interest = self._interests.get(directory)
        if interest is None or not (interest.renewing or now < interest.since + self.trust):
            if len(self._interests) > 1024:
                self._interests = {d: own for d, own in self._interests.items() if own.renewing}
            interest = self._interests[directory] = _Interest(now)
        interest.names.add(name)
        if (is_new or len(interest.names) > 1) and not interest.renewing:
            interest.renewing = True
            self._nursery.start_soon(self._renew, directory, interest)

    async def _renew(self, directory: Node, interest: _Interest) -> None:
        """Lists a directory while its files are in use, with no more requests than lookups."""
        with contextlib.suppress(Exception):  # each lookup then asks for itself
            while directory.current:
                asked_at, pages, interest.names = trio.current_time(), len(interest.names), set()
                entries, is_all = await self.questions.call(
                    self._origin.sample, directory.path, pages, self.trust / 2
                )
                for name, entry in entries.items():
                    known = directory.children.get(name)
                    if not known.is_directory if known else len(self.nodes) < _MOST_NODES:
                        self._adopt(directory, name, entry, asked_at)
                await trio.sleep_until(
                    asked_at + (self.trust if is_all else min(self.trust, 2)) / 2
                )
                if len(interest.names) < 2:
                    break
        self._interests.pop(directory, None)

    def forget(self, inode: int, count: int) -> None:
        """Nodes outlive the kernel's interest, to answer from if the origin hangs."""
        if node := self.nodes.get(inode):
            node.references -= count
            crowded = len(self.nodes) > _MOST_NODES and not node.children
            if node.references <= 0 and node.parent and (crowded or not node.current):
                node.parent.listed &= not node.current
                self._retire(node)

    def _adopt(self, parent: Node, name: bytes, entry: Entry, asked_at: float) -> None:
        node, path = parent.children.get(name), (*parent.path, name)
        if node is not None and node.seen_at > asked_at:
            return  # a later question was answered first
        if node is not None and node.entry == entry:
            node.seen_at = asked_at
            return
        key = key_of(self._origin.identity(path, entry, self._block_size))
        if node is not None:
            same_kind = stat.S_IFMT(node.entry.mode) == stat.S_IFMT(entry.mode)
            if same_kind and (node.is_directory or node.key == key):
                node.entry, node.seen_at = entry, asked_at
                return
            self._retire(node)
        node = parent.children[name] = Node(self._next_inode, parent, path, entry, key, asked_at)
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
