"""Graphs to Caffe2's messages and back, losing nothing that a file held."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from paramreg.errors import FormatError, ParamregError
from paramreg.graph import Array, Graph, Op, RawArgument
from paramreg.graph.nodes import NO_ARGS
from paramreg.graph.streams import STREAM_ARGUMENT, STREAM_VERSION, caffe2_seed
from paramreg.graph.types import byte_string, raw_bytes
from paramreg.proto import schema, wire

MAX_NESTING = 32
_OP_FIELDS = frozenset({"input", "output", "type", "arg", "is_gradient_op"})
_NET_FIELDS = frozenset({"name", "op", "arg", "external_input", "external_output"})
_BULK = 64  # Lists longer than this become arrays.
_PLAIN = {bool, int, float, str}

_INPUT, _OUTPUT, _TYPE = wire.fields(schema.OperatorDef, "input output type")
_ARGUMENT, _DEVICE = wire.fields(schema.OperatorDef, "arg device_option")
_NAME, _INTS, _FLOATS = wire.fields(schema.Argument, "name ints floats")
_SEED = wire.Field(schema.message_class("caffe2.DeviceOption"), "random_seed")
_IS_GRADIENT = wire.encoded(schema.OperatorDef(is_gradient_op=True))
_OPS = wire.Field(schema.NetDef, "op")
_STREAM = _NAME.text(STREAM_ARGUMENT) + _INTS.integer(STREAM_VERSION)


def graph_to_proto(graph: Graph, net: Any = None) -> Any:
    """The `NetDef` of a graph, written into `net` if one is given."""
    net = schema.NetDef() if net is None else net
    if graph.rest:
        net.MergeFromString(graph.rest)
    net.name = graph.name
    if graph.ops:
        append_ops(net, graph.ops)
    if graph.seed is not None:
        net.device_option.random_seed = graph.seed
    for name, value in graph.args.items():
        write_argument(net.arg.add(), name, value)
    if graph.inputs:
        net.external_input.extend(graph.inputs)
    net.external_output.extend(graph.outputs)
    return net


def append_ops(message: Any, ops: Iterable[Op], field: str = "op") -> None:
    """Add operators to a message's repeated `OperatorDef` field: all of them, or none."""
    bulky: dict[int, Mapping[str, Any]] = {}
    listed = getattr(message, field)
    first = len(listed)
    try:
        wire.merge(message, _encoded(ops, wire.fields(message.__class__, field)[0], bulky))
        for place, args in bulky.items():
            for name, value in args.items():
                write_argument(listed[first + place].arg.add(), name, value)
    except BaseException:
        del listed[first:]
        raise


def _encoded(
    ops: Iterable[Op], field: wire.Field, bulky: dict[int, Mapping[str, Any]]
) -> Iterator[str]:
    """Each operator as a `field`. Arguments that are not worth copying go to `bulky` instead."""
    # Most operators differ from an earlier one only in their blobs, so the rest is encoded once.
    known: dict[object, str | None] = {}
    alive = []  # So that the ids in `known` stay their own.
    for place, (kind, inputs, outputs, args, _, is_gradient, seed, rest, _) in enumerate(ops):
        text = ""
        for name in inputs:
            text += _INPUT[len(name)] + name
        for name in outputs:
            text += _OUTPUT[len(name)] + name
        if not text.isascii():
            text = "".join([*map(_INPUT.text, inputs), *map(_OUTPUT.text, outputs)])
        key = (kind, id(args) if args else 0, is_gradient, rest)
        common = known.get(key)
        if common is None:
            alive.append(args)
            common = _without_arguments(kind, is_gradient, rest)
            encoded = _plain_arguments(args, known)
            if encoded is None:
                bulky[place] = args
            else:
                common = known[key] = common + encoded
        text += common
        if seed is not None:
            text += _device_option(seed)
        yield field[len(text)] + text


class FillEncoder:
    """Encodes a fill that has plain arguments again and again, for `NetDef.op`."""

    def __init__(self, common: str) -> None:
        self._common = common

    @classmethod
    def of(cls, op: Op) -> "FillEncoder | None":
        """The encoder for an operator, if it has no inputs, one output and no seed."""
        arguments = _plain_arguments(op.args, {})
        if arguments is None or op.inputs or len(op.outputs) != 1 or op.seed is not None:
            return None
        return cls(_without_arguments(op.type, False, op.rest) + arguments)

    def encoded(self, output: str, stream: int | None) -> str:
        """The fill of another blob, from the stream of this key if it is random."""
        text = _OUTPUT.text(output) + self._common
        if stream is not None:
            argument = _STREAM + _INTS.integer(stream)
            option = _SEED.integer(caffe2_seed(stream))
            text += f"{_ARGUMENT[len(argument)]}{argument}{_DEVICE[len(option)]}{option}"
        return _OPS[len(text)] + text


@functools.lru_cache(1 << 10)
def _without_arguments(kind: str, is_gradient: bool, rest: bytes) -> str:
    return rest.decode("latin-1") + _TYPE.text(kind) + _IS_GRADIENT * is_gradient


def _device_option(seed: int) -> str:
    if not 0 <= seed < 1 << 32:
        raise ParamregError(f"A random_seed is from 0 to 2^32 - 1, not {seed}.")
    return _DEVICE.nested(_SEED.integer(int(seed)))


def _plain_arguments(args: Mapping[str, Any], known: dict[object, str | None]) -> str | None:
    """The encoded arguments, unless one is an array or a net, which are not worth copying."""
    text = ""
    for name, value in args.items():
        encoded = known.get(key := (name, id(value)))
        if encoded is None:
            fields = _argument(name, value)
            if fields is None:
                return None
            encoded = known[key] = _ARGUMENT.nested(fields)
        text += encoded
    return text


def _argument(name: str, value: Any) -> str | None:
    if type(value) is tuple:  # Most are shapes.
        fields = _NAME.text(name)
        for item in value:
            if type(item) is not int or item >> 63:
                break
            fields += _INTS.integer(item)
        else:
            return fields
    if not _PLAIN.issuperset(map(type, value if type(value) is tuple else [value])):
        return None
    write_argument(argument := schema.Argument(), name, value)
    return wire.encoded(argument)


def write_argument(arg: Any, name: str, value: Any) -> None:
    """Fill an empty `Argument`, choosing the field by the value's Python type."""
    if isinstance(value, RawArgument):
        arg.MergeFromString(value.data)
    elif isinstance(value, float | np.floating):
        arg.f = float(value)
    elif isinstance(value, int | np.integer | np.bool_):
        arg.i = int(value)
    elif isinstance(value, str | bytes):
        arg.s = byte_string(value)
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


def _write_list(arg: Any, name: str, items: list[Any]) -> None:
    kinds = set(map(type, items))
    if all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds):
        arg.ints.extend(items if kinds == {int} else map(int, items))
    elif all(issubclass(kind, int | float | np.number) for kind in kinds):
        _write_floats(arg, np.array(items, np.float64))
    elif all(issubclass(kind, str | bytes) for kind in kinds):
        arg.strings.extend(map(byte_string, items))
    elif kinds == {Graph}:
        for graph in items:
            graph_to_proto(graph, arg.nets.add())
    else:
        raise ParamregError(f"The argument {name!r} must list only numbers or only strings.")


def packed_floats(values: Array) -> list[Any]:
    """`Argument.floats` in two pieces: its head, and a view of the values if they are float32."""
    with np.errstate(over="ignore"):
        data = raw_bytes(np.asarray(values, "<f4"))
    return [_FLOATS[len(data)].encode("latin-1"), data]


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
