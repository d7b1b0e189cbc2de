"""Where on this node the files that a manifest names are."""

import contextlib
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

from ...errors import CorruptError, UnreachableError
from ...system.source import Source, inside, is_under
from ..parts import Part
from .manifest import Manifest

_SCHEME = re.compile(r"[A-Za-z][\w+.-]*:/")
_LOCAL_SCHEME = re.compile(r"file(?:[+-][\w-]+)?:(?://(?:localhost)?)?(?=/)")
Mappings = tuple[tuple[str, str], ...]


def _plain(location: str) -> str:
    """As a source names a place: a path for anything local, no escapes, and no final slash."""
    if local := _LOCAL_SCHEME.match(location):
        location = unquote(location[local.end() :])
    elif _SCHEME.match(location):
        location = unquote(location)
    return location.rstrip("/") or "/"


def as_uri(path: str) -> str:
    """How a manifest spells a place that a source names."""
    scheme, colon, rest = ("file", "://", path) if path.startswith("/") else path.partition("://")
    bucket, slash, key = rest.partition("/")
    return f"{scheme}{colon}{bucket}{slash}{quote(os.fsencode(key))}"


def is_remote(location: str) -> bool:
    return not _plain(location).startswith("/")


def bypassed(location: str) -> Part:
    """A mapping tells us where a store is mounted, but Lance knows nothing of it."""
    warning = (
        f"Lance reads {location} itself, and not through the mount, so the job needs that "
        "store's credentials and will wait for it; to read from the cache, the job must open a "
        "table that names those files by their mounted path, or that holds its own copy of them"
    )
    return Part(warning=warning, complete=False)


class Locations:
    def __init__(
        self, source: Source, root: str, manifest: Manifest, mapped: Mappings, known: Mappings = ()
    ) -> None:
        """`mapped` is what the user says, and wins over what is `known` of the mount."""
        self._source = source
        self._root = root
        self._manifest_path = manifest.path
        self._bases = manifest.bases
        self._mapped = sorted(((_plain(old), new) for old, new in mapped), reverse=True)
        self._mapped += sorted(((old.rstrip("/"), new) for old, new in known), reverse=True)
        self._found: dict[int, str | UnreachableError] = {}

    def local(self, location: str) -> str:
        """The path on this node of a place that the writer recorded."""
        plain = _plain(location)
        if "\0" in plain or ".." in plain.split("/"):
            problem = f'the location "{location[:200]}" climbs out of its directory'
            raise CorruptError(f"{self._manifest_path}: {problem}", self._manifest_path)
        for old, new in self._mapped:  # the longest match sorts first
            if is_under(plain, old):
                return os.path.normpath(f"{new}/{plain[len(old) :]}")
        # A table that is itself read from its bucket can reach other buckets of the kind.
        if plain.partition("/")[0] != self._root.partition("/")[0]:
            raise self._unreachable(location)
        return plain

    def reaches(self, base_id: int | None) -> bool:
        try:
            self.base(base_id)
        except UnreachableError:
            return False
        return True

    def remote_bases_of(self, paths: Iterable[str]) -> list[str]:
        """The URLs of the mapped bases that hold any of `paths`."""
        found = self._mapped and {url for url, _ in self._bases.values() if is_remote(url)}
        paths, holders = list(paths) if found else [], []
        for url in sorted(found or ()):
            with contextlib.suppress(UnreachableError):
                base = self.local(url)
                own = "" if is_under(base, self._root) else self._root  # a branch lies in its base
                if base != _plain(url) and any(
                    is_under(p, base) and not (own and is_under(p, own)) for p in paths
                ):
                    holders.append(url)
        return holders

    def base(self, base_id: int | None) -> str:
        if base_id is None:
            return self._root
        if base_id not in self._bases:
            problem = f"damaged manifest: it names base {base_id} but does not list it"
            raise CorruptError(f"{self._manifest_path}: {problem}", self._manifest_path)
        if base_id not in self._found:
            self._found[base_id] = self._find(self._bases[base_id][0])
        found = self._found[base_id]
        if isinstance(found, UnreachableError):
            raise found.with_traceback(None)
        return found

    def is_table(self, base_id: int | None) -> bool:
        return base_id is None or self._bases[base_id][1]

    def directory(self, base_id: int | None, name: str) -> str:
        """A base that is no table's root holds its files directly, not under `name`."""
        base = self.base(base_id)
        return f"{base}/{name}" if name and self.is_table(base_id) else base

    def path(self, base_id: int | None, directory: str, name: str) -> str:
        return inside(self.directory(base_id, directory), name, self._manifest_path)

    def _find(self, location: str) -> str | UnreachableError:
        try:
            path = self.local(location)
            present = self._source.signature(path) is not None
        except UnreachableError as error:
            return error
        return path if present else self._unreachable(location)

    def _unreachable(self, location: str) -> UnreachableError:
        return UnreachableError(
            f"{self._root} keeps files in {location}, which this node cannot reach; "
            f"say where it is mounted with --map-base {location}=PATH (map_bases in a config)",
            location,
        )
