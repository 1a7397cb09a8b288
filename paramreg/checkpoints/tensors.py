"""Arrays to Caffe2's `TensorProto` and back, with the values moved in bulk."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from paramreg.arrays import (
    CAFFE2_CODES,
    FLOAT16,
    FLOAT32,
    STRING,
    Array,
    DType,
    Shape,
    TensorType,
    as_dtype,
    as_shape,
)
from paramreg.errors import FormatError

CHUNK_SIZE = 1_000_000
_UNDEFINED, _BYTE = 0, 3  # Of `data_type`.
_PLAIN, _BFLOAT16 = 0, 1  # Of `data_format`.
_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_LONGEST_VARINT = 10


class UnknownType(FormatError):
    """A tensor is whole, but its values are of a type that is not known here."""


def message_class(name: str) -> Any:
    """A class of protobuf, which checkpoints import only when a minidb needs it."""
    from paramreg.proto import schema

    return schema.message_class(name)


class _Chunk(NamedTuple):
    shape: Shape
    begin: int
    values: Array


def encode_chunks(array: Array, chunk_size: int = CHUNK_SIZE) -> Iterator[Any]:
    """The `PackedTensor` of each chunk of an array. Caffe2 reads bfloat16 as float32."""
    is_bfloat16 = array.dtype.name == "bfloat16"
    dtype = STRING if array.dtype.kind in "SU" else array.dtype.newbyteorder("=")
    code = CAFFE2_CODES.get(FLOAT32 if is_bfloat16 else dtype)
    if code is None:
        raise FormatError(f"Caffe2 has no {dtype} tensors")
    flat = array.reshape(-1)
    for begin in range(0, max(flat.size, 1), chunk_size):
        values = flat[begin : begin + chunk_size].astype(dtype, copy=False)
        tensor = message_class("paramreg.PackedTensor")(dims=array.shape, data_type=code)
        tensor.segment.begin, tensor.segment.end = begin, begin + values.size
        if is_bfloat16:
            tensor.data_format = _BFLOAT16
            tensor.raw_data = values.view(np.uint16).astype("<u2").tobytes()
        elif dtype == STRING:
            tensor.string_data.extend(map(_as_bytes, values))
        elif values.size:
            getattr(tensor, _FIELDS.get(dtype.name, "int32_data")).append(_pack(values))
        yield tensor


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogateescape")
    if not isinstance(item, bytes):
        raise FormatError(f"an array of objects must hold strings, not {type(item).__name__}")
    return bytes(item)


def _pack(values: Array) -> bytes:
    if values.dtype == FLOAT16:
        values = values.view(np.uint16)
    if values.dtype.kind == "f":
        return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    # Varints: seven bits a byte, low bits first, the top bit set on all bytes but the last.
    rest = values.astype(np.int64).view(np.uint64)
    width = max(1, math.ceil(int(rest.max()).bit_length() / 7))
    digits = np.empty((rest.size, width), np.uint8)
    used = np.ones((rest.size, width + 1), bool)
    for place in range(width):
        digits[:, place] = rest.astype(np.uint8) & 0x7F
        rest >>= np.uint64(7)
        used[:, place + 1] = rest != 0
    digits |= used[:, 1:].view(np.uint8) << 7
    return digits[used[:, :-1]].tobytes()


def decode_chunks(tensors: Iterable[Any]) -> Array:
    """The array of `PackedTensor`s that come in any order and hold each element once.

    Memory is taken only for values that are there, whatever shape is claimed.
    """
    chunks = sorted(map(_decode, tensors), key=lambda chunk: (chunk.begin, chunk.values.size))
    kind = TensorType(chunks[0].shape, chunks[0].values.dtype)
    size, done = _size(chunks[0].shape), 0
    for shape, begin, values in chunks:
        if (shape, values.dtype) != kind:
            raise FormatError(f"its chunks disagree: {kind} and {TensorType(shape, values.dtype)}")
        if begin < done:
            raise FormatError(f"element {begin} is stored twice: chunks repeat or overlap")
        if begin > done:
            raise FormatError(f"the chunk of elements {done} to {begin} is missing")
        done += values.size
    if done < size:
        raise FormatError(f"the chunk of elements {done} to {size} is missing")
    return np.concatenate([chunk.values for chunk in chunks]).reshape(chunks[0].shape)


def _size(shape: Shape) -> int:
    return math.prod(dim or 0 for dim in shape)


def _decode(tensor: Any) -> _Chunk:
    from google.protobuf.unknown_fields import UnknownFieldSet

    if len(UnknownFieldSet(tensor)):  # Values that are not packed. Caffe2's class packs them.
        whole = message_class("caffe2.TensorProto").FromString(tensor.SerializeToString())
        tensor = type(tensor).FromString(whole.SerializePartialToString())
    shape = as_shape(tensor.dims)
    size = _size(shape)
    if math.prod(dim or 1 for dim in shape) >= 2**60:
        raise FormatError(f"the shape {shape} is larger than any array")
    segment = tensor.segment
    begin, end = (segment.begin, segment.end) if tensor.HasField("segment") else (0, size)
    if not 0 <= begin <= end <= size:
        raise FormatError(f"a chunk of elements {begin} to {end} lies outside the shape {shape}")
    values = _values(tensor)
    if values.size != end - begin:
        raise FormatError(f"it has {values.size} values where {shape} needs {end - begin}")
    return _Chunk(shape, begin, values)


def _values(tensor: Any) -> Array:
    if tensor.data_type == _UNDEFINED:  # A tensor that nothing ever filled.
        return np.empty(0, FLOAT32)
    if tensor.data_type not in (_BYTE, *CAFFE2_CODES.values()):
        raise UnknownType(f"its data type {tensor.data_type} is unknown")
    dtype = as_dtype(tensor.data_type)
    if tensor.data_format == _BFLOAT16 and dtype == FLOAT32:
        halves = _from_bytes(tensor.raw_data, np.dtype(np.uint16))
        return (halves.astype(np.uint32) << 16).view(FLOAT32)
    if tensor.data_format != _PLAIN:
        raise UnknownType(f"its data format {tensor.data_format} is unknown for {dtype}")
    if dtype == STRING:
        return np.array(list(tensor.string_data), STRING)
    if tensor.byte_data:
        raw = _from_bytes(tensor.byte_data, dtype)
        return raw.view(np.uint8).astype(bool) if dtype.kind == "b" else raw
    data = b"".join(getattr(tensor, _FIELDS.get(dtype.name, "int32_data")))
    if dtype == FLOAT16:
        return _from_varints(data).astype(np.uint16).view(FLOAT16)
    return _from_bytes(data, dtype) if dtype.kind == "f" else _from_varints(data).astype(dtype)


def _from_bytes(data: bytes, dtype: DType) -> Array:
    if len(data) % dtype.itemsize:
        raise FormatError(f"its {len(data)} bytes are no whole number of {dtype} values")
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype, copy=False)


def _from_varints(data: bytes) -> Array:
    digits = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(digits < 0x80)
    if ends.size == digits.size:
        return digits
    lengths = np.diff(ends, prepend=-1)
    if data[-1] >= 0x80 or lengths.max() > _LONGEST_VARINT:
        raise FormatError("its integers are damaged")
    values = digits[ends].astype(np.uint64)
    for place in range(1, lengths.max()):
        longer = np.flatnonzero(lengths > place)
        values[longer] = values[longer] << np.uint64(7) | digits[ends[longer] - place] & 0x7F
    return values.view(np.int64)
