"""The last events, to show how the core came to crash or to fail its consistency check."""

from collections import deque

from .events import Checked, Discovered, Event, Found, Planned
from .requests import Setup

EVENTS_SHOWN = 100
_LINE_LENGTH = 240


class CoreBug(Exception):
    """Its cause is what went wrong, and its text is what led there."""


class History:
    def __init__(self) -> None:
        self._entries: deque[tuple[float, object, object]] = deque(maxlen=EVENTS_SHOWN)

    def add(self, now: float, event: Event, about: object) -> None:
        self._entries.append((now, _brief(event), about))

    def __str__(self) -> str:
        lines = (
            f"{now:.3f} {str(event)[:_LINE_LENGTH]}" + ("" if about is None else f" of {about!r}")
            for now, event, about in self._entries
        )
        return "\n".join(["the core's last events, oldest first:", *lines])


def _brief(event: Event) -> object:
    """An event that may list a million files is not worth its memory here."""
    match event:
        case Found() | Planned():
            return f"{type(event).__name__}(call={event.call}, {len(event.wants)} files)"
        case Checked():
            lacking = sum(bool(seen.absent or seen.error) for seen in event.seen)
            return f"Checked(call={event.call}, {len(event.seen)} files, {lacking} not all there)"
        case Discovered():
            return f"Discovered(call={event.call}, {len(event.paths)} tables)"
        case Setup():
            counts = f"{len(event.policies)} policies, {len(event.holds)} holds"
            return f"Setup({counts}, paused={event.paused}, {event.limits})"
    return event
