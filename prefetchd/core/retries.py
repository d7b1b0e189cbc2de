"""What a failure means for a table: its state, when to try again, and when to stop hoping."""

from math import inf
from typing import NamedTuple

from ..errors import (
    BadFileError,
    FileMissingError,
    MountError,
    NotYetError,
    PrefetchError,
    ReadError,
    ReplacedError,
)
from ..model import State
from .context import Context

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0
_TRIES = 3
_WRITING_SECONDS = 3.0  # a file copied in place shows short for a moment


class Failure(NamedTuple):
    error: PrefetchError
    state: State
    final: bool  # whether a caller should stop waiting
    retry_at: float
    since: float
    tries: int
    stamp: int

    @property
    def is_news(self) -> bool:
        """Whether the metrics count it. Waiting for a table is one failure, however long."""
        return self.tries == 1 or self.state == "failed"


def failure_after(
    context: Context, error: PrefetchError, last: Failure | None, lag: float, age: float = inf
) -> Failure:
    """`lag` is how long after a commit its files may be absent, and `age` is the commit's."""
    now, setup = context.now, context.setup
    following = setup.mode == "follow"
    same = last if last and type(last.error) is type(error) else None
    since, tries = (same.since, same.tries + 1) if same else (now, 1)
    delay = context.back_off(_FIRST_DELAY, tries, _LONGEST_DELAY)
    lagging = age < 2 * lag and isinstance(error, FileMissingError)
    grace = lag if lagging else min(lag, _WRITING_SECONDS)
    state: State = "failed"
    final = True
    if isinstance(error, NotYetError | MountError):
        state, final, delay = "waiting", not following, setup.poll
    elif isinstance(error, ReplacedError) and tries <= _TRIES:
        state, final = "warming", False
    elif isinstance(error, BadFileError) and now - since < grace:
        state, final, delay = "warming", False, min(delay, 1.0)
    elif isinstance(error, ReadError):
        final = not following and tries >= _TRIES
    elif not error.retryable:
        delay = setup.limits.refresh
    return Failure(
        error, state, final, retry_at=now + delay, since=since, tries=tries, stamp=context.stamp()
    )
