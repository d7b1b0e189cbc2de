"""Carries out the core's surveys, fetches and checks, through each mount's profile."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..core.commands import Check, Fetch, Survey
from ..core.events import Asked, Checked, Event, Fetched, Seen
from ..core.requests import Setup
from ..errors import PrefetchError, ReplacedError
from ..io.blame import explained
from ..io.files import Advance
from ..io.mounts import Mount
from ..io.pool import Call
from ..io.slots import give_way, without_slot
from ..model import File, Limits, Piece, Want
from ..ranges import Range, Ranges, total

T = TypeVar("T")
_PROGRESS_SECONDS = 0.1


@contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise explained(error, path) from None


def _is_unchanged(file: File) -> bool:
    found = os.lstat(file.real_path)
    return (found.st_size, found.st_mtime_ns) == (file.size, file.mtime_ns)


def _has_moved_on(want: Want) -> bool:
    try:
        return want.movable and not _is_unchanged(want.file)
    except FileNotFoundError:
        return True


class Reading:
    """`permit` and `setup` are the main thread's. The other methods block."""

    def __init__(self, post: Callable[[Event], None], mount_of: Callable[[Want], Mount]) -> None:
        self._post, self._mount_of = post, mount_of
        self.setup = Setup(Limits(), {})
        self._tickets = itertools.count()
        self._asking: dict[int, Call] = {}

    def permit(self, ticket: int) -> None:
        if call := self._asking.pop(ticket, None):
            call.wake()

    def pay(self, call: Call, mount: Mount, cost: int) -> None:
        """Waits for the rate, and for the end of a pause, with no slot taken meanwhile."""
        if self.setup.paused or (cost and mount.limits.rate):
            self._asking[ticket := next(self._tickets)] = call
            with without_slot(call):
                self._post(Asked(call.id, ticket, mount.id, cost))
                call.wait_for(lambda: ticket not in self._asking or call.cancelled)
                self._asking.pop(ticket, None)
                call.go_on()

    def survey(self, call: Call, command: Survey) -> Checked:
        def look(want: Want, unread: Ranges) -> Seen:
            return self.survey_file(call, self._mount_of(want), want.file, unread)

        return Checked(call.id, [_seen(call, look, *entry) for entry in command.files])

    def survey_file(self, call: Call, mount: Mount, file: File, unread: Ranges) -> Seen:
        profile, verifying = mount.profile, self.setup.mode == "verify"
        absent = profile.damaged(file, unread) if verifying else None
        absent = profile.seems_missing(file, unread) if absent is None else absent
        if absent is None and verifying:
            absent = self._missing(call, mount, file, unread, may_read=True)
        return Seen(absent, _pieces(mount, file, unread if absent is None else absent, verifying))

    def check(self, call: Call, command: Check) -> Checked:
        def look(want: Want, use: bool) -> Seen:
            return Seen(()) if _has_moved_on(want) else self._check_file(call, command, want, use)

        return Checked(call.id, [_seen(call, look, *entry) for entry in command.files])

    def _check_file(self, call: Call, command: Check, want: Want, use: bool) -> Seen:
        mount, file = self._mount_of(want), want.file
        profile = mount.profile
        if not profile.evidence and not use:
            return Seen(None)
        if not want.movable and not _is_unchanged(file):
            raise ReplacedError(f"{file.path} has changed since it was planned", file.path)
        absent = self._missing(call, mount, file, want.cover, command.may_read)
        if absent is None and use and command.refill:
            return Seen(None, _pieces(mount, file, want.cover, again=True))
        # Only what is there is used, since a use of the rest would fetch it outside the rate.
        if not absent and command.may_read and (use or profile.validates_on_use):
            with mount.slots.taken(call):
                profile.use(file, want.cover)
            if profile.validates_on_use:
                absent = profile.missing(file, want.cover)
        return Seen(absent)

    def _missing(
        self, call: Call, mount: Mount, file: File, ranges: Ranges, may_read: bool
    ) -> Ranges | None:
        absent = mount.profile.missing(file, ranges)
        if absent is None and may_read and mount.profile.evidence:
            with mount.slots.taken(call):
                return mount.profile.probe(file, ranges)
        return absent

    def fetch(self, call: Call, command: Fetch) -> Fetched:
        want, start = command.want, command.piece.span[0]
        reported, done, due = start, start, time.monotonic() + _PROGRESS_SECONDS

        def advance(span: Range) -> None:
            nonlocal reported, done, due
            done = max(done, span[1])
            if time.monotonic() > due and done < command.piece.span[1]:
                self._post(Fetched(call.id, (reported, done), last=False))
                reported, due = done, time.monotonic() + _PROGRESS_SECONDS

        with blaming(want.file.path):
            try:
                self.fetch_piece(call, self._mount_of(want), want.file, command.piece, advance)
            except (OSError, PrefetchError):
                if not _has_moved_on(want):
                    raise
        return Fetched(call.id, (reported, done), last=True)

    def fetch_piece(
        self, call: Call, mount: Mount, file: File, piece: Piece, advance: Advance
    ) -> None:
        """Its cost is paid. Each further part of a long read is paid for before it is read."""

        def advanced(span: Range) -> None:
            advance(span)
            if span[1] < piece.span[1]:
                call.go_on()
                self.pay(call, mount, span[1] - span[0])
                give_way(call)

        call.go_on()
        with mount.slots.taken(call):
            mount.profile.fetch(file, piece.span, advanced, piece.again)


def _pieces(mount: Mount, file: File, ranges: Ranges, again: bool) -> list[Piece]:
    profile, pieces = mount.profile, []
    for span in profile.pieces(file, ranges) if ranges else ():
        length = span[1] - span[0]
        over_read = max(total(profile.footprint(file, (span,))) - length, 0)
        pieces.append(Piece(span, min(length, profile.stride) + over_read, again))
    return pieces


def _seen(call: Call, look: Callable[[Want, T], Seen], want: Want, detail: T) -> Seen:
    call.go_on()
    try:
        with blaming(want.file.path):
            return look(want, detail)
    except PrefetchError as error:
        return Seen(None, error=error)
