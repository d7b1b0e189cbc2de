"""`prefetchd latest`."""

import argparse

from ..control import client
from ..core.requests import Setup
from ..model import Limits, Policy
from ..settings import options
from ..settings.urls import is_cacheable, is_url
from ..worker.messages import Query
from ..worker.oneshot import ask_worker
from . import flags
from .output import print_json, warn
from .selection import add_selection, add_storage, checked_choice, storage_of


def configure_latest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help="a bucket's URL, a path, or a policy's name")
    add_selection(parser, ("tag", "branch"))
    add_storage(parser)
    flags.add_timeout(parser)
    flags.add_json(parser)
    flags.add_socket(parser)


def _find(args: argparse.Namespace) -> tuple[str, int]:
    choice, variables = checked_choice(args), storage_of(args, args.table)
    if is_url(args.table) and not is_cacheable(args.table):
        from ..job.ask import Ask
        from ..job.uncached import ask_lance

        ask = Ask(args.table, choice, None, args.timeout, None, None, None, variables)
        return args.table, ask_lance(ask).version
    path = options.path_or_url(args.table)
    if policy := client.policy_named(args.socket, args.table, args.timeout):
        path, choice = policy.pop("path"), choice or policy
    subject = Policy(path, path, options.parse_selection(choice), literal=True)
    query, setup = Query(0, "latest", subject, (bool(args.timeout),)), Setup(Limits(), {})
    return path, ask_worker(setup, query, args.timeout, variables=variables, warn=warn)


def latest(args: argparse.Namespace) -> None:
    path, version = _find(args)
    if args.json:
        print_json({"path": path, "version": version})
    else:
        print(version)
