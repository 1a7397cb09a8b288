"""Our messages and bulk floats, against what protobuf makes of the same fields."""

import numpy as np
import pytest
from google.protobuf.message import DecodeError

import paramreg as pr
from paramreg.graph import Graph, Op
from paramreg.proto import bulk, convert, schema

NAMES = ["x", "", "größe/重み", "n" * 127, "n" * 128, "é" * 64, "long" * 5000]
ARGUMENTS = {
    "ints": [(0, 127, 128, 2**63 - 1), (3, -1), (-(2**63),), ()],
    "i": [0, -5, 2**40],
    "f": [0.5],
    "s": ["text", "größe"],
    "floats": [(0.5, 2.0), np.arange(70, dtype="f")],
}
LONG = np.random.default_rng(0).normal(size=20000).astype("f")


def random_op(rng):
    """An operator, and its message with every field set through protobuf."""

    def pick(items):
        return items[rng.integers(len(items))]

    blobs = [tuple(pick(NAMES) for _ in range(rng.integers(4))) for _ in "io"]
    message, args = schema.OperatorDef(type="Kind", input=blobs[0], output=blobs[1]), {}
    for name in "abc"[: rng.integers(4)]:
        field = pick(list(ARGUMENTS))
        args[name] = value = pick(ARGUMENTS[field])
        message.arg.add(name=name, **{field: value.encode() if field == "s" else value})
    seed, is_gradient, rest = pick([None, 0, 2**32 - 1]), pick([False, True]), b""
    if rng.random() < 0.3:
        rest = schema.OperatorDef(engine="é", device_option={"device_id": 1}).SerializeToString()
        message.MergeFromString(rest)
    if seed is not None:
        message.device_option.random_seed = seed
    if is_gradient:
        message.is_gradient_op = True
    return Op("Kind", *blobs, args, None, is_gradient, seed, rest), message


@pytest.mark.parametrize("seed", range(10))
def test_operators_are_what_protobuf_would_write(seed):
    rng = np.random.default_rng(seed)
    ops, messages = zip(*[random_op(rng) for _ in range(30)])
    net = convert.graph_to_proto(Graph("net", ops))
    convert.append_ops(net, ops)
    assert net == schema.NetDef(name="net", op=messages * 2)


@pytest.mark.parametrize("seed", [-1, 2**32])
def test_a_seed_out_of_range_is_refused(seed):
    with pytest.raises(pr.ParamregError, match="random_seed is from 0"):
        convert.graph_to_proto(Graph("net", (Op("Kind", (), ("y",), seed=seed),)))


def fill(*args, **fields):
    return schema.OperatorDef(type="GivenTensorFill", output=["w"], arg=args, **fields)


VALUES, SHAPE = {"name": "values", "floats": LONG}, {"name": "shape", "ints": [len(LONG)]}
FILLS = {
    "plain": fill(SHAPE, VALUES),
    "values first": fill(VALUES, SHAPE),
    "later fields": fill(SHAPE, VALUES, engine="E"),
    "another name": fill(SHAPE, {"name": "others", "floats": LONG}),
    "short": fill({"name": "values", "floats": LONG[:3]}),
    "twice": fill(VALUES, {"name": "values", "floats": -LONG}),
    "two kinds": fill({**VALUES, "ints": [1]}),
}


def init_net(kind):
    ops = [FILLS["short"], FILLS[kind], FILLS["short"], FILLS["plain"]]
    return schema.NetDef(name="init", op=ops, external_output=["w"], arg=[{"name": "a", "i": 1}])


def plainly(graph):
    return convert.graph_to_proto(graph).SerializeToString()


@pytest.mark.parametrize("kind", FILLS)
def test_long_values_give_the_bytes_and_the_graph_that_protobuf_does(kind):
    net = init_net(kind)
    data, graph = net.SerializeToString(), convert.graph_from_proto(net)
    message, arrays = bulk.parse(data)
    assert (3 in arrays) == (kind != "twice")
    assert plainly(bulk.graph_of(message, arrays)) == plainly(graph)
    joined = schema.NetDef.FromString(b"".join(bulk.encoded_ops(graph.ops)))
    assert joined.op == convert.graph_to_proto(graph).op


def saved_by_caffe2(values):
    from caffe2.python import core

    net = core.Net("init")
    net.GivenTensorFill([], "w", shape=values.shape, values=values)
    return net.Proto().SerializeToString()


def test_real_caffe2s_unpacked_floats_are_read_at_once(caffe2):
    data = caffe2(saved_by_caffe2, LONG)
    assert len(data) > 5 * len(LONG)
    np.testing.assert_array_equal(bulk.parse(data)[1][0], LONG)


def test_damaged_bytes_fare_as_with_protobuf():
    whole, rng = init_net("values first").SerializeToString(), np.random.default_rng(0)

    def outcome(read, data):
        try:
            return plainly(read(data))
        except (DecodeError, pr.FormatError):
            return None

    places = [*range(120), *range(LONG.nbytes + 40, LONG.nbytes + 220)]
    for place in places:
        changed = whole[:place] + bytes([rng.integers(256)]) + whole[place + 1 :]
        for data in (changed, whole[:place]):
            expected = outcome(
                lambda d: convert.graph_from_proto(schema.NetDef.FromString(d)), data
            )
            assert outcome(lambda d: bulk.graph_of(*bulk.parse(d)), data) == expected, place


def test_operators_that_cannot_all_be_written_leave_the_message_alone():
    message = convert.graph_to_proto(Graph("net", (Op("First", (), ()),)))
    ops = [Op("Relu", ("x",), ("y",))] * 3000
    with pytest.raises(pr.ParamregError):
        convert.append_ops(message, [*ops, Op("Last", (), (), {"value": object()})])
    assert [op.type for op in message.op] == ["First"]
