"""What the mount knows of the origin's names, and how that is kept fresh.

A lookup, getattr or listing from the kernel asks the origin, unless a recent answer is still fresh.
A remembered answer stands in for a late one only to keep a reader going. So a name is never absent
from memory, and those who settle a version or a proof ask `strictly`.
"""

import errno
import os
import stat
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import trio

from .. import cache
from ..cache.layout import key_of
from ..errors import os_error
from .metadata import ANSWERS, MetadataRequests, Patience
from .origin import Entry, Origin, Path
from .replaced import ReplacedFiles
from .vouching import Vouching

ROOT = 1
_MOST_NODES = 1_000_000
_NAMES_A_TURN = 1000  # of a listing, before other requests get the event loop
_LISTED_FOR_SECONDS = 5.0
# A prefix that is gone shows as an empty directory at worst, and asking costs a listing.
_DIRECTORY_TRUST = 30


class Freshness(NamedTuple):
    seconds: float  # within which a change at the origin shows
    write_once: tuple[str, ...] = ()  # patterns for the paths of files that are never rewritten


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
    listed: bool = False  # whether `children` was ever complete, or had those that sort first
    is_long: bool = False  # whether there were more than those
    is_log: bool = False  # whether someone has asked for only those, as of `_versions`
    current: bool = True
    references: int = 0  # the kernel's
    cached: cache.Entry | None = None  # made when it is first needed
    is_write_once: bool = False
    has_served: bool = False  # any byte
    is_successor: bool = False
    successor: "Node | None" = None  # serves its reads, since it turned out stale before the first

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.entry.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.entry.mode)


