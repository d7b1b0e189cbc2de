"""Tells which blocks JuiceFS holds, for a user who cannot see its cache directory."""

import threading
import time
from collections.abc import Sequence

from ...model import File
from ..files import touch
from ..pool import alive
from .juicefs_files import Block, read_counters

_WINDOW = 32
_TRIES = 5
_PAGE = 4096
_TAIL = 32 << 10  # any read in a file's last 32 KiB makes JuiceFS read all of them


def probe_offset(block: Block) -> int:
    """A read at byte 0 of a file would start read-ahead into the next block."""
    return block.start + (block.start == 0 and block.stop > 1)


class Prober:
    """Reads one byte of each block, and watches the mount's count of bytes missed.

    The count is shared with every reader, but others miss whole pages. So the count's remainder
    by the page size is the number of our probes that missed.
    """

    def __init__(self, point: str) -> None:
        self._point = point
        self._lock = threading.Lock()  # two probes at once could not tell their misses apart

    def missing(self, file: File, blocks: Sequence[Block]) -> list[Block] | None:
        """None if other readers make the count too noisy to tell."""
        body = [block for block in blocks if probe_offset(block) + _TAIL <= file.size]
        windows = [body[at : at + _WINDOW] for at in range(0, len(body), _WINDOW)]
        absent: list[Block] = []
        for window in filter(None, [*windows, list(blocks[len(body) :])]):
            with self._lock:
                alive()
                tries = (self._probe(file, window) for _ in range(_TRIES))
                found = next((found for found in tries if found is not None), None)
            if found is None:
                return None
            absent += found
        return absent

    def _probe(self, file: File, window: list[Block]) -> list[Block] | None:
        before, seconds = read_counters(self._point), {}
        for block in window:
            started = time.monotonic()
            touch(file, probe_offset(block))
            seconds[block] = time.monotonic() - started
        after = read_counters(self._point)
        if before is None or after is None:
            return None
        if after.miss == before.miss:
            return []
        missed = after.miss_bytes - before.miss_bytes
        if probe_offset(window[0]) + _TAIL > file.size:
            return (
                window if missed in (min(file.size, _TAIL), file.size - window[0].start) else None
            )
        count = missed % _PAGE
        # The slowest are the likeliest. A wrong guess shows up in the next round of probes.
        slowest = sorted(window, key=seconds.__getitem__, reverse=True)
        return slowest[:count] if count <= len(window) else None
