"""Where a JuiceFS file's blocks lie. They count from each slice's start, so not on one grid."""

import os
import threading
import time
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence

from ...model import File
from ...ranges import Ranges, align, split
from .juicefs_files import CHUNK_BYTES, Block, Summary, read_layout, read_summary

_LAYOUT_SECONDS = 10.0  # compaction can change a layout at any time
_MOST_LAYOUTS = 4096
_MOST_ON_GRID = 2_000_000
# Each layout costs the metadata engine a listing of the file's directory. Past this many in one,
# a count of the file's slices comes first, which is cheap and usually settles it.
_LAYOUTS_A_DIRECTORY = 128
_COMPACTED_AT = 5  # slices in a chunk from which any read makes JuiceFS rewrite it
_COMPACTION_SECONDS = 10.0


def _slice_of(block: Block) -> str:
    return block.key.partition("_")[0]


def _fragmented(blocks: Sequence[Block]) -> bool:
    slices = {(block.start // CHUNK_BYTES, _slice_of(block)) for block in blocks}
    return any(count >= _COMPACTED_AT for count in Counter(chunk for chunk, _ in slices).values())


class Layouts:
    def __init__(self, point: str, block_size: int, can_check: bool) -> None:
        self._point, self._can_check = point, can_check
        self.block_size = block_size  # corrected by what the layouts show
        self._recent: OrderedDict[File, tuple[float, list[Block]]] = OrderedDict()
        self._listed: defaultdict[str, set[File]] = defaultdict(set)  # by directory
        self._on_grid: set[File] = set()  # one slice in each chunk, which nothing rewrites
        self._compacts = True
        self._lock = threading.Lock()

    def blocks(self, file: File, ranges: Ranges) -> list[Block] | None:
        """The blocks under `ranges`, or None if JuiceFS will not say."""
        if self._is_known_on_grid(file):
            spans = split(align(ranges, self.block_size, file.size), self.block_size)
            return [Block(start, stop, "", stop - start) for start, stop in spans]
        if (layout := self._layout(file)) is None:
            return None
        found: dict[Block, None] = {}
        for start, stop in ranges:
            at = bisect_right(layout, start, key=lambda block: block.stop)
            while at < len(layout) and layout[at].start < stop:
                found[layout[at]] = None
                at += 1
        return list(found)

    def summary(self, file: File) -> Summary | None:
        inode = os.stat(file.real_path).st_ino
        return read_summary(self._point, inode) if self._can_check else None

    def _is_known_on_grid(self, file: File) -> bool:
        if file in self._on_grid or file in self._recent:
            return file in self._on_grid
        listed = self._listed[os.path.dirname(file.real_path)]
        if file in listed or len(listed) < _LAYOUTS_A_DIRECTORY:
            listed.add(file)
            return False
        summary = self.summary(file)
        if summary is None or summary.slices != -(-file.size // CHUNK_BYTES):
            return False
        if len(self._on_grid) > _MOST_ON_GRID:
            self._on_grid = set()
        self._on_grid.add(file)
        return True

    def _layout(self, file: File) -> list[Block] | None:
        asked_at, known = self._recent.get(file, (-_LAYOUT_SECONDS, []))
        if time.monotonic() < asked_at + _LAYOUT_SECONDS:
            return known
        layout = self._settled_layout(os.stat(file.real_path).st_ino, file.size)
        if layout is not None:
            if len(layout) > 1 and _slice_of(layout[0]) == _slice_of(layout[1]):
                self.block_size = layout[0].size
            with self._lock:
                self._recent.pop(file, None)
                self._recent[file] = (time.monotonic(), layout)
                if len(self._recent) > _MOST_LAYOUTS:
                    self._recent.popitem(last=False)
        return layout

    def _settled_layout(self, inode: int, size: int) -> list[Block] | None:
        """Waits out the rewrite of its blocks that any look at a fragmented file starts."""
        layout = read_layout(self._point, inode, size)
        deadline, moved = time.monotonic() + _COMPACTION_SECONDS, False
        while layout and self._compacts and _fragmented(layout):
            if time.monotonic() > deadline:
                self._compacts = moved  # do not wait like this for every file
                break
            time.sleep(0.1)
            before, layout = layout, read_layout(self._point, inode, size)
            if layout != before:
                deadline, moved = time.monotonic() + _COMPACTION_SECONDS, True
        return layout
