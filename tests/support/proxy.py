"""A counting, slowing and freezing TCP proxy to put between a mount and its store."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import ClassVar

HOST = "127.0.0.1"


@dataclasses.dataclass
class Counters:
    """Origin traffic. Subtract two readings to get the traffic between them."""

    gets: int = 0  # object GETs
    lists: int = 0  # listings, and WebDAV's stats
    heads: int = 0
    writes: int = 0  # PUT, POST and DELETE
    bytes_down: int = 0  # includes response headers
    bytes_of_gets: int = 0  # those of them that answered object GETs

    @property
    def requests(self) -> int:
        return self.gets + self.lists + self.heads + self.writes

    def __sub__(self, other: Counters) -> Counters:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Counters(*(mine - theirs for mine, theirs in pairs))


class _Relay:
    """The proxy proper. Runs in its own process, so it shares no GIL with the code under test."""

    REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE|PROPFIND|MKCOL|MOVE) (/\S*) HTTP/1\.[01]\r\n")
    KINDS: ClassVar = {"GET": "gets", "HEAD": "heads", "PROPFIND": "lists"}
    STEP = 256 << 10

    def __init__(self, upstream: int) -> None:
        self.upstream = upstream
        self.settings = {"latency": 0.0, "total_bps": 0, "connection_bps": 0, "mode": "up"}
        self.counters = Counters()
        self.lock = threading.Lock()
        self.link_free_at = 0.0
        self.asked = weakref.WeakKeyDictionary()  # the kind of each client's last request

    def serve(self) -> None:
        """Answer each JSON line of settings on stdin with the counters. Ends with stdin."""
        listener = socket.create_server((HOST, 0), backlog=1024)
        threading.Thread(target=self.accept, args=(listener,), daemon=True).start()
        print(listener.getsockname()[1], flush=True)
        for line in sys.stdin:
            self.settings.update(json.loads(line))
            with self.lock:
                print(json.dumps(dataclasses.asdict(self.counters)), flush=True)

    def accept(self, listener: socket.socket) -> None:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=self.connection, args=(client,), daemon=True).start()

    def connection(self, client: socket.socket) -> None:
        upstream = (HOST, self.upstream)
        with client, contextlib.suppress(OSError), socket.create_connection(upstream) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # A small buffer keeps the count honest when a client abandons a response.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self.STEP)
            down = threading.Thread(
                target=self.pump, args=(self.responses, client, server), daemon=True
            )
            down.start()
            self.pump(self.requests, client, server)
            down.join()

    @staticmethod
    def pump(direction: Callable, client: socket.socket, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            direction(client, server)
        for end in (client, server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def requests(self, client: socket.socket, server: socket.socket) -> None:
        # The mounts do not pipeline, so a request line always starts a fresh recv().
        while data := client.recv(self.STEP):
            if match := self.REQUEST.match(data):
                kind = self.KINDS.get(match[1].decode(), "writes")
                kind = "lists" if re.search(rb"list-type=|comp=list|delimiter=", match[2]) else kind
                with self.lock:
                    setattr(self.counters, kind, getattr(self.counters, kind) + 1)
                    self.asked[client] = kind
                while self.settings["mode"] in ("hang", f"hang-{kind}"):
                    time.sleep(0.05)
                if self.settings["mode"] == "reset":
                    return
                if (status := self.settings["mode"]).isdigit():
                    client.sendall(f"HTTP/1.1 {status} No\r\nContent-Length: 0\r\n\r\n".encode())
                    continue
                time.sleep(self.settings["latency"])
            server.sendall(data)

    def responses(self, client: socket.socket, server: socket.socket) -> None:
        pipe_out, pipe_in = os.pipe()
        free_at = 0.0
        try:
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, self.STEP)
            while size := os.splice(server.fileno(), pipe_in, self.STEP):
                now = time.monotonic()
                earliest = now - 0.005  # a little credit makes up for oversleeping
                if rate := self.settings["connection_bps"]:
                    free_at = max(free_at, earliest) + size / rate
                with self.lock:
                    if rate := self.settings["total_bps"]:
                        self.link_free_at = max(self.link_free_at, earliest) + size / rate
                    pause = max(free_at, self.link_free_at) - now
                if pause > 0:
                    time.sleep(pause)
                with self.lock:
                    self.counters.bytes_down += size
                    if self.asked.get(client) == "gets":
                        self.counters.bytes_of_gets += size
                while size:
                    size -= os.splice(pipe_out, client.fileno(), size)
        finally:
            os.close(pipe_out)
            os.close(pipe_in)


@dataclasses.dataclass
class Proxy:
    port: int
    process: subprocess.Popen
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False)

    @property
    def url(self):
        return f"http://{HOST}:{self.port}"

    def set(self, **settings: float | str) -> Counters:
        """Change latency, total_bps, connection_bps or mode (up, reset, hang, hang-gets, "503")."""
        with self._lock:
            print(json.dumps(settings), file=self.process.stdin, flush=True)
            return Counters(**json.loads(self.process.stdout.readline()))

    def counters(self) -> Counters:
        return self.set()

    @contextlib.contextmanager
    def frozen(self, limit: float = 10) -> Iterator[None]:
        """Holds every object read, for at most `limit` seconds.

        A scan that ends well inside the limit needed no data from the origin. That is a better
        test of warmth than a GET count, which includes the mount's speculative read-ahead.
        Listings and HEADs pass: rclone needs them whenever its directory cache has expired.
        """
        thaw = threading.Timer(limit, self.set, kwargs={"mode": "up"})
        self.set(mode="hang-gets")
        thaw.start()
        try:
            yield
        finally:
            thaw.cancel()
            self.set(mode="up")

    def settle(self, quiet: float = 0.5, limit: float = 60, polls: bool = False) -> Counters:
        """The counters once no object has been read for `quiet` seconds (mounts read ahead).

        Listings and HEADs count only with `polls`, since a daemon's never stop.
        """
        deadline, last = time.monotonic() + limit, self.counters()
        while time.monotonic() < deadline:
            time.sleep(quiet)
            previous, last = last, self.counters()
            moved = last - previous
            if not (moved.gets or moved.bytes_of_gets or (polls and moved != Counters())):
                return last
        raise TimeoutError(f"origin traffic did not stop: {moved} in the last {quiet} s")


@contextlib.contextmanager
def proxy(
    upstream, latency: float = 0.02, total_bps: float = 0, connection_bps: float = 0
) -> Iterator[Proxy]:
    """Adds `latency` seconds to each request and caps downloads in bytes a second (0: no cap)."""
    argv = [sys.executable, "-I", __file__, str(upstream.port)]
    with subprocess.Popen(
        argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            handle = Proxy(int(process.stdout.readline()), process)
            handle.set(latency=latency, total_bps=total_bps, connection_bps=connection_bps)
            yield handle
        finally:
            process.kill()


if __name__ == "__main__":  # proxy() starts this
    _Relay(int(sys.argv[1])).serve()
