"""Graphs to Caffe2's messages and back, losing nothing that a file held."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from paramreg.arrays import byte_string, raw_bytes
from paramreg.errors import FormatError, ParamregError
from paramreg.graph import Array, Graph, Op, RawArgument
from paramreg.graph.nodes import NO_ARGS
from paramreg.proto import schema

MAX_NESTING = 32
_OP_FIELDS = frozenset({"input", "output", "type", "arg", "is_gradient_op"})
_NET_FIELDS = frozenset({"name", "op", "arg", "external_input", "external_output"})
_LISTS, _TEXTS, _INTEGERS = (tuple, list), (str, bytes), (int, np.integer, np.bool_)
_BULK = 64  # Lists longer than this become arrays.
_FLOATS = schema.Argument.FLOATS_FIELD_NUMBER


def graph_to_proto(graph: Graph, net: Any = None) -> Any:
    """The `NetDef` of a graph, written into `net` if one is given."""
    net = schema.NetDef() if net is None else net
    if graph.rest:
        net.MergeFromString(graph.rest)
    net.name = graph.name
    append_ops(net, graph.ops)
    if graph.seed is not None:
        net.device_option.random_seed = graph.seed
    for name, value in graph.args.items():
        write_argument(net.arg.add(), name, value)
    net.external_input.extend(graph.inputs)
    net.external_output.extend(graph.outputs)
    return net


def append_ops(message: Any, ops: Iterable[Op], field: str = "op") -> None:
    """Add operators to a message's repeated `OperatorDef` field: all of them, or none."""
    listed = getattr(message, field)
    first = len(listed)
    try:
        for op in ops:
            _write_op(listed.add(), op)
    except BaseException:
        del listed[first:]
        raise


def op_to_proto(op: Op) -> Any:
    """The `OperatorDef` of an operator."""
    _write_op(message := schema.OperatorDef(), op)
    return message


def _write_op(message: Any, op: Op) -> None:
    if op.rest:
        message.MergeFromString(op.rest)
    message.type = op.type
    if op.inputs:
        message.input.extend(op.inputs)
    message.output.extend(op.outputs)
    for name, value in op.args.items():
        write_argument(message.arg.add(), name, value)
    if op.is_gradient:
        message.is_gradient_op = True
    if op.seed is not None:
        if not 0 <= op.seed < 1 << 32:
            raise ParamregError(f"A random_seed is from 0 to 2^32 - 1, not {op.seed}.")
        message.device_option.random_seed = int(op.seed)


def write_argument(arg: Any, name: str, value: Any) -> None:
    """Fill an empty `Argument`, choosing the field by the value's Python type."""
    if isinstance(value, _LISTS):
        _write_list(arg, name, value)
    elif isinstance(value, _TEXTS):
        arg.s = byte_string(value)
    elif isinstance(value, _INTEGERS):
        arg.i = int(value)
    elif isinstance(value, float | np.floating):
        arg.f = float(value)
    elif isinstance(value, RawArgument):
        arg.MergeFromString(value.data)
    elif isinstance(value, Graph):
        graph_to_proto(value, arg.n)
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        _write_floats(arg, value)
    elif isinstance(value, np.ndarray):
        _write_list(arg, name, value.ravel().tolist())
    elif isinstance(value, Iterable) and not isinstance(value, Mapping):
        _write_list(arg, name, list(value))
    else:
        raise ParamregError(f"The argument {name!r} cannot hold a {type(value).__name__}.")
    arg.name = name


def _write_list(arg: Any, name: str, items: Sequence[Any]) -> None:
    kinds = set(map(type, items))
    if kinds == {int}:
        arg.ints.extend(items)
    elif all(issubclass(kind, _INTEGERS) for kind in kinds):
        arg.ints.extend(map(int, items))
    elif all(issubclass(kind, int | float | np.number) for kind in kinds):
        _write_floats(arg, np.array(items, np.float64))
    elif all(issubclass(kind, _TEXTS) for kind in kinds):
        arg.strings.extend(map(byte_string, items))
    elif kinds == {Graph}:
        for graph in items:
            graph_to_proto(graph, arg.nets.add())
    else:
        raise ParamregError(f"The argument {name!r} must list only numbers or only strings.")


