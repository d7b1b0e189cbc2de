"""`prefetchd run`."""

import argparse

from .logs import start_logging


def configure_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", required=True)
    parser.add_argument("--socket", metavar="PATH", help="listen here, whatever the config says")


def run(args: argparse.Namespace) -> None:
    from ..daemon.service import run_daemon

    start_logging()
    run_daemon(args.config, args.socket)
