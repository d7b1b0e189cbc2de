"""A standalone mount's life: checks, mounting, serving, and unmounting on a signal."""

import contextlib
import logging
import os
import signal
from dataclasses import dataclass
from typing import NoReturn

import trio

from ..cache import Cache
from ..cache.kept import KeptWriter
from ..cache.places import refuse_network
from ..errors import MountError, UsageError
from ..settings.units import format_size
from ..settings.urls import is_url
from ..system.notify import notify
from ..system.source import is_under
from . import mountpoint
from .directory import Directory, SlowedDirectory
from .keep_socket import KeepSocket
from .kept import KeptBlocks
from .objects import Objects, Owner
from .origin import Origin
from .session import Session
from .tree import Freshness
from .views import Views

log = logging.getLogger(__name__)
_TEND_SECONDS = 1.0
_COMPLAINT_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Settings:
    origin: str
    point: str
    cache_dir: str
    cache_size: int | None
    block_size: int
    freshness: Freshness
    allow_other: bool
    owner: Owner
    keepers: tuple[int, ...]
    keep_for: float
    idle_after: float
    slowed: tuple[float, int] | None  # latency, and bytes a second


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
    refuse_network(cache_dir)
    mountpoint.clear(point)
    kept = KeptBlocks(settings.block_size)
    cache = Cache(
        cache_dir,
        settings.cache_size,
        settings.block_size,
        kept=kept,
        idle_seconds=settings.idle_after,
        lets_others_in=settings.allow_other,
    )
    mountpoint.make(point)
    session = Session(point, origin, top, cache, settings.freshness, settings.allow_other)
    with contextlib.closing(KeptWriter(cache.directory, settings.block_size)) as listed:
        trio.run(_serve, settings, point, session, cache, kept, listed)
    cache.close()  # now, since a thread stuck in the origin would keep its lock past our exit
    log.info("unmounted %s", point)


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
    objects = Objects(settings.origin, settings.owner)
    if not objects.probe():
        log.warning("nothing lies under %s yet", settings.origin)
    return objects


async def _serve(
    settings: Settings,
    point: str,
    session: Session,
    cache: Cache,
    kept: KeptBlocks,
    listed: KeptWriter,
) -> None:
    views = Views(cache, kept, point)
    socket = KeepSocket(kept, listed, settings.keepers, settings.keep_for, views)
    session.facts |= {"keep_socket": socket.name, "keepers": socket.users}
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with session.mounted(socket.serve) as nursery:
            nursery.start_soon(views.tend)
            nursery.start_soon(_tend_disk, cache, socket)
            held = f"{format_size(cache.used)} of {format_size(cache.size)}"
            held = "being indexed" if cache.is_counting else held
            log.info("mounted %s over %s; cache: %s", point, session.facts["origin"], held)
            notify("READY=1")
            await anext(signals)


async def _tend_disk(cache: Cache, socket: KeepSocket) -> NoReturn:
    """Others may fill the disk while nobody reads."""

    def give_back() -> bool:
        cache.give_back()
        return cache.is_disk_low

    quiet_until = trio.current_time()
    while True:
        with contextlib.suppress(RuntimeError, MemoryError, OSError):  # tried again shortly
            is_low = await trio.to_thread.run_sync(give_back, abandon_on_cancel=True)
            if is_low and trio.current_time() >= quiet_until:
                quiet_until = trio.current_time() + _COMPLAINT_SECONDS
                log.warning("the disk of %s is nearly full; reading through", cache.directory)
        await socket.publish()  # in case the disk refused it before
        await trio.sleep(_TEND_SECONDS)
