"""A worker's link to its parent, whose socket is standard input. It ends when that does."""

import gc
import os
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from ..system.outages import Outages
from .messages import Crash, Frames, Outage, Report, frame


class Server(Protocol):
    def receive(self, message: Any) -> None:
        """Called from another thread, and must not block."""

    def run(self) -> NoReturn: ...


def serve(make: Callable[[Callable[[Report], None]], Server]) -> NoReturn:
    parent, sending = socket.socket(fileno=os.dup(0)), threading.Lock()
    parent.setblocking(True)
    for descriptor in (0, 2):
        os.dup2(1, descriptor)  # /dev/null

    def send(message: Report) -> None:
        data = frame(message)
        try:
            with sending:
                parent.sendall(data)
        except OSError:
            os._exit(0)

    def listen() -> None:
        frames = Frames()
        try:
            while data := parent.recv(1 << 16):
                for message in frames.feed(data):
                    server.receive(message)
        finally:
            os._exit(0)  # not sys.exit, which would wait for threads that a mount holds

    def crashed(failure: threading.ExceptHookArgs) -> None:
        send(Crash("".join(traceback.format_exception(failure.exc_value))))
        is_watchdogs = type(failure.thread).__module__.startswith("watchdog.")
        if not (is_watchdogs or (failure.thread and failure.thread.name == "hints")):
            os._exit(1)  # start afresh, rather than go on without it

    threading.excepthook = crashed
    Outages.tell = lambda text, is_over: send(Outage(text, is_over))
    gc.freeze()  # what the imports made is never garbage
    server = make(send)
    threading.Thread(target=listen, name="listener", daemon=True).start()
    try:
        server.run()
    except BaseException:
        send(Crash(traceback.format_exc()))
    os._exit(1)
