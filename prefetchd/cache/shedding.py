"""Takes blocks out of an object's file, without a reader of a link ever seeing a byte go."""

import ctypes
import errno
import os
from collections.abc import Callable, Collection

from ..errors import os_error
from . import locks
from .files import Files, opened, unlink
from .layout import RECORD, STAGED, Shape, runs
from .ledger import Ledger
from .record import ABSENT, TORN, write_all

_GATE_SECONDS = 0.25  # there is usually something else to evict
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it needs
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

# Given the blocks that take room, each with its mark and last use, and whether all that stay would
# have to be copied: those to remove.
Choice = Callable[[dict[int, tuple[int, int]], bool], Collection[int]]


def shed(path: str, shape: Shape, ledger: Ledger, choose: Choice) -> int:
    """Returns how many blocks went. `choose` is called while nobody else can open the object."""
    try:
        with (
            opened(path, shape, True, locks.EXCLUSIVE, _GATE_SECONDS) as files,
            ledger.changing(shape.key[0]),
        ):
            gone = _shed(files, choose)
            ledger.add(shape.key[0], -shape.cost(gone), -len(gone))
            return len(gone)
    except OSError:
        return 0


def _shed(files: Files, choose: Choice) -> list[int]:
    taken = {n: (mark, used) for n, mark, used in files.record.slots() if mark != ABSENT}
    was_linked, is_busy = files.was_linked(), files.is_being_written()
    going = sorted(n for n in choose(taken, was_linked) if not files.is_being_written(n))
    is_fixed = is_busy or os.fstat(files.fd).st_nlink > 1
    if len(going) == len(taken) and not is_fixed:
        unlink(files.path + RECORD, files.path + STAGED, files.path)
        return going
    if not going:
        return going
    if not was_linked:
        try:
            _punch(files, going, any(taken[n][0] != TORN for n in going))
            return going
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
    if is_fixed or all(files.is_hole(number) for number in going):
        going = (
            [n for n in going if taken[n][0] == TORN and files.is_hole(n)] if is_fixed else going
        )
        files.record.mark(going, ABSENT)
        return going
    _copy(files, sorted(taken.keys() - going), going)
    return going


def _punch(files: Files, numbers: list[int], were_whole: bool) -> None:
    files.record.mark(numbers, TORN)
    if were_whole:  # or else a crash could bring back marks that vouch for holes
        os.fdatasync(files.record.fd)
    size = files.shape.block_size
    for run in runs(numbers):
        if _fallocate(files.fd, _PUNCH_HOLE, run.start * size, len(run) * size):
            raise os_error(ctypes.get_errno())
    files.seal()
    files.record.mark(numbers, ABSENT)


def _copy(files: Files, staying: list[int], going: list[int]) -> None:
    """To a new inode. The record does not know that one, so its blocks will be checked."""
    shape, staged = files.shape, files.path + STAGED
    unlink(staged)
    fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        locks.take(fd, locks.EXCLUSIVE, 0)  # its gate
        os.ftruncate(fd, shape.size)
        for number in staying:
            start = number * shape.block_size
            write_all(fd, os.pread(files.fd, shape.length(number), start), start)
            files.seal()  # which shows those at the gate that we are not suspended
        os.rename(staged, files.path)
        files.record.mark(going, ABSENT)
        files.record.write_linked_inode(0)
    except OSError:
        unlink(staged)
        raise
    finally:
        os.close(fd)
