"""From ranked demands to what each target may do: admission, then jitter and turns."""

from collections.abc import Container, Iterable, Sequence

from .admission import Verdict, admit
from .context import Context
from .demands import Demand
from .permissions import Permissions
from .residency import UNUSED, Cache
from .targets import Target

# A table that is slow to plan delays its equals for this long, and lower ones until it stalls.
_PATIENCE_SECONDS = 5.0


class Admissions:
    """Remembers the last verdicts, since reaching them can mean going through every file."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._basis: object = None
        self._verdicts: list[Verdict] = []

    def decide(self, demands: Sequence[Demand], caches: Sequence[Cache]) -> None:
        job_budget = self._context.setup.limits.job_budget or 0
        bids = [demand.bid(job_budget) for demand in demands]
        basis = (bids, [cache.facts for cache in caches])
        if anew := basis != self._basis:
            self._basis, self._verdicts = basis, admit(bids, caches)
        for demand, verdict in zip(demands, self._verdicts, strict=True):
            demand.judged(self._context, verdict)
        _cut(demands, self._context)
        for demand in demands:
            demand.note_warmth(self._context)
        if anew:
            _forget_what_has_no_room(demands)


def _cut(demands: Sequence[Demand], context: Context) -> None:
    """Of demands that share a plan, the last has the most: it gets the others' for nothing."""
    cuts = {
        d.working.plan: d.verdict.steps for d in demands if d.working and not d.verdict.is_refused
    }
    for target, steps in cuts.items():
        target.admitted(steps, context.stamp())


def _forget_what_has_no_room(demands: Sequence[Demand]) -> None:
    """Other plans will push it out, and a mount without evidence would never tell."""
    refused = [d.working for d in demands if d.working and d.verdict.lack]
    if not refused:
        return
    with_room = {
        files
        for demand in demands
        for version in demand.versions()
        if version is demand.warm or not demand.verdict.is_refused
        for files in version.file_sets
    }
    for version in refused:
        for target in version.targets:
            if target.files not in with_room:
                target.lost_its_room()
            if target.planned_files not in with_room:
                target.planned_files.forget_reads(unless_in=with_room)


def set_permissions(
    context: Context,
    demands: Iterable[Demand],
    targets: Iterable[Target],
    stalled: Container[Demand],
) -> None:
    """A demand reads only once those ahead of it are known to leave it room."""
    granted: dict[Target, Permissions] = {}
    ahead: list[Demand] = []  # may yet take room
    for demand in demands:
        working, verdict = demand.working, demand.verdict
        started = demand.start_at is None or context.reached(demand.start_at)
        if working:
            has_turn = not any(_delays(context, other, demand) for other in ahead)
            admitted = not verdict.is_refused and (bool(working.plan.outline) or verdict.reserved)
            permissions = Permissions(
                demand.key,
                demand.policy.priority,
                waited=max(demand.waits, default=0),
                use_after=UNUSED if context.setup.paused else demand.table.refreshed,
                may_plan=started,
                may_check=admitted,
                may_fetch=admitted and started and has_turn,
            )
            _grant(granted, working.targets, permissions)
            if demand.warm and (verdict.lack or working.failure):
                # It is reported in the meantime, so a loss must show. It is not read again.
                only_checks = permissions._replace(
                    waited=0, use_after=UNUSED, may_plan=False, may_check=True, may_fetch=False
                )
                _grant(granted, demand.warm.targets, only_checks)
        if not demand.knows_its_size and demand not in stalled:
            ahead.append(demand)
    for target in targets:
        target.permitted(granted.get(target))


def _delays(context: Context, other: Demand, demand: Demand) -> bool:
    patience = context.setup.limits.stall_after
    if other.rank[0] == demand.rank[0] and other.table is not demand.table:
        sits_out_jitter = other.start_at is not None and context.now < other.start_at
        patience = 0 if sits_out_jitter else min(patience, _PATIENCE_SECONDS)
    shares_plan = other.working and demand.working and other.working.plan is demand.working.plan
    return not shares_plan and not context.reached(other.made_at + patience)


def _grant(granted: dict[Target, Permissions], targets: Iterable[Target], own: Permissions) -> None:
    for target in targets:
        granted[target] = granted[target].joined(own) if target in granted else own