class Tree:
    def __init__(
        self,
        origin: Origin,
        root: Entry,
        block_size: int,
        freshness: Freshness,
        replaced: ReplacedFiles,
        nursery: trio.Nursery,
    ) -> None:
        self._origin, self._block_size, self._write_once = origin, block_size, freshness.write_once
        # For how long an answer is fresh.
        self.trust = max(freshness.seconds - Patience.KNOWN_NAME.value, 0)
        self.requests, self.replaced = MetadataRequests(origin, nursery), replaced
        self._listed_for: dict[tuple[Node, int], float] = {}  # by directory and thread, and when
        self._vouching = Vouching(self._relist, self.trust, nursery)
        self._next_inode = ROOT + 1
        self.nodes = {ROOT: Node(ROOT, None, (), root, b"", 0, references=1)}

    def fresh_for(self, node: Node, strictly: bool = False) -> float:
        """For how much longer `node` needs no request to the origin. Counts as a lookup."""
        if not (self._origin.is_bucket and node.parent and node.current) or node.entry.is_guess:
            return 0
        now, at_least_1 = trio.current_time(), max(self.trust, 1)
        if node.is_directory:
            return min(max(node.seen_at + _DIRECTORY_TRUST * at_least_1 - now, 0), at_least_1)
        left = max(node.seen_at + self.trust - now, 0)
        if strictly or not node.is_write_once:
            if not node.parent.is_log:  # of which a few names are in use, however many it has
                self._vouching.note_lookup(node.parent, node.path[-1])
        elif not left and not self._vouching.may_ask(
            node.parent, node.parent.parent or node.parent
        ):
            return at_least_1
        return left

    async def lookup(
        self, parent: Node, name: bytes, strictly: bool = False, is_file: bool = False
    ) -> Node:
        async def ask() -> None:
            asked_at, known = trio.current_time(), parent.children.get(name)
            try:
                about = (*parent.path, name), known and known.entry, is_file
                entry = await self.requests.look_up(self._origin.look, *about)
            except OSError as error:
                if error.errno in ANSWERS and not (is_file and known and known.is_directory):
                    parent.is_probed = True
                    self._note_absence(parent, name, asked_at)
                raise
            self._adopt(parent, name, entry, asked_at)
            if self._origin.is_bucket and stat.S_ISREG(entry.mode):
                self._note_presence(parent, asked_at)
                # New files come in groups, except where names are probed for.
                if not (known or is_file or parent.is_log):
                    self._vouching.note_lookup(
                        parent, name, self.trust > 0 and not parent.is_probed
                    )

        is_known = name in parent.children and not strictly
        patience = Patience.KNOWN_NAME if is_known else Patience.STRICT
        await self.requests.run((parent, name, is_file), parent.path, ask, patience)
        if name not in parent.children:
            raise FileNotFoundError(errno.ENOENT, "")
        return parent.children[name]

    async def revalidate(self, node: Node) -> None:
        """A node that has been replaced keeps its last attributes, for those who have it open."""

        async def ask() -> None:
            node.entry = await self.requests.look_up(self._origin.look, (), node.entry)

        try:
            if node.parent and node.current:
                await self.lookup(node.parent, node.path[-1])
            # A bucket's root needs no request, and its answer would pass for a sign of life.
            elif node.parent is None and not self._origin.is_bucket:
                await self.requests.run(ROOT, (), ask, Patience.KNOWN_NAME)
        except OSError as error:
            if error.errno not in ANSWERS:
                raise

    async def replace(self, node: Node) -> bool:
        """Of a file that was found stale. Tells whether its readers can go on with the new one.

        They can if they have seen nothing of the old but its size, as after a wrong listing.
        """
        await self.revalidate(node)  # so that the next open gets the new file
        new = node.parent and node.parent.children.get(node.path[-1])
        is_fixed = node.has_served or node.is_successor or node.successor
        may_follow = self._origin.is_bucket and new is not node and not is_fixed
        if may_follow and new and new.is_file and new.entry.size == node.entry.size:
            node.successor, new.is_successor = new, True
        return node.successor is not None

    async def listing(self, node: Node, thread: int) -> list[Node]:
        listed_at = self._listed_for.pop((node, thread), None)
        if listed_at is None or trio.current_time() > listed_at + _LISTED_FOR_SECONDS:
            await self._list(node, Patience.KNOWN_LISTING if node.listed else Patience.STRICT)
        return list(node.children.values())

    async def list_for(self, node: Node, thread: int, is_first: bool) -> bool:
        """Lists it strictly, ahead of that thread's `listing`, which then need not ask again.

        With `is_first`, the names that sort first will do. Returns whether it has them all.
        """
        node.is_log |= is_first
        await self._list(node, Patience.STRICT, is_first)
        now, known = trio.current_time(), self._listed_for.items()
        self._listed_for = {key: at for key, at in known if now < at + _LISTED_FOR_SECONDS}
        self._listed_for[node, thread] = now
        return not (is_first and node.is_long)

    async def _list(self, node: Node, patience: Patience, is_first: bool = False) -> None:
        async def ask() -> None:
            asked_at = trio.current_time()
            known = {name: child.is_directory for name, child in node.children.items()}
            try:
                found = await self.requests.list(self._origin.listing, node.path, known, is_first)
            except FileNotFoundError:
                if node.parent:
                    self._note_absence(node.parent, node.path[-1], asked_at)
                raise
            last = max(found.entries, default=b"")
            for name in known.keys() - found.entries.keys():
                if found.is_all or name < last:
                    self._note_absence(node, name, asked_at)
            for count, (name, entry) in enumerate(found.entries.items(), 1):
                if entry is not None and node.current:
                    self._adopt(node, name, entry, asked_at)
                if not count % _NAMES_A_TURN:
                    await trio.lowlevel.checkpoint()
            node.listed, node.is_long = True, not found.is_all if is_first else node.is_long

        await self.requests.run((node, is_first), node.path, ask, patience)

    async def _relist(self, directory: Node, pages: float, seconds: float) -> tuple[int, bool]:
        if not directory.current:
            raise os_error(errno.ESTALE)
        asked_at = trio.current_time()
        found = await self.requests.list(self._origin.sample, directory.path, pages, seconds)
        for name, entry in found.entries.items():
            known = directory.children.get(name)
            if entry and (not known.is_directory if known else len(self.nodes) < _MOST_NODES):
                self._adopt(directory, name, entry, asked_at)
        if found.entries:
            self._note_presence(directory, asked_at)
        if found.is_all and found.pages:
            for name in directory.children.keys() - found.entries.keys():
                if (own := directory.children[name]).is_write_once and own.entry.size:
                    self._note_absence(directory, name, asked_at)
        return found.pages, found.is_all

    def _note_absence(self, parent: Node, name: bytes, asked_at: float) -> None:
        if (node := parent.children.get(name)) and node.seen_at <= asked_at:
            self._retire(node)

    def _note_presence(self, directory: Node | None, asked_at: float) -> None:
        """In a bucket, a file vouches for all the directories above it."""
        while directory:
            directory.seen_at = max(directory.seen_at, asked_at)
            if directory.entry.is_guess:
                directory.entry = directory.entry._replace(is_guess=False)
            directory = directory.parent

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
        if self._write_once and self._origin.is_bucket and node.is_file:
            written = os.fsdecode(b"/".join((b"", *path)))
            node.is_write_once = any(fnmatchcase(written, own) for own in self._write_once)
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
