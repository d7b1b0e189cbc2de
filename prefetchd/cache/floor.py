"""The free space that a cache leaves on its disk, for checkpoints and whatever else is written."""

import sys

from .ledger import Ledger

_SHARE, _MOST_BYTES = 10, 10 << 30  # one in so many, up to that
# Views and directories take room that no claim counts, and must not cost one its last blocks.
_MARGIN_SHARE, _MOST_MARGIN_BYTES = 4, 64 << 20


class Floor:
    """Thread-safe."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def _measured(self) -> tuple[int, int]:
        """What is free, and what must stay so."""
        disk = self._ledger.disk()
        if not disk.f_blocks:  # it has no size, as ramfs has none
            return sys.maxsize, 0
        floor = min(disk.f_blocks * disk.f_frsize // _SHARE, _MOST_BYTES)
        return disk.f_bavail * disk.f_frsize, floor

    @property
    def is_crossed(self) -> bool:
        free, floor = self._measured()
        return free < floor

    def spare(self, to_promise: bool = False) -> int:
        """What will be free above the floor once all that is reserved is written. May be < 0."""
        # First, so that bytes that are written meanwhile count twice rather than not at all.
        unwritten = self._ledger.unwritten()
        free, floor = self._measured()
        margin = min(floor // _MARGIN_SHARE, _MOST_MARGIN_BYTES) if to_promise else 0
        return free - unwritten - floor - margin


class Reservation:
    """The bytes that one filler has been given room for, and has yet to write."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._size = ledger, 0

    def set(self, size: int) -> None:
        more, self._size = size - self._size, size
        if more:
            self._ledger.expect(more)

    def lower_to(self, size: int) -> None:
        self.set(min(size, self._size))
