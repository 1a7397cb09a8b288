"""One blob as a `TensorProto`, or as the bytes of a `BlobProto`."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from paramreg.caffe2.errors import Caffe2RuntimeError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.errors import FormatError
from paramreg.formats.tensors import PackedTensor, decode_chunks, encode_chunks
from paramreg.graph import Array

_STRING = "std::string"


def tensor_to_proto(array: Array, name: str | None) -> Any:
    """The `TensorProto` of an array, with one segment that covers it."""
    [packed] = encode_chunks(array, max(array.size, 1))
    tensor = caffe2_pb2.TensorProto(name=name)
    tensor.MergeFromString(packed.SerializeToString())
    return tensor


def tensor_from_proto(tensor: Any) -> Array:
    """The array of a `TensorProto`."""
    return decode_chunks([PackedTensor.FromString(tensor.SerializeToString())])


def serialized(name: str, value: Any) -> bytes:
    """The bytes of an array or a string."""
    if isinstance(value, bytes):
        blob = caffe2_pb2.BlobProto(name=name, type=_STRING, content=value)
    elif isinstance(value, np.ndarray | np.generic):
        tensor = tensor_to_proto(np.asarray(value), name)
        blob = caffe2_pb2.BlobProto(name=name, type="Tensor", tensor=tensor)
    else:
        raise Caffe2RuntimeError(f"The blob {name!r} holds neither a tensor nor a string.")
    return bytes(blob.SerializeToString())


def deserialized(name: str, content: bytes) -> Any:
    """The array or string that `content` holds for the blob `name`."""
    try:
        blob = caffe2_pb2.BlobProto.FromString(content)
        if blob.type == _STRING:
            return blob.content
        if not blob.HasField("tensor"):
            raise FormatError("it holds neither a tensor nor a string")
        return tensor_from_proto(blob.tensor)
    except (DecodeError, FormatError, TypeError) as error:
        raise Caffe2RuntimeError(f"The content for {name!r} is no saved blob: {error}.") from None
