"""A demand's status, computed from the residency whenever it is asked for, and never stored."""

from collections.abc import Iterator

from ..errors import MountError, NotYetError, OverBudgetError, StalledError
from ..model import TableStatus
from ..settings.units import format_duration, format_size
from .context import Context
from .demands import Demand, Version
from .events import Sighting
from .retries import Failure
from .tables import Discovery


def status_of(context: Context, demand: Demand) -> TableStatus:
    latest, working = demand.latest, demand.working
    status = TableStatus(demand.key.name, demand.key.path, "warming")
    if working:
        status = _described(demand, working)
    if isinstance(latest, Sighting):
        snapshot = latest.snapshot
        status = status._replace(target_version=snapshot.version, branch=snapshot.branch)
    if isinstance(latest, Failure):
        return status._replace(state=latest.state, error=latest.error)
    if working is None:
        return status
    if demand.verdict.is_refused:
        return status._replace(state="over_budget", error=over_budget(demand, working))
    for target in working.targets:
        if (failure := target.failure) and target.progressed < failure.stamp:
            return status._replace(state=failure.state, error=failure.error)
    if failure := working.keep_failure:
        return status._replace(state=failure.state, error=failure.error)
    if working.is_done and not demand.is_behind:
        return warm_status(demand, working, as_of_now=True)
    rate, left = demand.speed.estimate(context.now, status.done_bytes, status.admitted_bytes)
    return status._replace(bytes_per_second=rate, seconds_left=left)


def warm_status(demand: Demand, version: Version, as_of_now: bool) -> TableStatus:
    """Not `as_of_now`, it is as of the proof, which is what a caller who waited for that gets."""
    missing = [target.missing_bytes for target in version.targets]
    status = _described(demand, version)._replace(
        missing_bytes=None if None in missing else sum(filter(None, missing))
    )
    if version.is_partial:
        warnings = (*status.warnings, *_of_a_part(version, status))
        return status._replace(
            state="partial", warnings=warnings, why_unverified="only a part of it fits"
        )
    doubt = _doubt(version, as_of_now)
    return status._replace(
        state="warm",
        warm_version=version.pin.version,
        verified=doubt is None,
        why_unverified=doubt,
    )


def share_of(status: TableStatus) -> str:
    admitted, planned = status.admitted_bytes, status.planned_bytes
    share = (
        f"{100 * admitted // max(planned, 1)}% ({format_size(admitted)} of {format_size(planned)})"
    )
    return f"{status.path} is partial: {share} fits the budget, and the store serves the rest"


def _of_a_part(version: Version, status: TableStatus) -> Iterator[str]:
    yield share_of(status)
    facts = version.plan.home.facts
    if facts.advice and not facts.keeps:
        yield f"this cache cannot keep that part, so a job's misses may evict it; {facts.advice}"


def _described(demand: Demand, version: Version) -> TableStatus:
    outline, file_sets = version.plan.outline, version.file_sets
    of_cache = version.plan.home.facts.warning
    return TableStatus(
        name=demand.key.name,
        path=demand.key.path,
        state="warming",
        target_version=version.pin.version,
        warm_version=demand.warm.pin.version if demand.warm else None,
        planned_bytes=sum(files.planned_bytes for files in version.planned_sets),
        admitted_bytes=0 if demand.verdict.is_refused else sum(t.planned_bytes for t in file_sets),
        done_bytes=sum(files.done_bytes for files in file_sets),
        warnings=(*(outline.warnings if outline else ()), *filter(None, [of_cache])),
        branch=version.pin.branch,
        share=outline.share if outline else None,
        cache_bytes=sum(files.cache_bytes for files in file_sets) if outline else 0,
        shortfall_bytes=demand.verdict.lack,
    )


def _doubt(version: Version, as_of_now: bool) -> str | None:
    """Why a warm version is not verified."""
    for target in version.targets:
        files, proof = target.files, target.files.proof
        assert proof is not None and target.outline is not None
        if not target.outline.complete:
            return "the job may read what the plan does not cover; see the warnings"
        if not proof.verified:
            blind = (cache.facts.blind for cache in files.caches)
            return min(
                filter(None, blind),
                default="the cache did not tell whether it has it all; see prefetchd doctor",
            )
        if as_of_now and (failure := files.keep_failure):
            return str(failure.error)
        if as_of_now and proof.as_of < files.evicted:
            return "the cache has evicted blocks since these were last looked for"
    return None


def over_budget(demand: Demand, version: Version) -> OverBudgetError:
    size, path = sum(files.cache_bytes for files in version.planned_sets), demand.key.path
    part = (
        ""
        if demand.policy.selection.partial
        else ", or warm what fits with --partial (partial = true)"
    )
    need = "needs" if version.plan.is_planned else "needs at least"
    budget = "the budget, or the job_budget," if demand.policy.is_job else "the budget"
    caches = (cache for files in version.planned_sets for cache in files.caches)
    has_small_blocks = any(cache.overhead_bytes > cache.wanted_bytes // 20 for cache in caches)
    records = " and the records of its many small blocks" * has_small_blocks
    return OverBudgetError(
        f"{path} {need} {format_size(size)} of cache{records}, which is "
        f"{format_size(demand.verdict.lack)} more than the budget of "
        f"{format_size(demand.verdict.budget)} has room for; raise {budget} or select less{part}",
        path,
    )


def with_staged(status: TableStatus, staged: Demand) -> TableStatus:
    """Staged files have no state, and nothing that goes wrong with them is the table's."""
    plan = staged.working.plan if staged.working else None
    if plan is None or plan.outline is None:
        return status
    warnings = (*status.warnings, *plan.outline.warnings)
    return status._replace(staged_bytes=plan.files.done_bytes, warnings=warnings)


def without_tables(discovery: Discovery) -> TableStatus:
    name, pattern = discovery.policy.name, discovery.policy.path
    error = discovery.error or NotYetError(f"no table matches {pattern}", pattern)
    absent = isinstance(error, NotYetError | MountError)
    return TableStatus(name, pattern, "waiting" if absent else "failed", error=error)


def stall(path: str, seconds: float) -> StalledError:
    problem = f"no answer for {format_duration(seconds)}; the mount or its store is hung"
    return StalledError(f"{path}: {problem}", path)


def stalled(context: Context, status: TableStatus) -> TableStatus:
    error = stall(status.path, context.setup.limits.stall_after)
    return status._replace(
        state="stalled", error=error, verified=False, why_unverified=None, seconds_left=None
    )
