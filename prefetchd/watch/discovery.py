"""The paths that a `path` glob matches."""

import os
from fnmatch import fnmatchcase

from ..errors import BadFileError
from ..model import has_wildcard
from ..system.source import Source


def _part_matches(name: str, part: str) -> bool:
    hidden = name.startswith(".") and not part.startswith(".")
    return name == part or (not hidden and fnmatchcase(name, part))


def matches(path: str, pattern: str) -> bool:
    names, parts = path.split("/"), pattern.split("/")
    return len(names) == len(parts) and all(map(_part_matches, names, parts))


def expand(source: Source, pattern: str) -> list[str]:
    paths, globbed = ["/"], False
    for part in pattern.strip("/").split("/"):
        globbed |= has_wildcard(part)
        if not globbed:
            paths = [os.path.join(paths[0], part)]
            continue
        paths = [
            os.path.join(parent, name)
            for parent in paths
            for name in _readable_names(source, parent, strict=len(paths) == 1)
            if _part_matches(name, part)
        ]
    return sorted(paths)


def _readable_names(source: Source, directory: str, strict: bool) -> list[str]:
    try:
        return source.names(directory) or []
    except BadFileError:
        if strict:
            raise
        return []
