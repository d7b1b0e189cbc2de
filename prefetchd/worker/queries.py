"""The one-off questions that a worker answers, each with a function of its name."""

from dataclasses import replace
from typing import Any

from ..core.requests import Settled
from ..errors import NotYetError, PrefetchError
from ..formats import Planner, TableWatcher, discover
from ..io.mounts import Mounts
from ..io.pool import Call
from ..io.reader import Reader
from ..model import FilePlan, Limits, Plan, Policy, User
from ..ranges import Range, Ranges, align, total
from ..settings.urls import is_url
from ..system.source import Source
from .messages import Opened
from .planning import want_of
from .reading import blaming
from .settling import settle_on


def _source(mounts: Mounts, path: str, call: Call, is_patient: bool) -> Source:
    if not is_url(path):
        return _reader(mounts, path, call)
    from ..io.bucket import BucketReader

    return BucketReader(path, is_patient)


def _reader(mounts: Mounts, path: str, call: Call, user: User | None = None) -> Reader:
    reader = Reader(mounts, path, None, user)
    reader.begin(call)
    return reader


def _tables(
    mounts: Mounts, policy: Policy, call: Call, is_patient: bool = False
) -> list[tuple[str, Source]]:
    paths = discover(_reader(mounts, policy.path, call), policy)
    if not paths:
        raise NotYetError(f"no table matches {policy.path}", policy.path)
    return [(path, _source(mounts, path, call, is_patient)) for path in paths]


def plan(mounts: Mounts, policy: Policy, call: Call, is_patient: bool) -> list[Plan]:
    """With `is_patient`, the caller has a timeout, and a store is tried until then."""
    plans = []
    for path, reader in _tables(mounts, policy, call, is_patient):
        snapshot = TableWatcher(reader, path).find(policy.selection.reference)
        found = Planner(reader, path, replace(policy.selection, partial=False)).plan(snapshot)
        plans.append(
            _on_its_mount(reader, found)
            if isinstance(reader, Reader)
            else _if_mounted(mounts, found)
        )
    return plans


def _on_its_mount(reader: Reader, plan: Plan) -> Plan:
    footprints: list[Ranges] = []

    def measure(own: FilePlan) -> None:
        footprints.append(want_of(reader.mount_of(own.file.real_path), own).footprint)

    reader.each(measure, plan.files, lambda own: own.file.real_path)
    home = reader.place(plan.table)[1]
    overheads = {home.overhead.budget: sum(map(home.overhead.of, footprints))}
    budgets = (max(size - overheads.get(name, 0), 0) for name, size in home.budgets())
    size = sum(map(total, footprints))
    return replace(plan, cache_bytes=size, budget_bytes=min(budgets, default=None))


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


def latest(mounts: Mounts, policy: Policy, call: Call, is_patient: bool) -> int:
    source = _source(mounts, policy.path, call, is_patient)
    return TableWatcher(source, policy.path, catalog=False).find(policy.selection.reference).version


def settle(mounts: Mounts, policy: Policy, call: Call) -> Settled:
    return settle_on(_reader(mounts, policy.path, call, policy.selection.user), policy)[0]


def fetched(mounts: Mounts, policy: Policy, call: Call) -> int | None:
    with blaming(policy.path):
        return _reader(mounts, policy.path, call).place(policy.path)[1].profile.fetched_bytes()


def outage(mounts: Mounts, policy: Policy, call: Call) -> str | None:
    with blaming(policy.path):
        return _reader(mounts, policy.path, call).place(policy.path)[1].profile.outage()


def view(mounts: Mounts, policy: Policy, call: Call, is_warm: bool) -> Opened | None:
    """For the selection's user. None if the mount makes none, or the table can have none."""
    from .lending import lend

    return lend(mounts, policy, call, is_warm)


def unselected(mounts: Mounts, policy: Policy, call: Call, since: float) -> list[str]:
    """The columns that anyone has read since then, outside the selection."""
    reader = _reader(mounts, policy.path, call)

    def reads(directory: str) -> dict[str, list[Range]]:
        with blaming(directory):
            real, mount = reader.place(directory)
            return mount.profile.unkept_reads(real, since)

    snapshot = TableWatcher(reader, policy.path, catalog=False).find(policy.selection.reference)
    return Planner(reader, policy.path, policy.selection).unselected(snapshot, reads)


def doctor(mounts: Mounts, policy: Policy, call: Call) -> dict[str, Any]:
    from ..io.diagnosis import diagnose

    return diagnose(_reader(mounts, policy.path, call), policy.path)
