"""The directory that a job opens in place of its table: small files, and names for large ones.

A name first points into a mount, and is then replaced by a hard link to the cached file. It knows
nothing of table formats. Whoever asks for a link says which bytes any read of it can want.
"""

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Iterator, Mapping

from ..errors import os_error
from ..ranges import Ranges
from . import Entry

# The files of a directory by their names in it, or a single file under the empty name.
Contents = Mapping[str, tuple[Entry, Ranges]]

_SHOWN, _DIRECTORIES = "view", "directories"
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 1, 2, 4, 16, 32


class View:
    """In a claim's directory, which alone decides who may enter. Methods raise OSError."""

    def __init__(self, directory: str) -> None:
        self.directory = directory

    def path(self, name: str) -> str:
        return f"{self.directory}/{_SHOWN}/{name}"

    def let_in(self, uid: int) -> None:
        """That user alone, whatever the default ACL of the cache's directory says."""
        if uid != os.geteuid():
            rules = [(_OWNER, 7, -1), (_USER, 5, uid), (_GROUP, 0, -1), (_MASK, 5, -1)]
            packed = (struct.pack("<HHI", *rule[:2], rule[2] % 2**32) for rule in rules)
            acl = struct.pack("<I", 2) + b"".join(packed) + struct.pack("<HHi", _OTHERS, 0, -1)
            os.setxattr(self.directory, "system.posix_acl_access", acl)

    def write(self, name: str, data: bytes) -> None:
        """A reader finds all of the old file or all of the new."""
        with self._replacing(name) as staged, open(staged, "xb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(data)

    def point(self, name: str, target: str) -> None:
        """Leaves a name that is there already as it is."""
        with contextlib.suppress(FileExistsError):
            os.symlink(target, self._made_room_for(f"{_SHOWN}/{name}"))

    def point_again(self, name: str, target: str) -> None:
        """Takes a link back, so that the cache may evict the file."""
        with self._replacing(name) as staged:
            os.symlink(target, staged)

    def link(self, name: str, contents: Contents) -> bool:
        """Makes `name` lead to the cache, unless that lacks any of `contents`."""
        if any(entry.missing(ranges) for entry, ranges in contents.values()):
            return False
        with contextlib.suppress(_Incomplete), self._replacing(name) as staged:
            if "" in contents:
                _link(*contents[""], staged)
            else:
                os.symlink(self._directory_of(contents), staged)
            return True
        return False

    def _directory_of(self, contents: Contents) -> str:
        """Only another symbolic link can take the place of one in a single step."""
        own = f"{_DIRECTORIES}/{os.urandom(8).hex()}"
        _make(directory := self._made_room_for(own))
        for name, (entry, ranges) in contents.items():
            _link(entry, ranges, self._made_room_for(f"{own}/{name}"))
        return directory

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        path = self._made_room_for(f"{_SHOWN}/{name}")
        staged = f"{self.directory}/staged-{os.urandom(8).hex()}"
        try:
            yield staged
            os.rename(staged, path)
        finally:  # a rename onto the same inode leaves both names
            with contextlib.suppress(FileNotFoundError):
                os.unlink(staged)

    def _made_room_for(self, name: str) -> str:
        """Follows no link, since the names may come from another user."""
        *parents, last = parts = name.split("/")
        if {"", ".", ".."} & set(parts):
            raise os_error(errno.EINVAL)
        path = self.directory
        for parent in parents:
            _make(path := f"{path}/{parent}")
        return f"{path}/{last}"


class _Incomplete(Exception):
    pass


def _link(entry: Entry, ranges: Ranges, path: str) -> None:
    if not entry.link(ranges, path):
        raise _Incomplete


def _make(directory: str) -> None:
    try:
        os.mkdir(directory)
    except FileExistsError:
        if not stat.S_ISDIR(os.lstat(directory).st_mode):
            raise os_error(errno.ENOTDIR) from None
    else:
        os.chmod(directory, 0o755)
