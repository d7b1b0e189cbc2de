"""One object in the cache. It holds no descriptor between calls. Thread-safe."""

import contextlib
import errno
import os
import time
from collections.abc import Iterable

from ..ranges import Range
from . import format1
from .eviction import WARMED_NS, Need
from .files import LINKED_MODE, opened
from .filling import Fetch, Filling
from .layout import RECORD, SEGMENT, SLOT, Shape, checksums, data_path
from .record import TORN, Record
from .space import NoRoom, Space

_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Doubt(Exception):
    """A block may be there, but only `Entry.read` can tell, which may take a while."""


def _read_into(path: str, buffer: bytearray, offset: int, flags: int) -> int:
    fd = os.open(path, _READING)
    try:
        return os.preadv(fd, [buffer], offset, flags)
    finally:
        os.close(fd)


class Entry:
    __slots__ = ("_path", "_space", "key", "name", "shape", "size", "table")

    def __init__(self, space: Space, shape: Shape, name: str, table: str) -> None:
        self._space, self.shape, self.name, self.table = space, shape, name, table
        self.key, self.size = shape.key, shape.size
        self._path = data_path(space.directory, shape.key)

    def missing(self, ranges: Iterable[Range]) -> tuple[Range, ...]:
        """The whole blocks of `ranges` that a link could not yet give. Counts as a use."""
        numbers = self.shape.numbers(ranges)
        right = self.cached(numbers, Need.KEEPER, for_good=True)
        return self.shape.ranges(number for number in numbers if number not in right)

    def cached(
        self, numbers: list[int], need: Need | None, for_good: bool = False, trusting: bool = True
    ) -> set[int]:
        """Which of these blocks are there. Counts as a use by that `need`, if one is given.

        Unless `trusting`, each is read.
        """
        self._adopt(numbers)
        try:
            # So that the record is put right if only the data file has gone.
            creating = os.path.exists(self._path + RECORD)
            with opened(self._path, self.shape, creating) as files:
                right, damaged = files.check(numbers, for_good, trusting)
                self._space.damaged += damaged
                for number in right if need else ():
                    files.record.use(number, self._used_ns(number, need))
                return right
        except OSError:
            return set()

    def has_all(self, ranges: Iterable[Range]) -> bool:
        """Whether marks vouch for all these blocks. Unlike `cached`, it takes no step for each."""
        try:
            with opened(self._path, self.shape) as files:
                os.utime(files.record.fd)  # a use of the file, though of no single block
                return files.vouches_for(self.shape.aligned(ranges))
        except OSError:
            return False

    def _used_ns(self, number: int, need: Need | None) -> int:
        """A kept block gets no head start, or it would linger once it is released."""
        is_ahead = need is Need.WARMER and not self._space.is_kept(self.key, number)
        return time.time_ns() + WARMED_NS * is_ahead

    def _marked(self, numbers: list[int], least: int = TORN + 1) -> set[int]:
        try:
            fd = os.open(self._path + RECORD, _READING)
        except OSError:
            return set()
        try:
            return {n for n, mark, _ in Record(fd, self.shape).slots(numbers) if mark >= least}
        except OSError:
            return set()
        finally:
            os.close(fd)

    def present(self, numbers: list[int]) -> set[int]:
        """A quick guess at `cached`, which takes no lock and changes nothing."""
        found, roots = self._marked(numbers), self._space.old_roots
        if roots:
            found |= {n for n in numbers if n not in found and format1.find(roots, self.key, n)}
        return found

    def _adopt(self, numbers: list[int]) -> None:
        """Moves blocks of format 1 here, one at a time. A kill leaves each in one place or both."""
        space = self._space
        for number in numbers if space.old_roots else ():
            if (old := format1.find(space.old_roots, self.key, number)) is None:
                continue
            if (data := format1.read(old, self.shape.length(number))) is not None:
                try:
                    self._move(old, data)
                except NoRoom as error:
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        continue
                    format1.remove(old, space.ledger)  # to make room on the disk
                    with contextlib.suppress(NoRoom):
                        self._move(old, data)
            is_removed = format1.remove(old, space.ledger)
            space.damaged += is_removed and data is None

    def _move(self, old: format1.OldBlock, data: memoryview) -> None:
        names, used_ns = (self.name, self.table), max(old.used_ns, 0)
        filling = Filling(self._space, self.shape, names, None, False, lambda _: used_ns)
        filling.fill([old.number], lambda start, stop: [data])

    def peek(self, number: int, start: int, stop: int, flags: int = 0) -> memoryview | None:
        """Those bytes of a block, or None if it is absent. Takes no lock. Raises Doubt.

        With RWF_NOWAIT as `flags`, raises what the kernel does if it would have to wait.
        """
        shape, first = self.shape, start // SEGMENT
        low, high = first * SEGMENT, min(-(-stop // SEGMENT) * SEGMENT, shape.length(number))
        slot = bytearray(SLOT.size + 4 * -(-high // SEGMENT))
        try:
            filled = _read_into(self._path + RECORD, slot, shape.slot_at(number), flags)
        except FileNotFoundError:
            filled = 0
        if SLOT.unpack_from(slot)[0] <= TORN:
            roots = self._space.old_roots
            if 0 < filled < 8 or (roots and format1.find(roots, self.key, number)):
                raise Doubt
            return None
        data = bytearray(high - low)
        try:
            filled = _read_into(self._path, data, number * shape.block_size + low, flags)
        except FileNotFoundError:
            raise Doubt from None
        view, sums = memoryview(data), slot[SLOT.size + 4 * first :]
        if filled < len(data) or checksums(shape.seed(number) + first, view) != sums:
            raise Doubt
        self._space.uses.note(self.key, number)
        return view[start - low : stop - low]

    def read_block(self, number: int, start: int, stop: int) -> memoryview | None:
        """None if the block is absent or damaged."""
        with contextlib.suppress(Doubt, OSError):
            return self.peek(number, start, stop)
        with contextlib.suppress(Doubt, OSError):
            if self.cached([number], None, trusting=False):
                return self.peek(number, start, stop)
        return None

    def read(self, start: int, stop: int) -> bytes | None:
        """None if any of it is absent or damaged."""
        parts, size, stop = [], self.shape.block_size, min(stop, self.size)
        for number in self.shape.numbers([(start, stop)]):
            at = number * size
            if (part := self.read_block(number, max(start - at, 0), min(stop - at, size))) is None:
                return None
            parts.append(part)
        return b"".join(parts)

    def has_room(self, number: int, need: Need, may_search: bool = True) -> bool:
        """Raises BlockingIOError if only a search can tell, unless it `may_search`."""
        if self._marked([number], TORN):  # it has its room, such as while another process fetches
            return True
        return self._space.has_room(self.shape, number, need, may_search)

    def fill(
        self, span: Range, fetch: Fetch, need: Need = Need.KEEPER, for_good: bool = True
    ) -> int:
        """Stores the absent blocks of `span`, and syncs them if `for_good`.

        Returns how many bytes were fetched. Raises NoRoom, and whatever `fetch` does.
        """
        self._adopt(numbers := self.shape.numbers([span]))
        names = self.name, self.table
        return Filling(
            self._space, self.shape, names, need, for_good, lambda n: self._used_ns(n, need)
        ).fill(numbers, fetch)

    def link(self, ranges: Iterable[Range], path: str | os.PathLike[str]) -> bool:
        """Gives the file the new name `path`, if it holds all of `ranges` for good.

        From then on that inode never loses a byte.
        """
        if not self.size:
            with open(path, "xb") as file:
                os.fchmod(file.fileno(), LINKED_MODE)
            return True
        self._adopt(numbers := self.shape.numbers(ranges))
        try:
            if not numbers:
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            with opened(self._path, self.shape, creating=not numbers) as files:
                right, damaged = files.check(numbers, for_good=True)
                self._space.damaged += damaged
                if len(right) < len(numbers):
                    return False
                if self.table:
                    files.record.write_names(self.name, self.table)
                files.record.write_linked_inode(files.head.inode)
                os.fchmod(files.fd, LINKED_MODE)
                # By its descriptor, since its name may lead elsewhere by now. Python follows the
                # link in /proc only if it is given a directory's descriptor, which is not used.
                os.link(f"/proc/self/fd/{files.fd}", path, src_dir_fd=files.fd)
                return True
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EBUSY, errno.ENOSPC, errno.EDQUOT, errno.EIO):
                return False
            raise
