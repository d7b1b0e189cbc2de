"""What a failure means for a table: its state, when to try again, and when to stop hoping."""

import random
import time
from typing import NamedTuple

from ..errors import (
    BadFileError,
    FileMissingError,
    MountError,
    NotYetError,
    OverBudgetError,
    PrefetchError,
    ReadError,
)
from ..model import Snapshot, State
from .messages import Setup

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


def judge(
    error: PrefetchError, last: Failure | None, target: Snapshot | None, lag: float, setup: Setup
) -> Failure:
    """`lag` is how long after a commit its files may still be absent on this mount."""
    now, following = time.monotonic(), setup.mode == "follow"
    same = last if last and last.error.kind == error.kind else None
    since, tries = (same.since, same.tries + 1) if same else (now, 1)
    # Spread out, so that a fleet does not retry in step.
    delay = min(_FIRST_DELAY * 2 ** min(tries - 1, 16), _LONGEST_DELAY) * random.uniform(0.7, 1)
    recent = target is not None and time.time() - target.commit.mtime_ns / 1e9 < 2 * lag
    grace = lag if recent and isinstance(error, FileMissingError) else min(lag, _WRITING_SECONDS)
    state: State = "failed"
    final = True
    if isinstance(error, NotYetError | MountError):
        state, final, delay = "waiting", not following, setup.poll
    elif isinstance(error, OverBudgetError):
        state, delay = "over_budget", setup.limits.refresh
    elif isinstance(error, BadFileError) and now - since < grace:
        state, final, delay = "warming", False, min(delay, 1.0)
    elif isinstance(error, ReadError):
        final = not following and tries >= _TRIES
    elif not error.retryable:
        delay = setup.limits.refresh
    return Failure(error, state, final, now + delay, since, tries)
