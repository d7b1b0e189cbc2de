"""Takes blocks out of an object's file, without a reader of a link ever seeing a byte go."""

import ctypes
import errno
import os
from collections.abc import Callable, Collection

from ..errors import os_error
from . import locks
from .files import GATE, Files, opened, unlink
from .layout import RECORD, STAGED, Shape, runs
from .ledger import Accounting
from .record import ABSENT, TORN, write_all

_GATE_SECONDS = 0.25  # there is usually something else to evict
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE, with the FALLOC_FL_KEEP_SIZE that it needs
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

MayGo = Callable[[int, int, int], bool]  # of a block's number, mark and last use


def shed(
    path: str,
    shape: Shape,
    ledger: Accounting,
    numbers: Collection[int],
    may_go: MayGo,
    may_copy: bool = False,
) -> int:
    """Removes those of these blocks that may go, and the files if none is left. Returns how many.

    `may_go` is asked while nobody else can open the object. A copy is too dear to make for each
    block, so if it takes one, all go that may.
    """
    try:
        with (
            opened(path, shape, True, locks.EXCLUSIVE, _GATE_SECONDS) as files,
            ledger.changing(shape.key[0]),
        ):
            gone = _shed(files, sorted(numbers), may_go, may_copy)
            ledger.add(shape.key[0], -shape.cost(gone), -len(gone))
            return len(gone)
    except OSError:
        return 0


def _going(files: Files, numbers: list[int] | None, may_go: MayGo) -> dict[int, int]:
    """With their marks."""
    return {
        number: mark
        for number, mark, used_ns in files.record.slots(numbers)
        if mark != ABSENT and may_go(number, mark, used_ns) and not files.is_being_written(number)
    }


def _shed(files: Files, numbers: list[int], may_go: MayGo, may_copy: bool) -> list[int]:
    is_in_use = os.fstat(files.fd).st_nlink > 1 or files.is_being_written()
    going = _going(files, numbers, may_go)
    if not is_in_use and all(
        mark == ABSENT or number in going for number, mark, _ in files.record.slots()
    ):
        unlink(files.path + RECORD, files.path + STAGED, files.path)
        return list(going)
    if going and not files.was_linked():
        try:
            _punch(files, list(going), any(mark != TORN for mark in going.values()))
            return list(going)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
    unwritten = [number for number, mark in going.items() if mark == TORN and files.is_hole(number)]
    if is_in_use or not may_copy or len(unwritten) == len(going):
        files.record.mark(unwritten, ABSENT)
        return unwritten
    going = _going(files, None, may_go)
    if staying := [number for number in files.record.taken() if number not in going]:
        _copy(files, staying, list(going))
    else:
        unlink(files.path + RECORD, files.path + STAGED, files.path)
    return list(going)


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
        locks.take(fd, locks.EXCLUSIVE, GATE)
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
