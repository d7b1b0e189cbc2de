"""`warm`, `verify` and `doctor` for a table that a job would read through a cache of its own."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from ..cache.places import cache_directory
from ..errors import MountError, NotYetError, UsageError
from ..model import Limits, Policy, Selection, TableStatus
from ..system.launch import Variables
from ..worker.messages import Query
from ..worker.oneshot import OwnWorker
from .ask import Warn
from .mount import OwnMount, require_fuse

CacheOptions = tuple[str | None, int | None]  # a directory and a size, as they were given


def warm_once(
    policy: Policy,
    limits: Limits,
    cache: CacheOptions,
    variables: Variables,
    warn: Warn,
    *,
    verifying: bool = False,
    timeout: float | None = None,
    progress: Callable[[list[TableStatus]], None] | None = None,
) -> TableStatus:
    if limits.block_size or limits.pad:
        raise UsageError("a job's cache has its own block size, and needs no pad; drop those")
    place, began = cache_directory(cache[0]), time.monotonic()
    if place.note:
        warn(place.note)
    with contextlib.closing(OwnWorker(None, variables, warn)) as worker:
        details = place.directory, cache[1], limits, timeout is not None
        settled = worker.ask(Query(0, "settle", policy, details), timeout)
        if settled.not_yet:
            raise NotYetError(settled.not_yet, policy.path)
        left = timeout and max(began + timeout - time.monotonic(), 0)
        status: TableStatus = worker.ask(Query(1, "warm", policy, (verifying,)), left, progress)
    return status


def diagnose(
    table: str, cache: CacheOptions, variables: Variables, timeout: float | None
) -> dict[str, Any]:
    """Makes a real mount, since only that shows whether a container allows one."""
    place, subject = cache_directory(cache[0]), Policy(table, table, Selection(), literal=True)
    with contextlib.closing(OwnWorker(None, variables)) as worker:
        query = Query(0, "examine", subject, (place.directory, cache[1]))
        report: dict[str, Any] = worker.ask(query, timeout)
    report |= {"path": table, "kind": "job", "cache_dir": place.directory, "fuse": True}
    notes = [{"level": "note", "message": place.note, "fix": None}] if place.note else []
    try:
        require_fuse()
        with contextlib.closing(OwnMount([table], place.directory, cache[1], variables)) as mount:
            mount.await_mounting(timeout)
    except (MountError, OSError) as error:
        message = "a job here gets no FUSE, so it starts once its columns are cached"
        notes.append({"level": "note", "message": message, "fix": str(error)})
        report["fuse"] = False
    return report | {"findings": [*report["findings"], *notes]}
