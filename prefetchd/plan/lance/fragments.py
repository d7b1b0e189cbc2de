"""From a fragment's entry in the manifest to the files that a projection needs of it."""

import contextlib
from typing import Any, NamedTuple

from ...errors import CorruptError, UnreachableError
from .locations import Locations
from .manifest import Manifest, base_of
from .proto import decode, decode_text
from .schema import FileColumns, Projection

LEGACY_VERSIONS = {(0, 0), (0, 1), (0, 2)}
_FOOTER_ONLY = FileColumns(())
_ROW_FILES = ("row_ids", "updated_at", "created_at")


class Need(NamedTuple):
    """One file to plan. Equal needs have equal plans, in any version."""

    path: str
    size: int = 0  # as the manifest states it; 0 if it does not
    columns: FileColumns | None = None  # None for all of the file
    base_id: int | None = None
    warning: str | None = None


class Fragment(NamedTuple):
    id: int
    needs: tuple[Need, ...]
    sizes: tuple[tuple[str, int], ...]  # of all its data files, needed or not
    reachable: bool  # whether all of its files are, needed or not
    unreachable: UnreachableError | None
    rows: int = 0


class FragmentReader:
    """Reads fragments for one schema, projection and set of bases."""

    def __init__(self, projection: Projection, for_view: bool = False) -> None:
        self.projection = projection
        self._for_view = for_view
        # Most files of a table list the same fields, and a wide table lists thousands.
        self._columns: dict[tuple[bytes, bytes], FileColumns | str | None] = {}
        self._known: dict[bytes, Fragment] = {}

    def keep_only(self, entries: list[bytes]) -> None:
        if len(self._known) > 2 * len(entries):
            self._known = {raw: self._known[raw] for raw in entries if raw in self._known}

    def read(self, raw: bytes, manifest: Manifest, locations: Locations) -> Fragment:
        if known := self._known.get(raw):
            return known
        message = decode("Fragment", raw, manifest.path)
        try:
            fragment = self._known[raw] = self._read(message, manifest, locations)
        except UnreachableError as error:
            return Fragment(message.id, (), (), False, error)
        return fragment

    def _read(self, message: Any, manifest: Manifest, locations: Locations) -> Fragment:
        needs, sizes, reachable = [], [], True
        uncounted = not (message.physical_rows and manifest.counts_rows)
        if not message.files and not message.physical_rows:
            problem = f"damaged manifest: fragment {message.id} has neither files nor rows"
            raise CorruptError(f"{manifest.path}: {problem}", manifest.path)
        for at, file in enumerate([*message.files, *(own.file for own in message.overlays)]):
            # Where the manifest gives no row count, Lance takes it from the first file.
            columns = self._columns_of(file, manifest.path) or (_FOOTER_ONLY if uncounted else None)
            uncounted, base_id = False, base_of(file)
            try:
                path = locations.path(base_id, "data", decode_text(file.path, manifest.path))
            except UnreachableError:
                if columns is not None:
                    raise
                reachable = False
                continue
            sizes.append((path, file.size))
            if columns is not None and (file.major, file.minor) in LEGACY_VERSIONS:
                columns = "files in the legacy format are warmed whole"
            if isinstance(columns, str):
                needs.append(Need(path, file.size, warning=columns))
            elif columns is not None:
                needs.append(Need(path, file.size, columns, base_id))
                if self._for_view and at >= len(message.files):
                    needs.append(Need(path, file.size))  # a view lists an overlay once, whole
        if has_deletion_file(message):
            needs.append(Need(deletion_path(message, manifest, locations)))
        needs += map(Need, row_files(message, manifest, locations).values())
        return Fragment(
            message.id, tuple(needs), tuple(sizes), reachable, None, message.physical_rows
        )

    def _columns_of(self, file: Any, manifest_path: str) -> FileColumns | str | None:
        """The columns to read, or why the file is warmed whole, or None if it is not opened."""
        key = (file.fields, file.column_indices)
        if key not in self._columns:
            lists = decode("DataFileColumns", file.SerializeToString(), manifest_path)
            ids, indices = list(lists.fields), list(lists.column_indices)
            columns: FileColumns | str | None = self.projection.in_file(ids, indices)
            if not ids or (columns is not None and len(ids) != len(indices)):
                columns = "files whose columns the manifest does not list are warmed whole"
            if not file.fields:  # listed unpacked, if at all, so the key does not tell them apart
                return columns
            self._columns[key] = columns
        return self._columns[key]


def required_of(raw: bytes, manifest: Manifest, locations: Locations) -> list[str]:
    """The files of a fragment that a view cannot leave in another store."""
    fragment = decode("Fragment", raw, manifest.path)
    paths = list(row_files(fragment, manifest, locations).values())
    if has_deletion_file(fragment):
        with contextlib.suppress(UnreachableError):
            paths.append(deletion_path(fragment, manifest, locations))
    return paths


def row_files(fragment: Any, manifest: Manifest, locations: Locations) -> dict[str, str]:
    """The files of row ids and row versions, by the field that names each. They have no base."""
    return {
        kind: locations.path(None, "", decode_text(getattr(fragment, kind).path, manifest.path))
        for kind in _ROW_FILES
        if fragment.HasField(kind)
    }


def has_deletion_file(fragment: Any) -> bool:
    return bool(fragment.HasField("deletion") and not fragment.deletion.HasField("inline"))


def deletion_path(fragment: Any, manifest: Manifest, locations: Locations) -> str:
    return locations.path(base_of(fragment.deletion), "", deletion_name(fragment, manifest))


def deletion_name(fragment: Any, manifest: Manifest) -> str:
    deletion = fragment.deletion
    if deletion.path:
        return decode_text(deletion.path, manifest.path)
    suffix = "bin" if deletion.type else "arrow"
    return f"_deletions/{fragment.id}-{deletion.read_version}-{deletion.id}.{suffix}"
