"""Puts a view together: its manifest, its references, and what keeps writers out."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace

from ....model import FilePlan, Selection, Snapshot
from ....system.source import Source, is_under, read_json_object
from ...parts import Part, merged_files
from ...views import Item, Layout, Link, Mounted
from ..locations import as_uri
from ..proto import copy_of
from ..pylance import installed, is_older_than
from ..schema import VIRTUAL_COLUMNS
from ..scope import Opener, Version
from .inventory import Inventory
from .listing import Lister, Listing
from .needs import Needs
from .wire import delimited, padding

_BASES_FLAG = 1 << 4
_NO_WRITER_FLAG = 1 << 62  # no release knows it, so those that check it refuse to write
_BRANCH_FIELD = 20
_UNKNOWN_FIELD = (1 << 29) - 1
# Lance opens a manifest twice: for its last 64 KiB, then for the rest. With nothing but padding
# in the first read, a manifest that is replaced in between cannot be half of each.
_SAME_ENDING_BYTES = (64 << 10) + 64
_MOST_REFERENCE_BYTES = 1 << 20
_WRITE_AHEAD_LOG = "__lance_mem_wal"


def planner_of(
    source: Source, table: str, selection: Selection, snapshot: Snapshot, mounted: Mounted
) -> "LanceViewPlanner | None":
    opener = Opener(source, table, replace(selection, for_view=True))
    version = opener.open(snapshot)
    if opener.filter:
        opener.filter.close()
    # A reader that merges the log would find none in a view, and miss its rows.
    has_log = any(index.name == _WRITE_AHEAD_LOG for index in version.indices)
    if version.manifest.unknown_flags or has_log:
        return None
    return LanceViewPlanner(source, table, selection, version, mounted)


class LanceViewPlanner:
    def __init__(
        self, source: Source, table: str, selection: Selection, version: Version, mounted: Mounted
    ) -> None:
        self._snapshot, self._manifest = version.snapshot, version.manifest
        inventory = Inventory(version, selection)
        self._table, self._inventory = table, inventory
        self._lister = Lister(version, inventory, mounted)
        self.needs = Needs(source, version.locations, inventory, selection.reader_block_size).of
        self.items = inventory.items
        self.has_blob_files = bool(inventory.described_blobs)
        self.required = [link.items[0] for link in inventory.required]
        self._head = self._manifest.head()
        self._has_indices = self._manifest.index_section() is not None
        self._rooms: dict[str, tuple[int, int]] = {}
        self._references = {
            file.path[len(table) + 1 :]: read_json_object(
                source, file, _MOST_REFERENCE_BYTES, "tag or branch"
            )
            for file in version.snapshot.pointers
            if is_under(file.path, f"{table}/_refs")
        }
        selected = {column.lineage()[0] for column in version.scope.selected}
        tops = [top for top in version.scope.schema.columns if top in selected]
        left_out = [top.name for top in tops if top.id in inventory.without_payloads]
        self.warnings_without_mount = [
            f'without FUSE, the blob column "{name}" of {table} is not cached under --no-blobs; '
            "the job reads it from the table itself"
            for name in left_out
        ]
        self.fetched_without_mount = _without(selection, left_out, len(left_out) == len(tops))

    def needs_indices_without_mount(self) -> bool:
        return len(self._manifest.indices()) > len(self._inventory.indices) and is_older_than(10)

    def obstacle_without_mount(self) -> str | None:
        """Each release is the first of those that were tried in which it works."""
        files, blobs = self._inventory.files, self._inventory.inline_blobs
        parts = [
            (
                15,
                "blobs",
                any(blobs & (f.shape or {}).keys() - {i.column for i in f.items} for f in files),
            ),
            (10, "files by a URL with odd characters", as_uri(self._table) != self._table),
            (7, "legacy files", any(file.shape is None and not file.items for file in files)),
        ]
        for release, part, is_left_out in parts:
            if is_left_out and is_older_than(release):
                return f"pylance {installed()} cannot read uncached {part} through a view"
        return None

    def layout(self, root: str, local: Collection[Item], remote: Collection[Item] = ()) -> Layout:
        listing = self._lister.listing(root, set(local), set(remote))
        name, branch = os.path.basename(self._snapshot.commit.path), self._snapshot.branch
        # Every commit writes into `_transactions`, and not even root can if that is a file.
        files = {"_transactions": b""}
        links = listing.links
        if branch is None:
            files["tree"] = b""
        else:
            files[f"tree/{branch}/_transactions"] = b""
            files[f"tree/{branch}/_versions/{name}"] = self._encode(root, listing, branch)
            links = [*links, *(own._replace(name=f"tree/{branch}/{own.name}") for own in links)]
        manifest = self._encode(root, listing, None)
        files |= self._reference_files(len(manifest))
        return Layout(files | {f"_versions/{name}": manifest}, links)

    def contents(self, link: Link) -> Mapping[str, FilePlan] | None:
        if not link.items:
            return None
        parts = []
        for item in link.items:
            if (plans := self.needs(item)) is None:
                return None
            parts.append(Part(plans))
        return {
            plan.path[len(link.path) :].lstrip("/"): plan
            for plan in merged_files(parts)
            if is_under(plan.path, link.path)
        }

    def _reference_files(self, manifest_size: int) -> dict[str, bytes]:
        files = {}
        for name, reference in self._references.items():
            if name.startswith("_refs/tags/"):
                # Lance trusts this size. The tag may also have moved since it was resolved.
                own = {"version": self._snapshot.version, "branch": self._snapshot.branch}
                reference = reference | own | {"manifestSize": manifest_size}
            files[name] = json.dumps(reference).encode()
        # Lance adds a tag or a branch without a commit, so only a file in its place stops that.
        used = {os.path.dirname(name) for name in files}
        return files | {name: b"" for name in ("_refs/tags", "_refs/branches") if name not in used}

    def _encode(self, root: str, listing: Listing, branch: str | None) -> bytes:
        """Has one size and one set of offsets for each root, since open datasets remember them."""
        if root not in self._rooms:
            self._rooms[root] = self._lister.room(root)
        entry_room, index_room = self._rooms[root]
        assert len(listing.entries) <= entry_room and len(listing.indices) <= index_room
        message, head = copy_of(self._manifest.message), self._head
        for field in ("fragments", "bases", "branch"):
            message.ClearField(field)
        message.reader_flags |= _BASES_FLAG
        message.writer_flags |= _BASES_FLAG | _NO_WRITER_FLAG
        if self._has_indices:
            message.index_section = len(head)
            head += _framed(listing.indices).ljust(4 + index_room, b"\0")
        body = message.SerializeToString()
        branch_field = delimited(_BRANCH_FIELD, (self._snapshot.branch or "").encode())
        size = len(body) + len(branch_field) + entry_room + _SAME_ENDING_BYTES
        body += listing.entries + (branch_field if branch else b"")
        body += padding(_UNKNOWN_FIELD, size - len(body))
        return head + _framed(body) + len(head).to_bytes(8, "little") + self._manifest.ending()


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(4, "little") + data


def _without(selection: Selection, names: list[str], leaves_none: bool) -> Selection:
    if not names:
        return selection
    if leaves_none:
        virtual = [name for name in selection.columns or VIRTUAL_COLUMNS if name in VIRTUAL_COLUMNS]
        return replace(selection, columns=("_rowid", *virtual), exclude_columns=())
    return replace(selection, exclude_columns=(*selection.exclude_columns, *names))
