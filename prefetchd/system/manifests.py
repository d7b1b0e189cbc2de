"""How Lance names its manifests, which both `watch` and `plan` need."""

import re

from .source import Source

_MANIFEST = re.compile(r"([0-9]{1,20})\.manifest")
LAST = 2**64 - 1  # a name of 20 digits counts down from this


def manifests_in(source: Source, directory: str) -> dict[int, str]:
    """Their names, by version."""
    found = filter(None, map(_MANIFEST.fullmatch, source.names(directory) or []))
    return {LAST - int(m[1]) if len(m[1]) == 20 else int(m[1]): m[0] for m in found}
