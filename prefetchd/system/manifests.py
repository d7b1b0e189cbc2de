"""How Lance names its manifests, which both `watch` and `plan` need."""

import re
from collections.abc import Iterable

from .source import Source

_MANIFEST = re.compile(r"([0-9]{1,20})\.manifest")
_LAST = 2**64 - 1  # a name of 20 digits counts down from this


def manifest_name(version: int, counts_down: bool) -> str:
    return f"{_LAST - version:020}.manifest" if counts_down else f"{version}.manifest"


def counts_down(name: str) -> bool:
    return len(name) == len(manifest_name(0, True))


def _by_version(names: Iterable[str] | None) -> dict[int, str]:
    found = filter(None, map(_MANIFEST.fullmatch, names or ()))
    return {_LAST - int(m[1]) if counts_down(m[0]) else int(m[1]): m[0] for m in found}


def manifests_in(source: Source, directory: str) -> dict[int, str]:
    """Their names, by version."""
    return _by_version(source.names(directory))


def newest_manifests_in(source: Source, directory: str) -> dict[int, str]:
    """The same, but in a bucket only the first page, if that has the newest."""
    names, is_all = source.first_names(directory)
    found = _by_version(names)
    if is_all or (found and all(map(counts_down, found.values()))):
        return found
    return manifests_in(source, directory)
