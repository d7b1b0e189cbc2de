"""`prefetchd exec`.

This process only runs the command. An attendant, forked first, does the rest and lasts as long as
the command does, so that neither's death ends the other.
"""

import argparse
import contextlib
import json
import os
import queue
import shutil
import socket
import sys
import threading
import time
import traceback
from typing import NoReturn

from ..errors import PrefetchError, UsageError
from ..job import command, locks
from ..settings import options
from ..settings.units import printable
from ..system.launch import environment, ignore_notices
from . import flags
from .output import complain, conclude, warn
from .progress import Progress
from .selection import add_cache, add_selection, add_storage, cache_of, checked_choice, storage_of

_CLOSING_SECONDS = 20
_Pair = tuple[socket.socket, socket.socket]


def configure_exec(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TABLE [options] -- COMMAND..."
    add = parser.add_argument
    add("table", metavar="TABLE", help="a bucket's URL, a path, or a policy's name")
    add(
        "--wait",
        action=argparse.BooleanOptionalAction,
        help="start the command only once the table is warm (default: only without FUSE)",
    )
    add_cache(parser)
    add_storage(parser)
    flags.add_timeout(parser)
    flags.add_socket(parser)
    add_selection(parser)


def exec(args: argparse.Namespace) -> NoReturn:
    if not args.command:
        raise UsageError("there is no command to run; put it after --, as in `-- python train.py`")
    if not shutil.which(args.command[0]) and not os.path.exists(args.command[0]):
        complain("error", f"{args.command[0]}: command not found")
        sys.exit(127)
    # We hold the mount's lifeline too, so that it outlives an attendant that is killed.
    (ours, theirs), lifeline = socket.socketpair(), socket.socketpair()
    if os.fork() == 0:
        ours.close()
        _attend(args, theirs, lifeline)
    theirs.close()
    lifeline[1].close()
    reply = json.loads(ours.makefile().readline() or "{}")
    if "error" in reply:
        _await_end(ours)
        raise PrefetchError.from_json(reply["error"])
    if not reply:
        raise PrefetchError("the process that prepares the table ended; was it killed?")
    # The command has the lock and the lifeline too, so that its view and mount outlive us.
    if (lock := locks.hold(reply["locked"]) if reply["locked"] else None) is not None:
        os.set_inheritable(lock, True)
        lifeline[0].set_inheritable(True)
    try:
        code = command.run(args.command, environment(reply["env"]), lambda pid: _tell(ours, pid))
    except OSError as error:
        complain("error", f"{args.command[0]}: {error.strerror}")
        code = 126
    if lock is not None:
        os.close(lock)
    _tell(ours, 0)
    _await_end(ours)
    with contextlib.suppress(OSError):
        lifeline[0].shutdown(socket.SHUT_RDWR)  # whatever the command has left running
    command.end_as(code)


def _tell(link: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):
        link.sendall(json.dumps(message).encode() + b"\n")


def _await_end(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.settimeout(_CLOSING_SECONDS)
        link.recv(1)


def _attend(args: argparse.Namespace, link: socket.socket, lifeline: _Pair) -> NoReturn:
    try:
        os.setsid()
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        ignore_notices()  # as all that it starts then does, from the first moment
        _serve(args, link, lifeline)
    except PrefetchError as error:
        _tell(link, {"error": error.to_json()})
    except OSError:
        pass  # such as a closed stderr
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _serve(args: argparse.Namespace, link: socket.socket, lifeline: _Pair) -> None:
    from ..job.ask import Ask
    from ..job.use import Use

    def listen() -> None:
        """First the command's process id, and then 0 when it has ended."""
        pid = 0
        with contextlib.suppress(OSError):
            for line in link.makefile():
                if not (pid := int(line)):
                    ends.put(None)
                    return
        if not pid:
            os._exit(0)  # all that was started here ends when its socket closes
        started = _start_time(pid)  # our parent was killed
        while started and _start_time(pid) == started:
            time.sleep(0.1)
        ends.put(None)

    ends: queue.SimpleQueue[None] = queue.SimpleQueue()
    threading.Thread(target=listen, daemon=True).start()
    places = args.socket, *cache_of(args), storage_of(args, args.table), lifeline
    ask = Ask(options.text(args.table), checked_choice(args), args.wait, args.timeout, *places)
    with contextlib.closing(Use(ask, warn)) as use:
        with (progress := Progress([])):
            path, version, branch = use.start(progress.show)
        conclude(use.tables, require_verified=False)
        env = {**ask.variables, **use.variables, "PREFETCHD_PATH": path, "PREFETCHD_BRANCH": branch}
        env["PREFETCHD_VERSION"] = None if version is None else str(version)
        _tell(link, {"env": env, "locked": use.locked})
        ends.get()
        print(f"prefetchd: {printable(str(use.report()))}", file=sys.stderr, flush=True)


def _start_time(pid: int) -> bytes | None:
    """It tells a process from a later one with the same id. None once it has ended."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        # Its other threads may outlast the first, and with them its lock on the view.
        return None if fields[0] == b"Z" and int(fields[17]) <= 1 else fields[19]
    return None
