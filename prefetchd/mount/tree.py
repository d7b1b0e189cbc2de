"""What the mount knows of the origin's names, and how that is kept fresh.

A lookup, getattr or listing from the kernel asks the origin, unless a recent answer is still fresh.
A remembered answer stands in for a late one only to keep a reader going. So a name is never absent
from memory, and those who settle a version or a proof ask `strictly`.
"""

import contextlib
import errno
import stat
from dataclasses import dataclass, field

import trio

from .. import cache
from ..cache.layout import key_of
from .metadata import ANSWERS, MetadataRequests, Patience
from .origin import Entry, Origin, Path
from .replaced import ReplacedFiles

ROOT = 1
_MOST_NODES = 1_000_000
_NAMES_A_TURN = 1000  # of a listing, before other requests get the event loop
_LISTED_FOR_SECONDS = 5.0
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
    seen_at: float  # when the request was sent that `entry` answers
    children: dict[bytes, "Node"] = field(default_factory=dict)
    is_probed: bool = False  # whether an absent name was ever looked up in it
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
        self,
        origin: Origin,
        root: Entry,
        block_size: int,
        bound: float,
        replaced: ReplacedFiles,
        nursery: trio.Nursery,
    ) -> None:
        """A change at the origin shows within `bound` seconds."""
        self._origin, self._block_size, self._nursery = origin, block_size, nursery
        self.trust = max(bound - Patience.KNOWN_NAME.value, 0)  # how long an answer is fresh
        self.requests, self.replaced = MetadataRequests(origin, nursery), replaced
        self._listed_for: dict[tuple[Node, int], float] = {}  # by directory and thread, and when
        self._interests: dict[Node, _Interest] = {}
        self._next_inode = ROOT + 1
        self.nodes = {ROOT: Node(ROOT, None, (), root, b"", 0, references=1)}

    def fresh_for(self, node: Node) -> float:
        """For how much longer `node` needs no request to the origin. Counts as a lookup."""
        if not (self._origin.is_bucket and node.parent and node.current):
            return 0
        now = trio.current_time()
        if node.is_directory:
            return min(max(node.seen_at + _DIRECTORY_TRUST * self.trust - now, 0), self.trust)
        self._note_interest(node.parent, node.path[-1], now)
        return max(node.seen_at + self.trust - now, 0)

    async def lookup(self, parent: Node, name: bytes, strictly: bool = False) -> Node:
        async def ask() -> None:
            asked_at, known = trio.current_time(), parent.children.get(name)
            try:
                path = (*parent.path, name)
                entry = await self.requests.look_up(self._origin.look, path, known and known.entry)
            except OSError as error:
                if error.errno in ANSWERS:
                    parent.is_probed = True
                    self._note_absence(parent, name, asked_at)
                raise
            self._adopt(parent, name, entry, asked_at)
            if self._origin.is_bucket and stat.S_ISREG(entry.mode):
                # New files come in groups, except where names are probed for.
                is_new = self.trust > 0 and not (known or parent.is_probed)
                self._note_interest(parent, name, trio.current_time(), is_new)

        is_known = name in parent.children and not strictly
        patience = Patience.KNOWN_NAME if is_known else Patience.STRICT
        await self.requests.run((parent, name), parent.path, ask, patience)
        if name not in parent.children:
            raise FileNotFoundError(errno.ENOENT, "")
        return parent.children[name]

    async def revalidate(self, node: Node) -> None:
        """A node that has been replaced keeps its last attributes, for those who have it open."""

        async def ask() -> None:
            node.entry = await self.requests.look_up(self._origin.look, (), node.entry)

        try:
            if node.parent is None:
                await self.requests.run(ROOT, (), ask, Patience.KNOWN_NAME)
            elif node.current:
                await self.lookup(node.parent, node.path[-1])
        except OSError as error:
            if error.errno not in ANSWERS:
                raise

    async def listing(self, node: Node, thread: int) -> list[Node]:
        listed_at = self._listed_for.pop((node, thread), None)
        if listed_at is None or trio.current_time() > listed_at + _LISTED_FOR_SECONDS:
            await self._list(node, Patience.KNOWN_LISTING if node.listed else Patience.STRICT)
        return list(node.children.values())

    async def list_for(self, node: Node, thread: int) -> None:
        """Lists it strictly, ahead of that thread's `listing`, which then need not ask again."""
        await self._list(node, Patience.STRICT)
        now, known = trio.current_time(), self._listed_for.items()
        self._listed_for = {key: at for key, at in known if now < at + _LISTED_FOR_SECONDS}
        self._listed_for[node, thread] = now

    async def _list(self, node: Node, patience: Patience) -> None:
        async def ask() -> None:
            asked_at = trio.current_time()
            known = {name: child.is_directory for name, child in node.children.items()}
            try:
                entries = await self.requests.list(self._origin.listing, node.path, known)
            except FileNotFoundError:
                if node.parent:
                    self._note_absence(node.parent, node.path[-1], asked_at)
                raise
            for name in known.keys() - entries.keys():
                self._note_absence(node, name, asked_at)
            for count, (name, entry) in enumerate(entries.items(), 1):
                if entry is not None and node.current:
                    self._adopt(node, name, entry, asked_at)
                if not count % _NAMES_A_TURN:
                    await trio.lowlevel.checkpoint()
            node.listed = True

        await self.requests.run(node, node.path, ask, patience)

    def _note_absence(self, parent: Node, name: bytes, asked_at: float) -> None:
        if (node := parent.children.get(name)) and node.seen_at <= asked_at:
            self._retire(node)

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
                entries, is_all = await self.requests.list(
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
            return  # a later request was answered first
        if node is not None and node.entry == entry:
            node.seen_at = asked_at
            return
        key = key_of(self._origin.identity(path, entry, self._block_size))
        self.replaced.note_key(path, key)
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
