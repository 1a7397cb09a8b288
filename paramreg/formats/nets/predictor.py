"""Caffe2's predictor files: a minidb of a table of nets, followed by the parameters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.checkpoints import files, minidb
from paramreg.checkpoints.records import Bytes, first_key
from paramreg.errors import FormatError, listing
from paramreg.graph import Array, Graph, Op, Versions, fresh_name
from paramreg.graph.versions import written_by
from paramreg.ops.fills.given import given_ops
from paramreg.proto.convert import graph_from_proto, graph_to_proto
from paramreg.proto.schema import message_class

_MetaNetDef = message_class("caffe2.MetaNetDef")
KEYS = message_class("caffe2.PredictorConsts")()


def is_predictor(data: Bytes) -> bool:
    """Whether the data starts like a predictor file."""
    return (first_key(data) or b"").startswith(KEYS.META_NET_DEF.encode())


def read_table(blobs: minidb.Blobs) -> Any:
    """The `MetaNetDef` that lists a predictor's nets and blobs."""
    table = blobs.get(KEYS.META_NET_DEF)
    if isinstance(table, np.ndarray) and table.size == 1:  # As early exporters stored it.
        table = table.item()
    if not isinstance(table, bytes):
        raise FormatError("This minidb holds no nets, so it is a checkpoint and not a predictor.")
    return _MetaNetDef.FromString(table)


def read_predictor(path: files.PathLike) -> tuple[Graph, Graph]:
    """An init net that holds the values, and the predict net, its data inputs listed first."""
    blobs = minidb.Blobs(path)
    with files.reading(path):
        table = read_table(blobs)
        nets = {_text(entry.key): entry.value for entry in table.nets}
        lists = {entry.key: tuple(map(_text, entry.value)) for entry in table.blobs}
        suffix = _model_suffix(nets)
        predict = graph_from_proto(nets[KEYS.PREDICT_NET_TYPE + suffix])
        inputs = lists.get(KEYS.INPUTS_BLOB_TYPE + suffix, ())
        outputs = lists.get(KEYS.OUTPUTS_BLOB_TYPE + suffix, predict.outputs)
        setup = [
            op
            for key in (KEYS.GLOBAL_INIT_NET_TYPE + suffix, KEYS.PREDICT_INIT_NET_TYPE + suffix)
            if key in nets
            for op in graph_from_proto(nets[key]).ops
        ]
        loads = [op for op in setup if op.inputs == (KEYS.PREDICTOR_DBREADER,)]
        stored = [name for op in loads for name in op.outputs]
        stored += lists.get(KEYS.PARAMETERS_BLOB_TYPE + suffix, ())

        # Caffe2 fills the inputs and outputs only so that it can create the net.
        read = Versions(predict.ops).external
        placeholders = {*inputs, *(name for name in outputs if name not in read)}
        others = [
            op
            for op in setup
            if op.inputs != (KEYS.PREDICTOR_DBREADER,)
            and not (op.type == "ConstantFill" and placeholders.issuperset(op.outputs))
        ]
        taken = {name for op in (*setup, *predict.ops) for name in (*op.inputs, *op.outputs)}
        fills = _fills(blobs, list(dict.fromkeys(stored)), set(read), taken)
        init = Graph(f"{predict.name}_init", (*fills, *others))
    declared = tuple(dict.fromkeys((*inputs, *predict.inputs)))
    return init, replace(predict, inputs=declared, outputs=outputs)


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):
        raise FormatError(f"The name {name[:40]!r} is not UTF-8 text.")
    return name


def _model_suffix(keys: Iterable[str]) -> str:
    """What follows each key: nothing, or '_' and the name that the model was exported under."""
    prefix = KEYS.PREDICT_NET_TYPE
    suffixes = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
    if not suffixes:
        raise FormatError("It holds no predict net.")
    if len(suffixes) > 1 and "" not in suffixes:
        models = listing(suffix[1:] for suffix in suffixes)
        raise FormatError(f"It holds several models, {models}, and none is the main one.")
    return min(suffixes)


def _fills(blobs: minidb.Blobs, names: list[str], read: set[str], taken: set[str]) -> Iterator[Op]:
    missing = [name for name in names if name not in blobs]
    if missing:
        raise FormatError(f"It lists the parameters {listing(missing)}, but has lost their values.")
    for name in names:
        blob = blobs[name]
        if not isinstance(blob, minidb.Opaque):
            value = np.array(blob, object) if isinstance(blob, bytes) else blob
            yield from given_ops(name, value, fresh_name(f"{name}_stored", taken, blobs))
        elif name in read:
            raise FormatError(f"The parameter {name!r} is a {blob.type}, which is out of scope.")


def write_predictor(
    path: files.PathLike,
    predict: Graph,
    values: Iterable[tuple[str, Array]],
    inputs: Sequence[str],
    outputs: Sequence[str],
    setup: Sequence[Op] = (),
) -> None:
    """Write a file for Caffe2's `prepare_prediction_net`, atomically. `setup` runs after Load."""
    values = list(values)
    names = tuple(name for name, _ in values)
    reader = (KEYS.PREDICTOR_DBREADER,)
    loads = (Op("Load", reader, names),) if names else ()
    fed = tuple(name for name in inputs if name not in names)
    fills = tuple(Op("ConstantFill", (), (name,), {"shape": (1,), "value": 0.0}) for name in fed)
    declared = tuple(dict.fromkeys((*inputs, *names, *written_by(setup))))
    nets = {
        KEYS.PREDICT_INIT_NET_TYPE: Graph("predict-init", fills),
        KEYS.GLOBAL_INIT_NET_TYPE: Graph("global-init", (*loads, *setup), reader, names),
        KEYS.PREDICT_NET_TYPE: replace(
            predict, name=predict.name or "predict", inputs=declared, outputs=tuple(outputs)
        ),
    }
    table = _MetaNetDef()
    table.blobs.add(key=KEYS.PARAMETERS_BLOB_TYPE, value=names)
    table.blobs.add(key=KEYS.INPUTS_BLOB_TYPE, value=inputs)
    table.blobs.add(key=KEYS.OUTPUTS_BLOB_TYPE, value=outputs)
    for key, graph in nets.items():
        graph_to_proto(graph, table.nets.add(key=key).value)
    minidb.write_tensors(path, [(KEYS.META_NET_DEF, table.SerializeToString()), *values])
