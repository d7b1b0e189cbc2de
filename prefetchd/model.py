"""The values that the parts of prefetchd hand each other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from .errors import PrefetchError
from .ranges import Range, Ranges, total

SCHEMA = 1
REPORT_KEYS = (
    *("table", "opened", "planned_bytes", "admitted_bytes", "fetched_bytes"),
    *("already_cached_bytes", "seconds_to_warm", "unselected"),
)
State = Literal[
    "waiting", "warming", "warm", "partial", "over_budget", "stalled", "paused", "failed"
]


class Reference(NamedTuple):
    """Which version of a table: a number, a tag, or else the latest of a branch or of main."""

    version: int | None = None
    tag: str | None = None
    branch: str | None = None


class User(NamedTuple):
    uid: int
    groups: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Selection:
    """Which part of which version is wanted. `options.py` explains each field."""

    columns: tuple[str, ...] = ()
    exclude_columns: tuple[str, ...] = ()
    missing_columns: str = "error"
    version: int | None = None
    tag: str | None = None
    branch: str | None = None
    blobs: bool = True
    indices: bool = False
    manifest_only: bool = False
    map_bases: tuple[tuple[str, str], ...] = ()
    reader_block_size: int = 4096
    newest: int | None = None
    where: str | None = None
    shard: tuple[int, int] | None = None
    ranks_per_node: int = 1
    shuffle_seed: int | None = None
    epoch: int = 0
    since: str | None = None
    until: str | None = None
    partial: bool = False
    user: User | None = None  # for a job's own: only files that this user may read are touched
    staged: float | None = None  # in place of a version's files: those unlisted for up to so long
    for_view: bool = False  # the job reads a view, whose unit is a top-level column

    @property
    def reference(self) -> Reference:
        return Reference(self.version, self.tag, self.branch)


@dataclass(frozen=True, slots=True)
class Limits:
    """How one mount may be used. None leaves the choice to the mount's profile."""

    concurrency: int | None = None
    rate: int | None = None  # bytes a second
    block_size: int | None = None
    pad: int | None = None
    budget: int | None = None
    stall_after: float = 60.0
    refresh: float = 1800.0
    job_budget: int | None = None


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    path: str  # absolute; may be a glob
    selection: Selection
    priority: int = 0
    literal: bool = False  # whether `path` is no glob, whatever characters it has
    staged: float | None = None  # for how long files that no manifest lists are warmed too

    @property
    def is_job(self) -> bool:
        """A job's own selection. It follows nothing: only held and awaited versions are warmed."""
        return self.selection.user is not None

    @property
    def is_glob(self) -> bool:
        return not self.literal and has_wildcard(self.path)


def has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


# A plan holds one File and one FilePlan for each of up to a million files: tuples are lighter.
class File(NamedTuple):
    """A regular file as it was when we looked. A replaced file is a different value."""

    path: str
    size: int
    mtime_ns: int
    real_path: str


class FilePlan(NamedTuple):
    """The exact bytes wanted from one file."""

    file: File
    ranges: Ranges

    @classmethod
    def whole(cls, file: File) -> "FilePlan":
        return cls(file, ((0, file.size),) if file.size else ())

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def size(self) -> int:
        return self.file.size


class Overhead(NamedTuple):
    """What a cache's disk takes beyond the bytes of its blocks."""

    budget: str  # the one that stands for that disk
    of: Callable[[Ranges], int]  # some whole blocks of one file


NO_OVERHEAD = Overhead("", lambda _: 0)


class Want(NamedTuple):
    """What one cache must hold for the planned bytes of one file."""

    cache: int
    file: File
    ranges: Ranges
    cover: Ranges  # what must be cached for reads of `ranges` not to wait for the store
    footprint: Ranges  # what the cache holds once `cover` is fetched
    movable: bool = False  # a pointer, such as a tag: once it has moved on, it need not be cached


class Piece(NamedTuple):
    """One fetch."""

    span: Range
    cost: int  # what it takes of the rate before it starts
    again: bool = False  # it was read before, so the kernel may have its pages


