"""Runs a native parser in a helper process, since damaged input can make one abort.

There is one helper for each worker, started on first use, and it ends when its pipe closes.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import TypeVar, cast

from ..errors import CorruptError, PrefetchError

T = TypeVar("T")
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_START = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import serve; serve()"
_lock = threading.Lock()
_helpers: list[subprocess.Popen[bytes]] = []


def isolated(path: str, function: Callable[..., T], *arguments: object) -> T:
    """`function(*arguments)`, which parses the file at `path`. Its crash is that file's fault."""
    with _lock:
        if not _helpers or _helpers[0].poll() is not None:
            pipe, argv = subprocess.PIPE, [sys.executable, "-P", "-c", _START, _HOME]
            _helpers[:] = [
                subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            ]
        helper = _helpers[0]
        assert helper.stdin and helper.stdout
        try:
            pickle.dump((function, arguments), helper.stdin)
            helper.stdin.flush()
            result = pickle.load(helper.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            _helpers.pop().kill()
            helper.wait()
            raise CorruptError(f"{path}: damaged: it crashed its parser", path) from None
    if isinstance(result, PrefetchError):
        raise result
    return cast(T, result)


def serve() -> None:
    with open(0, "rb") as requests, open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # what a library prints must not get among the answers
        while requests.peek(1):
            function, arguments = pickle.load(requests)
            try:
                result = function(*arguments)
            except PrefetchError as error:
                result = error
            pickle.dump(result, answers)
            answers.flush()
    os._exit(0)
