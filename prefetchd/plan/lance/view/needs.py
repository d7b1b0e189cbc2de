"""All the bytes that a read of an item can ask for."""

import threading
from collections import defaultdict

from ....errors import CorruptError, FileMissingError, UnreachableError
from ....model import File, FilePlan
from ....ranges import merge
from ....system.source import Source
from ...parts import Part, merged_files, sized_file
from ...views import NO_FRAGMENT, Item
from .. import blobs
from ..footer import Footer
from ..fragments import Need
from ..locations import Locations
from ..schema import FileColumns
from .inventory import DataFile, Inventory

Plans = tuple[FilePlan, ...]


class Needs:
    def __init__(
        self, source: Source, locations: Locations, inventory: Inventory, gap: int
    ) -> None:
        self._source, self._locations, self._inventory = source, locations, inventory
        self._gap = gap
        self._internal = {link.path for link in inventory.required}
        self._listings: dict[str, list[DataFile]] = defaultdict(list)
        for file in inventory.files:
            if file.items and file.shape:
                self._listings[file.items[0].path].append(file)
        self._locks: dict[str, threading.Lock] = {}
        self._known: dict[Item, Plans | None] = {}

    def of(self, item: Item) -> Plans | None:
        """A failure that may pass is raised, and not remembered."""
        with self._locks.setdefault(item.path, threading.Lock()):
            if item not in self._known:
                try:
                    self._known |= self._find(item)
                except UnreachableError:
                    self._known[item] = None
            return self._known[item]

    def _find(self, item: Item) -> dict[Item, Plans | None]:
        if item.fragment == NO_FRAGMENT:
            return {item: self._index(item.path)}
        file = sized_file(self._source, item.path, item.size)
        if item.column is None:
            return {item: (FilePlan.whole(file),)}
        indices: dict[Item, list[int]] = defaultdict(list)
        bases = {}
        for listing in self._listings[item.path]:
            for own in listing.items:
                assert listing.shape is not None and own.column is not None
                indices[own] += [index for _, index in listing.shape[own.column] if index >= 0]
                bases[own] = listing.base_id
        try:
            footer = Footer(self._source, file, self._gap)
            return self._columns(file, footer, indices, bases)
        except CorruptError:
            described = self._inventory.described_blobs
            return {
                own: None if own.column in described else (FilePlan.whole(file),) for own in indices
            }

    def _index(self, directory: str) -> Plans:
        try:
            return tuple(map(FilePlan.whole, self._source.walk(directory)))
        except FileMissingError:
            if directory in self._internal:  # these often live in the manifest
                return ()
            raise

    def _columns(
        self,
        file: File,
        footer: Footer,
        indices: dict[Item, list[int]],
        bases: dict[Item, int | None],
    ) -> dict[Item, Plans | None]:
        buffers = footer.buffers({index for own in indices.values() for index in own})
        pointing = blobs.columns_with_payloads(footer, file.path)
        known = self._inventory.inline_blobs | self._inventory.described_blobs
        found: dict[Item, Plans | None] = {}
        for item, own in indices.items():
            assert item.column is not None
            if item.column not in known and not pointing.isdisjoint(own):
                found[item] = None  # the table no longer marks it, so no plan has its payloads
                continue
            spans = [span for index in own for span in buffers[index]]
            if item.column in self._inventory.inline_blobs:
                spans += blobs.inline_payloads(footer)
            plans = (FilePlan(file, merge([*merge(spans, self._gap), *footer.shared])),)
            found[item] = plans
            if item.column in self._inventory.described_blobs:
                columns = FileColumns(tuple((i, item.column) for i in own), (), (item.column,))
                need = Need(item.path, item.size, columns, bases[item])
                more = blobs.plan_described(
                    self._source, file, footer, need, self._locations, self._gap
                )
                found[item] = None if more.unreachable else merged_files([Part(plans), more])
        return found
