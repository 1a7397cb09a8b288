"""Protobuf messages to bytes and back."""

from typing import Any


def serialize_protobuf_struct(protobuf_struct: Any) -> bytes:
    """The bytes of a message."""
    return bytes(protobuf_struct.SerializeToString())


def deserialize_protobuf_struct(serialized_protobuf: bytes, struct_type: Any) -> Any:
    """The message of class `struct_type` that the bytes hold."""
    return struct_type.FromString(serialized_protobuf)
