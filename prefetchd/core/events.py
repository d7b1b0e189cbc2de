"""What happens to the core. `call` is the id of the command that an event answers."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import PrefetchError
from ..model import NO_OVERHEAD, Overhead, Piece, Reference, Snapshot, Want
from ..ranges import Range, Ranges
from .requests import Forget, Setup, Wait


class Mounted(NamedTuple):
    """A cache was met for the first time, or what is known of it has changed."""

    cache: int  # one mounting: mounting it again gives another number
    concurrency: int
    rate: int | None
    budgets: tuple[tuple[str, int], ...]  # each that its blocks count against: a name, and bytes
    lag_seconds: float  # how much later than its manifest a file may show
    blind: str | None  # why it gives no evidence, if it gives none
    sweeps: bool = False  # it evicts some time after it has filled, so too late for a check
    warning: str | None = None
    keeps: bool = False  # it can be told which blocks not to evict
    advice: str | None = None  # what helps a partial table, if it cannot
    overhead: Overhead = NO_OVERHEAD


class Unmounted(NamedTuple):
    cache: int


class Changed(NamedTuple):
    """A poll or a hint says that a table may have a new version."""

    path: str


class Silent(NamedTuple):
    """All that has waited for a mount for too long just now."""

    calls: frozenset[int]
    paths: frozenset[str]  # the tables whose poll hangs


class Discovered(NamedTuple):
    call: int
    paths: Sequence[str]
    cpu_seconds: float


class Sighting(NamedTuple):
    snapshot: Snapshot
    cache: int
    pointers: tuple[Want, ...]  # for the snapshot's pointers, which no plan includes
    age_seconds: float  # since the commit, or the move of the tag

    def is_same(self, other: "Sighting") -> bool:
        """Whatever its age."""
        return self._replace(age_seconds=other.age_seconds) == other


class Looked(NamedTuple):
    call: int
    found: Mapping[Reference, Sighting | PrefetchError]


class Expected(NamedTuple):
    """The plan under way will announce at most `size` bytes."""

    call: int
    size: int


class Found(NamedTuple):
    """Files that are sure to be in the plan under way, each with what the planner read of it."""

    call: int
    wants: Sequence[tuple[Want, Ranges]]
    read_bytes: int
    missing_bytes: int | None


class Outline(NamedTuple):
    """A plan, less its files."""

    warnings: tuple[str, ...] = ()
    share: str | None = None
    complete: bool = True
    unreachable: PrefetchError | None = None
    valid_seconds: float | None = None
    interim: bool = False  # only what the planner must read to go on, such as a filter's columns
    steps: tuple[int, ...] = ()  # for a partial selection: after how many wants it may be cut
    narrow_steps: int = 0


class Planned(NamedTuple):
    call: int
    wants: Sequence[Want]
    outline: Outline


class Seen(NamedTuple):
    """What a look in the cache says of some ranges of one file."""

    absent: Ranges | None  # None without evidence
    pieces: Sequence[Piece] = ()  # the reads that are still needed
    error: PrefetchError | None = None


class Checked(NamedTuple):
    """Answers `Survey` and `Check`, with one entry for each of their files."""

    call: int
    seen: Sequence[Seen]


class Fetched(NamedTuple):
    call: int
    span: Range
    last: bool


class Asked(NamedTuple):
    """A call is about to fetch `cost` more bytes, and waits for a `Permit` with this ticket."""

    call: int
    ticket: int
    cache: int
    cost: int


class Sensed(NamedTuple):
    call: int
    sign: object  # differs from the last one if the cache has evicted anything since


class Kept(NamedTuple):
    call: int


class Failed(NamedTuple):
    call: int
    error: PrefetchError | None  # None if it was cancelled


Progress = Expected | Found | Asked
Result = Discovered | Looked | Planned | Checked | Fetched | Sensed | Kept | Failed
Event = Setup | Wait | Forget | Mounted | Unmounted | Changed | Silent | Progress | Result
