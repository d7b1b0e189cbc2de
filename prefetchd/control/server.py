"""The control socket. Anyone on the node may connect, so no client is trusted."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import stat
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import trio

from ..errors import ConfigError, DaemonError, PrefetchError, UsageError
from ..model import User
from ..system.peers import peer_of

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 << 10
MAX_CLIENTS_PER_USER = 256
MAX_CLIENTS = 2048
_IDLE_SECONDS = 5.0


class Caller(NamedTuple):
    user: User
    send: Callable[[str, object], Awaitable[None]]  # a line, before the last one

    @property
    def uid(self) -> int:
        return self.user.uid

    @property
    def is_admin(self) -> bool:
        return _is_admin(self.uid)


def _is_admin(uid: int) -> bool:
    return uid in (0, os.geteuid())


Handler = Callable[[dict[str, Any], Caller], Awaitable[dict[str, Any]]]


@contextlib.contextmanager
def listening(path: str) -> Iterator[socket.socket]:
    """Takes over a socket that a dead daemon left, and refuses one that a live daemon has."""
    with contextlib.ExitStack() as cleanup:
        try:
            _make_directories(os.path.dirname(path))
            lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            cleanup.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.lexists(path):
                if not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise ConfigError(f"{path} exists and is no socket; choose another", path)
                os.unlink(path)
            listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
            listener.bind(path)
            os.chmod(path, 0o666)
            listener.listen(512)
        except BlockingIOError:
            raise DaemonError(f"another prefetchd is already running on {path}", path) from None
        except OSError as error:
            problem = f"cannot listen on {path}: {error.strerror or error}"
            raise ConfigError(f"{problem}; set socket under [daemon]", path) from None
        try:
            yield listener
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def _make_directories(directory: str) -> None:
    """Open to all, whatever the umask, or other users could not reach the socket."""
    if not os.path.isdir(directory):
        _make_directories(os.path.dirname(directory))
        os.mkdir(directory)
        os.chmod(directory, 0o755)


async def serve(listener: socket.socket, handler: Handler) -> NoReturn:
    accepting = trio.socket.from_stdlib_socket(listener.dup())
    clients: Counter[int] = Counter()

    async def attend(connection: trio.socket.SocketType) -> None:
        uid = (user := peer_of(connection)).uid
        clients[uid] += 1
        try:
            # The admin's jobs may be many, and must never keep the admin out.
            crowded = not _is_admin(uid) and (
                clients[uid] > MAX_CLIENTS_PER_USER or clients.total() > MAX_CLIENTS
            )
            with connection, contextlib.suppress(trio.BrokenResourceError, trio.TooSlowError):
                await _converse(trio.SocketStream(connection), user, handler, crowded)
        finally:
            clients[uid] -= 1

    with accepting:
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    nursery.start_soon(attend, (await accepting.accept())[0])
                except OSError as error:
                    if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ECONNABORTED):
                        raise
                    await trio.sleep(0.1)
    raise AssertionError("unreachable")


async def _converse(stream: trio.SocketStream, user: User, handler: Handler, crowded: bool) -> None:
    async def send(kind: str, value: object) -> None:
        with trio.fail_after(_IDLE_SECONDS):
            await stream.send_all(json.dumps({kind: value}).encode() + b"\n")

    try:
        if crowded:
            raise DaemonError("the daemon has too many connections; try again")
        request = await _receive(stream)
        # A client that has gone is noticed at its next progress line.
        await send("result", await handler(request, Caller(user, send)))
    except PrefetchError as error:
        await send("error", error.to_json())
    except (trio.BrokenResourceError, trio.TooSlowError):
        raise
    except Exception as error:
        log.exception("a request failed")
        await send("error", PrefetchError(f"a bug in prefetchd: {error!r}").to_json())


async def _receive(stream: trio.SocketStream) -> dict[str, Any]:
    line = b""
    with trio.fail_after(_IDLE_SECONDS):
        while b"\n" not in line:
            if not (data := await stream.receive_some(MAX_REQUEST_BYTES)):
                raise trio.BrokenResourceError
            if len(line := line + data) > MAX_REQUEST_BYTES:
                raise UsageError("the request is over the limit of 64 KiB")
    try:
        request = json.loads(line.partition(b"\n")[0])
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise UsageError("a request is one line that holds a JSON object")
    return request
