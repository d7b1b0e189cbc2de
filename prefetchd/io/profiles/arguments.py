"""The options that a mount's server process was started with, read from /proc."""

import contextlib
import os
import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from ...system.mountinfo import MountEntry


class Arguments(NamedTuple):
    words: list[str]
    environment: dict[str, str] | None  # None if the process is another user's
    directory: str
    program: str  # a path through which its executable can be read

    def program_contains(self, text: bytes) -> bool:
        """False too if it cannot be read."""
        try:
            with open(self.program, "rb", buffering=0) as file:
                previous = b""
                while chunk := file.read(1 << 20):
                    if text in chunk or text in previous + chunk[: len(text)]:
                        return True
                    previous = chunk[-len(text) :]
        except OSError:
            pass
        return False

    def place_of(self, point: str) -> int | None:
        """Which word names the directory `point`."""
        for at, word in enumerate(self.words[1:], 1):
            parent, name = os.path.split(os.path.normpath(os.path.join(self.directory, word)))
            if name == os.path.basename(point) and os.path.realpath(parent) == os.path.dirname(
                point
            ):
                return at
        return None

    def get(self, name: str) -> str | None:
        """The last value of `--name value`, `--name=value` or `-o name=value`; "" for a switch."""
        found = None
        for at, word in enumerate(self.words):
            following = self.words[at + 1] if at + 1 < len(self.words) else ""
            flag, equals, value = word.partition("=")
            if flag.replace("_", "-") == f"--{name}":
                found = value if equals else "" if following.startswith("--") else following
            elif word.startswith("-o"):
                for option in (word[2:] or following).split(","):
                    key, _, value = option.partition("=")
                    found = value if key.replace("_", "-") == name else found
        return found


def _fields(path: str) -> list[str] | None:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read()).rstrip("\0").split("\0")
    except OSError:
        return None


def processes(programs: Container[str], entry: MountEntry) -> Iterator[Arguments]:
    """Those of `programs` that could serve `entry`, newest first."""
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int, reverse=True):
        if (_fields(f"/proc/{pid}/comm") or [""])[0].strip() not in programs:
            continue
        try:
            if os.stat(f"/proc/{pid}").st_uid not in (0, entry.owner) or _serves_another(
                pid, entry
            ):
                continue
            directory = os.readlink(f"/proc/{pid}/cwd")
        except PermissionError:
            directory = "/"
        except OSError:
            continue
        words, pairs = (_fields(f"/proc/{pid}/{name}") for name in ("cmdline", "environ"))
        environment = pairs and dict(pair.partition("=")[::2] for pair in pairs)
        yield Arguments(words or [], environment or None, directory, f"/proc/{pid}/exe")


def _serves_another(pid: str, entry: MountEntry) -> bool:
    """Recent kernels say which connection each descriptor of /dev/fuse belongs to."""
    served = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/{pid}/fd/{fd}") == "/dev/fuse":
                details = (_fields(f"/proc/{pid}/fdinfo/{fd}") or [""])[0]
                served.update(re.findall(r"fuse_connection:\s*(\d+)", details))
    return bool(served) and entry.device.partition(":")[2] not in served


def server_arguments(programs: Container[str], entry: MountEntry) -> Arguments | None:
    found = processes(programs, entry)
    return next((own for own in found if own.place_of(entry.point) is not None), None)
