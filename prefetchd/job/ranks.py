"""Lets the ranks of one launch on a node agree on a version, with no leader to wait for.

The first writes its version into a file, which holds while any rank has it locked, or while the
torchrun that started them lives.
"""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import time
from collections.abc import Callable

from ..system.processes import start_time
from .locks import runtime_directory

Choice = tuple[int, str | None]  # a version and its branch
_OF_A_RANK = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_OF_A_LAUNCH = (
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "PMI_KVSNAME"),
)
_PATIENCE_SECONDS = 10.0  # for another rank, which may be stopped


def _prefix() -> str:
    return f"{runtime_directory()}/prefetchd-ranks-{os.geteuid()}-"


def _launcher() -> list[int | None] | None:
    if os.environ.keys() >= {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}:
        return [os.getppid(), start_time(os.getppid())]
    return None


def _locked(fd: int, kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
        return True
    return False


def _read(fd: int) -> tuple[list[int] | None, Choice | None]:
    with contextlib.suppress(ValueError):
        launcher, version, branch = json.loads(os.pread(fd, 4096, 0))
        return launcher, (version, branch)
    return None, None


def agreement(subject: str) -> Callable[[int, str | None], Choice] | None:
    """None if this process is no rank. `subject` says which version of which table is meant."""
    if not os.environ.keys() & _OF_A_RANK:
        return None
    launch = json.dumps([subject, *map(os.environ.get, _OF_A_LAUNCH)])
    path = _prefix() + hashlib.sha256(launch.encode()).hexdigest()[:32]

    def agree(version: int, branch: str | None) -> Choice:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(OSError):  # then each goes by its own
            while time.monotonic() < deadline:
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                if agreed := _join(fd, (version, branch)):
                    return agreed  # and its lock stays until this process ends
                os.close(fd)
                time.sleep(0.01)
        return version, branch

    return agree


def _join(fd: int, own: Choice) -> Choice | None:
    if os.fstat(fd).st_uid != os.geteuid():
        return own
    if _locked(fd, fcntl.LOCK_EX) and (
        (launcher := _launcher()) is None or _read(fd)[0] != launcher
    ):
        os.ftruncate(fd, 0)
        os.pwrite(fd, json.dumps([launcher, *own]).encode(), 0)
    return _read(fd)[1] if _locked(fd, fcntl.LOCK_SH) and os.fstat(fd).st_nlink else None


def sweep() -> None:
    """Removes the files of launches that have ended."""
    for path in glob.glob(f"{glob.escape(_prefix())}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(
                os.close, fd := os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            )
            if os.fstat(fd).st_uid == os.geteuid() and _locked(fd, fcntl.LOCK_EX):
                launcher = _read(fd)[0]
                is_live = launcher and start_time(launcher[0]) == launcher[1]
                if os.fstat(fd).st_nlink and not is_live:
                    os.unlink(path)
