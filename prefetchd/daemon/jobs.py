"""A job's own selection of a table, as a policy that lasts while it is held or waited for."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..model import Policy, Selection, User
from ..settings import options

_PRIORITY = -2 * 10**9  # below any that a config may give


def job_policy(path: str, selection: Selection, user: User) -> Policy:
    selection = replace(selection, user=user)
    digest = hashlib.sha256(repr((path, selection)).encode(errors="replace")).hexdigest()
    return Policy(f"job-{user.uid}-{digest[:12]}", path, selection, _PRIORITY, literal=True)


def chosen_selection(chosen: Mapping[str, Any], base: Selection | None = None) -> Selection:
    """`base`, with the options that a client gave in place of its own."""
    if any("$" in str(chosen.get(key)) for key in options.FROM_ENVIRONMENT):
        raise UsageError("the daemon expands no variables for a job; give their values")
    inherited = options.options_of(base) if base else {}
    replaced = {
        "columns": ("exclude_columns", "manifest_only", "missing_columns"),
        "tag": ("version", "branch"),
        "branch": ("version", "tag"),
    }
    for key in (other for given in chosen for other in replaced.get(given, ())):
        inherited.pop(key, None)
    return options.parse_selection({**inherited, **chosen})


def to_json(job: Policy) -> dict[str, Any]:
    assert job.selection.user is not None
    return {"selection": options.options_of(job.selection), "groups": job.selection.user.groups}


def from_json(stored: Mapping[str, Any], path: str, uid: int) -> Policy:
    user = User(uid, tuple(map(int, stored["groups"])))
    return job_policy(path, chosen_selection(stored["selection"]), user)
