"""Lists each data file of a view once for each place that its columns are read from.

Lance takes a column from whichever entry lists it. So a name in the view is read only for the
columns of its entry, and since the name is a digest of those, no later manifest can add to them.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...views import Item, Link, Mounted
from ..locations import as_uri
from ..proto import decode, encode
from ..scope import Version
from .inventory import DataFile, Inventory, Shape, digest
from .wire import delimited, number, packed

_FRAGMENTS, _BASES = 2, 18  # fields of a manifest
_FILES, _OVERLAYS, _OVERLAY_FILE = 2, 11, 1
_PATH, _FIELDS, _COLUMN_INDICES, _BASE_ID = 1, 2, 3, 7
_INDICES = 1
# An entry's framing, its base, the framing of its two lists, and a name in the view.
_ENTRY_BYTES = 96
_BLOB_BASE_BYTES = 96  # likewise, without the view's own path


class Places(NamedTuple):
    """The ids that a view gives one base of the table."""

    mounted: int
    remote: int


class Listing(NamedTuple):
    entries: bytes  # the manifest's fragments and bases
    indices: bytes
    links: list[Link]


class Lister:
    """The table's own base ids are left to blob descriptors, which name them."""

    def __init__(self, version: Version, inventory: Inventory, mounted: Mounted) -> None:
        self._manifest, self._locations = manifest, locations = version.manifest, version.locations
        self._inventory, self._mounted = inventory, mounted
        self._places: dict[int | None, Places] = {}
        self._bases = b""
        free = max(manifest.bases, default=0) + 1
        for base_id in filter(locations.reaches, (None, *manifest.bases)):
            path, is_table = locations.base(base_id), locations.is_table(base_id)
            self._bases += _base(free, mounted(path), is_table) + _base(free + 1, path, is_table)
            self._places[base_id], free = Places(free, free + 1), free + 2
        described = inventory.described_blobs
        blobs = {
            item: locations.is_table(file.base_id)
            for file in (inventory.files if described else ())
            for item in file.items
            if item.column in described
        }
        # Each has a base of its own: an id, and whether that is a table's root.
        self._blob_bases = {item: (id_, blobs[item]) for id_, item in enumerate(blobs, free)}
        self._has_every_blob = bool(blobs) and all(
            file.shape is not None
            and described & file.shape.keys() <= {item.column for item in file.items}
            for file in inventory.files
        )
        self._lists: dict[tuple[int, tuple[int | None, ...], bool], bytes] = {}

    def room(self, root: str) -> tuple[int, int]:
        """Sizes that the entries and the indices of no listing at `root` exceed."""
        size = len(self._bases) + len(self._blob_bases) * (len(as_uri(root)) + _BLOB_BASE_BYTES)
        for base in self._manifest.message.bases:
            size += base.ByteSize() + len(as_uri(root)) + _BLOB_BASE_BYTES
            if base.id in self._places:
                size += len(as_uri(self._mounted(self._locations.base(base.id))))
        for fragment in self._inventory.fragments:
            size += len(fragment.rest) + 8
            for file in fragment.files:
                blobs = sum(item in self._blob_bases for item in file.items if self._blob_bases)
                count = 1 + min(len(file.items), 2 + bool(self._inventory.early) + blobs)
                size += count * (len(file.rest) + len(file.name) + _ENTRY_BYTES)
                size += len(file.overlay or b"") + len(self._columns(file.shape, (), others=True))
        return size, len(self._manifest.index_section() or b"") + 16 * len(self._manifest.indices())

    def listing(self, root: str, local: Collection[Item], remote: Collection[Item]) -> Listing:
        links = {link.name: link for link in self._inventory.required}
        parts = []
        for fragment in self._inventory.fragments:
            body = [fragment.rest]
            for file in fragment.files:
                for entry in self._entries(file, local, remote, links):
                    if file.overlay is None:
                        body.append(delimited(_FILES, entry))
                    else:
                        overlay = file.overlay + delimited(_OVERLAY_FILE, entry)
                        body.append(delimited(_OVERLAYS, overlay))
            parts.append(delimited(_FRAGMENTS, b"".join(body)))
        parts += [*self._own_bases(root, local, links), self._bases]
        for item, (id_, is_table) in self._blob_bases.items():
            parts.append(_base(id_, f"{root}/{_blob_name(item)}", is_table))
        indices = b"".join(self._indices(local, links))
        return Listing(b"".join(parts), indices, list(links.values()))

    def _entries(
        self,
        file: DataFile,
        local: Collection[Item],
        remote: Collection[Item],
        links: dict[str, Link],
    ) -> Iterator[bytes]:
        def entry(name: bytes, base_id: int | None, items: Sequence[Item], others: bool) -> bytes:
            base = b"" if base_id is None else number(_BASE_ID, base_id)
            columns = self._columns(file.shape, items, others)
            return delimited(_PATH, name) + columns + file.rest + base

        if file.path is None:
            yield entry(file.name, file.base_id, (), others=True)
            return
        near = [item for item in file.items if item in local]
        # pylance up to 4.0 cannot read a legacy file from another store, so those stay mounted.
        far = [item for item in file.items if file.shape and item in remote and item not in local]
        if self._inventory.inline_blobs and (link := self._link_for_old_releases(file, near)):
            links[link.name] = link
        groups: dict[bool, list[Item]] = {}
        for item in near:
            if item.column in self._inventory.described_blobs:
                # Payloads may lie anywhere under the data file's base, so the link is to that.
                name = _blob_name(item)
                links[name] = Link(name, self._locations.base(file.base_id), (item,))
                yield entry(file.name, self._blob_bases[item][0], [item], others=False)
            else:
                groups.setdefault(item.column in self._inventory.early, []).append(item)
        for group in groups.values():
            name = f"{digest(group[0].fragment, file.path, [own.column for own in group])}.lance"
            links[f"data/{name}"] = Link(f"data/{name}", file.path, tuple(group))
            yield entry(name.encode(), None, group, others=False)
        places = self._places[file.base_id]
        if far:
            yield entry(file.name, places.remote, far, others=False)
        if len(near) + len(far) < (len(file.shape) if file.shape else 1):
            yield entry(file.name, places.mounted, [*near, *far], others=True)

    def _link_for_old_releases(self, file: DataFile, near: Sequence[Item]) -> Link | None:
        """pylance up to 10.0 looks for a payload under the root, whatever its file's base."""
        away = self._inventory.inline_blobs & (file.shape or {}).keys()
        if file.path is None or file.base_id is not None or b"/" in file.name:
            return None
        if away <= {item.column for item in near} or not self._mounted(file.path).startswith("/"):
            return None
        return Link(f"data/{file.name.decode()}", file.path, ())

    def _columns(self, shape: Shape | None, items: Iterable[Item], others: bool) -> bytes:
        """The lists of an entry for the columns of `items`, or for all the others."""
        if shape is None:
            return b""
        columns = tuple([item.column for item in items])
        if (key := (id(shape), columns, others)) not in self._lists:
            named = set(columns)
            pairs = [pair for top, own in shape.items() if (top in named) != others for pair in own]
            self._lists[key] = _lists(pairs)
        return self._lists[key]

    def _own_bases(
        self, root: str, local: Collection[Item], links: dict[str, Link]
    ) -> Iterator[bytes]:
        """Any blob of the table may lie in one of these, so all must be local before one is."""
        is_local = self._has_every_blob and all(item in local for item in self._blob_bases)
        for base in self._manifest.message.bases:
            raw = base.SerializeToString()
            if base.id in self._places:
                path, name = self._locations.base(base.id), f"bases/{base.id}"
                if is_local:
                    links[name] = Link(name, path, tuple(self._blob_bases))
                moved = decode("Base", raw, self._manifest.path)
                moved.path = as_uri(f"{root}/{name}" if is_local else self._mounted(path)).encode()
                raw = moved.SerializeToString()
            yield delimited(_BASES, raw)

    def _indices(self, local: Collection[Item], links: dict[str, Link]) -> Iterator[bytes]:
        """None is remote, since pylance up to 7.0 cannot read an index from another store."""
        manifest = self._manifest
        section = decode("IndexSection", manifest.index_section() or b"", manifest.path)
        for index, message in zip(manifest.indices(), section.indices, strict=True):
            link = self._inventory.indices.get(index.uuid)
            if link and (link.name in links or link.items[0] in local):
                links[link.name] = link
                message.ClearField("base_id")
            elif places := self._places.get(index.base_id):
                message.base_id = places.mounted
            yield delimited(_INDICES, message.SerializeToString())


def _blob_name(item: Item) -> str:
    return f"bases/{digest(item.fragment, item.path, item.column)}"


def _base(id_: int, path: str, is_table: bool) -> bytes:
    name, uri = f"prefetchd-{id_}".encode(), as_uri(path).encode()
    return delimited(_BASES, encode("Base", id=id_, name=name, is_table=is_table, path=uri))


def _lists(pairs: Sequence[tuple[int, int]]) -> bytes:

    return packed(_FIELDS, [id_ for id_, _ in pairs]) + packed(
        _COLUMN_INDICES, [index for _, index in pairs]
    )
