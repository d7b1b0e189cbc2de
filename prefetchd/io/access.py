"""What another user may read, judged as the kernel would: by owners, modes and POSIX ACLs."""

import errno
import os
import stat
import struct

from ..errors import DeniedError, from_os_error
from ..model import User
from .mounts import Mounts

_ACL = "system.posix_acl_access"
_USER, _OWN_GROUP, _GROUP, _MASK = 2, 4, 8, 16


def _acl(path: str) -> list[tuple[int, int, int]]:
    try:
        return list(struct.iter_unpack("<HHI", os.getxattr(path, _ACL)[4:]))
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        return []


def _rights(user: User, path: str) -> list[int]:
    """The sets of rights that apply. Any one will do."""
    found = os.stat(path)
    if found.st_uid == user.uid:
        return [found.st_mode >> 6 & 7]
    acl = _acl(path) or [(_OWN_GROUP, found.st_mode >> 3 & 7, 0)]
    mask = next((rights for tag, rights, _ in acl if tag == _MASK), 7)
    named = [rights for tag, rights, id_ in acl if tag == _USER and id_ == user.uid]
    groups = (
        (found.st_gid if tag == _OWN_GROUP else id_, rights)
        for tag, rights, id_ in acl
        if tag in (_OWN_GROUP, _GROUP)
    )
    shared = [rights for group, rights in groups if group in user.groups]
    return [rights & mask for rights in named or shared] or [stat.S_IMODE(found.st_mode) & 7]


class Access:
    """Every refusal is the same, so that it tells nothing of what is there."""

    def __init__(self, mounts: Mounts, user: User, table: str) -> None:
        self._mounts, self._user, self._table = mounts, user, table
        self._entered: set[str] = set()

    def enter(self, directory: str) -> None:
        """From the top down, both as it is written and where its links lead."""
        if directory not in self._entered:
            self._descend(directory)
            self._descend(os.path.realpath(directory))
            self._entered.add(directory)

    def _descend(self, directory: str) -> None:
        names = directory.split("/")
        for depth in range(1, len(names) + 1):
            self._require("/".join(names[:depth]) or "/", os.X_OK)

    def read(self, path: str) -> None:
        self.enter(os.path.dirname(path))
        if os.path.islink(path):
            self.enter(os.path.dirname(os.path.realpath(path)))
        self._require(path, os.R_OK)

    def _require(self, path: str, wanted: int) -> None:
        user = self._user
        entry = self._mounts.entry(os.path.realpath(path))
        is_shut = entry.is_fuse and entry.owner != user.uid and "allow_other" not in entry.options
        try:
            if not is_shut and (user.uid == 0 or any(r & wanted for r in _rights(user, path))):
                return
        except (FileNotFoundError, NotADirectoryError):
            return  # which the user could find out too
        except OSError as error:
            raise from_os_error(error, self._table) from None
        problem = "you may not read this table, so the daemon will not read it for you"
        raise DeniedError(f"{self._table}: {problem}", self._table)
