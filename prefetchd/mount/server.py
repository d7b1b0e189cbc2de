"""The mount's life: checks, mounting, serving, and unmounting on a signal."""

import contextlib
import logging
import os
import signal
import threading
from dataclasses import dataclass

import pyfuse3
import trio

from ..errors import MountError, UsageError
from ..settings.units import format_size
from ..settings.urls import is_url
from ..system.notify import notify
from ..system.source import is_under
from . import cachedir, mountpoint
from .blocks import Blocks
from .directory import Directory, SlowedDirectory
from .fetches import Fetches
from .keepers import Keepers
from .keeping import Keeping
from .objects import Objects, Owner
from .operations import Operations
from .origin import Entry, Origin
from .store import Store
from .tree import Tree

log = logging.getLogger(__name__)
_SAVE_SECONDS = 60
_LAST_SAVE_SECONDS = 5
_LOAD_SECONDS = 0.1  # a small cache is indexed before it serves, and a large one while it does


@dataclass(frozen=True, slots=True)
class Settings:
    origin: str
    point: str
    cache_dir: str
    cache_size: int | None
    block_size: int
    revalidate: float
    allow_other: bool
    owner: Owner
    keepers: tuple[int, ...]
    keep_for: float
    idle_after: float
    slowed: tuple[float, int] | None  # latency, and bytes a second
    private_for: str | None  # a table's prefix: the mount is a job's own, and ends with its users


def serve(settings: Settings) -> None:
    """Returns once unmounted. Threads may still be stuck in the origin."""
    mountpoint.require_fuse()
    point, cache_dir = os.path.realpath(settings.point), os.path.realpath(settings.cache_dir)
    origin = _origin(settings, point, cache_dir)
    try:
        top = origin.look((), None)
    except OSError as error:
        problem = f"cannot use {origin.name} as the origin: {error.strerror}"
        raise MountError(
            f"{problem}; name a directory that this user can read", origin.name
        ) from None
    mountpoint.clear(point)
    lock = cachedir.claim(cache_dir)
    mountpoint.make(point)
    store = Store(cache_dir, settings.cache_size, Keeping(settings.block_size), settings.idle_after)
    (loader := threading.Thread(target=store.load, daemon=True)).start()
    loader.join(_LOAD_SECONDS)
    trio.run(_serve, settings, point, origin, top, store)
    store.save_order(_LAST_SAVE_SECONDS)
    if settings.private_for is not None:
        with contextlib.suppress(OSError):
            os.rmdir(point)
    os.close(lock)  # now, since a thread stuck in the origin would keep it past our exit


def _origin(settings: Settings, point: str, cache_dir: str) -> Origin:
    root = "" if is_url(settings.origin) else os.path.realpath(settings.origin)
    if root and (is_under(root, point) or is_under(point, root)):
        raise UsageError(f"{point} and its origin {root} must not lie one inside the other")
    if is_under(cache_dir, point) or (root and is_under(cache_dir, root)):
        raise UsageError(f"--cache-dir {cache_dir} must lie outside the origin and the mount")
    if settings.slowed:
        return SlowedDirectory(root, settings.allow_other, *settings.slowed)
    if root:
        return Directory(root, settings.allow_other)
    objects = Objects(settings.origin, settings.owner, settings.private_for or "")
    if objects.is_empty:
        log.warning("nothing lies under %s yet", settings.origin)
    return objects


def _mount(operations: Operations, point: str, origin: str, allow_other: bool) -> None:
    # Options are split at commas, and pyfuse3 takes only ASCII.
    source = "".join(
        c if c.isascii() and c.isprintable() and c not in ",\\" else "_" for c in origin
    )
    options = {"ro", "nosuid", "nodev", "default_permissions", "subtype=prefetchd"}
    options |= {f"fsname={source[-200:]}", *(["allow_other"] if allow_other else [])}
    try:
        pyfuse3.init(operations, point, options)
    except RuntimeError:
        fix = "; --allow-other needs user_allow_other in /etc/fuse.conf" if allow_other else ""
        raise MountError(f"FUSE refused to mount {point}, as it says above{fix}", point) from None


async def _serve(settings: Settings, point: str, origin: Origin, top: Entry, store: Store) -> None:
    request_limit = 12  # the kernel's default

    def facts() -> dict[str, object]:
        return {
            "revalidate_seconds": settings.revalidate,
            "request_limit": request_limit,
            "keep_socket": keepers.name,
            "keepers": keepers.users,
            "leases": len(keepers.leases),
            "leases_ever": keepers.leases_ever,
            "last_fault": origin.trouble(),
        }

    async def announce() -> None:
        nonlocal request_limit
        # Its answer shows that the kernel has agreed its limits, which would overwrite ours.
        with contextlib.suppress(OSError):
            await trio.to_thread.run_sync(os.statvfs, point, abandon_on_cancel=True)
        request_limit = mountpoint.raise_request_limit(point) or request_limit
        cache = f"{format_size(store.used)} of {format_size(store.capacity)}"
        log.info(
            "mounted %s over %s; cache: %s",
            point,
            origin.name,
            "being indexed" if store.is_loading else cache,
        )
        notify("READY=1")
        while True:
            await trio.sleep(_SAVE_SECONDS)
            with contextlib.suppress(RuntimeError, MemoryError):  # no thread to be had just now
                await trio.to_thread.run_sync(
                    store.save_order, _SAVE_SECONDS, abandon_on_cancel=True
                )

    async def answer() -> None:
        await pyfuse3.main(max_tasks=1024)  # a waiting miss occupies a task
        nursery.cancel_scope.cancel()  # someone unmounted it

    failure, size = None, settings.block_size
    keepers = Keepers(store.keeping, size, settings.keepers, settings.keep_for)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            tree = Tree(origin, top, size, settings.revalidate, nursery)
            blocks = Blocks(Fetches(origin, store, size, nursery), store, size)
            acls = settings.allow_other and not origin.vouches
            operations = Operations(tree, blocks, store, facts, acls)
            await nursery.start(keepers.serve)
            try:
                _mount(operations, point, origin.name, settings.allow_other)
            except MountError as error:
                failure = error  # raised outside the nursery, which would wrap it in a group
            else:
                for task in (answer, announce, operations.callers.watch):
                    nursery.start_soon(task)
                # A scheduler signals all of a job's processes, and the job may need time to end.
                await (anext(signals) if settings.private_for is None else keepers.until_unused())
            nursery.cancel_scope.cancel()
        if failure:
            raise failure
        pyfuse3.close(unmount=True)
    log.info("unmounted %s", point)
