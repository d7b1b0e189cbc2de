"""From ranked demands to what each target may do: admission, then jitter and turns."""

from collections.abc import Container, Iterable, Sequence

from .admission import Verdict, admit
from .context import Context
from .demands import Demand
from .requests import Count
from .residency import UNUSED, Cache
from .targets import Target, Terms

# A table that is slow to plan holds up its equals for this long, and lower ones until it stalls.
_PATIENCE_SECONDS = 5.0


class Admissions:
    """Remembers the last verdicts, since reaching them can mean going through every file."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._basis: object = None
        self._verdicts: list[Verdict] = []

    def decide(self, demands: Sequence[Demand], caches: Sequence[Cache]) -> None:
        jobs = self._context.setup.limits.job_budget or 0
        bids = [
            d.bid()._replace(allowance=jobs if d.policy.is_job else None, is_spare=d.key.staged)
            for d in demands
        ]
        basis = (bids, [cache.facts for cache in caches])
        if anew := basis != self._basis:
            self._basis, self._verdicts = basis, admit(bids, caches)
        for demand, verdict in zip(demands, self._verdicts, strict=True):
            if verdict.is_refused and not demand.verdict.is_refused:
                self._context.emit(Count(demand.key, "error", 1, "over_budget"))
            demand.verdict = verdict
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
        target.admit(steps, context.stamp())


def _forget_what_has_no_room(demands: Sequence[Demand]) -> None:
    """Other plans will push it out, and a mount without evidence would never tell."""
    refused = [d.working for d in demands if d.working and d.verdict.lack]
    if not refused:
        return
    kept = {
        tally
        for demand in demands
        for version in demand.versions()
        if version is demand.warm or not demand.verdict.is_refused
        for tally in version.tallies
    }
    for version in refused:
        for target in version.targets:
            if target.tally not in kept:
                target.warm_since = None
            if target.planned_tally not in kept:
                target.planned_tally.forget_reads(unless_in=kept)


def set_terms(
    context: Context,
    demands: Iterable[Demand],
    targets: Iterable[Target],
    stalled: Container[Demand],
) -> None:
    """A demand reads only once those ahead of it are known to leave it room."""
    for target in targets:
        target.terms = None
    ahead: list[Demand] = []  # may yet take room
    for demand in demands:
        working, verdict = demand.working, demand.verdict
        started = demand.start_at is None or context.reached(demand.start_at)
        if working:
            has_turn = not any(_holds_up(context, other, demand) for other in ahead)
            admitted = not verdict.is_refused and (bool(working.plan.outline) or verdict.reserved)
            terms = Terms(
                demand.key,
                demand.policy.priority,
                asked=max(demand.waits, default=0),
                renew=UNUSED if context.setup.paused else demand.table.renew,
                may_plan=started,
                may_check=admitted,
                may_fetch=admitted and started and has_turn,
            )
            _grant(working.targets, terms)
            if demand.warm and (verdict.lack or working.failure):
                # It is reported in the meantime, so a loss must show. It is not read again.
                _grant(demand.warm.targets, Terms(*terms[:2], 0, UNUSED, False, True, False))
        if not demand.has_news and demand not in stalled:
            ahead.append(demand)


def _holds_up(context: Context, other: Demand, demand: Demand) -> bool:
    patience = context.setup.limits.stall_after
    if other.rank[0] == demand.rank[0] and other.table is not demand.table:
        sits_out_jitter = other.start_at is not None and context.now < other.start_at
        patience = 0 if sits_out_jitter else min(patience, _PATIENCE_SECONDS)
    shares_plan = other.working and demand.working and other.working.plan is demand.working.plan
    return not shares_plan and not context.reached(other.made_at + patience)


def _grant(targets: Iterable[Target], terms: Terms) -> None:
    for target in targets:
        target.terms = target.terms.joined(terms) if target.terms else terms
