"""Operators from the keyword arguments of Caffe2's calls."""

import marshal
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from paramreg.caffe2.errors import Caffe2ValueError, out_of_scope
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python._blobs import BlobReference, scoped_names
from paramreg.caffe2.python.scope import CurrentDeviceScope
from paramreg.graph import Op, RawArgument
from paramreg.graph.caches import BoundedCache
from paramreg.proto import convert

_FIELDS = ("name", "control_input", "arg", "engine", "debug_info")
_PLAIN = frozenset({bool, int, float, str, type(None)})


class Settings(NamedTuple):
    """The parts of an `Op` that do not depend on its blobs."""

    args: Mapping[str, Any]
    seed: int | None
    rest: bytes


_NONE = Settings({}, None, b"")
_known = BoundedCache[Settings](1 << 12)


def settings_of(kwargs: dict[str, Any]) -> Settings:
    """What a call's keywords and the device scope say. Equal calls share one result."""
    device = kwargs.pop("device_option", None) or CurrentDeviceScope()
    if not kwargs and device is None:
        return _NONE
    if "values" in kwargs:
        return _read_settings(kwargs, device)
    try:  # Unlike a tuple, this key takes lists and tells 1 from 1.0.
        key = marshal.dumps((kwargs, device and device.SerializeToString()), 2)
    except ValueError:
        return _read_settings(kwargs, device)
    settings = _known.get(key)
    if settings is None:
        settings = _read_settings(kwargs, device)
        if "control_input" not in kwargs and all(map(_is_plain, kwargs.values())):
            _known.keep(key, settings)
    return settings


def _is_plain(value: object) -> bool:
    return _PLAIN.issuperset(map(type, value if isinstance(value, list | tuple) else [value]))


def _read_settings(kwargs: Mapping[str, Any], device: Any) -> Settings:
    args = {name: value for name, value in kwargs.items() if value is not None}
    fields = {name: value for name in _FIELDS if (value := args.pop(name, None))}
    seed = args.pop("random_seed", None)
    args = {name: argument_value(name, value) for name, value in args.items()}
    if device is None and not fields:
        return Settings(args, seed, b"")
    if "control_input" in fields:
        fields["control_input"] = scoped_names(fields["control_input"])
    op = convert.op_from_proto(caffe2_pb2.OperatorDef(device_option=device, **fields))
    return Settings({**op.args, **args}, op.seed if seed is None else seed, op.rest)


def argument_value(name: str, value: Any) -> Any:
    """A program's value for an argument, as an `Op` holds it: later changes do not reach it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float | str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, BlobReference):
        return str(value)
    if isinstance(value, caffe2_pb2.NetDef):
        return convert.graph_from_proto(value)
    if isinstance(value, caffe2_pb2.TensorProto):
        return RawArgument(caffe2_pb2.Argument(t=value).SerializeToString())
    if hasattr(value, "SerializeToString"):
        return argument_value(name, value.SerializeToString())
    if isinstance(value, np.ndarray):
        if name == "values" and value.dtype.kind in "fiub":
            return value.flatten()
        value = value.ravel().tolist()
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return _list_value(name, tuple(value))
    raise Caffe2ValueError(f"The argument {name!r} cannot hold a {type(value).__name__}.")


def _list_value(name: str, items: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds = set(map(type, items))
    if not kinds <= {int, float} and kinds != {bytes}:
        items = tuple([argument_value(name, item) for item in items])
        kinds = set(map(type, items))
    if not kinds <= {int, float} and (len(kinds) > 1 or kinds & {tuple, np.ndarray}):
        raise Caffe2ValueError(f"The argument {name!r} must list only numbers or only strings.")
    return items


def require_in_scope(op_type: str) -> None:
    """Refuse the operators of the parts of Caffe2 that are left out."""
    if op_type == "ONNXWhile":
        raise out_of_scope("The operator ONNXWhile", "Caffe2's ONNX backend")
    if op_type.startswith("Int8"):
        raise out_of_scope(f"The operator {op_type}", "int8 quantization")


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: Any = None,
    arg: Iterable[Any] | None = None,
    engine: str | None = None,
    debug_info: str | None = None,
    **kwargs: Any,
) -> Any:
    """An `OperatorDef` in the current name and device scopes."""
    kwargs.update(name=name, control_input=control_input, engine=engine, debug_info=debug_info)
    args, seed, rest = _read_settings(kwargs, device_option or CurrentDeviceScope())
    blobs = scoped_names(inputs), scoped_names(outputs)
    message = convert.op_to_proto(Op(operator_type, *blobs, args, seed=seed, rest=rest))
    message.arg.extend(arg or ())
    return message
