"""JuiceFS's own files at the root of a mount: `.config`, `.stats` and `.control`."""

import errno
import json
import os
import re
import struct
import time
from typing import Any, NamedTuple

CHUNK_BYTES = 64 << 20
_INFO = 1003  # the text form; the JSON form (1005) also sends a HEAD request to the store
_COUNTER = re.compile(rb"^juicefs_blockcache_(miss|miss_bytes|drops|evicts) (\S+)$", re.MULTILINE)
_OBJECT = re.compile(r"^\t(\d+):\t(?:[^\t]*?(chunks/[^\t]+))?\t(\d+)\t(\d+)\t(\d+)$", re.MULTILINE)
_ABSENT = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)


class Block(NamedTuple):
    """The part of a file that one object in the store holds."""

    start: int
    stop: int
    key: str  # chunks/.../<slice>_<index>_<size>
    size: int  # of the whole object
    skipped: int  # bytes of the object before `start`, which a later write has replaced


class Counters(NamedTuple):
    miss: int
    miss_bytes: int
    drops: int
    evicts: int


def _open(directory: str, name: str, flags: int) -> int | None:
    for prefix in (".", ".jfs."):  # the second with --prefix-internal
        try:
            return os.open(f"{directory}/{prefix}{name}", flags)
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


def can_ask(point: str) -> bool:
    """Asking is a write to `.control`, which a read-only mount refuses."""
    if (fd := _open(point, "control", os.O_RDWR)) is not None:
        os.close(fd)
    return fd is not None


def read_layout(point: str, inode: int, size: int) -> list[Block] | None:
    """The objects of a file in order, as `juicefs info` lists them. Holes have none."""
    if (fd := _open(point, "control", os.O_RDWR)) is None:
        return None
    try:
        os.write(fd, struct.pack(">IIQBB", _INFO, 10, inode, 0, 0))
        reply, pause = b"", 0.0002
        while len(reply) < 4 or len(reply) < 4 + int.from_bytes(reply[:4], "big"):
            if more := os.read(fd, 1 << 16):
                reply += more
            elif len(reply) == 1:  # an errno: this JuiceFS does not know the request
                return None
            else:  # not ready yet
                time.sleep(pause := min(pause * 1.5, 0.05))
    finally:
        os.close(fd)
    _, listed, text = reply[4:].decode(errors="replace").rpartition("\nobjects:\n")
    blocks, position = [], 0
    for chunk, key, whole, skipped, length in _OBJECT.findall(text):
        position = max(position, int(chunk) * CHUNK_BYTES)
        if key and position < size:
            stop = min(position + int(length), size)
            blocks.append(Block(position, stop, key, int(whole), int(skipped)))
        position += int(length)
    return blocks if listed and position >= size else None
