"""What a version's manifest lists, as the items of a view. Reads no data file."""

import contextlib
import hashlib
from typing import Any, NamedTuple

from ....errors import UnreachableError
from ....model import Selection
from ...views import NO_FRAGMENT, Item, Link
from .. import share
from ..fragments import (
    LEGACY_VERSIONS,
    deletion_name,
    deletion_path,
    has_deletion_file,
    row_files,
)
from ..manifest import Index, base_of
from ..proto import decode, decode_text
from ..schema import VIRTUAL_COLUMNS
from ..scope import Version

# For each top-level column of a data file, the id and the column index of each of its fields.
Shape = dict[int, list[tuple[int, int]]]


class DataFile(NamedTuple):
    rest: bytes  # its entry without its name and base, and without its columns if it has a `shape`
    name: bytes
    base_id: int | None
    path: str | None  # None in a base that cannot be reached
    shape: Shape | None  # None if it cannot be listed in parts
    items: tuple[Item, ...]
    overlay: bytes | None  # the overlay's entry around it, if it is one


class Fragment(NamedTuple):
    rest: bytes  # its entry in the view, without data files and overlays
    files: list[DataFile]


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Inventory:
    def __init__(self, version: Version, selection: Selection) -> None:
        self._manifest, self._locations = manifest, _ = version.manifest, version.locations
        schema = version.scope.schema
        self._top_of = {c.id: top.id for top in schema.columns for c in top.family()}
        self._top_of |= {hidden: hidden for hidden in VIRTUAL_COLUMNS.values()}
        self.inline_blobs = schema.tops_of(schema.inline_blobs)
        self.described_blobs = schema.tops_of(schema.described_blobs)
        blobs = self.inline_blobs | self.described_blobs
        read = set() if selection.manifest_only else version.scope.matching.projection.tops
        # Descriptors without their payloads would lead Lance into holes.
        self.without_payloads = set() if selection.blobs else read & blobs
        self._wanted = read - self.without_payloads
        if not selection.for_view:  # their rest is never fetched, and would hold up whole files
            self._wanted -= version.scope.widened_ids
        # A filter has these fetched in every fragment, and the others only where it matches.
        self.early = version.scope.unmatched.projection.tops - blobs if selection.where else set()
        self._shapes: dict[tuple[bytes, bytes], Shape | None] = {}
        self.required: list[Link] = []
        ours = range(len(manifest.fragments))
        in_shard = set(share.shard(ours, selection)[0] if selection.shard else ours)
        self.fragments = [
            self._fragment(raw, at in in_shard) for at, raw in enumerate(manifest.fragments)
        ]
        self.indices: dict[str, Link] = {}  # by UUID
        for index in version.indices:
            with contextlib.suppress(UnreachableError):
                self._add_index(index)
        self.files = [file for fragment in self.fragments for file in fragment.files]
        others = (link.items[0] for link in (*self.required, *self.indices.values()))
        self.items = list(dict.fromkeys([*others, *(i for file in self.files for i in file.items)]))

    def _add_index(self, index: Index) -> None:
        path = self._locations.path(index.base_id, "_indices", index.uuid)
        link = Link(f"_indices/{index.uuid}", path, (Item(path, None, NO_FRAGMENT, 0, 0),))
        self.indices[index.uuid] = link
        if index.is_internal:  # Lance looks for these under the root, whatever their base
            self.required.append(link)

    def _fragment(self, raw: bytes, in_shard: bool) -> Fragment:
        message = decode("Fragment", raw, self._manifest.path)
        files = [self._data_file(message, file, in_shard) for file in message.files]
        if not (message.physical_rows and self._manifest.counts_rows):
            files.sort(key=lambda file: not file.items)  # Lance counts the rows of the first
        for overlay in message.overlays:
            file = self._data_file(message, overlay.file, in_shard, whole=True)
            overlay.ClearField("file")
            files.append(file._replace(overlay=overlay.SerializeToString()))
        message.ClearField("files")
        message.ClearField("overlays")
        self._take_small_files(message)
        return Fragment(message.SerializeToString(), files)

    def _take_small_files(self, fragment: Any) -> None:
        """Changes the entry to name its deletion and row files in the view."""

        def require(name: str, path: str) -> bytes:
            item = Item(path, None, fragment.id, fragment.physical_rows, 0)
            self.required.append(Link(name, path, (item,)))
            return name.encode()

        for kind, path in row_files(fragment, self._manifest, self._locations).items():
            getattr(fragment, kind).path = require(f"_rows/{digest(fragment.id, kind)}", path)
        deletion = fragment.deletion
        if has_deletion_file(fragment) and self._locations.reaches(base_of(deletion)):
            path = deletion_path(fragment, self._manifest, self._locations)
            deletion.ClearField("base_id")
            if deletion.path:  # two bases may use one name
                suffix = "bin" if deletion.type else "arrow"
                deletion.path = f"_deletions/{digest(fragment.id, path)}.{suffix}".encode()
            require(deletion_name(fragment, self._manifest), path)

    def _data_file(self, fragment: Any, file: Any, in_shard: bool, whole: bool = False) -> DataFile:
        name, base_id, path = file.path, base_of(file), None
        with contextlib.suppress(UnreachableError):
            path = self._locations.path(base_id, "data", decode_text(name, self._manifest.path))
        # A legacy file's pages are found by the lowest id that its entry lists.
        whole = whole or (file.major, file.minor) in LEGACY_VERSIONS
        shape = None if whole else self._shape(file)
        columns: list[int | None] = []
        if shape:
            columns += [column for column in shape if column in self._wanted]
            file.ClearField("fields")
            file.ClearField("column_indices")
        elif self._is_wanted_whole(file):
            columns = [None]
        items: tuple[Item, ...] = ()
        if path is not None and in_shard:
            about = fragment.id, fragment.physical_rows, file.size
            items = tuple([Item(path, column, *about) for column in columns])
        file.ClearField("path")
        file.ClearField("base_id")
        return DataFile(file.SerializeToString(), name, base_id, path, shape or None, items, None)

    def _lists(self, file: Any) -> Any:
        return decode("DataFileColumns", file.SerializeToString(), self._manifest.path)

    def _shape(self, file: Any) -> Shape | None:
        """Fields that were dropped or replaced are left out, since nothing reads them."""
        if not file.fields:
            return None
        if (key := (file.fields, file.column_indices)) not in self._shapes:
            lists, shape = self._lists(file), Shape()
            for id_, index in zip(lists.fields, lists.column_indices, strict=False):
                if id_ in self._top_of:
                    shape.setdefault(self._top_of[id_], []).append((id_, index))
            self._shapes[key] = shape if len(lists.fields) == len(lists.column_indices) else None
        return self._shapes[key]

    def _is_wanted_whole(self, file: Any) -> bool:
        """Not if it may have blobs in other files, which a link to it would not bring along."""
        ids = self._lists(file).fields or self._top_of
        held = {self._top_of[id_] for id_ in ids if id_ in self._top_of}
        return not held.isdisjoint(self._wanted) and held.isdisjoint(self.described_blobs)
