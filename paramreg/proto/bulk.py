"""Long runs of floats, between a net's bytes and arrays.

Protobuf copies them three or four times on the way, each time to fresh pages, which takes most of
the time of saving or loading a model. Here it handles all of a net but those floats.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet

from paramreg.graph import Array, Graph, Op
from paramreg.proto import schema, wire
from paramreg.proto.convert import append_ops, graph_from_proto, packed_floats, write_argument

#: Fewer bytes than this are left to protobuf.
_LEAST_BYTES = 1 << 16
_OP, _ARGUMENT = wire.Field(schema.NetDef, "op"), wire.Field(schema.OperatorDef, "arg")
_FLOATS = wire.Field(schema.Argument, "floats")
_VALUES = schema.Argument(name="values").SerializeToString()
#: The tag of one float by itself, as real Caffe2 writes each.
_ONE_FLOAT = _FLOATS.number << 3 | 5
_serialized = schema.NetDef.SerializeToString

Pieces = list[Any]  # Of bytes, and of arrays of uint8.


def _framed(field: wire.Field, pieces: Pieces) -> Pieces:
    return [field[sum(map(len, pieces))].encode("latin-1"), *pieces]


def _values_argument(values: Array) -> Pieces:
    return _framed(_ARGUMENT, [_VALUES, *packed_floats(values)])


def encoded_ops(ops: Iterable[Op]) -> Iterator[Any]:
    """The bytes of a net of just these operators, in pieces. Some are views of their values."""
    light: list[Op] = []
    for op in ops:
        values = op.args.get("values")
        if not (
            isinstance(values, np.ndarray)
            and values.dtype.kind == "f"
            and values.nbytes >= _LEAST_BYTES
        ):
            light.append(op)
            continue
        append_ops(net := schema.NetDef(), [*light, op._replace(args={})])
        body, light = [net.op.pop().SerializeToString()], []
        for name, value in op.args.items():
            if value is values:
                body += _values_argument(values)
            else:
                write_argument(argument := schema.Argument(), name, value)
                body += _framed(_ARGUMENT, [argument.SerializeToString()])
        yield _serialized(net)
        yield from _framed(_OP, body)
    append_ops(net := schema.NetDef(), light)
    yield _serialized(net)


def serialize(net: Any, **options: Any) -> Any:
    """`NetDef.SerializeToString`, with one copy of an init net's values in place of three."""
    is_init_net = net.op and str(net.op[0].type).startswith("GivenTensor") and not options
    if not is_init_net or len(UnknownFieldSet(net)) or not any(map(_is_heavy, net.op)):
        return _serialized(net, **options)
    if not net.IsInitialized():
        return _serialized(net)  # Raises.
    fields = {field.name: value for field, value in net.ListFields() if field.name != "op"}
    output = io.BytesIO()
    output.write(_serialized(schema.NetDef(name=fields.pop("name", None))))
    for op in net.op:
        output.writelines(
            _framed(_OP, _heavy_op(op) if _is_heavy(op) else [op.SerializeToString()])
        )
    output.write(_serialized(schema.NetDef(**fields)))
    return output.getvalue()


def _is_heavy(op: Any) -> bool:
    """Whether it ends in many `values`, which numpy can take at once, and has only known fields."""
    if not op.arg or 4 * len((last := op.arg[-1]).floats) < _LEAST_BYTES:
        return False
    is_plain = last.name == "values" and len(last.ListFields()) == 2
    is_last = op.ListFields()[-1][0].name == "arg"
    is_known = not len(UnknownFieldSet(op)) and not len(UnknownFieldSet(last))
    return is_plain and is_last and is_known and hasattr(last.floats, "__array__")


def _heavy_op(op: Any) -> Pieces:
    fields = {field.name: value for field, value in op.ListFields()} | {"arg": op.arg[:-1]}
    return [schema.OperatorDef(**fields).SerializeToString(), *_values_argument(op.arg[-1].floats)]


def parse(data: Any) -> tuple[Any, dict[int, Array]]:
    """The `NetDef` in a buffer, less long `values`, and a copy of those by operator."""
    pieces: Pieces = []
    arrays: dict[int, Array] = {}
    done = place = 0
    for number, start, body, end in wire.spans(data, 0, len(data)):
        if number == _OP.number and body is not None:
            if end - body >= _LEAST_BYTES and (found := _without_values(data, body, end)):
                pieces += [data[done:start], *_framed(_OP, found[0])]
                done, arrays[place] = end, found[1]
            place += 1
    net = schema.NetDef.FromString(b"".join([*pieces, data[done:]]))
    if any([arg.name for arg in net.op[place].arg].count("values") > 1 for place in arrays):
        return schema.NetDef.FromString(data[:]), {}
    return net, arrays


def _without_values(data: Any, first: int, last: int) -> tuple[Pieces, Array] | None:
    """An operator's bytes with an empty argument in place of its long `values`, and those."""
    for number, start, body, end in wire.spans(data, first, last):
        is_long = number == _ARGUMENT.number and body is not None and end - body >= _LEAST_BYTES
        if is_long and body and data[body : body + len(_VALUES)] == _VALUES:
            values = _floats(data, body + len(_VALUES), end)
            if values is not None:
                return [data[first:start], *_framed(_ARGUMENT, [_VALUES]), data[end:last]], values
    return None


def _floats(data: Any, first: int, last: int) -> Array | None:
    """The floats in these bytes, if they hold nothing else."""
    number, _, body, end = next(wire.spans(data, first, last), (0, 0, None, 0))
    if number == _FLOATS.number and body is not None and end == last and (end - body) % 4 == 0:
        return np.frombuffer(data, "<f4", (end - body) // 4, body).copy()
    tagged = np.frombuffer(data, [("tag", "u1"), ("value", "<f4")], (last - first) // 5, first)
    is_whole = (last - first) % 5 == 0 and (tagged["tag"] == _ONE_FLOAT).all()
    return tagged["value"].copy() if is_whole else None


def graph_of(net: Any, arrays: dict[int, Array]) -> Graph:
    """The graph of what `parse` gave."""
    graph = graph_from_proto(net)
    ops = list(graph.ops)
    for place, values in arrays.items():
        ops[place] = ops[place]._replace(args={**ops[place].args, "values": values})
    return graph.holding(tuple(ops))
