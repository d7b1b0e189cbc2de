"""Whether a policy's plan of a version has every byte of a job's. In any doubt, it has not."""

from dataclasses import replace

from ..core.requests import Settled
from ..model import Selection

_ANY = Selection()


def options_cover(policy: Selection, job: Selection) -> bool:
    """All that can be told without the table."""
    if (policy.partial and not job.partial) or job.where not in (None, policy.where):
        return False
    if policy.newest is not None and _but_columns(job) != _but_columns(policy):
        return False  # which fragments fit depends on all of it
    # Each other option must be the same, also one that this function has never heard of.
    narrowed = replace(
        policy,
        blobs=policy.blobs and job.blobs,
        indices=policy.indices and job.indices,
        manifest_only=policy.manifest_only or job.manifest_only,
        newest=job.newest,
        since=policy.since or job.since,
        until=policy.until or job.until,
    )
    if policy.shard is None:
        job = replace(job, shard=None, ranks_per_node=1, shuffle_seed=None, epoch=0)
    return _but_columns(narrowed) == _but_columns(job)


def _but_columns(selection: Selection) -> Selection:
    """Without the columns, the version, and what chooses no byte."""
    return replace(
        selection,
        columns=(),
        exclude_columns=(),
        missing_columns=_ANY.missing_columns,
        version=None,
        tag=None,
        branch=None,
        partial=False,
        user=None,
    )


def columns_cover(policy: Selection, held: Settled, job: Selection, asked: Settled) -> bool:
    """`held` and `asked` are what the two selections come to."""
    if (held.version, held.branch) != (asked.version, asked.branch):
        return False
    if job.manifest_only:
        return True
    if _has_row_versions(job) and not _has_row_versions(policy):
        return False
    if held.not_yet or asked.not_yet:  # so it has to hold for any schema
        theirs, ours = _names(policy), _names(job)
        has_all = not policy.columns or (bool(job.columns) and ours[0] <= theirs[0])
        return ours == theirs or (policy.newest is None and has_all and ours[1] >= theirs[1])
    if policy.newest is not None:
        return asked.columns == held.columns and _has_row_versions(job) == _has_row_versions(policy)
    return set(asked.columns) <= set(held.columns)


def _names(selection: Selection) -> tuple[set[str], set[str]]:
    return set(selection.columns), set(selection.exclude_columns)


def _has_row_versions(selection: Selection) -> bool:
    """Lance may store when each row was written, in columns that no schema lists."""
    return not selection.columns or any("_row_" in name for name in selection.columns)
