"""The `Source` through which one table is watched and planned."""

import os
import stat
from collections.abc import Callable, Sequence
from typing import TypeVar

from ..errors import CorruptError, PrefetchError, UnreachableError
from ..model import File, User
from ..system.source import Polling, Source, is_under
from .access import Access
from .blame import explained, store_failure
from .mounts import Mount, Mounts
from .pool import Call, alive
from .profiles import Profile
from .spread import Spread

T = TypeVar("T")
MAX_WALKED_FILES = 5_000_000


class Reader(Source):
    def __init__(
        self,
        mounts: Mounts,
        table: str,
        bases: Sequence[str] | None = None,
        user: User | None = None,
    ) -> None:
        """With `bases`, reads only on the table's mount, on configured mounts and in `bases`."""
        self.call = Call()
        self._mounts = mounts
        self._table = table
        self._bases, self._user = bases, user
        self._access = user and Access(mounts, user, table)
        self._places: dict[str, tuple[str, Mount]] = {}

    def begin(self, call: Call) -> None:
        """It serves one call at a time. Symbolic links and mounts may have moved since the last."""
        self.call, self._places = call, {}
        self._access = self._user and Access(self._mounts, self._user, self._table)

    def place(self, directory: str) -> tuple[str, Mount]:
        """The real path of `directory`, and its mount."""
        found = self._places.get(directory)
        if found is None or not found[1].alive:
            if self._access:
                self._access.enter(directory)
            real = os.path.realpath(directory)
            self._check_allowed(directory, real)
            found = self._places[directory] = real, self._mounts.holding(real)
        return found

    def mount_of(self, path: str) -> Mount:
        return self.place(path.rpartition("/")[0] or "/")[1]

    def _check_allowed(self, path: str, real: str) -> None:
        if self._bases is None or path == self._table:
            return
        table, home = self.place(self._table)
        if (
            is_under(real, table)
            or self._mounts.entry(real) == home.entry
            or self._mounts.configured(real)
            or any(is_under(real, os.path.realpath(base)) for base in self._bases)
        ):
            return
        raise UnreachableError(
            f"{self._table} refers to {real}, which is on another mount; "
            "to allow that, list it under [mounts] or in map_bases",
            path,
        )

    def stat(self, path: str) -> File:
        directory, _, name = path.rpartition("/")
        real = f"{self.place(directory or '/')[0].rstrip('/')}/{name}"
        if self._access:
            self._access.read(real)
        try:
            found = os.lstat(real)
            if stat.S_ISLNK(found.st_mode):
                real = os.path.realpath(real, strict=True)
                self._check_allowed(path, real)
                found = os.lstat(real)
        except OSError as error:
            raise explained(error, path) from None
        alive()
        if not stat.S_ISREG(found.st_mode):
            raise CorruptError(f"{path}: not a regular file", path)
        return File(path, found.st_size, found.st_mtime_ns, path if real == path else real)

    def signature(self, path: str, is_file: bool = False) -> object | None:
        if self._access:
            self._access.enter(os.path.dirname(path))
        if self._bases is not None and not path.startswith(self._table + "/"):
            self._check_allowed(path, os.path.realpath(path))
        profile = self.mount_of(path).profile
        return self._unless_absent(lambda own: profile.signature(own, is_file), path)

    def file_signature(self, path: str) -> object | None:
        return self.signature(path, is_file=True)

    def names(self, directory: str) -> list[str] | None:
        return self._unless_absent(self._to_list(directory).names, directory)

    def first_names(self, directory: str) -> tuple[list[str] | None, bool]:
        return self._unless_absent(self._to_list(directory).first_names, directory) or (None, True)

    def _to_list(self, directory: str) -> Profile:
        if self._access:
            self._access.read(directory)
        return self.place(directory)[1].profile

    def _unless_absent(self, call: Callable[[str], T], path: str) -> T | None:
        try:
            return call(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise explained(error, path) from None

    def walk(self, directory: str) -> list[File]:
        files: list[File] = []
        todo = [directory]
        while todo:
            self.place(parent := todo.pop())
            if self._access:
                self._access.read(parent)
            try:
                with os.scandir(parent) as entries:
                    for entry in sorted(entries, key=lambda entry: entry.name):
                        if entry.is_dir(follow_symlinks=False):
                            todo.append(entry.path)
                        else:
                            files.append(self.stat(entry.path))
            except OSError as error:
                raise explained(error, parent) from None
            if len(files) > MAX_WALKED_FILES:
                problem = f"over {MAX_WALKED_FILES} files, which is the limit"
                raise CorruptError(f"{directory}: {problem}", directory)
        return files

    def polling(self, directory: str) -> Polling:
        return self.place(directory)[1].profile.polling

    def read(self, file: File, start: int, stop: int) -> bytes:
        mount = self.mount_of(file.real_path)
        try:
            with mount.slots.taken(self.call):
                return self._read(mount, file, start, stop)
        except OSError as error:
            raise explained(error, file.path) from None

    def _read(self, mount: Mount, file: File, start: int, stop: int) -> bytes:
        return mount.profile.read(file, (start, stop))

    def each(self, work: Callable[[T], None], items: Sequence[T], path: Callable[[T], str]) -> None:
        by_mount: dict[Mount, list[T]] = {}
        for item in items:
            try:
                mount = self.mount_of(path(item))
            except UnreachableError:
                mount = self.place(self._table)[1]  # `work` will meet the same error
            by_mount.setdefault(mount, []).append(item)
        Spread(self.call, work).run(by_mount)

    def store_failure(self, path: str, since: float) -> PrefetchError | None:
        return store_failure(path, since)

    def mapped_bases(self, table: str) -> tuple[tuple[str, str], ...]:
        mount = self.place(table)[1]
        url = mount.profile.origin_url()
        return ((url, mount.entry.point),) if url else ()

    def fetches_whole_files(self, directory: str) -> bool:
        return self.place(directory)[1].profile.whole_files
