"""Message classes from a private descriptor pool.

The pool is private so that it coexists with real Caffe2, and it is built from plain descriptors
so that it works with any protobuf runtime. `make protos` generates them from `protos/`.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from paramreg.errors import FormatError

POOL: Any = descriptor_pool.DescriptorPool()
_descriptors = Path(__file__).with_name("descriptors.binpb").read_bytes()
# Protobuf 4 crashes on reaching a nested message whose class was never made, or was collected.
_CLASSES: dict[str, Any] = {}


def _make_classes(descriptors: Iterable[Any]) -> None:
    for descriptor in descriptors:
        _CLASSES[descriptor.full_name] = message_factory.GetMessageClass(descriptor)
        _make_classes(descriptor.nested_types)


for _file in descriptor_pb2.FileDescriptorSet.FromString(_descriptors).file:
    POOL.Add(_file)
    _make_classes(POOL.FindFileByName(_file.name).message_types_by_name.values())


def message_class(full_name: str) -> Any:
    """The class of a message, such as 'caffe2.NetDef'."""
    return _CLASSES[full_name]


Argument = message_class("caffe2.Argument")
NetDef = message_class("caffe2.NetDef")
OperatorDef = message_class("caffe2.OperatorDef")
Manifest = message_class("paramreg.Manifest")
Seal = message_class("paramreg.Seal")
PackedFloats = message_class("paramreg.PackedFloats")


def as_net_def(source: Any) -> Any:
    """Our `NetDef` for serialized bytes, or for a `NetDef` of any descriptor pool."""
    if isinstance(source, NetDef):
        return source
    if getattr(getattr(source, "DESCRIPTOR", None), "name", None) == "NetDef":
        source = source.SerializeToString()
    if not isinstance(source, bytes | bytearray | memoryview):
        raise FormatError(f"Expected a NetDef or its bytes, not a {type(source).__name__}.")
    try:
        return NetDef.FromString(bytes(source))
    except DecodeError:
        raise FormatError("These bytes are not a serialized NetDef.") from None
