"""Runs a command in the foreground as if nothing stood between it and its caller."""

import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

_FROM_THE_KERNEL = 0x80
_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_PASSED_ON = signal.valid_signals() - _STOPS - {signal.SIGKILL, signal.SIGSTOP}


def run(words: Sequence[str], env: Mapping[str, str], started: Callable[[int], None]) -> int:
    """Its exit code, or minus its signal. Signals stay blocked afterwards. Raises OSError."""
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    by_python = (signal.SIGPIPE, signal.SIGXFSZ)  # it ignores these, which a child would inherit
    pid = os.posix_spawnp(words[0], list(words), env, setsigmask=mask, setsigdef=by_python)
    started(pid)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        info = signal.sigwaitinfo(_PASSED_ON)
        # A terminal signals the whole group, except that its hang-up goes to a leader alone.
        to_us_alone = info.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
        has_it = info.si_pid == pid or (info.si_code == _FROM_THE_KERNEL and not to_us_alone)
        if info.si_signo != signal.SIGCHLD and not has_it:
            os.kill(pid, info.si_signo)
    return os.waitstatus_to_exitcode(ended[1])


def end_as(code: int) -> NoReturn:
    """A shell can tell a death by a signal from an exit code, and stops its script on Ctrl-C."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    os._exit(code if code >= 0 else 128 - code)
