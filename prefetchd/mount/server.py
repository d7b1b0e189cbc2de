"""The mount's life: checks, mounting, serving, and unmounting on a signal."""

import contextlib
import logging
import os
import shutil
import signal
from dataclasses import dataclass

import pyfuse3
import trio

from ..errors import MountError, UsageError
from ..settings.units import format_size
from ..system.notify import notify
from ..system.source import is_under
from . import cachedir, mountpoint
from .blocks import Blocks
from .operations import Operations
from .origin import Entry, Origin, SlowedOrigin
from .store import Store
from .tree import Tree

log = logging.getLogger(__name__)
_SHARE_OF_DISK = 0.8
_SAVE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Settings:
    origin: str
    point: str
    cache_dir: str
    cache_size: int | None
    block_size: int
    revalidate: float
    allow_other: bool
    slowed: tuple[float, int] | None  # latency, and bytes a second


def serve(settings: Settings) -> None:
    """Returns once unmounted. Threads may still be stuck in the origin."""
    mountpoint.require_fuse()
    root, cache_dir = os.path.realpath(settings.origin), os.path.realpath(settings.cache_dir)
    point = os.path.realpath(settings.point)
    if is_under(root, point) or is_under(point, root):
        raise UsageError(f"{point} and its origin {root} must not lie one inside the other")
    if is_under(cache_dir, point) or is_under(cache_dir, root):
        raise UsageError(f"--cache-dir {cache_dir} must lie outside the origin and the mount")
    origin = Origin(root, settings.allow_other)
    if settings.slowed:
        origin = SlowedOrigin(root, settings.allow_other, *settings.slowed)
    try:
        top = origin.look(())
    except OSError as error:
        problem = f"cannot use {root} as the origin: {error.strerror}"
        raise MountError(f"{problem}; name a directory that this user can read", root) from None
    mountpoint.prepare(point)
    lock = cachedir.claim(cache_dir)
    store = Store(cache_dir, settings.cache_size or 2**63)
    if settings.cache_size is None:
        room = shutil.disk_usage(cache_dir).free + store.used
        store.capacity = max(int(room * _SHARE_OF_DISK), store.used)
    trio.run(_serve, settings, point, origin, top, store)
    store.save_order()
    os.close(lock)  # now, since a thread stuck in the origin would keep it past our exit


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
    async def announce() -> None:
        # Its answer shows that the kernel has agreed its limits, which would overwrite ours.
        with contextlib.suppress(OSError):
            await trio.to_thread.run_sync(os.statvfs, point, abandon_on_cancel=True)
        operations.request_limit = mountpoint.raise_request_limit(point) or operations.request_limit
        cache = f"{format_size(store.used)} of {format_size(store.capacity)}"
        log.info("mounted %s over %s; cache: %s", point, origin.root, cache)
        notify("READY=1")
        while True:
            await trio.sleep(_SAVE_SECONDS)
            await trio.to_thread.run_sync(store.save_order, abandon_on_cancel=True)

    async def answer() -> None:
        await pyfuse3.main(max_tasks=1024)  # a waiting miss occupies a task
        nursery.cancel_scope.cancel()  # someone unmounted it

    failure = None
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:
            tree = Tree(origin, top, settings.block_size, nursery)
            blocks = Blocks(origin, store, settings.block_size, nursery)
            operations = Operations(tree, blocks, store, settings.revalidate, settings.allow_other)
            try:
                _mount(operations, point, origin.root, settings.allow_other)
            except MountError as error:
                failure = error  # raised outside the nursery, which would wrap it in a group
            else:
                nursery.start_soon(answer)
                nursery.start_soon(announce)
                async for _ in signals:
                    break
                nursery.cancel_scope.cancel()
        if failure:
            raise failure
        pyfuse3.close(unmount=True)
    log.info("unmounted %s", point)
