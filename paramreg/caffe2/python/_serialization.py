"""One blob as the bytes of a `BlobProto`."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from paramreg.caffe2.errors import Caffe2RuntimeError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.errors import FormatError
from paramreg.formats.tensors import PackedTensor, decode_chunks, encode_chunks

_STRING = "std::string"


def serialized(name: str, value: Any) -> bytes:
    """The bytes of an array or a string."""
    if isinstance(value, bytes):
        blob = caffe2_pb2.BlobProto(name=name, type=_STRING, content=value)
    elif isinstance(value, np.ndarray | np.generic):
        [tensor] = encode_chunks(np.asarray(value), max(value.size, 1))
        blob = caffe2_pb2.BlobProto(name=name, type="Tensor")
        blob.tensor.ParseFromString(tensor.SerializeToString())
        blob.tensor.name = name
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
        return decode_chunks([PackedTensor.FromString(blob.tensor.SerializeToString())])
    except (DecodeError, FormatError, TypeError) as error:
        raise Caffe2RuntimeError(f"The content for {name!r} is no saved blob: {error}.") from None
