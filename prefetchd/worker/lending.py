"""Views for the daemon's jobs. The built-in mount makes them, from what it is told here."""

import contextlib
import queue
import threading
import time
from dataclasses import dataclass

from ..cache.views import View
from ..errors import DeniedError, PrefetchError
from ..formats import view_planner
from ..io.mounts import Mount, Mounts
from ..io.pool import Call
from ..io.profiles.builtin_views import MountsView
from ..io.reader import Reader
from ..model import File, FilePlan, Policy
from ..plan.views import Link, ViewPlanner
from ..system.source import is_under
from .messages import Opened
from .settling import settle_on

_PAUSE_SECONDS = 0.25
_REST_FACTOR = 20


class _NotCached(Exception):
    pass


class _Reader(Reader):
    """Once the view is made it fetches nothing, since it knows no rate, pause or budget."""

    may_fetch = True

    def _read(self, mount: Mount, file: File, start: int, stop: int) -> bytes:
        if not self.may_fetch and mount.profile.missing(file, ((start, stop),)):
            raise _NotCached
        return super()._read(mount, file, start, stop)


@dataclass(slots=True)
class _Loan:
    planner: ViewPlanner
    view: MountsView
    left: dict[str, tuple[Link, str]]  # by name, with its target: the mount knows no contents yet
    due_at: float = 0.0

    def describe(self) -> None:
        """Tells the mount of each name whose footers have been cached since the last time."""
        started, found = time.monotonic(), dict[str, tuple[str, dict[str, FilePlan]]]()
        self.view.check()
        for name, (link, target) in list(self.left.items()):
            # What the job's user may not read stays with the mount, which refuses it.
            with contextlib.suppress(_NotCached):
                with contextlib.suppress(DeniedError):
                    if (contents := self.planner.contents(link)) is not None:
                        found[name] = target, dict(contents)
                del self.left[name]
        self.view.link(found)
        now = time.monotonic()
        self.due_at = now + max(_PAUSE_SECONDS, 0 if found else _REST_FACTOR * (now - started))


class _Lender:
    """One thread goes on with all views whose tables are still being warmed."""

    def __init__(self) -> None:
        self._new: queue.SimpleQueue[_Loan] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="lender", daemon=True).start()

    def add(self, loan: _Loan) -> None:
        self._new.put(loan)

    def _run(self) -> None:
        loans: list[_Loan] = []
        while True:
            pause = min((max(own.due_at - time.monotonic(), 0) for own in loans), default=None)
            with contextlib.suppress(queue.Empty):
                loans.append(self._new.get(timeout=pause))
            for loan in [own for own in loans if own.due_at <= time.monotonic()]:
                try:
                    loan.describe()
                except (PrefetchError, OSError):  # the rest is read through the mount
                    loan.left.clear()
            loans = [own for own in loans if own.left]


_LENDER = _Lender()


def lend(mounts: Mounts, policy: Policy, call: Call, is_warm: bool) -> Opened | None:
    """If the table `is_warm`, its files are linked before this returns."""
    table, selection = policy.path, policy.selection
    assert selection.user is not None
    reader = _Reader(mounts, table, [to for _, to in selection.map_bases], selection.user)
    reader.begin(call)
    mount = reader.place(table)[1]
    if (address := mount.profile.view_socket()) is None:
        return None
    snapshot = settle_on(reader, policy)[1]
    planner = snapshot and view_planner(reader, table, selection, snapshot, lambda path: path)
    if planner is None:
        return None

    def real(path: str) -> str:
        directory, _, last = path.rpartition("/")
        return f"{reader.place(directory)[0]}/{last}"

    name = table.rstrip("/").rpartition("/")[2]
    local = [item for item in planner.items if is_under(real(item.path), mount.entry.point)]
    try:
        view = MountsView(address, selection.user.uid)
        layout = planner.layout(path := View(view.directory).path(name), local)
        left = {f"{name}/{link.name}": (link, real(link.path)) for link in layout.links}
        view.point({own: target for own, (_, target) in left.items()})
        for own, data in layout.files.items():
            view.write(f"{name}/{own}", data)
        reader.may_fetch, loan = False, _Loan(planner, view, left)
        if is_warm:
            loan.describe()
    except OSError as error:
        return Opened(table, None, (f"the job reads through the mount: {error.strerror}",))
    _LENDER.add(loan)
    return Opened(path, view.directory)