def field_header(number: int, size: int) -> bytes:
    """What protobuf writes before the `size` bytes of a field, whose number is below 16."""
    header = bytearray([number << 3 | 2])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def packed_floats(values: Array) -> list[Any]:
    """`Argument.floats` in two pieces: its header, and a view of the values if they are float32."""
    with np.errstate(over="ignore"):
        data = raw_bytes(np.asarray(values, "<f4"))
    return [field_header(_FLOATS, len(data)), data]


def _write_floats(arg: Any, values: Array) -> None:
    arg.MergeFromString(b"".join(packed_floats(values)))


def graph_from_proto(net: Any, depth: int = 0) -> Graph:
    """The graph of a `NetDef`."""
    if depth > MAX_NESTING:
        raise FormatError(f"Nets are nested more than {MAX_NESTING} levels deep, the limit.")
    if not depth and not net.IsInitialized():
        raise FormatError(f"The net lacks the required field {net.FindInitializationErrors()[0]}.")
    return Graph(
        _names([net.name])[0],
        tuple([op_from_proto(op, depth) for op in net.op]),
        _names(net.external_input),
        _names(net.external_output),
        _read_arguments(net.arg, depth),
        _seed(net),
        _rest(net, _NET_FIELDS),
    )


def op_from_proto(op: Any, depth: int = 0) -> Op:
    """The operator of an `OperatorDef`."""
    return Op(
        _names([op.type])[0],
        _names(op.input),
        _names(op.output),
        _read_arguments(op.arg, depth) or NO_ARGS,
        None,
        op.is_gradient_op,
        _seed(op),
        _rest(op, _OP_FIELDS),
    )


def _names(field: Iterable[Any]) -> tuple[str, ...]:
    names = tuple(field)
    for name in names:
        if not isinstance(name, str):  # proto2 hands over a string that is not UTF-8 as bytes.
            raise FormatError(f"The name {name[:40]!r} is not UTF-8 text.")
    return names


def _seed(message: Any) -> int | None:
    option = message.device_option
    return option.random_seed if option.HasField("random_seed") else None


def _rest(message: Any, understood: frozenset[str]) -> bytes:
    """Every field that `Op` or `Graph` has no attribute for, serialized."""
    others = {f.name: value for f, value in message.ListFields() if f.name not in understood}
    if len(UnknownFieldSet(message)):
        rest = type(message)()
        rest.CopyFrom(message)
        for name in understood:
            rest.ClearField(name)
    elif others:
        _names(value for value in others.values() if isinstance(value, bytes))
        rest = type(message)(**others)
    else:
        return b""
    if rest.device_option.HasField("random_seed"):
        rest.device_option.ClearField("random_seed")
        if not rest.device_option.ByteSize():
            rest.ClearField("device_option")
    return bytes(rest.SerializePartialToString())


def _read_arguments(args: Iterable[Any], depth: int) -> dict[str, Any]:
    return {_names([arg.name])[0]: read_argument(arg, depth) for arg in args}


def read_argument(arg: Any, depth: int = 0) -> Any:
    """The value of an `Argument`. One without a value is an empty list."""
    fields = [(field.name, value) for field, value in arg.ListFields() if field.name != "name"]
    if len(fields) > 1 or len(UnknownFieldSet(arg)):
        return RawArgument(arg.SerializePartialToString())
    if not fields:
        return ()
    kind, value = fields[0]
    match kind:
        case "i":
            return value
        case "f":
            return _as_written(value)
        case "s":
            return value.decode(errors="surrogateescape")
        case "floats" if len(value) > _BULK or arg.name == "values":
            return _read_floats(arg)
        case "floats":
            return tuple(map(_as_written, value))
        case "ints" if len(value) > _BULK:
            return np.fromiter(value, np.int64, len(value))
        case "ints" | "strings":
            return tuple(value)
        case "n":
            return graph_from_proto(value, depth + 1)
        case "nets":
            return tuple(graph_from_proto(net, depth + 1) for net in value)
    return RawArgument(arg.SerializePartialToString())


def _as_written(value: float) -> float:
    """The shortest decimal that rounds to this float32: 0.1, not 0.10000000149."""
    return float(str(np.float32(value)))


def _read_floats(arg: Any) -> Array:
    if hasattr(arg.floats, "__array__"):  # Recent protobuf copies once, where bytes take four.
        return np.asarray(arg.floats, np.float32)
    chunks = schema.PackedFloats.FromString(arg.SerializeToString()).floats
    return np.frombuffer(b"".join(chunks), "<f4")