class Snapshot(NamedTuple):
    """One version of a table, as found by `watch`."""

    format: str
    root: str  # the directory that holds this version: the table's, or a branch's
    version: int
    commit: File  # the manifest, or the log entry
    pointers: tuple[File, ...] = ()  # what else opening it reads: tags, CURRENT
    branch: str | None = None


class Steps(NamedTuple):
    """A plan's bytes in the order in which to admit them. It may be cut after any step."""

    files: tuple[tuple[FilePlan, ...], ...] = ()
    narrow: int = 0  # how many of the first steps hold only metadata and narrow columns


@dataclass(frozen=True, slots=True)
class Plan:
    """The bytes that a job's reads of one version need."""

    table: str
    version: int
    files: tuple[FilePlan, ...]
    table_bytes: int
    warnings: tuple[str, ...] = ()
    columns: tuple[tuple[str, int], ...] = ()  # the data bytes of each selected column
    share: str | None = None  # which fragments or segments were chosen, and why
    complete: bool = True  # False if the job may read bytes that are not listed
    unreachable: PrefetchError | None = None
    valid_seconds: float | None = None  # when a moving time window outdates this plan
    steps: Steps = Steps()  # noqa: RUF009 (a tuple); only for a partial selection
    cache_bytes: int = 0  # what it takes up in the cache of its mount
    budget_bytes: int | None = None  # what that cache has for it, if known

    @property
    def fits(self) -> bool | None:
        return None if self.budget_bytes is None else self.cache_bytes <= self.budget_bytes

    @property
    def bytes(self) -> int:
        return sum(total(file.ranges) for file in self.files)

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "table": self.table,
            "version": self.version,
            "bytes": self.bytes,
            "table_bytes": self.table_bytes,
            "cache_bytes": self.cache_bytes,
            "budget_bytes": self.budget_bytes,
            "fits": self.fits,
            "complete": self.complete,
            "share": self.share,
            "columns": [{"name": name, "bytes": size} for name, size in self.columns],
            "warnings": list(self.warnings),
            "files": [
                {"path": f.path, "size": f.size, "ranges": list(map(list, f.ranges))}
                for f in self.files
            ],
        }


class _Opened(NamedTuple):
    path: str
    version: int | None  # None only if the table is uncached, and Lance could not tell
    branch: str | None = None


class Table(_Opened):
    """What a job is to open. Each key of `report()` is an attribute too."""

    report: Callable[[], dict[str, Any]] = dict

    def __getattr__(self, name: str) -> Any:
        if name in REPORT_KEYS:
            return self.report().get(name)
        raise AttributeError(f"'Table' object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process has the figures as they stood."""
        return {"report": partial(dict, self.report())}


class TableStatus(NamedTuple):
    """One table, as `status` shows it."""

    name: str
    path: str
    state: State = "waiting"
    target_version: int | None = None
    warm_version: int | None = None
    planned_bytes: int = 0
    done_bytes: int = 0
    verified: bool = False
    error: PrefetchError | None = None
    warnings: tuple[str, ...] = ()
    branch: str | None = None
    share: str | None = None
    cache_bytes: int = 0  # what the plan takes up in the cache, and so of the budget
    shortfall_bytes: int = 0
    missing_bytes: int | None = None  # what the last pass found absent; None without evidence
    bytes_per_second: int | None = None
    seconds_left: int | None = None
    why_unverified: str | None = None  # for a table that is warm and not verified
    admitted_bytes: int = 0  # of the planned ones
    staged_bytes: int = 0  # warmed in files that no manifest lists yet

    @property
    def version(self) -> int | None:
        """For a job to open, once a wait has been answered with this."""
        return self.target_version if self.state == "partial" else self.warm_version

    def to_json(self) -> dict[str, Any]:
        error = self.error.to_json() if self.error else None
        return self._asdict() | {"error": error, "warnings": list(self.warnings)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "TableStatus":
        known = cls(**{key: data[key] for key in cls._fields if key in data})
        error = PrefetchError.from_json(data["error"]) if data["error"] else None
        return known._replace(error=error, warnings=tuple(known.warnings))
