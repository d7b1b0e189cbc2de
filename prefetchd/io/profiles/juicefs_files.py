"""JuiceFS's own files: `.config` and `.stats` at its root, and `.control` in any directory."""

import errno
import json
import os
import re
import struct
import time
from collections.abc import Callable
from typing import Any, NamedTuple

CHUNK_BYTES = 64 << 20
_INFO = 1003  # the text form; the JSON form (1005) also sends a HEAD request to the store
_CACHE = 1004
_FETCHED = re.compile(rb"^juicefs_object_request_data_bytes_GET\S* (\S+)$", re.MULTILINE)
_COUNTER = re.compile(rb"^juicefs_blockcache_(\w+) (\S+)$", re.MULTILINE)
_OBJECT = re.compile(
    r"^\t(\d+):\t(?:(?:[^\t]*/)?(chunks/[^\t]+))?\t(\d+)\t(\d+)\t(\d+)$", re.MULTILINE
)
_FIRST_OWN_INODE = 0x7FFFFFFF00000000
_ANSWER_SECONDS = 45.0
_ABSENT = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)


class Block(NamedTuple):
    """The part of a file that one object in the store holds."""

    start: int
    stop: int
    key: str  # chunks/.../<slice>_<index>_<size>, or empty if not known
    size: int  # of the whole object


class Summary(NamedTuple):
    slices: int
    missing_bytes: int


class Counters(NamedTuple):
    miss: int
    miss_bytes: int
    drops: int
    evicts: int
    hits: int
    hit_bytes: int
    writes: int
    bytes: int  # that the cache holds


def _open(directory: str, name: str, flags: int) -> int | None:
    try:
        fd = os.open(own_file(directory, name) or "", flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return None
    if os.fstat(fd).st_ino >= _FIRST_OWN_INODE:
        return fd
    os.close(fd)  # the mount has gone from under it
    return None


def own_file(directory: str, name: str) -> str | None:
    """A user's file may have the same name, but never such an inode number."""
    for path in (f"{directory}/.{name}", f"{directory}/.jfs.{name}"):  # with --prefix-internal
        try:
            if os.lstat(path).st_ino >= _FIRST_OWN_INODE:
                return path
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
    return None


def _contents(point: str, name: str) -> bytes | None:
    if (fd := _open(point, name, os.O_RDONLY)) is None:
        return None
    with open(fd, "rb", buffering=0) as file:
        return b"".join(iter(lambda: file.read(1 << 16), b""))


def read_config(point: str) -> dict[str, Any] | None:
    """None for any user but the one who mounted."""
    try:
        config = json.loads(_contents(point, "config") or b"null")
    except ValueError:
        return None
    return config if isinstance(config, dict) and "Chunk" in config else None


def read_counters(point: str) -> Counters | None:
    found = dict(_COUNTER.findall(_contents(point, "stats") or b""))
    try:
        return Counters(*(int(float(found[name.encode()])) for name in Counters._fields))
    except (KeyError, ValueError):
        return None


def read_fetched(point: str) -> int:
    """The bytes that it has had from its store."""
    return sum(int(float(size)) for size in _FETCHED.findall(_contents(point, "stats") or b""))


def can_ask(point: str) -> bool:
    """Asking is a write to `.control`, which a read-only mount refuses."""
    if (fd := _open(point, "control", os.O_RDWR)) is not None:
        os.close(fd)
    return fd is not None


def _ask(point: str, command: int, body: bytes, answer: Callable[[bytes], bytes | None]) -> bytes:
    """Sends a request, and reads until `answer` finds one in the reply. Empty if there is none."""
    if (fd := _open(point, "control", os.O_RDWR)) is None:
        return b""
    try:
        os.write(fd, struct.pack(">II", command, len(body)) + body)
        reply, pause, deadline = b"", 0.0002, time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            if more := os.read(fd, 1 << 16):
                if (found := answer(reply := reply + more)) is not None:
                    return found
            elif len(reply) == 1:  # an errno: this JuiceFS does not know the request
                return b""
            else:  # not ready yet
                time.sleep(pause := min(pause * 1.5, 0.05))
        return b""
    finally:
        os.close(fd)


def _sized(reply: bytes) -> bytes | None:
    return (
        reply[4:]
        if len(reply) >= 4 + int.from_bytes(reply[:4], "big") and len(reply) >= 4
        else None
    )


def _after_progress(reply: bytes) -> bytes | None:
    while reply[:1] == b"\xfe":
        reply = reply[17:]
    return _sized(reply[1:]) if reply[:1] == b"\xff" else b"" if reply else None


def _check(point: str, name: bytes) -> Any:
    threads, in_background, only_check = 1, 0, 2
    body = struct.pack(f">I{len(name)}sHBB", len(name), name, threads, in_background, only_check)
    try:
        return json.loads(_ask(point, _CACHE, body, _after_progress))
    except ValueError:
        return None


def can_check(point: str, config: dict[str, Any] | None) -> bool:
    """Before 1.2 JuiceFS takes a check for a warmup, and would fetch the whole file."""
    if release := re.match(r"(\d+)\.(\d+)", (config or {}).get("Version", "")):
        return (int(release[1]), int(release[2])) >= (1, 2)
    return _check(point, b"/.prefetchd-asks-about-no-file") is not None


def read_summary(point: str, inode: int) -> Summary | None:
    """What `juicefs warmup --check` says of a file. Only if `can_check`."""
    found = _check(point, f"inode:{inode}".encode())
    try:
        return Summary(found["SliceCount"], found["MissBytes"]) if found["FileCount"] else None
    except (LookupError, TypeError):
        return None


def read_layout(point: str, inode: int, size: int) -> list[Block] | None:
    """The objects of a file in order, as `juicefs info` lists them. Holes have none.

    To answer, JuiceFS lists the file's whole directory.
    """
    reply = _ask(point, _INFO, struct.pack(">QBB", inode, 0, 0), _sized)
    _, listed, text = reply.decode(errors="replace").rpartition("\nobjects:\n")
    blocks, position = [], 0
    for chunk, key, whole, _, length in _OBJECT.findall(text):
        position = max(position, int(chunk) * CHUNK_BYTES)
        if key and position < size:
            stop = min(position + int(length), size)
            blocks.append(Block(position, stop, key, int(whole)))
        position += int(length)
    return blocks if listed and position >= size else None
