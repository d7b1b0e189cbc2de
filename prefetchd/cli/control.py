"""The commands that are one request to the daemon: hold, release, reload, pause and resume."""

from __future__ import annotations

import argparse

from ..control import client
from . import flags
from .output import complain

configure_reload = configure_pause = configure_resume = flags.add_socket


def configure_hold(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a policy's name, or a table's path")
    parser.add_argument("--version", type=flags.version_number, required=True, metavar="N")
    parser.add_argument("--id", required=True, help="the name to release it by, such as a job's id")
    flags.add_ttl(parser)
    flags.add_socket(parser)
    flags.add_own_selection(parser)


def hold(args: argparse.Namespace) -> None:
    request = {"command": "hold", "version": args.version, "id": args.id, "ttl": args.ttl}
    request["selection"] = flags.own_selection(args)
    held = client.call(args.socket, request | client.naming(args.name))["holds"][0]
    print(f"holding version {held['version']} until {held['expires']}")


def configure_release(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    flags.add_socket(parser)


def release(args: argparse.Namespace) -> None:
    # Not an error: an epilog runs whether or not the job took its hold.
    if not client.call(args.socket, {"command": "release", "id": args.id})["released"]:
        complain("warning", f'there is no hold "{args.id}"; it may have expired')


def reload(args: argparse.Namespace) -> None:
    for warning in client.call(args.socket, {"command": "reload"})["warnings"]:
        complain("warning", warning)


def pause(args: argparse.Namespace) -> None:
    client.call(args.socket, {"command": "pause"})


def resume(args: argparse.Namespace) -> None:
    client.call(args.socket, {"command": "resume"})
