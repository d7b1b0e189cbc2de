"""The socket through which blocks are kept. It shows who asks, and when they are gone."""

import contextlib
import json
import os
import socket
from collections.abc import Collection
from typing import Any

import trio

from ..ranges import Ranges, align
from ..system import attributes
from ..system.peers import peer_of
from .keeping import Keeper, Keeping

_FIRST_USER_SECONDS = 10.0


class Keepers:
    def __init__(
        self, keeping: Keeping, block_size: int, users: Collection[int], grace: float
    ) -> None:
        """A keeper's blocks stay for `grace` seconds after it has gone."""
        self._keeping, self._block_size, self._grace = keeping, block_size, grace
        self.users = sorted({0, os.geteuid(), *users})
        self.name = f"prefetchd-mount/{os.urandom(16).hex()}"
        self._listener = trio.socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        self._connected = 0
        self.leases: set[Keeper] = set()  # the jobs that use it as their own mount
        self.leases_ever = 0
        self._deserted = trio.Event()

    async def serve(self, task_status: "trio.TaskStatus[Any]" = trio.TASK_STATUS_IGNORED) -> None:
        with self._listener as listener:
            await listener.bind(f"\0{self.name}")
            listener.listen(128)
            await trio.serve_listeners(
                self._attend, [trio.SocketListener(listener)], task_status=task_status
            )

    async def until_unused(self) -> None:
        with trio.move_on_after(_FIRST_USER_SECONDS):
            await self._deserted.wait()
        while self._connected:
            self._deserted = trio.Event()
            await self._deserted.wait()

    async def _attend(self, stream: trio.SocketStream) -> None:
        if peer_of(stream).uid not in self.users:
            return
        keeper = self._keeping.join()
        self._connected += 1
        with contextlib.suppress(
            trio.BrokenResourceError,
            ValueError,
            TypeError,
            AttributeError,
            OverflowError,
            RecursionError,
        ):
            await self._converse(stream, keeper)
        self.leases.discard(keeper)
        await stream.aclose()
        self._connected -= 1
        if not self._connected:
            self._deserted.set()
        self._keeping.mark_away(keeper)
        await trio.sleep(self._grace if keeper.files else 0)
        self._keeping.leave(keeper)

    async def _converse(self, stream: trio.SocketStream, keeper: Keeper) -> None:
        pending = bytearray()
        async for data in stream:
            *lines, pending = (pending + data).split(b"\n") if b"\n" in data else [pending + data]
            if len(pending) > attributes.MOST_KEEP_BYTES:
                return
            for line in lines:
                files: dict[bytes, Ranges] = {}
                for key, spans in json.loads(line).items():
                    whole = ((int(start), int(stop)) for start, stop in spans)
                    files[bytes.fromhex(key)] = align(
                        whole, self._block_size, max((int(s) for _, s in spans), default=0)
                    )
                self._keeping.change(keeper, files)
                if not files:
                    self.leases.add(keeper)
                    self.leases_ever += 1
                await stream.send_all(b"\n")
