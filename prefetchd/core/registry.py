"""Turns policies, holds and waits into ranked demands, and drops what none refers to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..model import Policy, Reference, Selection
from .commands import Watch
from .context import Context
from .demands import Demand, Rank, Version
from .requests import Key
from .residency import Cache
from .tables import Discovery, Table
from .targets import Target
from .waits import Waiter

_LAST = 2**62


def _names_a_version(policy: Policy) -> bool:
    """Then the next commit is nothing to it."""
    return policy.selection.version is not None or policy.selection.tag is not None


class Registry:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.discoveries: dict[str, Discovery] = {}  # by policy, in the config's order
        self.tables: dict[str, Table] = {}
        self.demands: dict[Key, Demand] = {}  # in order of rank
        self._made_from: object = None
        self._watched: Mapping[str, frozenset[Selection]] = {}

    def configure(self) -> None:
        old, self.discoveries = self.discoveries, {}
        for policy in self._context.setup.policies:
            discovery = old.get(policy.name)
            where = policy.path, policy.is_glob
            if discovery is None or (discovery.policy.path, discovery.policy.is_glob) != where:
                discovery = Discovery(policy, () if policy.is_glob else (policy.path,))
            discovery.reconfigured(policy)
            self.discoveries[policy.name] = discovery

    def update(self, waiters: Sequence[Waiter]) -> None:
        setup = self._context.setup
        pinned = [(w.request.held, key) for w in waiters for key in w.keys if key.pin]
        sources = (setup, [discovery.paths for discovery in self.discoveries.values()], pinned)
        if sources != self._made_from:
            self._made_from = sources
            held = [*setup.holds, *(key for is_held, key in pinned if is_held)]
            self._make(self._ranks(held, (key for _, key in pinned)))
        waits: dict[Key, list[int]] = {}
        for waiter in waiters:
            for key in waiter.open_keys():
                waits.setdefault(key, []).append(waiter.began)
        for key, demand in self.demands.items():
            demand.waited_for(waits.get(key, ()))

    def _ranks(self, held: Sequence[Key], waited: Iterable[Key]) -> dict[Key, Rank]:
        """First come the policies, each table after its holds. Then come jobs, oldest first, the
        versions that only a caller wants, and last of all staged files.
        """
        ranks: dict[Key, Rank] = {key: (_LAST,) for key in waited if key.name in self.discoveries}
        ages = {key: at for at, key in enumerate(self._context.setup.job_order)}
        for place, (name, discovery) in enumerate(self.discoveries.items()):
            pins = [key for key in held if key.name == name]
            if discovery.policy.is_job:
                ranks |= {key: (-discovery.policy.priority, ages.get(key, _LAST)) for key in pins}
                continue
            paths = dict.fromkeys([*discovery.paths, *(key.path for key in pins)])
            level = -discovery.policy.priority, discovery.policy.selection.partial
            orders = {path: (*level, place, at) for at, path in enumerate(paths)}
            ranks |= {key: (*orders[key.path], 0) for key in pins}
            ranks |= {Key(name, path): (*orders[path], 1) for path in discovery.paths}
            staged = discovery.paths if discovery.policy.staged else ()
            ranks |= {Key(name, path, staged=True): (_LAST + 1, *orders[path]) for path in staged}
        return ranks

    def _make(self, ranks: Mapping[Key, Rank]) -> None:
        context, old, self.demands = self._context, self.demands, {}
        for key, rank in sorted(ranks.items(), key=lambda entry: entry[1]):
            policy = self.discoveries[key.name].policy
            if key.staged:
                selection = replace(policy.selection, partial=True, staged=policy.staged)
                selection = replace(
                    selection, manifest_only=_names_a_version(policy) or selection.manifest_only
                )
                policy = replace(policy, selection=selection, priority=-_LAST)
            table = self.tables.setdefault(key.path, Table(key.path, context.now))
            selection = replace(policy.selection, version=None, tag=None, branch=None)
            series = table.series_of(selection)
            reference = policy.selection.reference
            reference = Reference(key.pin.version, None, key.pin.branch) if key.pin else reference
            demand = before = old.get(key)
            if demand is None or (demand.series, demand.reference) != (series, reference):
                demand = Demand(
                    key,
                    policy,
                    rank,
                    table=table,
                    series=series,
                    reference=reference,
                    made_at=context.now,
                    previous=(before.previous or before.working) if before else None,
                )
            demand.ranked(policy, rank)
            self.demands[key] = demand
        watched: dict[str, frozenset[Selection]] = {}
        for key, demand in self.demands.items():
            watched[key.path] = watched.get(key.path, frozenset()) | {demand.series.selection}
        if watched != self._watched:
            self._watched = watched
            context.emit(Watch(watched))

    def collect(self, promised: Iterable[Version]) -> list[Target]:
        """Drops all that neither a demand nor `promised` refers to. Returns the other targets."""
        versions = [*promised, *(v for demand in self.demands.values() for v in demand.versions())]
        live = {target for version in versions for target in version.targets}
        references: dict[str, list[Reference]] = {path: [] for path in self.tables}
        for key, demand in self.demands.items():
            references[key.path].append(demand.reference)
            if demand.working and demand.is_behind:  # to learn if it is cleaned up
                references[key.path].append(demand.working.pin)
        for path, table in list(self.tables.items()):
            table.narrow_to(references[path], self._watched.get(path, ()), live)
            if table.is_unused:
                del self.tables[path]
        return [target for table in self.tables.values() for target in table.targets.values()]

    def unmounted(self, cache: Cache) -> None:
        """The tables that were seen or read through `cache` start again from nothing."""
        for table in self.tables.values():
            touched = (c for t in table.targets.values() for c in (t.home, *t.planned_files.caches))
            if cache in touched or not table.targets:
                table.unmounted()
                for demand in self.demands.values():
                    if demand.table is table:
                        demand.forget()
