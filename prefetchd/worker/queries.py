"""The one-off questions that a worker answers: `plan`, `check` and `doctor`."""

from typing import Any

from ..errors import NotYetError, PrefetchError
from ..io.mounts import Mounts
from ..io.pool import Lane
from ..io.reader import Reader
from ..model import Plan, Policy
from ..plan import Planner
from ..watch.discovery import discover
from ..watch.table import TableWatcher


def _tables(mounts: Mounts, policy: Policy, lane: Lane) -> list[tuple[str, Reader]]:
    paths = discover(Reader(mounts, policy.path, lane), policy)
    if not paths:
        raise NotYetError(f"no table matches {policy.path}", policy.path)
    return [(path, Reader(mounts, path, lane)) for path in paths]


def plan(mounts: Mounts, policy: Policy, lane: Lane) -> list[Plan]:
    plans = []
    for path, reader in _tables(mounts, policy, lane):
        snapshot = TableWatcher(reader, path, policy.selection).resolve(fresh=True)
        plans.append(Planner(reader, path, policy.selection).plan(snapshot))
    return plans


def check(mounts: Mounts, policy: Policy, lane: Lane) -> list[dict[str, Any]]:
    """For each table: its path, and its version, columns and warnings, or else an error."""
    results = []
    for path, reader in _tables(mounts, policy, lane):
        result: dict[str, Any] = {"path": path}
        try:
            snapshot = TableWatcher(reader, path, policy.selection).resolve(fresh=True)
            columns, warnings = Planner(reader, path, policy.selection).check(snapshot)
            result |= {"version": snapshot.version, "columns": columns, "warnings": warnings}
        except PrefetchError as error:
            result["error"] = error
        results.append(result)
    return results


def doctor(mounts: Mounts, policy: Policy, lane: Lane) -> dict[str, Any]:
    from ..io.diagnosis import diagnose

    return diagnose(Reader(mounts, policy.path, lane), policy.path)
