"""The command line. Each command's module is imported only when it runs."""

from __future__ import annotations

import os
import sys

from .. import __version__
from ..errors import PrefetchError, UsageError, suggestion

# name: the module, and what it does. The module has `configure_NAME(parser)` and `NAME(args)`.
_COMMANDS = {
    "exec": ("exec", "run a command while the columns that it reads are warmed"),
    "latest": ("latest", "print a table's latest version, for every node of a job to use"),
    "plan": ("plan", "show what would be warmed"),
    "warm": ("warm", "warm a table once"),
    "verify": ("warm", "find the blocks that the cache has lost, and refetch them"),
    "doctor": ("doctor", "say what a mount is, whether it caches, and what to change"),
    "cache": ("cache", "list what the cache holds, or clear it"),
    "check": ("check", "validate a config and list what each policy matches"),
    "run": ("run", "run the daemon in the foreground"),
    "status": ("status", "show each table's state"),
    "wait": ("wait", "return once a table is warm, and print that version"),
    "hold": ("control", "keep a running job's version warm"),
    "release": ("control", "end a hold"),
    "reload": ("control", "make the daemon read its config again"),
    "pause": ("control", "make the daemon stop reading"),
    "resume": ("control", "make the daemon go on after a pause"),
    "mount": ("mount", "mount a read-only block cache over a bucket or a directory"),
    "demo": ("demo", "show the whole job on a sample table"),
}


def _complain(level: str, message: str) -> None:
    from .output import complain

    complain(level, message)


def _overview() -> str:
    lines = [f"  {name:<9}{summary}" for name, (_, summary) in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: prefetchd COMMAND [options]\n",
            "Caches the columns that training jobs read from Lance tables on local disk.\n",
            *lines,
            "\n`prefetchd COMMAND --help` lists a command's options.",
        ]
    )


def _dispatch(words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"], ["help"], ["--version"]):
        print(f"prefetchd {__version__}" if words[0] == "--version" else _overview())
        return 0
    if not words:
        print(_overview(), file=sys.stderr)
        return UsageError.exit_code
    name = words[0]
    if name not in _COMMANDS:
        raise UsageError(f'unknown command "{name}"; {suggestion(name, _COMMANDS)}')
    module_name, summary = _COMMANDS[name]
    if name in ("plan", "warm", "verify", "latest"):
        from ..worker.process import WorkerProcess

        WorkerProcess.start_early()  # it then does its imports while we do ours
    import argparse

    def formatter(prog: str) -> argparse.HelpFormatter:
        # Finding the terminal's width would import more than all of `status` does.
        return argparse.HelpFormatter(prog, max_help_position=32, width=100)

    module = __import__(f"{__name__}.{module_name}", fromlist=["*"])
    parser = argparse.ArgumentParser(
        f"prefetchd {name}", description=summary, formatter_class=formatter, allow_abbrev=False
    )
    getattr(module, f"configure_{name}")(parser)
    if name == "exec":
        args = module.parse(parser, words[1:])
    else:
        args = parser.parse_intermixed_args(words[1:])
    try:
        getattr(module, name)(args)
    except PrefetchError as error:
        if not getattr(args, "best_effort", False) or isinstance(error, UsageError):
            raise
        _complain("warning", f"going on although not warm: {error}")
    return 0


def main() -> int:
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except PrefetchError as error:
        _complain("error", str(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `prefetchd plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    return code
