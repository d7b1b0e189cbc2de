"""`prefetchd demo`."""

import argparse
import signal


def configure_demo(parser: argparse.ArgumentParser) -> None:
    pass


def demo(args: argparse.Namespace) -> None:
    from .demonstration import run_demo

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that each of them cleans up
    run_demo()
