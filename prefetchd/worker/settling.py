"""Which version a job is to open."""

from ..core.requests import Settled
from ..errors import NotYetError
from ..formats import Planner, TableWatcher
from ..model import Policy, Reference, Snapshot
from ..settings.urls import is_url
from ..system.source import Source


def settle_on(source: Source, policy: Policy) -> tuple[Settled, Snapshot | None]:
    """With both a tag and a number, the tag gives the branch, unless that is given too.

    There is no snapshot of a version that is yet to come.
    """
    watcher = TableWatcher(source, policy.path, catalog=False)
    version, tag, branch = policy.selection.reference
    snapshot = None if tag is None else watcher.find(Reference(tag=tag))
    if snapshot:
        tagged = snapshot.version, snapshot.branch or "main"
        version, branch = tagged[0] if version is None else version, branch or tagged[1]
        if tagged != (version, branch):
            snapshot = tag = None
    try:
        snapshot = snapshot or watcher.find(Reference(version, None, branch))
    except NotYetError as error:
        if version is None or is_url(policy.path):  # a bucket does not lag
            raise
        return Settled(version, watcher.find(Reference(branch=branch)).branch, (), str(error)), None
    columns, _ = Planner(source, policy.path, policy.selection).check(snapshot)
    return Settled(snapshot.version, snapshot.branch, tuple(columns), tag=tag), snapshot
