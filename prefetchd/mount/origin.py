"""What the mount asks of its origin, be that a directory or a bucket."""

import os
from collections.abc import Mapping
from typing import NamedTuple, Protocol

Path = tuple[bytes, ...]  # names, from the origin's root
ACL = b"system.posix_acl_access"


def unused_name() -> str:
    return f".prefetchd-ping-{os.urandom(8).hex()}"


class Entry(NamedTuple):
    mode: int
    nlink: int
    uid: int
    gid: int
    size: int
    atime_ns: int
    mtime_ns: int
    ctime_ns: int
    serial: int | str  # its inode number, or its ETag
    link: bytes | None = None
    acl: bytes | None = None
    is_guess: bool = False  # the origin did not tell enough, so it is to be asked again


class Listing(NamedTuple):
    entries: Mapping[bytes, Entry | None]
    is_all: bool = True
    pages: int = 1


class Origin(Protocol):
    """Methods may block, so they run in threads. They raise OSError."""

    name: str
    is_bucket: bool  # then a listing tells all about each file, and each answer is the store's

    def look(self, path: Path, known: Entry | None, is_file: bool = False) -> Entry:
        """With `is_file`, a directory of that name may be overlooked."""

    def ping(self, directory: Path) -> None:
        """Asks something cheap that no cache can answer."""

    def listing(self, path: Path, known: dict[bytes, bool], is_first: bool) -> Listing:
        """`known` names, each with whether it is a directory, may be answered with None.

        With `is_first`, those that sort first will do.
        """

    def sample(self, path: Path, pages: float, seconds: float) -> Listing:
        """The files of a directory that so many requests show in time."""

    def read(self, path: Path, entry: Entry, start: int, stop: int) -> memoryview:
        """Valid until this thread's next read. Raises ESTALE if the file is not that entry's."""

    def identity(self, path: Path, entry: Entry, block_size: int) -> object:
        """What the names of a file's cached blocks are made from. Never blocks."""

    def name_of(self, path: Path) -> str:
        """Its URL or path at the origin. Never blocks."""

    def facts(self) -> dict[str, object]:
        """For the statistics, such as the causes that readers were not told. Never blocks."""
