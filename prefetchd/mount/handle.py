"""One open file, and what its reads tell of those to come."""

import os
from dataclasses import dataclass, field

from .tree import Node

Block = tuple[bytes, int]  # its file's key, and its number in the file
PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_RUNS = 16  # Lance reads one descriptor from several threads
_MOST_REFUSED = 8


@dataclass(slots=True)
class Handle:
    node: Node
    direct: bool  # opened with O_DIRECT: gets no read-ahead
    opener: int
    session: int | None
    is_ours: bool  # direct and non-blocking, which is how prefetchd opens files and no job does
    last_cold: int = -2  # the last block that was not cached before this reader came
    streak: int = 0  # how many such blocks in a row led up to it
    ahead_to: int = -1  # the last block that read-ahead has asked for
    runs: dict[int, int] = field(default_factory=dict)  # where each ended, and its length
    refused: tuple[int, ...] = ()  # the starts of the last few requests that were turned away

    def run_to(self, start: int, stop: int) -> int:
        """Notes a request. Returns how many bytes in a row it and those before it come to."""
        run = self.runs[stop] = self.runs.pop(start, 0) + stop - start
        if len(self.runs) > _MOST_RUNS:
            del self.runs[next(iter(self.runs))]
        return run

    def refuse(self, start: int) -> None:
        self.refused = (*self.refused, start)[-_MOST_REFUSED:]

    def ahead_of(self, number: int, most: int) -> range:
        """The blocks to read ahead: from the second cold one in a row, and doubling with each."""
        if number in (self.last_cold, self.last_cold - 1):
            return range(0)
        self.streak = self.streak + 1 if number == self.last_cold + 1 else 0
        self.last_cold = number
        if not self.streak:
            self.ahead_to = -1
            return range(0)
        return range(
            max(number, self.ahead_to) + 1, number + min(2 ** min(self.streak, 16), most) + 1
        )
