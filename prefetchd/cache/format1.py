"""The blocks that earlier releases left: a file for each, with its checksums and then its bytes.

Their names are hashes, so a block can move to its object's file only when that is looked up.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from .layout import PAGE, SEGMENT, checksums
from .ledger import Accounting

_NAME = re.compile(r"([0-9a-f]{32})-([0-9]{1,9})(\.new)?")


class OldBlock(NamedTuple):
    key: bytes
    number: int
    path: str
    cost: int
    used_ns: int


def _block(key: bytes, number: int, path: str) -> OldBlock | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return OldBlock(key, number, path, -(-found.st_size // PAGE) * PAGE, found.st_atime_ns)


def find(roots: Sequence[str], key: bytes, number: int) -> OldBlock | None:
    for root in roots:
        if block := _block(key, number, f"{root}/{key[0]:02x}/{key.hex()}-{number}"):
            return block
    return None


def listed(roots: Sequence[str], shard: int, tidying: bool = True) -> Iterator[OldBlock]:
    """If `tidying`, it removes those that a killed mount had begun to write."""
    for root in roots:
        with contextlib.suppress(OSError), os.scandir(f"{root}/{shard:02x}") as entries:
            for entry in entries:
                if not (name := _NAME.fullmatch(entry.name)):
                    continue
                if not name[3]:
                    if block := _block(bytes.fromhex(name[1]), int(name[2]), entry.path):
                        yield block
                elif tidying:
                    with contextlib.suppress(OSError):
                        os.unlink(entry.path)


def read(block: OldBlock, length: int) -> memoryview | None:
    """None if it is damaged or gone."""
    skip = 4 * -(-length // SEGMENT)
    try:
        with open(os.open(block.path, os.O_RDONLY | os.O_NOFOLLOW), "rb", buffering=0) as file:
            whole = memoryview(file.read(skip + length))
    except OSError:
        return None
    seed = crc32(os.path.basename(block.path).encode())
    is_right = len(whole) == skip + length and checksums(seed, whole[skip:]) == whole[:skip]
    return whole[skip:] if is_right else None


def remove(block: OldBlock, ledger: Accounting) -> bool:
    with contextlib.suppress(OSError), ledger.changing(block.key[0]):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(block.path)
            return ledger.add(block.key[0], -block.cost, -1)
    return False


def remove_if_empty(root: str) -> bool:
    try:
        for name in os.listdir(root):
            os.rmdir(f"{root}/{name}")
        os.rmdir(root)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True
