"""`prefetchd.path`: tables that stay until their process ends."""

import atexit
import json
import os
import threading
from collections.abc import Callable
from dataclasses import replace

from ..model import Table
from . import locks, prepared, ranks
from .ask import Ask
from .job import Job
from .prepared import Prepared

Start = Callable[[Ask], tuple[Job, Table]]


class _Own:
    """What this very process has prepared. A forked child starts with none."""

    def __init__(self) -> None:
        self.lock, self.pid = threading.Lock(), os.getpid()
        self.paths: set[str] = set()
        self._held: set[str] = set()

    def holds(self, directory: str | None) -> bool:
        """Keeps another process's view for as long as this one lasts. False if it has gone."""
        if directory and directory not in self._held and locks.hold(directory) is not None:
            self._held.add(directory)
        return not directory or directory in self._held

    def close(self, job: Job) -> None:
        if os.getpid() == self.pid:
            job.close()


_own = [_Own()]
os.register_at_fork(after_in_child=lambda: _own.insert(0, _Own()))


def lasting_path(ask: Ask, start: Start) -> str:
    own, choice = _own[0], json.loads(json.dumps(ask.choice))
    with own.lock:
        known = [p for p in prepared.inherited() if p.has_version_of(ask.table, ask.choice)]
        # Any selection reads right through any view, so another process's will do.
        usable = [p for p in known if p.choice == choice or p.path not in own.paths]
        for found in sorted(usable, key=lambda p: p.choice == choice)[::-1]:
            if found.path in own.paths or own.holds(found.locked):
                return found.path
        subject = json.dumps([prepared.spelled(ask.table), prepared.reference(choice)])
        earlier = next(((p.version, p.branch) for p in reversed(known) if p.version), None)
        agree = (lambda *_: earlier) if earlier else ranks.agreement(subject)
        job, table = start(replace(ask, agree=agree))
        atexit.register(own.close, job)
        (use,) = job.uses
        new = Prepared.of((ask.table, use.origin), choice, table, use.locked, by_exec=False)
        os.environ.update(prepared.with_more([new]))
        own.paths.add(table.path)
        return table.path
