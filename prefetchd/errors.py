"""Typed errors. The type decides the exit code and whether a retry can help."""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False  # importing `typing` would cost `status` a fifth of its time
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any


class PrefetchError(Exception):
    """Anything that prefetchd reports instead of crashing."""

    kind = "internal"
    exit_code = 1
    retryable = True

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message, path)
        self.message = message
        self.path = path

    def __str__(self) -> str:
        return self.message

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.args == self.args

    def __hash__(self) -> int:
        return hash(self.args)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "message": self.message,
            "path": self.path,
            "retryable": self.retryable,
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> PrefetchError:
        return KINDS.get(data["kind"], PrefetchError)(data["message"], data["path"])


class ReadError(PrefetchError):
    kind = "read_failed"


class NotCachedError(PrefetchError):
    """The reads succeeded, or would, but the cache does not keep them."""

    kind, retryable = "not_cached", False


class UnverifiedError(PrefetchError):
    kind, retryable = "unverified", False


class UsageError(PrefetchError):
    kind, exit_code, retryable = "usage", 2, False


class ConfigError(UsageError):
    kind = "config"


class ColumnError(UsageError):
    kind = "column"


class DeniedError(UsageError):
    kind = "denied"


class CacheError(UsageError):
    """A job's cache cannot be used at all."""

    kind = "cache"


class TimedOutError(PrefetchError):
    kind, exit_code = "timeout", 3


class OverBudgetError(PrefetchError):
    kind, exit_code, retryable = "over_budget", 4, False


class MountError(PrefetchError):
    kind, exit_code = "mount_unavailable", 5


class StoreError(MountError):
    """A store gives an answer that no retry mends."""


class StoreDownError(MountError):
    """A store kept failing for as long as it was tried."""


class StalledError(PrefetchError):
    kind, exit_code = "stalled", 5


class DaemonError(PrefetchError):
    kind, exit_code = "daemon_unavailable", 5


class NoDaemonError(DaemonError):
    """None listens at the socket."""


class NotYetError(PrefetchError):
    """A table, tag, branch or version that is absent now and may yet appear."""

    kind, exit_code = "missing", 6


class VersionGoneError(PrefetchError):
    kind, exit_code, retryable = "version_gone", 6, False


class BadFileError(PrefetchError):
    """A file that a version needs cannot be used. On a lagging mount that can pass."""

    kind, exit_code = "unreadable", 6


class FileMissingError(BadFileError):
    kind = "file_missing"


class CorruptError(BadFileError):
    kind = "corrupt"


class ReplacedError(BadFileError):
    kind = "replaced"


class RefusedError(BadFileError):
    """A store does not let these keys read it."""

    kind, exit_code = "refused", 5


class UnsupportedError(BadFileError):
    kind = "unsupported"


class UnreachableError(PrefetchError):
    """Part of a table lies where this node cannot, or may not, read."""

    kind, exit_code = "unreachable", 6


KINDS: dict[str, type[PrefetchError]] = {
    value.kind: value
    for value in list(globals().values())
    if isinstance(value, type) and issubclass(value, PrefetchError) and "kind" in vars(value)
}

_DEAD_MOUNT = {errno.ENOTCONN, errno.ECONNABORTED, errno.ENODEV, errno.EHOSTDOWN}


def os_error(number: int) -> OSError:
    """As a failed call would raise it, so ENOENT gives a FileNotFoundError."""
    return OSError(number, os.strerror(number))


def from_os_error(error: OSError, path: str) -> PrefetchError:
    """What a failed call on `path`, a part of some table, means."""
    reason = f"{path}: {error.strerror or error}"
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
        return FileMissingError(
            f"{reason}; it was removed, or the mount does not show it yet", path
        )
    if error.errno in _DEAD_MOUNT:
        return MountError(f"{reason}; the mount has died, so mount it again", path)
    if error.errno in (errno.EACCES, errno.EPERM):
        fix = "let this user read it (another user's FUSE mount needs allow_other)"
        return BadFileError(f"{reason}; {fix}", path)
    if error.errno in (errno.ELOOP, errno.ENAMETOOLONG, errno.EISDIR):
        return CorruptError(reason, path)
    return ReadError(f"{reason}; see the mount's log", path)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, else a few of them."""
    from difflib import get_close_matches

    by_lower = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(word.lower()[:100], by_lower, n=1):
        return f'did you mean "{by_lower[near[0]]}"?'
    names = list(by_lower.values())
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return f"choose from {', '.join(names[:12])}{more}" if names else "there are none"
