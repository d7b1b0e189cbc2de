"""One cached block on disk: a checksum for each 32 KiB of it, then its bytes.

Every read checks the segments that it returns, so a small read need not check a whole block.
The checksums start from the file's name, so the contents of another block do not pass either.
"""

import errno
import os
import struct

from zlib_ng.zlib_ng import crc32  # the same sums as zlib's, several times as fast

from ..errors import os_error

SEGMENT = 32 << 10
# A block's file is given this modification time once whole. Any later write to it shows.
SEALED_NS = 1_000_000_000 * 10**9


class DamagedBlock(Exception):
    pass


def _header_size(length: int) -> int:
    return 4 * -(-length // SEGMENT)


def file_size(length: int) -> int:
    return _header_size(length) + length


def _checksums(name: str, first: int, data: memoryview) -> bytes:
    seed = crc32(name.encode())
    sums = [
        crc32(data[at : at + SEGMENT], seed + first + at // SEGMENT & 0xFFFFFFFF)
        for at in range(0, len(data), SEGMENT)
    ]
    return struct.pack(f"<{len(sums)}I", *sums)


def write(path: str, name: str, data: memoryview, used_ns: int) -> None:
    """Appears whole or not at all. Not synced: what a crash tears, the checksums catch."""
    staged = f"{path}.new"
    fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        if os.writev(fd, [_checksums(name, 0, data), data]) != file_size(len(data)):
            raise os_error(errno.ENOSPC)
        os.utime(fd, ns=(used_ns, SEALED_NS))
        os.rename(staged, path)
    except OSError:
        os.unlink(staged)
        raise
    finally:
        os.close(fd)


def read(path: str, name: str, length: int, start: int, stop: int, wait: bool) -> memoryview:
    """Bytes `start` to `stop` of a block. Without `wait`, raises BlockingIOError for the disk."""
    first = start // SEGMENT
    low, high = first * SEGMENT, min(-(-stop // SEGMENT) * SEGMENT, length)
    sums, data = bytearray(_header_size(high - low)), bytearray(high - low)
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        for buffer, offset in ((sums, 4 * first), (data, _header_size(length) + low)):
            if os.preadv(fd, [buffer], offset, 0 if wait else os.RWF_NOWAIT) != len(buffer):
                raise DamagedBlock if wait else BlockingIOError
    finally:
        os.close(fd)
    view = memoryview(data)
    if _checksums(name, first, view) != sums:
        raise DamagedBlock
    return view[start - low : stop - low]
