"""Only a parser that crashes again and again is blamed on its file."""

import os
import signal
import time

import pytest

from prefetchd.errors import CorruptError, ReadError
from prefetchd.plan.isolated import isolated


def test_a_parser_that_crashes_every_time_is_blamed_on_its_file_and_replaced():
    os.kill(idle := isolated("/some/file", os.getpid), signal.SIGKILL)
    os.waitid(os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    with pytest.raises(CorruptError, match="/some/file"):
        isolated("/some/file", os.abort)
    assert isolated("/some/file", divmod, 7, 2) == (3, 1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT, signal.SIGSTOP])
def test_one_death_of_the_helper_is_not_taken_for_damage(number):
    helper = isolated("/some/file", os.getpid)
    os.kill(helper, number)
    assert isolated("/some/file", os.getpid, tries=(1, 60)) != helper


def test_a_helper_that_is_always_killed_or_stuck_is_a_failure_to_try_again():
    with pytest.raises(ReadError, match="out of memory"):
        isolated("/some/file", signal.raise_signal, signal.SIGKILL)
    with pytest.raises(ReadError, match="did not answer"):
        isolated("/some/file", time.sleep, 3600, tries=(0.2, 0.2))
