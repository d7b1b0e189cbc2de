"""Planning, warming and waiting from plain synchronous code, such as a training script."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from .control import client
from .core.requests import Setup, Wait
from .errors import PrefetchError, UnverifiedError, UsageError
from .model import FilePlan, Limits, Plan, Policy, Table, TableStatus
from .settings.options import (
    JOBS_LIMITS,
    LIMITS,
    absolute_path,
    has_own_cache,
    integer,
    parse_choice,
    parse_limits,
    parse_selection,
    path_or_url,
    text,
)
from .settings.storage import variables_for
from .settings.units import parse_duration, parse_size
from .worker.messages import Query
from .worker.oneshot import ask_worker

if TYPE_CHECKING:
    from .job.ask import Ask
    from .job.job import Job

__all__ = [
    "FilePlan",
    "Plan",
    "PrefetchError",
    "Table",
    "TableStatus",
    "path",
    "plan_table",
    "use",
    "wait",
    "warm",
]

StrPath = str | os.PathLike[str]
Duration = float | str | None
StorageOptions = Mapping[str, object] | None


def _seconds(duration: Duration) -> float | None:
    return parse_duration(duration) if isinstance(duration, str) else duration


def _request(table: str, options: dict[str, Any]) -> tuple[Policy, Limits]:
    limits = parse_limits({key: options.pop(key) for key in LIMITS if key in options})
    return Policy(table, table, parse_selection(options), literal=True), limits


def _cache(directory: StrPath | None, size: int | str | None) -> tuple[str | None, int | None]:
    return absolute_path(directory) if directory else None, parse_size(str(size)) if size else None


def _variables(table: StrPath, options: StorageOptions) -> dict[str, str | None]:
    if not isinstance(options, Mapping | None):
        raise UsageError('storage_options takes a dict, such as {"region": "eu-west-1"}')
    return variables_for(text(table), options) if options else {}


def _warn(message: str) -> None:
    """As from the caller's own line."""
    frame, depth, ours = sys._getframe(), 1, (os.path.dirname(__file__), contextlib.__file__)
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, RuntimeWarning, stacklevel=depth)


def _checked(status: TableStatus, require_verified: bool) -> TableStatus:
    if not status.verified:
        message = client.unverified(status.to_json())
        if require_verified:
            raise UnverifiedError(message, status.path)
        _warn(message)
    return status


def plan_table(
    table: StrPath,
    columns: Any = None,
    *,
    timeout: Duration = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> Plan:
    """The bytes that reading `columns` of `table` needs. `options` are a policy's keys."""
    policy, limits = _request(path_or_url(table), {"columns": columns, **options})
    setup = Setup(limits, {"/": limits})
    query, variables = (
        Query(0, "plan", policy, (bool(timeout),)),
        _variables(table, storage_options),
    )
    plan: Plan = ask_worker(setup, query, _seconds(timeout), None, variables, _warn)[0]
    if plan.unreachable:
        raise plan.unreachable
    return plan


def warm(
    table: StrPath,
    columns: Any = None,
    *,
    timeout: Duration = None,
    require_verified: bool = False,
    cache_dir: StrPath | None = None,
    cache_size: int | str | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> TableStatus:
    """Warms `columns` of `table` once. `options` are a policy's keys and a mount's limits."""
    policy, limits = _request(path_or_url(table), {"columns": columns, **options})
    if has_own_cache(policy.path, *(cache := _cache(cache_dir, cache_size))):
        from .job.once import warm_once

        given = policy, limits, cache, _variables(table, storage_options)
        status = warm_once(*given, _warn, timeout=_seconds(timeout))
    else:
        setup = Setup(limits, {"/": limits}, (policy,))
        (status,) = ask_worker(setup, Wait(0, policy.name), _seconds(timeout))
    return _checked(status, require_verified)


def wait(
    name: StrPath,
    columns: Any = None,
    *,
    version: int | None = None,
    timeout: Duration = None,
    hold: str | None = None,
    ttl: Duration = None,
    require_verified: bool = False,
    socket: StrPath | None = None,
    connect_timeout: Duration = None,
    **options: Any,
) -> int:
    """Returns once the daemon has the table warm, with the version for the job to open."""
    request = {
        "command": "wait",
        **client.naming(text(name)),
        "version": None if version is None else integer(0)(version),
        "hold": hold,
        "ttl": _seconds(ttl),
        "single": True,
        "selection": parse_choice({"columns": columns, **options}),
    }
    reply = client.call(
        os.fspath(socket or ""), request, _seconds(timeout), None, _seconds(connect_timeout) or 0
    )
    statuses = [_checked(TableStatus.from_json(t), require_verified) for t in reply["tables"]]
    return min(status.version or 0 for status in statuses)


def _ask(
    table: StrPath,
    columns: Any,
    *,
    wait: bool | None = None,
    timeout: Duration = None,
    socket: StrPath | None = None,
    cache_dir: StrPath | None = None,
    cache_size: int | str | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> "Ask":
    from .job.ask import Ask

    limits = parse_limits({key: options.pop(key) for key in JOBS_LIMITS if key in options})
    choice = parse_choice({"columns": columns, **options})
    places = os.fspath(socket or ""), *_cache(cache_dir, cache_size)
    variables = _variables(table, storage_options)
    return Ask(text(table), choice, wait, _seconds(timeout), *places, variables, limits=limits)


def _start(ask: "Ask", quiet: bool) -> tuple["Job", Table]:
    from .job.job import Job

    job = Job([ask], _warn, quiet)
    try:
        (opened,) = job.start()
        for status in job.uses[0].waited:
            _checked(TableStatus.from_json(status), require_verified=False)
    except BaseException:
        job.close()
        raise
    os.environ.update(job.variables)
    return job, opened


@contextlib.contextmanager
def use(
    table: StrPath, columns: Any = None, *, quiet: bool = False, **options: Any
) -> Iterator[Table]:
    """Settles on a version, and has `columns` of it warmed and held until the block ends.

    `options` are any selection, `wait`, `timeout`, `rate`, `concurrency`, `socket`, `cache_dir`,
    `cache_size` and `storage_options`.
    """
    job, opened = _start(_ask(table, columns, **options), quiet)
    with contextlib.closing(job):
        opened.report = lambda: job.reports()[0].to_json()
        try:
            yield opened
        finally:
            job.finish()


def path(table: StrPath, columns: Any = None, *, quiet: bool = False, **options: Any) -> str:
    """What to give `lance.dataset`. It takes the options of `use`, and lasts as this process does.

    Under an `exec` of the table, and in a child of a caller, it is the path that was prepared.
    """
    from .job.lasting import lasting_path

    return lasting_path(_ask(table, columns, **options), partial(_start, quiet=quiet))
