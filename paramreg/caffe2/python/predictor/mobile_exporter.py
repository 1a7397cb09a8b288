"""A trained net as an init net that holds the values, and a predict net."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.caffe2.errors import require
from paramreg.caffe2.python import core
from paramreg.caffe2.python import workspace as ours
from paramreg.errors import listing
from paramreg.graph import Op, Versions, fresh_name
from paramreg.ops.control.captures import with_captures
from paramreg.ops.control.subnets import blobs_in_roles
from paramreg.ops.fills.given import given_ops, with_exact_values
from paramreg.proto import schema
from paramreg.proto.convert import append_ops, graph_to_proto

_PARAMETER_ROLES = ("weight", "bias", "computed")


def add_tensor(net: Any, name: object, blob: Any) -> None:
    """Append to a `NetDef` the operators that fill the blob `name` with an array."""
    _add_fills(net, str(name), blob, set())


def _add_fills(net: Any, name: str, blob: Any, taken: set[str]) -> None:
    require(isinstance(blob, np.ndarray), f"Cannot export {name!r}: it is not a tensor.")
    value = blob.astype(object) if blob.dtype.kind in "SU" else blob
    ops = given_ops(name, value, fresh_name(f"{name}_stored", taken))
    append_ops(net, map(with_exact_values, ops))


def Export(workspace: Any, net: Any, params: Iterable[object]) -> tuple[Any, Any]:
    """The init net and the predict net of `net`, with the values that `params` have now.

    Weights that `params` leaves out are exported too. Data inputs get a placeholder.
    """
    graph = core.as_graph(net)
    versions = Versions(with_captures(graph.ops))
    listed = dict.fromkeys(map(str, params))
    unlisted = [name for name in versions.external if name not in listed]
    weights = blobs_in_roles(versions.ops, _PARAMETER_ROLES)
    forgotten = [name for name in unlisted if name in weights]
    lost = [name for name in forgotten if not workspace.HasBlob(name)]
    require(not lost, f"Cannot export: the workspace has no value for {listing(lost)}.")
    data = [name for name in unlisted if name not in weights]

    init_net, taken = schema.NetDef(), {*listed, *versions.names}
    own = ours.current().values if workspace is ours else {}  # Spares a copy of each.
    with ours.current().lock:
        values = {n: own[n] if n in own else workspace.FetchBlob(n) for n in (*listed, *forgotten)}
    for name, value in values.items():
        _add_fills(init_net, name, value, taken)
    for name in data:
        _add_fills(init_net, name, np.zeros((1, 1), np.float32), taken)

    declared = [name for name in graph.inputs if name in listed]
    inputs = tuple(dict.fromkeys((*data, *forgotten, *declared, *versions.external)))
    outputs = _results(graph.ops, versions, {*listed, *forgotten})
    return init_net, graph_to_proto(replace(graph, inputs=inputs, outputs=outputs))


def _results(ops: Sequence[Op], versions: Versions, parameters: set[str]) -> tuple[str, ...]:
    """The blobs whose last value nothing reads."""
    read = {value for reads in versions.reads for value in reads}
    names = dict.fromkeys(name for op in ops for name in op.outputs)
    return tuple(n for n in names if versions.final[n] not in read and n not in parameters)
