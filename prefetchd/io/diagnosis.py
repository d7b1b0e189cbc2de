"""Finds out what a mount is and whether it really caches, for `doctor`."""

import os
import time
from typing import Any

from ..errors import BadFileError, NotYetError
from ..model import File
from .blame import explained
from .mounts import Mount
from .profiles import Finding
from .reader import Reader

_MOST_NAMES = 200
_GOOD_SAMPLE_BYTES = 4 << 20  # a small file is cached even by JuiceFS's partial-only mode
_ORDER = ("problem", "warning", "unknown", "note")


def diagnose(reader: Reader, path: str) -> dict[str, Any]:
    try:
        if reader.signature(path) is None:
            raise NotYetError(f"{path}: no such directory; is its filesystem mounted?", path)
        sample, findings = _sample(reader, path), []
    except BadFileError as error:
        fix = "give this user read access; a FUSE mount of another user needs allow_other"
        sample, findings = None, [Finding("problem", str(error).partition(";")[0], fix)]
    try:
        mount = reader.place(path)[1]
    except BadFileError:
        return {"path": path, "kind": "unknown", "findings": [f._asdict() for f in findings]}
    profile, entry = mount.profile, mount.entry
    caches = profile.caches
    if sample and caches is not False and reader.mount_of(sample.real_path) is mount:
        trials: list[tuple[bool | None, Finding]] = []
        reader.each(
            lambda file: trials.append(_try_caching(mount, file)), [sample], lambda f: f.path
        )
        caches = caches if trials[0][0] is None else trials[0][0]
        findings.append(trials[0][1])
    elif sample is None and not findings:
        findings.append(Finding("unknown", "there is no file here to try its cache with"))
    findings += profile.findings()
    return {
        "path": path,
        "kind": profile.kind,
        "mount_point": entry.point,
        "type": entry.type,
        "source": entry.source,
        "caches": caches,
        "cache_bytes": profile.capacity,
        "block_size": profile.block_size,
        "concurrency": mount.slots.count,
        "evidence": profile.evidence,
        "commit_delay_seconds": profile.commit_delay_seconds,
        "statistics": profile.statistics(),
        "findings": [f._asdict() for f in sorted(findings, key=lambda f: _ORDER.index(f.level))],
    }


def _sample(reader: Reader, path: str) -> File | None:
    """The largest of the first few files at or under `path`."""
    todo, best = [path], None
    for _ in range(_MOST_NAMES):
        if not todo or (best and best.size >= _GOOD_SAMPLE_BYTES):
            break
        try:
            if (names := reader.names(candidate := todo.pop())) is not None:
                names = [name for name in sorted(names)[-20:] if not name.startswith(".")]
                todo += [os.path.join(candidate, name) for name in names]
            elif (file := reader.stat(candidate)).size > (best.size if best else 0):
                best = file
        except BadFileError:
            if candidate == path:
                raise
    return best


def _try_caching(mount: Mount, file: File) -> tuple[bool | None, Finding]:
    """Fetches one block as a warm would, and looks for it."""
    profile = mount.profile
    span = ((0, min(profile.block_size, file.size)),)

    def timed_fetch() -> float:
        started = time.monotonic()
        for piece in profile.pieces(file, span) if profile.evidence else span:
            profile.fetch(file, piece, lambda _: None, again=True)
        return (time.monotonic() - started) * 1000

    try:
        first, second = timed_fetch(), timed_fetch()
        absent = profile.missing(file, span)
        absent = profile.probe(file, span) if absent is None else absent
    except OSError as error:
        return None, Finding("problem", str(explained(error, file.path)))
    if absent is None:
        message = f"a block of {file.path} took {first:.1f} ms, then {second:.1f} ms"
        return None, Finding("note", f"{message}; a cache answers again in about 1 ms for each MiB")
    if absent:
        fix = "turn its cache on for whole blocks, and free space on the cache's disk"
        return False, Finding("problem", f"a block of {file.path} was read but not kept", fix)
    return True, Finding("note", f"a block of {file.path} was read, then found in the cache")
