"""What a request is about: tables of the config, or a job's own selection of one."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..control.server import Caller
from ..core.requests import Pin, Settled
from ..errors import ColumnError, NotYetError, UsageError, VersionGoneError
from ..model import Policy, Selection
from .covering import columns_cover, options_cover
from .fields import Json, optional, required
from .fleet import Fleet, Target
from .jobs import chosen_selection, job_policy

_LONGEST_NAME = 4096
_FALLING_SHORT = ("over_budget", "partial", "failed")


class Subject(NamedTuple):
    targets: Sequence[Target]
    version: int | None
    settled: Settled | None = None  # always, for a run or a selection that was given


def named(request: Json) -> tuple[str, str]:
    name = required(request, "name", str)
    path = optional(request, "path", str) or name
    if max(len(name), len(path)) > _LONGEST_NAME:
        raise UsageError(f"a table's name or path may have {_LONGEST_NAME} characters at most")
    return name, path


def only_table(targets: Sequence[Target]) -> str:
    policy, path = targets[0]
    if policy.is_glob and not path:
        raise UsageError(f'"{policy.name}" is a glob; name one table by its path')
    return path or policy.path


def _candidates(fleet: Fleet, name: str, path: str, covered_by: str | None) -> list[Target]:
    """The policies that may cover a selection, the best first.

    A run names the one that it was given, or "" for none, so that all its requests mean the same.
    """
    targets = [Target(policy, own or policy.path) for policy, own in fleet.find("", path)]
    if covered_by is not None:
        return [target for target in targets if target.policy.name == covered_by]
    targets.sort(key=lambda target: target.policy.name != name)
    short = [target for target in targets if fleet.statuses([target])[0].state in _FALLING_SHORT]
    sound = [target for target in targets if target not in short]
    return sound if fleet.takes_jobs(path) else [*sound, *short]


async def _covered(
    candidates: Sequence[Target], job: Selection, settle: Callable[[Policy], Awaitable[Settled]]
) -> Subject | None:
    asked = None
    for policy, path in candidates:
        assert path is not None
        if not options_cover(own := policy.selection, job):
            continue
        asked = asked or await settle(replace(policy, path=path, selection=job))
        if own.version is None and own.tag is None:
            own = replace(own, version=asked.version)
        # The job's version may be older than the policy's columns or its branch.
        with contextlib.suppress(ColumnError, NotYetError, VersionGoneError):
            held = await settle(replace(policy, path=path, selection=own))
            if columns_cover(own, held, job, asked):
                settled = asked._replace(columns=held.columns)
                return Subject([Target(policy, path)], asked.version, settled)
    return None


@contextlib.asynccontextmanager
async def subject_of(
    fleet: Fleet, request: Json, caller: Caller, for_a_run: bool = False
) -> AsyncIterator[Subject]:
    """`for_a_run`, it is one version of one table, of which a part will do."""

    async def settle(policy: Policy) -> Settled:
        """For a job's own policy, this also refuses a table that its user cannot read."""
        if version is not None:
            policy = replace(policy, selection=replace(policy.selection, version=version))
        found: Settled = await fleet.ask("settle", policy, lambda: caller.send("progress", []))
        return found

    (name, path), version = named(request), optional(request, "version", int)
    chosen, targets = optional(request, "selection", dict) or {}, fleet.find(name, path)
    base: Selection | None = None
    if targets and (chosen or for_a_run):
        policy, path = targets[0].policy, only_table(targets)
        base = policy.selection if policy.name == name or not chosen else None
    if targets and not chosen and not for_a_run:
        yield Subject(targets, version)
        return
    if targets and not chosen:
        is_refused = fleet.statuses(targets[:1])[0].state == "over_budget"
        if not (is_refused and fleet.takes_jobs(path)):
            settled = await settle(replace(policy, path=path))
            yield Subject([Target(own, path) for own, _ in targets], settled.version, settled)
            return
    is_no_path = "/" not in name and not chosen and not fleet.takes_jobs(path)
    if not targets and (is_no_path or not path.startswith("/")):
        raise fleet.unknown(name)
    selection = chosen_selection(chosen | ({"partial": True} if for_a_run else {}), base)
    path = "/" + os.path.normpath(path).lstrip("/")
    if chosen:
        candidates = _candidates(fleet, name, path, optional(request, "covered_by", str))
        if covered := await _covered(candidates, replace(selection, user=caller.user), settle):
            yield covered
            return
    if optional(request, "for_view", bool) and fleet.is_built_in(path):
        selection = replace(selection, for_view=True)
    with fleet.serving(asked := job_policy(path, selection, caller.user)):
        settled = await settle(asked)
    pinned = replace(selection, version=None, tag=None, branch=settled.branch)
    job = job_policy(path, pinned, caller.user)
    with fleet.serving(job, Pin(settled.version, settled.branch)):
        yield Subject([Target(job, path)], settled.version, settled)
