"""The options that a mount's server process was started with, read from /proc."""

import os
from collections.abc import Container
from typing import NamedTuple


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


def server_arguments(programs: Container[str], point: str, owner: int | None) -> Arguments | None:
    """Of the newest process of one of `programs`, run by root or `owner`, that names `point`."""
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int, reverse=True):
        if (_fields(f"/proc/{pid}/comm") or [""])[0].strip() not in programs:
            continue
        words = _fields(f"/proc/{pid}/cmdline") or []
        try:
            if os.stat(f"/proc/{pid}").st_uid not in (0, owner):
                continue
            directory = os.readlink(f"/proc/{pid}/cwd")
        except PermissionError:
            directory = "/"
        except OSError:
            continue
        for word in words[1:]:
            parent, name = os.path.split(os.path.normpath(os.path.join(directory, word)))
            if name == os.path.basename(point) and os.path.realpath(parent) == os.path.dirname(
                point
            ):
                pairs = _fields(f"/proc/{pid}/environ")
                environment = pairs and dict(pair.partition("=")[::2] for pair in pairs)
                return Arguments(words, environment or None, directory, f"/proc/{pid}/exe")
    return None


def owner_of(options: tuple[str, ...]) -> int | None:
    """The user who made a FUSE mount."""
    return next((int(option[8:]) for option in options if option.startswith("user_id=")), None)
