"""The one-off questions that a worker answers: `plan`, `check` and `doctor`."""

from typing import Any

from ..errors import NotYetError, PrefetchError
from ..formats import Planner, TableWatcher, discover
from ..io.mounts import Mounts
from ..io.pool import Call
from ..io.reader import Reader
from ..model import Plan, Policy
from ..settings.urls import is_url
from ..system.source import Source


def _source(mounts: Mounts, path: str, call: Call) -> Source:
    if not is_url(path):
        return _reader(mounts, path, call)
    from ..io.bucket import BucketReader

    return BucketReader(path)


def _reader(mounts: Mounts, path: str, call: Call) -> Reader:
    reader = Reader(mounts, path)
    reader.begin(call)
    return reader


def _tables(mounts: Mounts, policy: Policy, call: Call) -> list[tuple[str, Source]]:
    paths = discover(_reader(mounts, policy.path, call), policy)
    if not paths:
        raise NotYetError(f"no table matches {policy.path}", policy.path)
    return [(path, _source(mounts, path, call)) for path in paths]


def plan(mounts: Mounts, policy: Policy, call: Call) -> list[Plan]:
    plans = []
    for path, reader in _tables(mounts, policy, call):
        snapshot = TableWatcher(reader, path).find(policy.selection.reference)
        plans.append(Planner(reader, path, policy.selection).plan(snapshot))
    return plans


def check(mounts: Mounts, policy: Policy, call: Call) -> list[dict[str, Any]]:
    """For each table: its path, and its version, columns and warnings, or else an error."""
    results = []
    for path, reader in _tables(mounts, policy, call):
        result: dict[str, Any] = {"path": path}
        try:
            snapshot = TableWatcher(reader, path).find(policy.selection.reference)
            columns, warnings = Planner(reader, path, policy.selection).check(snapshot)
            result |= {"version": snapshot.version, "columns": columns, "warnings": warnings}
        except PrefetchError as error:
            result["error"] = error
        results.append(result)
    return results


def doctor(mounts: Mounts, policy: Policy, call: Call) -> dict[str, Any]:
    from ..io.diagnosis import diagnose

    return diagnose(_reader(mounts, policy.path, call), policy.path)
