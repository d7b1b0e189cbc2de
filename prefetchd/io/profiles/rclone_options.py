"""The options of the rclone that serves a mount, as far as /proc shows them."""

import contextlib
import os
import pwd
import re

from ...system.mountinfo import MountEntry, current_mounts
from .arguments import Arguments, processes

_PROGRAMS = ("rclone", "rclonefs", "mount.rclone")
_COMMANDS = {"mount", "cmount", "mount2"}
_DEFAULTS = {
    "vfs-cache-mode": "off",
    "vfs-cache-max-age": "1h",
    "vfs-cache-max-size": "off",
    "vfs-read-ahead": "0",
    "vfs-read-chunk-streams": "0",
    "buffer-size": "16M",
    "dir-cache-time": "5m",
}
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SECONDS |= {"M": 30 * 86400, "y": 365 * 86400}
_FLAG_SINCE_1_68 = b"vfs_read_chunk_streams"


def _mounts_at(arguments: Arguments, point: str) -> bool:
    """Any other command may name the mount point too, and another mount as its source."""
    words, at = arguments.words, arguments.place_of(point)
    is_helper = os.path.basename(words[0]) in _PROGRAMS[1:] if words else False
    return bool(at and words[at - 1] not in _COMMANDS and (is_helper or _COMMANDS & {*words[:at]}))


class Options:
    def __init__(self, entry: MountEntry) -> None:
        self._entry = entry
        running = list(processes(_PROGRAMS, entry))
        # A bind mount is served by whatever serves the directory that it shows.
        points = [entry.point, *(m.point for m in current_mounts() if m.device == entry.device)]
        servers = (own for point in points for own in running if _mounts_at(own, point))
        self._server = next(servers, None)
        # A mount made through remote control has its options in no command line.
        self._hosts = [self._server] if self._server else [a for a in running if "rcd" in a.words]

    def get(self, name: str) -> str | None:
        """None if unknown: the option may be in an environment that we cannot read."""
        return _option(self._server, name) if self._server else None

    def size(self, name: str) -> int | None:
        text = (self.get(name) or _DEFAULTS[name]).lower()
        match = re.fullmatch(r"([0-9]+\.?[0-9]*)([bkmgtp]?)(?:i?b?)", text)
        return int(float(match[1]) * 1024 ** "bkmgtp".index(match[2] or "k")) if match else None

    def seconds(self, name: str) -> float | None:
        parts = re.findall(r"([0-9]+\.?[0-9]*)(ms|[smhdwMy]?)", self.get(name) or "")
        return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else None

    def is_1_68_or_later(self) -> bool:
        """Running another's binary for its version is unsafe; its text tells as much."""
        return self._server is not None and self._server.program_contains(_FLAG_SINCE_1_68)

    def cache_directories(self) -> list[str]:
        """Where its cache may be, the likeliest first."""
        found = []
        for host in self._hosts:
            environment = host.environment or {}
            home = environment.get("HOME")
            caches = environment.get("XDG_CACHE_HOME") or (home and f"{home}/.cache")
            default = f"{caches or environment.get('TMPDIR', '/tmp')}/rclone"
            found.append(os.path.join(host.directory, _option(host, "cache-dir") or default))
        with contextlib.suppress(KeyError):
            found.append(f"{pwd.getpwuid(self._entry.owner or 0).pw_dir}/.cache/rclone")
        return list(dict.fromkeys([*found, "/tmp/rclone"]))


def _option(arguments: Arguments, name: str) -> str | None:
    given, environment = arguments.get(name), arguments.environment
    if given is not None or environment is None:
        return given
    return environment.get(f"RCLONE_{name.upper().replace('-', '_')}", _DEFAULTS.get(name))
