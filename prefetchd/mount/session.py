"""One mount from its mounting to its unmounting, be it standalone or a job's."""

import contextlib
import signal
from collections.abc import AsyncIterator, Awaitable, Callable

import pyfuse3
import trio

from ..cache import Cache
from ..errors import MountError
from . import mountpoint
from .blocks import Blocks
from .cache_access import CacheAccess
from .fetches import Fetches
from .operations import Operations
from .origin import Entry, Origin
from .replaced import ReplacedFiles
from .tree import Freshness, Tree
from .xattrs import Attributes

_SAVE_SECONDS = 10
_NUDGE_SECONDS = 1.0
_TASKS = 1024  # a waiting miss occupies one


class Session:
    def __init__(
        self,
        point: str,
        origin: Origin,
        top: Entry,
        cache: Cache,
        freshness: Freshness,
        allow_other: bool = False,
    ) -> None:
        self._point, self._origin, self._top, self._cache = point, origin, top, cache
        self._freshness, self._allow_other = freshness, allow_other
        self.facts: dict[str, object] = {  # for the statistics
            "origin": origin.name,
            "revalidate_seconds": freshness.seconds,
            "request_limit": 12,  # the kernel's default
        }

    @contextlib.asynccontextmanager
    async def mounted(
        self, *services: Callable[..., Awaitable[None]]
    ) -> AsyncIterator[trio.Nursery]:
        """Starts `services` first. The body is cancelled if someone else unmounts it."""
        origin, cache, failure = self._origin, self._cache, None
        async with trio.open_nursery() as nursery:
            size = cache.block_size
            replaced = ReplacedFiles(origin, size, lambda key: bool(cache.space.kept.ranges(key)))
            tree = Tree(origin, self._top, size, self._freshness, replaced, nursery)
            access = CacheAccess(cache, origin)
            blocks = Blocks(Fetches(origin, access, size, nursery), access)
            xattrs = Attributes(tree, blocks, cache, lambda: self.facts | origin.facts())
            acls = self._allow_other and not origin.is_bucket
            operations = Operations(tree, blocks, cache, xattrs, acls)
            for service in services:
                await nursery.start(service)
            try:
                self._mount(operations)
            except MountError as error:
                failure = error  # raised outside the nursery, which would wrap it in a group
            else:
                nursery.start_soon(self._answer, nursery)
                nursery.start_soon(operations.callers.watch)
                nursery.start_soon(self._save_uses)
                nursery.start_soon(replaced.watch)
                with trio.CancelScope(shield=True):  # the body must be entered
                    await self._tune()
                yield nursery
            nursery.cancel_scope.cancel()
        if failure:
            raise failure
        pyfuse3.close(unmount=True)

    def _mount(self, operations: Operations) -> None:
        # Options are split at commas, and pyfuse3 takes only ASCII.
        source = "".join(
            c if c.isascii() and c.isprintable() and c not in ",\\" else "_"
            for c in self._origin.name
        )
        options = {"ro", "nosuid", "nodev", "default_permissions", "subtype=prefetchd"}
        options |= {f"fsname={source[-200:]}", *(["allow_other"] if self._allow_other else [])}
        try:
            pyfuse3.init(operations, self._point, options)
        except RuntimeError:
            fix = "; --allow-other needs user_allow_other in /etc/fuse.conf" * self._allow_other
            problem = f"FUSE refused to mount {self._point}, as it says above{fix}"
            raise MountError(problem, self._point) from None

    async def _answer(self, nursery: trio.Nursery) -> None:
        # A killed caller takes its request back. If pyfuse3 was about to read it, that read blocks
        # the event loop until the next request, or until a signal interrupts it.
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, _NUDGE_SECONDS, _NUDGE_SECONDS)
        try:
            await pyfuse3.main(max_tasks=_TASKS)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        nursery.cancel_scope.cancel()

    async def _tune(self) -> None:
        with trio.move_on_after(mountpoint.TUNING_SECONDS):
            limit = await trio.to_thread.run_sync(
                mountpoint.raise_request_limit, self._point, abandon_on_cancel=True
            )
            self.facts["request_limit"] = limit or self.facts["request_limit"]

    async def _save_uses(self) -> None:
        while True:
            await trio.sleep(_SAVE_SECONDS)
            with contextlib.suppress(RuntimeError, MemoryError):  # no thread to be had just now
                await trio.to_thread.run_sync(
                    self._cache.space.uses.save, _SAVE_SECONDS, abandon_on_cancel=True
                )
