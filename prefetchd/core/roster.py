"""Turns policies, holds and waits into ranked demands, and keeps only what those refer to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..model import Policy, Reference, Selection
from .commands import Watch
from .context import Context
from .demands import Demand, Rank, Version
from .requests import Key
from .residency import Cache
from .tables import Finder, Table
from .targets import Series, Target
from .waits import Waiter

_LAST = 2**62


def _names_a_version(policy: Policy) -> bool:
    """Then the next commit is nothing to it."""
    return policy.selection.version is not None or policy.selection.tag is not None


class Roster:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.finders: dict[str, Finder] = {}  # by policy, in the config's order
        self.tables: dict[str, Table] = {}
        self.demands: dict[Key, Demand] = {}  # in order of rank
        self._made_from: object = None
        self._watched: Mapping[str, frozenset[Selection]] = {}

    def configure(self) -> None:
        old, self.finders = self.finders, {}
        for policy in self._context.setup.policies:
            finder = old.get(policy.name)
            if finder is None or (finder.policy.path, finder.policy.is_glob) != (
                policy.path,
                policy.is_glob,
            ):
                finder = Finder(policy, () if policy.is_glob else (policy.path,))
            finder.policy, self.finders[policy.name] = policy, finder

    def update(self, waiters: Sequence[Waiter]) -> None:
        setup = self._context.setup
        pinned = [(w.request.held, key) for w in waiters for key in w.keys if key.pin]
        sources = (setup, [finder.paths for finder in self.finders.values()], pinned)
        if sources != self._made_from:
            self._made_from = sources
            held = [*setup.holds, *(key for is_held, key in pinned if is_held)]
            self._make(self._ranks(held, (key for _, key in pinned)))
        for demand in self.demands.values():
            demand.waits = []
        for waiter in waiters:
            for key in () if waiter.answered else waiter.keys:
                if (waited := self.demands.get(key)) and key not in waiter.outcomes:
                    waited.waits.append(waiter.began)
                    waited.table.fresh_after = max(waited.table.fresh_after, waiter.began)

    def _ranks(self, held: Sequence[Key], waited: Iterable[Key]) -> dict[Key, Rank]:
        """A hold goes before its table, and a version that only a caller wants after all tables."""
        ranks: dict[Key, Rank] = {key: (_LAST,) for key in waited if key.name in self.finders}
        ages = {key: at for at, key in enumerate(self._context.setup.job_order)}
        for place, (name, finder) in enumerate(self.finders.items()):
            pins = [key for key in held if key.name == name]
            if finder.policy.is_job:
                ranks |= {key: (-finder.policy.priority, ages.get(key, _LAST)) for key in pins}
                continue
            paths = dict.fromkeys([*finder.paths, *(key.path for key in pins)])
            level = -finder.policy.priority, finder.policy.selection.partial
            orders = {path: (*level, place, at) for at, path in enumerate(paths)}
            ranks |= {key: (*orders[key.path], 0) for key in pins}
            ranks |= {Key(name, path): (*orders[path], 1) for path in finder.paths}
            staged = finder.paths if finder.policy.staged else ()
            ranks |= {Key(name, path, staged=True): (_LAST + 1, *orders[path]) for path in staged}
        return ranks

    def _make(self, ranks: Mapping[Key, Rank]) -> None:
        context, old, self.demands = self._context, self.demands, {}
        for key, rank in sorted(ranks.items(), key=lambda entry: entry[1]):
            policy = self.finders[key.name].policy
            if key.staged:
                selection = replace(policy.selection, partial=True, staged=policy.staged)
                selection = replace(
                    selection, manifest_only=_names_a_version(policy) or selection.manifest_only
                )
                policy = replace(policy, selection=selection, priority=-_LAST)
            table = self.tables.setdefault(key.path, Table(key.path, context.now))
            selection = replace(policy.selection, version=None, tag=None, branch=None)
            series = table.series.setdefault(selection, Series(key.path, selection))
            reference = policy.selection.reference
            reference = Reference(key.pin.version, None, key.pin.branch) if key.pin else reference
            demand = before = old.get(key)
            if demand is None or (demand.series, demand.reference) != (series, reference):
                demand = Demand(key, policy, rank, table, series, reference, context.now)
                demand.previous = (before.previous or before.working) if before else None
            demand.policy, demand.rank, self.demands[key] = policy, rank, demand
        watched: dict[str, frozenset[Selection]] = {}
        for key, demand in self.demands.items():
            watched[key.path] = watched.get(key.path, frozenset()) | {demand.series.selection}
        if watched != self._watched:
            self._watched = watched
            context.emit(Watch(watched))

    def collect(self, kept: Iterable[Version]) -> list[Target]:
        """Lets go of all that neither a demand nor `kept` refers to. Returns the other targets."""
        versions = [*kept, *(v for demand in self.demands.values() for v in demand.versions())]
        live = {target for version in versions for target in version.targets}
        for table in self.tables.values():
            table.references = set()
        for demand in self.demands.values():
            demand.table.references.add(demand.reference)
            if demand.working and demand.is_behind:  # to learn if it is cleaned up
                demand.table.references.add(demand.working.pin)
        for path, table in list(self.tables.items()):
            self._drop(table, [key for key, target in table.targets.items() if target not in live])
            table.found = {r: seen for r, seen in table.found.items() if r in table.references}
            wanted = self._watched.get(path, ())
            table.series = {
                s: own for s, own in table.series.items() if s in wanted or own.planning
            }
            if not (table.series or table.targets or table.looking):
                del self.tables[path]
        return [target for table in self.tables.values() for target in table.targets.values()]

    def unmount(self, cache: Cache) -> None:
        """The tables that were seen or read through `cache` start again from nothing."""
        for table in self.tables.values():
            touched = (c for t in table.targets.values() for c in (t.home, *t.planned_tally.caches))
            if cache in touched or not table.targets:
                table.found = {}
                self._drop(table, list(table.targets))
                for demand in self.demands.values():
                    if demand.table is table:
                        demand.forget()

    @staticmethod
    def _drop(table: Table, keys: Iterable[object]) -> None:
        for key in keys:
            target = table.targets.pop(key)
            target.terms = target.tally.proof = None
            target.release()
