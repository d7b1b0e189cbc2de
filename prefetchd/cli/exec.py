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
from typing import IO, NoReturn

from ..errors import PrefetchError, UsageError
from ..job import command, locks
from ..job.progress import say
from ..model import SCHEMA, Limits
from ..settings import options
from ..system.launch import environment, ignore_notices
from ..system.processes import start_time
from .exec_options import configure_exec, filled_in, parse, placeholders
from .output import complain, conclude, warn
from .progress import Progress
from .selection import cache_of, checked_choice, limits_in, storage_of

__all__ = ["configure_exec", "exec", "parse"]

_CLOSING_SECONDS = 20
_Pair = tuple[socket.socket, socket.socket]


def _report_file(path: str | None) -> IO[str] | None:
    """Opened now, so that a bad path does not show only when the job has ended."""
    try:
        return None if path is None else open(path, "w")
    except OSError as error:
        raise UsageError(f"--report {path}: {error.strerror}; name a file to write") from None


def _write_report(file: IO[str] | None, content: dict[str, object]) -> None:
    try:
        if file:
            with file:
                file.write(json.dumps({"schema": SCHEMA, **content}, indent=2) + "\n")
    except OSError as error:
        warn(f"cannot write the report: {error.strerror}")


def exec(args: argparse.Namespace) -> NoReturn:
    if not args.command:
        raise UsageError("there is no command to run; put it after --, as in `-- python train.py`")
    if not shutil.which(args.command[0]) and not os.path.exists(args.command[0]):
        complain("error", f"{args.command[0]}: command not found")
        sys.exit(127)
    args.report = _report_file(args.report)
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
        _write_report(args.report, {"tables": [], "error": reply["error"]})
        raise PrefetchError.from_json(reply["error"])
    if not reply:
        raise PrefetchError("the process that prepares the table ended; was it killed?")
    # The command has the locks and the lifeline too, so that its views and mount outlive us.
    held = [lock for lock in map(locks.hold, reply["locked"]) if lock is not None]
    for lock in held:
        os.set_inheritable(lock, True)
        lifeline[0].set_inheritable(True)
    for name in sorted(placeholders(args.command) - reply["env"].keys()):
        warn(f"{{{name}}} is left as it is, since there is no such table; add one with --and")
    words, variables = filled_in(args.command, reply["env"]), environment(reply["env"])
    try:
        code = command.run(words, variables, lambda pid: _tell(ours, pid))
    except OSError as error:
        complain("error", f"{args.command[0]}: {error.strerror}")
        code = 126
    for lock in held:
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
    from ..job import prepared
    from ..job.ask import Ask
    from ..job.job import Job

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
        started = start_time(pid)  # our parent was killed
        while started and start_time(pid) == started:
            time.sleep(0.1)
        ends.put(None)

    ends: queue.SimpleQueue[None] = queue.SimpleQueue()
    threading.Thread(target=listen, daemon=True).start()
    storage = {k: v for own in args.tables for k, v in storage_of(args, own.table).items()}
    shared = args.wait, args.timeout, args.socket, *cache_of(args), storage, lifeline
    limits = Limits(**limits_in(args))
    asks = [
        Ask(options.text(own.table), checked_choice(own), *shared, limits, index)
        for index, own in enumerate(args.tables)
    ]
    with contextlib.closing(Job(asks, warn, bool(args.quiet))) as job:
        with (progress := Progress([])):
            tables = job.start(None if args.quiet else progress.show)
        env, known = {**storage, **job.variables}, []
        for use, table in zip(job.uses, tables, strict=True):
            conclude(use.waited, require_verified=False)
            values = {"PATH": table.path, "VERSION": table.version, "BRANCH": table.branch}
            env |= {use.ask.variable(k): (v and str(v)) or None for k, v in values.items()}
            names = use.ask.table, use.origin
            known.append(prepared.Prepared.of(names, use.ask.choice, table, use.locked, True))
        locked = [use.locked for use in job.uses if use.locked]
        _tell(link, {"env": env | prepared.with_more(known[::-1]), "locked": locked})
        ends.get()
        reports = job.finish()
        _write_report(args.report, {"tables": [own.to_json() for own in reports]})
        for report in sorted(reports, key=lambda own: own.opened is False):
            say(f"{report.table}: {report}" if len(reports) > 1 else str(report))
