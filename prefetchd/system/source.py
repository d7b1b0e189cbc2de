"""What `watch` and `plan` may ask of a filesystem. Every failure is a `PrefetchError`."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

from ..errors import CorruptError, PrefetchError, ReadError, UsageError
from ..model import File, FilePlan
from ..ranges import Range, total
from ..settings.units import format_size

T = TypeVar("T")
Reads = Callable[[str], Mapping[str, Sequence[Range]]]  # of the files in a directory, by name


class Polling(NamedTuple):
    """Which cheap signs of a commit a mount gives. With neither, only a listing tells."""

    may_probe: bool  # asking for an absent name does not make the mount remember its absence
    directory_times: bool  # a new entry changes its directory's times
    is_priced: bool = False  # each question is a request to a bucket, and a listing is many


class Source(Protocol):
    """One that does not warm inherits `expect`, `planned` and `require`, which do nothing."""

    def stat(self, path: str) -> File:
        """The regular file at `path`."""

    def signature(self, path: str) -> object | None:
        """A value that changes when `path` does, past the kernel's caches. None if absent."""

    def file_signature(self, path: str) -> object | None:
        """The same for what cannot be a directory, which saves a bucket's listing."""
        return self.signature(path)

    def names(self, directory: str) -> list[str] | None:
        """The entries of `directory`, or None if there is none."""

    def first_names(self, directory: str) -> tuple[list[str] | None, bool]:
        """At least those that sort first, and whether that is all."""
        return self.names(directory), True

    def walk(self, directory: str) -> list[File]:
        """Every regular file under `directory`."""

    def polling(self, directory: str) -> Polling: ...

    def read(self, file: File, start: int, stop: int) -> bytes: ...

    def each(self, work: Callable[[T], None], items: Sequence[T], path: Callable[[T], str]) -> None:
        """Runs `work` on all items at once, within the limit of the mount that holds each."""

    def fetches_whole_files(self, directory: str) -> bool:
        """Whether reading a footer there costs as much as reading its file."""

    def for_lance(self, path: str) -> str:
        """Where pylance should open `path`, so that its reads are cached too."""
        return path

    def store_failure(self, path: str, since: float) -> PrefetchError | None:
        """Why the store failed a read of pylance's at `for_lance(path)`, if that is known."""
        return None

    def mapped_bases(self, table: str) -> tuple[tuple[str, str], ...]:
        """The URLs that the table's mount is known to show, each with its path."""
        return ()

    def budget(self, table: str) -> int | None:
        """The most that the cache of the table's mount may keep, if that is known."""
        return None

    def cost(self, plan: FilePlan) -> int:
        """What reading it takes up in the cache."""
        return total(plan.ranges)

    def expect(self, size: int) -> None:
        """Promises that the plan under way needs at most `size` more bytes."""
        return

    def planned(self, plans: Iterable[FilePlan]) -> None:
        """Announces, from inside `each`, files that are sure to be in the finished plan."""
        return

    def require(self, plans: Callable[[], Iterable[FilePlan]]) -> None:
        """Planning is about to fetch all of these. A source that warms may end the plan here,
        to warm them within its limits, and then plan again."""
        return


@contextmanager
def blaming_the_store(source: Source, path: str) -> Iterator[None]:
    """Through a mount, pylance learns only an errno."""
    since = time.time()
    try:
        yield
    except (CorruptError, ReadError, UsageError) as error:
        raise source.store_failure(path, since) or error from None


def exists(source: Source, path: str) -> bool:
    """Asks in a way that does not make the mount remember an absence."""
    directory, _, name = path.rpartition("/")
    if source.polling(directory or "/").may_probe:
        return source.signature(path) is not None
    return name in (source.names(directory or "/") or [])


def check_size(file: File, limit: int, what: str) -> None:
    if file.size > limit:
        sizes = f"{format_size(file.size)}, over the limit of {format_size(limit)}"
        raise CorruptError(f"{file.path}: this {what} is {sizes}", file.path)


def read_json_object(source: Source, file: File, limit: int, what: str) -> dict[str, Any]:
    check_size(file, limit, what)
    try:
        value = json.loads(source.read(file, 0, file.size))
    except (ValueError, RecursionError) as error:
        raise CorruptError(f"{file.path}: this {what} is not JSON ({error})", file.path) from None
    if not isinstance(value, dict):
        raise CorruptError(f"{file.path}: this {what} is not a JSON object", file.path)
    return value


def inside(directory: str, name: str, named_by: str) -> str:
    """`directory/name`, where `name` comes from the file `named_by` and must stay inside."""
    parts = name.split("/")
    if not parts[0] or ".." in parts or "\0" in name or not _encodable(name):
        problem = f'the name "{name[:200]}" does not lie inside {directory}'
        raise CorruptError(f"{named_by}: {problem}", named_by)
    return f"{directory}/{name}"


def _encodable(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= char <= "\udfff" for char in name)


def is_under(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")
