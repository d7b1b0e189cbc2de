"""The socket for keeping blocks and making views. It shows who asks, and when they are gone."""

import contextlib
import json
import os
import socket
from collections.abc import Collection
from typing import Any

import trio

from ..cache.kept import KeptWriter
from ..ranges import Ranges, align
from ..system import attributes
from ..system.peers import peer_of
from .kept import Keeper, KeptBlocks
from .views import Views


class KeepSocket:
    def __init__(
        self,
        kept: KeptBlocks,
        listed: KeptWriter,
        users: Collection[int],
        grace: float,
        views: Views,
    ) -> None:
        """A keeper's blocks stay for `grace` seconds after it has gone."""
        self._kept, self._block_size, self._grace = kept, kept.block_size, grace
        self._listed, self._publishing = listed, trio.Lock()
        self.users = sorted({0, os.geteuid(), *users})
        self.name = f"prefetchd-mount/{os.urandom(16).hex()}"
        self._listener = trio.socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._views = views

    async def serve(self, task_status: "trio.TaskStatus[Any]" = trio.TASK_STATUS_IGNORED) -> None:
        with self._listener as listener:
            await listener.bind(f"\0{self.name}")
            listener.listen(128)
            await trio.serve_listeners(
                self._attend, [trio.SocketListener(listener)], task_status=task_status
            )

    async def _attend(self, stream: trio.SocketStream) -> None:
        if peer_of(stream).uid not in self.users:
            return
        keeper = self._kept.join()
        with contextlib.suppress(
            trio.BrokenResourceError,
            ValueError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ):
            await self._converse(stream, keeper)
        await stream.aclose()
        self._kept.mark_away(keeper)
        await trio.sleep(self._grace if keeper.files else 0)
        self._kept.leave(keeper)
        await self.publish()

    async def publish(self) -> None:
        """Tells `cache clear` what is kept."""
        async with self._publishing:
            changes = self._kept.take_changes()
            try:
                await trio.to_thread.run_sync(self._listed.write, changes)
            except (RuntimeError, MemoryError):  # no thread to be had just now
                self._listed.write(changes)

    async def _converse(self, stream: trio.SocketStream, keeper: Keeper) -> None:
        pending = bytearray()
        async for data in stream:
            *lines, pending = (pending + data).split(b"\n") if b"\n" in data else [pending + data]
            if len(pending) > attributes.MOST_KEEP_BYTES:
                return
            for request in map(json.loads, lines):
                reply = b""
                if isinstance(request, list):
                    reply = json.dumps(await self._views.answer(request)).encode()
                else:
                    self._keep(keeper, request)
                    await self.publish()  # before the keeper goes on to check its blocks
                    await self._views.give_back()
                await stream.send_all(reply + b"\n")

    def _keep(self, keeper: Keeper, request: dict[str, Any]) -> None:
        files: dict[bytes, Ranges] = {}
        for key, spans in request.items():
            whole = [(int(start), int(stop)) for start, stop in spans]
            end = max((stop for _, stop in whole), default=0)
            files[bytes.fromhex(key)] = align(whole, self._block_size, end)
        self._kept.change(keeper, files)
