"""Says now and then why requests to a store are not getting through."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

from ..settings.units import format_duration

_FAILING_SECONDS = 2.0  # a blip is not worth a line
_SILENT_SECONDS = 10.0
_REST_SECONDS = 30.0
_LONGEST_REST_SECONDS = 300.0


@dataclass(slots=True, eq=False)
class Attempt:
    """One request, with all its retries."""

    may_take_long: bool
    cause: str | None = None  # of its last failure
    began: float = field(default_factory=time.monotonic)


def _log(text: str, is_over: bool) -> None:
    logging.getLogger(__name__).warning("%s", text)


class Outages:
    tell: ClassVar[Callable[[str, bool], None]] = _log  # a process with no log has its own way

    def __init__(self, url: str) -> None:
        self._url = url
        self._open: set[Attempt] = set()
        self._ended_at = 0.0
        self._is_busy = threading.Event()
        threading.Thread(target=self._watch, name="outages", daemon=True).start()

    @contextlib.contextmanager
    def attempt(self, may_take_long: bool) -> Iterator[Attempt]:
        self._open.add(own := Attempt(may_take_long))
        if not self._is_busy.is_set():
            self._is_busy.set()
        try:
            yield own
        finally:
            self._open.discard(own)
            self._ended_at = time.monotonic()

    def current(self) -> str:
        """Empty while all is well."""
        now = time.monotonic()
        for own in sorted(self._open.copy(), key=lambda own: own.began):
            is_silent = now > max(own.began, self._ended_at) + _SILENT_SECONDS
            cause = own.cause or (
                "it does not answer" if is_silent and not own.may_take_long else ""
            )
            if cause and now > own.began + _FAILING_SECONDS:
                return (
                    f"waiting for {self._url} ({format_duration(now - own.began)} so far): {cause}"
                )
        return ""

    def _watch(self) -> None:
        quiet_until, rest, has_complained = 0.0, _REST_SECONDS, False
        while self._is_busy.wait():
            time.sleep(0.5)
            self._is_busy.clear()
            if self._open:
                self._is_busy.set()
            if (trouble := self.current()) and time.monotonic() > quiet_until:
                Outages.tell(trouble, False)
                quiet_until, has_complained = time.monotonic() + rest, True
                rest = min(2 * rest, _LONGEST_REST_SECONDS)
            elif has_complained and not trouble:
                Outages.tell(f"no longer waiting for {self._url}", True)
                has_complained, rest = False, _REST_SECONDS
