"""Hands each of the core's commands to a thread. Nothing here blocks, and each call ends."""

import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ..core import commands
from ..core.events import Changed, Event, Failed, Kept, Mounted, Sensed, Silent, Unmounted
from ..core.planning import MOST_PLANS
from ..core.requests import Setup
from ..errors import MountError, PrefetchError
from ..formats import load_planner
from ..io.mounts import Mount, Mounts
from ..io.pool import Call, Cancelled, Pool
from ..model import Selection, Want
from ..settings.units import format_size
from .looking import TableMonitor, list_tables
from .messages import Crash
from .planning import PlanMaker
from .poller import Poller
from .reading import Reading, blaming

if TYPE_CHECKING:
    from ..watch.hints import Hints

C = TypeVar("C", bound=commands.Call)


def _facts(mount: Mount) -> Mounted:
    profile, given, size = mount.profile, mount.limits.budget, mount.profile.capacity
    warning = None
    if given is not None and size is not None and given > size:
        what = f"the cache of {mount.entry.point} can keep only {format_size(size)}"
        warning = f"{what}, so that is its budget, and not {format_size(given)}"
    return Mounted(
        cache=mount.id,
        concurrency=mount.slots.count,
        rate=mount.limits.rate,
        budgets=mount.budgets(),
        lag_seconds=profile.lag_seconds,
        blind=profile.blindness(),
        sweeps=profile.sweeps,
        warning=warning,
        keeps=profile.keeps,
        advice=profile.advice_for_partial,
        overhead=mount.overhead,
    )


class Dispatcher:
    def __init__(self, post: Callable[[Event | Crash], None]) -> None:
        self._post = post
        self.mounts = Mounts()
        self._mounted: dict[int, tuple[Mount, Mounted]] = {}
        self._reading = Reading(post, self._mount_of)
        self._lookers = Pool("looker", 4, spare=12)
        self._checkers = Pool("checker", 6, spare=12)
        self.planners = Pool("planner", MOST_PLANS)
        self._calls: dict[int, Call] = {}
        self._monitors: dict[str, TableMonitor] = {}
        self._makers: dict[tuple[str, Selection], PlanMaker] = {}
        self._poller: Poller | None = None
        self._hints: Hints | None = None
        self._hinted: Mapping[str, list[TableMonitor]] = {}  # by directory

    def configure(self, setup: Setup) -> None:
        self._reading.setup = setup
        self.mounts.configure(setup.mounts, private_slot=setup.mode == "follow")
        if self._poller:
            self._poller.set_interval(setup.poll)
            return
        if setup.policies or setup.mode == "follow":
            self.planners.submit(Call(), load_planner)
        if setup.mode == "follow":
            from ..watch.hints import Hints

            self._poller, self._hints = Poller(setup.poll), Hints(self._hint)

    def mount_events(self) -> list[Event]:
        """What has changed since the last call. These must reach the core before other events."""
        before, self._mounted = self._mounted, {m.id: (m, _facts(m)) for m in self.mounts.refresh()}
        changed = [now[1] for id_, now in self._mounted.items() if before.get(id_) != now]
        return [*map(Unmounted, before.keys() - self._mounted.keys()), *changed]

    def silent(self, now: float, limit: float) -> Silent:
        readers = (mount.pool for mount, _ in self._mounted.values())
        pools = (self._lookers, self._checkers, self.planners, *readers)
        calls = frozenset(call.id for pool in pools for call in pool.silent(now, limit))
        return Silent(calls, self._poller.silent(now, limit) if self._poller else frozenset())

    def renew_hints(self) -> None:
        """For the tables that commit most."""
        if self._hints:
            hinted: dict[str, list[TableMonitor]] = {}
            now = time.time()
            for monitor in sorted(self._monitors.values(), key=lambda own: -own.commit_rate(now)):
                for directory in monitor.directories():
                    hinted.setdefault(directory, []).append(monitor)
            self._hinted = hinted
            self._hints.watch((directory, own[0].mount_id) for directory, own in hinted.items())

    def carry_out(self, command: commands.Order) -> None:
        match command:
            case commands.Fetch():
                mounted = self._mounted[command.want.cache][0]
                self._start(mounted.pool, self._reading.fetch, command, command.priority)
            case commands.Survey():
                self._start(self._checkers, self._reading.survey, command)
            case commands.Check():
                self._start(self._checkers, self._reading.check, command)
            case commands.Sense():
                self._start(
                    self._checkers, partial(self._sense, self._mounted[command.cache][0]), command
                )
            case commands.Keep():
                keep = partial(self._keep, self._mounted[command.cache][0])
                self._start(self._checkers, keep, command)
            case commands.Permit():
                self._reading.permit(command.ticket)
            case commands.Cancel():
                if call := self._calls.get(command.call):
                    call.cancel()
            case commands.Look():
                self._start(self._lookers, self._monitors[command.path].look, command)
            case commands.Discover():
                self._start(self._lookers, partial(list_tables, self.mounts), command)
            case commands.MakePlan():
                if (key := (command.path, command.selection)) not in self._makers:
                    self._makers[key] = PlanMaker(self.mounts, self._reading, self._post, *key)
                self._start(self.planners, self._makers[key].make, command, command.priority)
            case commands.Watch():
                self._watch(command.tables)

    def _start(
        self, pool: Pool, work: Callable[[Call, C], Event], command: C, priority: int = 0
    ) -> None:
        call = self._calls[command.id] = Call(command.id, priority)

        def run() -> None:
            try:
                end = work(call, command)
            except Cancelled:
                end = Failed(call.id, None)
            except PrefetchError as error:
                end = Failed(call.id, error.with_traceback(None))
            except Exception as error:
                self._post(Crash(traceback.format_exc()))
                end = Failed(call.id, PrefetchError(f"a bug in prefetchd: {error!r}"))
            del self._calls[call.id]
            self._post(end)

        pool.submit(call, run)

    def _watch(self, tables: Mapping[str, frozenset[Selection]]) -> None:
        known = self._monitors
        self._monitors = {
            p: known.get(p) or TableMonitor(self.mounts, self._post, p) for p in tables
        }
        self._makers = {k: own for k, own in self._makers.items() if k[1] in tables.get(k[0], ())}
        if self._poller:
            self._poller.monitors = list(self._monitors.values())

    def _hint(self, directory: str) -> None:
        for monitor in self._hinted.get(directory, ()):
            self._post(Changed(monitor.path))

    def _mount_of(self, want: Want) -> Mount:
        if (mounted := self._mounted.get(want.cache)) is None:
            raise MountError(f"{want.file.path}: its filesystem was unmounted", want.file.path)
        return mounted[0]

    def _keep(self, mount: Mount, call: Call, command: commands.Keep) -> Kept:
        with blaming(mount.entry.point):
            mount.profile.keep(command.wants)
        return Kept(call.id)

    def _sense(self, mount: Mount, call: Call, command: commands.Sense) -> Sensed:
        with blaming(mount.entry.point):
            if not mount.profile.review():
                self.mounts.retire(mount)
            return Sensed(call.id, mount.profile.evictions())
