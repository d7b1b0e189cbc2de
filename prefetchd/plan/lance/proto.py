"""The few fields of Lance's protobuf messages that planning and views need.

Big repeated parts are declared as bytes and decoded only when wanted. Text is declared as bytes
too, so that a damaged name is our error, with a file name, and not the decoder's.
A message that is encoded again keeps the fields that are not declared here.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ...errors import CorruptError

# name: (number, type). A type that ends in * repeats.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Manifest": {
        "fields": (1, "bytes*"),
        "fragments": (2, "bytes*"),
        "version": (3, "uint64"),
        "index_section": (6, "uint64"),
        "reader_flags": (9, "uint64"),
        "writer_flags": (10, "uint64"),
        "writer_version": (13, "bytes"),
        "bases": (18, "Base*"),
        "branch": (20, "bytes"),
    },
    "Field": {
        "name": (2, "bytes"),
        "id": (3, "int32"),
        "parent_id": (4, "int32"),
        "logical_type": (5, "bytes"),
        "metadata": (10, "Pair*"),
    },
    "Pair": {"key": (1, "bytes"), "value": (2, "bytes")},
    "Base": {
        "id": (1, "uint32"),
        "name": (2, "bytes"),
        "is_table": (3, "bool"),
        "path": (4, "bytes"),
    },
    "Fragment": {
        "id": (1, "uint64"),
        "files": (2, "DataFile*"),
        "deletion": (3, "Deletion"),
        "physical_rows": (4, "uint64"),
        "row_ids": (6, "ExternalFile"),
        "updated_at": (8, "ExternalFile"),
        "created_at": (10, "ExternalFile"),
        "overlays": (11, "Overlay*"),
    },
    "Overlay": {"file": (1, "DataFile")},
    "ExternalFile": {"path": (1, "bytes")},
    "DataFile": {
        "path": (1, "bytes"),
        "fields": (2, "bytes"),
        "column_indices": (3, "bytes"),
        "major": (4, "uint32"),
        "minor": (5, "uint32"),
        "size": (6, "uint64"),
        "base_id": (7, "uint32"),
    },
    "DataFileColumns": {"fields": (2, "int32*"), "column_indices": (3, "int32*")},
    "Deletion": {
        "type": (1, "uint32"),
        "read_version": (2, "uint64"),
        "id": (3, "uint64"),
        "path": (5, "bytes"),
        "base_id": (7, "uint32"),
        "inline": (8, "bytes"),
    },
    "IndexSection": {"indices": (1, "Index*")},
    "Index": {
        "uuid": (1, "Uuid"),
        "fields": (2, "int32*"),
        "name": (3, "bytes"),
        "base_id": (9, "uint32"),
    },
    "Uuid": {"value": (1, "bytes")},
    "ColumnMetadata": {"pages": (2, "Page*"), "offsets": (3, "uint64*"), "sizes": (4, "uint64*")},
    "Page": {"offsets": (1, "uint64*"), "sizes": (2, "uint64*")},
    "FileDescriptor": {"schema": (1, "FileSchema")},
    "FileSchema": {"fields": (1, "bytes*")},
}


def _classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    # proto2, because an absent base_id differs from base 0.
    file = descriptor_pb2.FileDescriptorProto(name="lance.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            kind = spelled.rstrip("*")
            label = kinds.LABEL_OPTIONAL if kind == spelled else kinds.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}


_CLASSES = _classes()


def decode(kind: str, data: bytes, path: str) -> Any:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise CorruptError(f"{path}: damaged: its {kind} cannot be decoded", path) from None


def encode(kind: str, **fields: object) -> bytes:
    return bytes(_CLASSES[kind](**fields).SerializeToString())


def copy_of(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def decode_text(data: bytes, path: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise CorruptError(f"{path}: damaged: the name {data[:80]!r} is not UTF-8", path) from None
