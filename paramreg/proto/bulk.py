"""Long runs of floats, between a net's bytes and arrays.

Protobuf copies them three or four times on the way, each time to fresh pages, which takes most of
the time of saving or loading a model. Here it handles all of a net but those floats.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from paramreg.graph import Array, Graph, Op
from paramreg.proto import schema
from paramreg.proto.convert import (
    field_header,
    graph_from_proto,
    op_to_proto,
    packed_floats,
    write_argument,
)

#: Fewer bytes than this are left to protobuf.
_LEAST_BYTES = 1 << 16
_OP, _ARGUMENT = schema.NetDef.OP_FIELD_NUMBER, schema.OperatorDef.ARG_FIELD_NUMBER
_FLOATS = schema.Argument.FLOATS_FIELD_NUMBER
_VALUES = schema.Argument(name="values").SerializeToString()
#: The tag of one float by itself, as real Caffe2 writes each.
_ONE_FLOAT = _FLOATS << 3 | 5
_FIXED_SIZES = {1: 8, 5: 4}  # By wire type.

Pieces = list[Any]  # Of bytes, and of arrays of uint8.


def _framed(field: int, pieces: Pieces) -> Pieces:
    return [field_header(field, sum(map(len, pieces))), *pieces]


def encoded_ops(ops: Iterable[Op]) -> Iterator[Any]:
    """The bytes of a net of just these operators, in pieces. Some are views of their values."""
    for op in ops:
        values = op.args.get("values")
        is_floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        if not (is_floats and op.args["values"].nbytes >= _LEAST_BYTES):
            yield from _framed(_OP, [op_to_proto(op).SerializeToString()])
            continue
        body = [op_to_proto(op._replace(args={})).SerializeToString()]
        for name, value in op.args.items():
            if name == "values":
                body += _framed(_ARGUMENT, [_VALUES, *packed_floats(value)])
            else:
                write_argument(argument := schema.Argument(), name, value)
                body += _framed(_ARGUMENT, [argument.SerializeToString()])
        yield from _framed(_OP, body)


def parse(data: Any) -> tuple[Any, dict[int, Array]]:
    """The `NetDef` in a buffer, less long `values`, and a copy of those by operator."""
    pieces: Pieces = []
    arrays: dict[int, Array] = {}
    done = place = 0
    for number, start, body, end in _fields(data, 0, len(data)):
        if number == _OP and body is not None:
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
    for number, start, body, end in _fields(data, first, last):
        is_long = number == _ARGUMENT and body is not None and end - body >= _LEAST_BYTES
        if is_long and body and data[body : body + len(_VALUES)] == _VALUES:
            values = _floats(data, body + len(_VALUES), end)
            if values is not None:
                return [data[first:start], *_framed(_ARGUMENT, [_VALUES]), data[end:last]], values
    return None


def _floats(data: Any, first: int, last: int) -> Array | None:
    """The floats in these bytes, if they hold nothing else."""
    number, _, body, end = next(_fields(data, first, last), (0, 0, None, 0))
    if number == _FLOATS and body is not None and end == last and (end - body) % 4 == 0:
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


def _fields(data: Any, first: int, last: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Each field of a message in a buffer: its number, start, start of its bytes if any, and end.

    It stops at anything else than a number or bytes, and leaves that to protobuf's parser.
    """
    while first < last:
        tag, body = _read_varint(data, first, last)
        if tag & 7 in _FIXED_SIZES:
            end = body + _FIXED_SIZES[tag & 7]
        else:
            size, body = _read_varint(data, body, last)
            end = body + size if tag & 7 == 2 else body
        if end > last or tag & 7 not in (0, 1, 2, 5):
            return
        yield tag >> 3, first, body if tag & 7 == 2 else None, end
        first = end


def _read_varint(data: Any, first: int, last: int) -> tuple[int, int]:
    """An integer and its end, which lies beyond `last` if it is cut short."""
    number = 0
    for place in range(first, min(first + 10, last)):
        number |= (data[place] & 0x7F) << 7 * (place - first)
        if data[place] < 0x80:
            return number, place + 1
    return 0, last + 1
