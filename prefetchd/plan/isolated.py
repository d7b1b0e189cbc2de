"""Runs a native parser in a helper process, since damaged input can make one abort.

A worker has one helper for parsers, which is started on first use.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import CorruptError, ReadError
from .helper import CRASHES, Helper, HelperLost

T = TypeVar("T")
# How long each try may take. A second one is for a helper that was stuck, not slow.
_TRIES_SECONDS = (20.0, 120.0)

_lock = threading.Lock()  # one file at a time, so that a crash has one suspect
_helpers: list[Helper] = []


def isolated(
    path: str,
    function: Callable[..., T],
    *arguments: object,
    tries: Sequence[float] = _TRIES_SECONDS,
) -> T:
    """`function(*arguments)`, which parses the file at `path`.

    The file counts as damaged only if it crashes a new helper at every try.
    """
    endings = set()
    for seconds in tries:
        with _lock:
            if _helpers and _helpers[0].has_ended:  # while idle, which says nothing of this file
                _helpers.pop().end()
            _helpers[:] = _helpers or [Helper()]
            try:
                return _helpers[0].start(function, *arguments, seconds=seconds).result(seconds)
            except HelperLost:
                endings.add(_helpers.pop().end())
    if endings <= CRASHES:
        raise CorruptError(f"{path}: damaged: it crashed its parser", path)
    what = "did not answer; is the mount hung" if None in endings else "ended; was it out of memory"
    raise ReadError(f"{path}: the process that decodes it {what}?", path)
