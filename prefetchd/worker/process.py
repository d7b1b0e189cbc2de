"""Starts and ends a worker process.

A call into a hung FUSE mount cannot be cancelled and can outlive SIGKILL. So the worker gets none
of our descriptors but one socket, and nothing ever waits for it without a limit.
"""

from __future__ import annotations

import socket
import subprocess

from ..errors import PrefetchError
from ..system.launch import Variables, environment, last_words, python_running


class WorkerProcess:
    _early: WorkerProcess | None = None

    @classmethod
    def start_early(cls) -> None:
        cls._early = cls()

    @classmethod
    def obtain(cls, variables: Variables) -> WorkerProcess:
        """The one that was started early, if that will do, or else a new one."""
        worker, cls._early = cls._early, None
        if worker and variables:
            worker.end()
        return worker if worker and not variables else cls(variables=variables)

    def __init__(
        self, module: str = "prefetchd.worker.main", variables: Variables | None = None
    ) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_running(module, "main"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,  # for a failure to start; later it uses the socket
                env=environment(variables or {}),
                cwd="/",
                start_new_session=True,
            )
        self.pid = self._process.pid

    def death(self) -> PrefetchError:
        output = last_words(self._process)
        cause = f": {output.splitlines()[-1]}" if output else "; was it killed, or out of memory?"
        return PrefetchError(f"the worker process ended{cause}")

    def end(self) -> None:
        self._process.kill()
        self.socket.close()
        last_words(self._process)

    def is_gone(self, within: float = 0) -> bool:
        try:
            self._process.wait(within)
        except subprocess.TimeoutExpired:
            return False
        return True
