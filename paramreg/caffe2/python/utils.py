"""Conversions between arrays, arguments and messages."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from paramreg.arrays import CAFFE2_CODES
from paramreg.caffe2.errors import Caffe2RuntimeError, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core
from paramreg.caffe2.python._operators import argument_value
from paramreg.checkpoints.tensors import decode_chunks, encode_chunks, message_class
from paramreg.errors import FormatError
from paramreg.graph import Array
from paramreg.proto import convert

OPTIMIZER_ITERATION_NAME = "optimizer_iteration"
ITERATION_MUTEX_NAME = "iteration_mutex"


def MakeArgument(key: str, value: Any) -> Any:
    """An `Argument`, in the field that the value's type asks for."""
    argument = caffe2_pb2.Argument()
    convert.write_argument(argument, key, argument_value(key, value))
    return argument


def ArgsToDict(args: Iterable[Any]) -> dict[str, Any]:
    """Each argument's value by its name."""
    return {
        arg.name: next((value for field, value in arg.ListFields() if field.name != "name"), None)
        for arg in args
    }


def NumpyArrayToCaffe2Tensor(arr: Array, name: str | None = None) -> Any:
    """The `TensorProto` of an array."""
    if arr.dtype not in CAFFE2_CODES:
        raise Caffe2RuntimeError(f"A TensorProto cannot hold {arr.dtype} values.")
    [packed] = encode_chunks(arr, max(arr.size, 1))
    tensor = caffe2_pb2.TensorProto(name=name)
    tensor.MergeFromString(packed.SerializeToString())
    tensor.ClearField("segment")
    return tensor


def Caffe2TensorToNumpyArray(tensor: Any) -> Array:
    """The array of a `TensorProto`."""
    try:
        return decode_chunks(
            [message_class("paramreg.PackedTensor").FromString(tensor.SerializeToString())]
        )
    except FormatError as error:
        raise FormatError(f"The TensorProto is damaged: {error}.") from None


def CaffeBlobToNumpyArray(blob: Any) -> Array:
    """The array of a `BlobProto` of the first Caffe."""
    shape = (blob.num, blob.channels, blob.height, blob.width) if blob.num else blob.shape.dim
    return np.array(blob.data, np.float32).reshape(tuple(shape))


def TryReadProtoWithClass(cls: Any, s: str | bytes) -> Any:
    """A message of the class `cls` from its text or its bytes."""
    try:
        return text_format.Parse(s, cls())
    except (text_format.ParseError, UnicodeDecodeError):
        return cls.FromString(s.encode() if isinstance(s, str) else s)


def GetContentFromProto(obj: Any, function_map: Mapping[type, Callable[[Any], Any]]) -> Any:
    """What the function for the message's class gives, or None if there is none."""
    return function_map[type(obj)](obj) if type(obj) in function_map else None


def GetContentFromProtoString(s: Any, function_map: Mapping[type, Callable[[Any], Any]]) -> Any:
    """What the function gives for the first class that `s` parses as."""
    for cls, function in function_map.items():
        try:
            return function(TryReadProtoWithClass(cls, s))
        except DecodeError:
            continue
    raise FormatError("The data is none of the expected messages.")


def OpAlmostEqual(op_a: Any, op_b: Any, ignore_fields: str | Iterable[str] | None = None) -> bool:
    """Whether two operators are equal but for their debug information and `ignore_fields`."""
    ignored = {
        "debug_info",
        *([ignore_fields] if isinstance(ignore_fields, str) else ignore_fields or ()),
    }
    fields = [field.name for field in op_a.DESCRIPTOR.fields if field.name not in ignored]
    return all(getattr(op_a, field) == getattr(op_b, field) for field in fields)


def BuildUniqueMutexIter(
    init_net: core.Net, net: core.Net, iter: Any = None, iter_mutex: Any = None, iter_val: int = 0
) -> Any:
    """The blob that counts the runs of `net`, which is added unless `init_net` has it."""
    name, mutex = iter or OPTIMIZER_ITERATION_NAME, iter_mutex or ITERATION_MUTEX_NAME
    with core.DeviceScope(core.DeviceOption(caffe2_pb2.CPU)):
        if init_net.BlobIsDefined(name):
            return init_net.GetBlobRef(name)
        counter = init_net.ConstantFill(
            [], name, shape=[1], value=iter_val, dtype=core.DataType.INT64
        )
        net.AtomicIter([init_net.CreateMutex([], [mutex]), counter], [counter])
    return counter


def raiseIfNotEqual(a: object, b: object, msg: str) -> None:
    """Raise with `msg` unless the two are equal."""
    require(a == b, f"{msg}. {a} != {b}")


def debug(f: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator: at a terminal, an exception in `f` opens the debugger before it passes on."""

    @functools.wraps(f)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except Exception as error:
            if sys.stdin.isatty():
                import pdb

                print(f"{type(error).__name__}: {error}", file=sys.stderr)
                pdb.post_mortem()
            raise

    return guarded


class DebugMode:
    """`debug` as a call."""

    @staticmethod
    def run(func: Callable[[], Any]) -> Any:
        """Call `func` under `debug`."""
        return debug(func)()


def EnumClassKeyVals(cls: type) -> dict[str, str]:
    """The upper-case string constants of a class."""
    members = {name: getattr(cls, name) for name in dir(cls) if name == name.upper()}
    return {name: value for name, value in members.items() if isinstance(value, str)}


def NHWC2NCHW(tensor: Array) -> Array:
    """The array with its last axis second."""
    return np.moveaxis(tensor, -1, 1)


def NCHW2NHWC(tensor: Array) -> Array:
    """The array with its second axis last."""
    return np.moveaxis(tensor, 1, -1)
