"""`prefetchd latest`."""

import argparse

from ..control import client
from ..core.requests import Setup
from ..model import Limits, Policy
from ..settings import options
from ..worker.messages import Query
from ..worker.oneshot import ask_worker
from . import flags
from .output import print_json
from .selection import add_selection, checked_choice


def configure_latest(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help="a bucket's URL, a path, or a policy's name")
    add_selection(parser, ("tag", "branch"))
    flags.add_timeout(parser)
    flags.add_json(parser)
    flags.add_socket(parser)


def latest(args: argparse.Namespace) -> None:
    path, choice = options.path_or_url(args.table), checked_choice(args)
    if policy := client.policy_named(args.socket, args.table, args.timeout):
        path, choice = policy.pop("path"), choice or policy
    subject = Policy(path, path, options.parse_selection(choice), literal=True)
    version = ask_worker(Setup(Limits(), {}), Query(0, "latest", subject), args.timeout)
    if args.json:
        print_json({"path": path, "version": version})
    else:
        print(version)
