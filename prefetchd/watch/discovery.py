"""The tables that a `path` glob matches."""

import os
from collections.abc import Container
from fnmatch import fnmatchcase

from ..errors import BadFileError, NotYetError
from ..model import Policy
from ..system.source import Source
from .table import watcher_type


def _has_wildcard(text: str) -> bool:
    return any(char in text for char in "*?[")


def is_glob(policy: Policy) -> bool:
    return not policy.literal and _has_wildcard(policy.path)


def _part_matches(name: str, part: str) -> bool:
    hidden = name.startswith(".") and not part.startswith(".")
    return name == part or (not hidden and fnmatchcase(name, part))


def matches(path: str, pattern: str) -> bool:
    names, parts = path.split("/"), pattern.split("/")
    return len(names) == len(parts) and all(map(_part_matches, names, parts))


def discover(source: Source, policy: Policy, known: Container[str] = ()) -> list[str]:
    """A plain path stands for itself, table or not. `known` tables are not looked into again."""
    if not is_glob(policy):
        return [policy.path]
    paths, globbed = ["/"], False
    for part in policy.path.strip("/").split("/"):
        globbed |= _has_wildcard(part)
        if not globbed:
            paths = [os.path.join(paths[0], part)]
            continue
        paths = [
            os.path.join(parent, name)
            for parent in paths
            for name in _readable_names(source, parent, strict=len(paths) == 1)
            if _part_matches(name, part)
        ]
    return sorted(path for path in paths if path in known or _is_table(source, path))


def _readable_names(source: Source, directory: str, strict: bool) -> list[str]:
    try:
        return source.names(directory) or []
    except BadFileError:
        if strict:
            raise
        return []


def _is_table(source: Source, path: str) -> bool:
    try:
        watcher_type(source, path)
    except NotYetError:
        return False
    except BadFileError:
        pass  # listed, so that `status` says why it cannot be read
    return True
