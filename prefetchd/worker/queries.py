"""The one-off questions that a worker answers: `plan`, `check` and `doctor`."""

from dataclasses import replace
from typing import Any

from ..errors import NotYetError, PrefetchError
from ..formats import Planner, TableWatcher, discover
from ..io.mounts import Mounts
from ..io.pool import Call
from ..io.reader import Reader
from ..model import FilePlan, Limits, Plan, Policy
from ..ranges import align, total
from ..settings.urls import is_url
from ..system.source import Source
from .planning import want_of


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
        found = Planner(reader, path, replace(policy.selection, partial=False)).plan(snapshot)
        plans.append(
            _on_its_mount(reader, found)
            if isinstance(reader, Reader)
            else _if_mounted(mounts, found)
        )
    return plans


def _on_its_mount(reader: Reader, plan: Plan) -> Plan:
    sizes: list[int] = []

    def measure(own: FilePlan) -> None:
        sizes.append(total(want_of(reader.mount_of(own.file.real_path), own).footprint))

    reader.each(measure, plan.files, lambda own: own.file.real_path)
    budgets = (size for _, size in reader.place(plan.table)[1].budgets())
    return replace(plan, cache_bytes=sum(sizes), budget_bytes=min(budgets, default=None))


def _if_mounted(mounts: Mounts, plan: Plan) -> Plan:
    """On a built-in mount of its bucket."""
    limits = mounts.limits.get("/", Limits())
    blocks = (align(own.ranges, limits.block_size or 1 << 20, own.size) for own in plan.files)
    return replace(plan, cache_bytes=sum(map(total, blocks)), budget_bytes=limits.budget)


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
