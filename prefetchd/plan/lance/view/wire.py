"""Writes protobuf fields. Joined, encoded fields are a message, which spares decoding the rest."""

from collections.abc import Iterable

_VARINT, _DELIMITED = 0, 2


def _varint(value: int, width: int = 1) -> bytes:
    value &= (1 << 64) - 1
    data = bytearray()
    while value > 0x7F or len(data) < width - 1:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    data.append(value)
    return bytes(data)


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def delimited(field: int, data: bytes) -> bytes:
    return _varint(field << 3 | _DELIMITED) + _varint(len(data)) + data


def packed(field: int, values: Iterable[int]) -> bytes:
    return delimited(field, b"".join(map(_varint, values)))


def padding(field: int, size: int) -> bytes:
    """A field that takes exactly `size` bytes, with its tag and length."""
    tag, width = _varint(field << 3 | _DELIMITED), 5
    zeros = size - len(tag) - width
    return tag + _varint(zeros, width) + bytes(zeros)
