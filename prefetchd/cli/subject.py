"""The table, selection and limits that `plan`, `warm` and `verify` are given."""

import argparse
import contextlib
from dataclasses import replace
from typing import Any

from ..core.requests import Setup
from ..errors import UsageError, suggestion
from ..model import Limits, Policy
from ..settings import options
from .selection import add_limits, add_selection, add_storage, chosen_in, flag, limits_in


def add_subject(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table", metavar="TABLE", help="a path, a URL, or with --config a policy's name"
    )
    parser.add_argument("--config", metavar="FILE", help="take the selection and limits from here")
    add_storage(parser)
    add_selection(parser)
    add_limits(parser, [key for key in options.LIMITS if key not in options.DAEMONS_LIMITS])


def read_subject(args: argparse.Namespace) -> tuple[Policy, Setup]:
    chosen, overrides = chosen_in(args), limits_in(args)
    if args.config is None:
        path = options.path_or_url(args.table)
        policy = Policy(path, path, options.parse_selection(chosen, flag), literal=True)
        limits = Limits(**overrides)
        return policy, Setup(limits, {"/": limits})
    return _from_config(args.config, args.table, chosen, overrides)


def _from_config(
    file: str, name: str, chosen: dict[str, Any], overrides: dict[str, Any]
) -> tuple[Policy, Setup]:
    from ..settings.config import load_config
    from ..system.mountinfo import MountTable
    from ..watch.discovery import matches

    config, path = load_config(file), options.absolute_path(name)
    policies = [policy for policy in config.policies if policy.name == name] or [
        replace(policy, path=path, literal=True)
        for policy in config.policies
        if matches(path, policy.path)
    ]
    names = [policy.name for policy in policies or config.policies]
    if not policies:
        raise UsageError(f'{file} has no policy for "{name}"; {suggestion(name, names)}')
    if len(policies) > 1:
        raise UsageError(f"several policies match {path}; name one of {', '.join(names)}")
    if others := chosen.keys() - {"version"}:
        raise UsageError(f"with --config the policy selects; drop {flag(min(others))}")
    policy = policies[0]
    if chosen:
        version = options.parse_selection(chosen, flag).version
        policy = replace(policy, selection=replace(policy.selection, tag=None, version=version))
    with contextlib.closing(MountTable()) as mounted:
        mount = mounted.innermost(policy.path, config.mounts) or "/"
    limits = replace(config.mounts.get(mount, Limits()), **overrides)
    return policy, Setup(limits, {**config.mounts, mount: limits})
