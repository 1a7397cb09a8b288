"""Building and reading the `MetaNetDef` of a predictor."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from paramreg.caffe2.errors import Caffe2ValueError
from paramreg.caffe2.python import core
from paramreg.graph import Graph, Op
from paramreg.proto import schema
from paramreg.proto.convert import graph_to_proto


def create_predict_net(predictor_export_meta: Any) -> Any:
    """The predict `NetDef`, with the inputs, parameters and outputs declared."""
    meta = predictor_export_meta
    graph = core.as_graph(meta.predict_net)
    inputs = (*meta.inputs, *meta.parameters)
    declared = replace(graph, inputs=inputs, outputs=tuple(meta.outputs))
    net = graph_to_proto(replace(declared, name=graph.name or "predict"))
    if meta.net_type is not None:
        net.type = meta.net_type
    if meta.num_workers is not None:
        net.num_workers = meta.num_workers
    return net


def create_predict_init_net(ws: Any, predictor_export_meta: Any) -> Any:
    """A `NetDef` that fills the inputs and outputs with zeros, then runs `extra_init_net`."""
    meta = predictor_export_meta
    names = tuple(dict.fromkeys((*meta.inputs, *meta.outputs)))
    ops = [
        Op("ConstantFill", (), (name,), {"shape": _shape(ws, meta, name), "value": 0.0})
        for name in names
        if name not in meta.parameters
    ]
    if meta.extra_init_net is not None:
        ops += core.as_graph(meta.extra_init_net).ops
    net = graph_to_proto(Graph("predict-init", tuple(ops), names))
    AddModelIdArg(meta, net)
    return net


def _shape(ws: Any, meta: Any, name: str) -> tuple[int, ...]:
    if name in meta.shapes:
        return tuple(meta.shapes[name])
    if name not in ws.blobs:
        raise Caffe2ValueError(
            f"The shape of {name!r} is unknown: run the net first, or give it in `shapes`."
        )
    blob = ws.blobs[name]
    return tuple(getattr(blob.fetch() if hasattr(blob, "fetch") else blob, "shape", ()))


def get_comp_name(string: str, name: str) -> str:
    """The key `string` of the model called `name`."""
    return f"{string}_{name}" if name else string


def to_first_match_dict(kv_list: Iterable[Any]) -> dict[str, Any]:
    """The first value of each key in a list of entries."""
    return {entry.key: entry.value for entry in reversed(list(kv_list))}


def GetNetOriginal(meta_net_def: Any, key: str) -> Any:
    """The `NetDef` under `key`, or None."""
    return to_first_match_dict(meta_net_def.nets).get(key)


def GetPlanOriginal(meta_net_def: Any, key: str) -> Any:
    """The `PlanDef` under `key`, or None."""
    return to_first_match_dict(meta_net_def.plans).get(key)


GetNet, GetPlan = GetNetOriginal, GetPlanOriginal


def GetBlobs(meta_net_def: Any, key: str) -> Any:
    """The blob names under `key`."""
    return to_first_match_dict(meta_net_def.blobs).get(key, [])


def GetBlobsByTypePrefix(meta_net_def: Any, blob_type_prefix: str) -> list[str]:
    """The blob names under every key with this prefix, each once."""
    entries = [entry for entry in meta_net_def.blobs if entry.key.startswith(blob_type_prefix)]
    return list(dict.fromkeys(name for entry in entries for name in entry.value))


def GetApplicationSpecificInfoDict(meta_net_def: Any) -> dict[str, str]:
    """The application's own strings, by key."""
    return to_first_match_dict(meta_net_def.applicationSpecificInfo)


def GetApplicationSpecificInfo(meta_net_def: Any, key: str) -> str | None:
    """The application's own string under `key`, or None."""
    return GetApplicationSpecificInfoDict(meta_net_def).get(key)


def _blob_list(meta_net_def: Any, key: str) -> Any:
    names = to_first_match_dict(meta_net_def.blobs).get(key)
    return meta_net_def.blobs.add(key=key).value if names is None else names


def AddBlobs(meta_net_def: Any, blob_name: str, blob_def: Iterable[object]) -> None:
    """Append names to the list under the key `blob_name`."""
    _blob_list(meta_net_def, blob_name).extend(map(str, blob_def))


def ReplaceBlobs(meta_net_def: Any, blob_name: str, blob_def: Iterable[object]) -> None:
    """Replace the list under the key `blob_name`."""
    _blob_list(meta_net_def, blob_name)[:] = list(map(str, blob_def))


def AddNet(meta_net_def: Any, net_name: str, net_def: Any) -> None:
    """Add a `NetDef` under the key `net_name`."""
    meta_net_def.nets.add(key=net_name, value=schema.as_net_def(net_def))


def AddPlan(meta_net_def: Any, plan_name: str, plan_def: Any) -> None:
    """Add a `PlanDef` under the key `plan_name`."""
    meta_net_def.plans.add(key=plan_name, value=plan_def)


def GetBlobsOrder(meta_net_def: Any) -> Any:
    """The order in which the blobs are to be loaded."""
    return meta_net_def.blobsOrder


def SetBlobsOrder(meta_net_def: Any, blobs_order: Iterable[str]) -> None:
    """Append to the order in which the blobs are to be loaded."""
    meta_net_def.blobsOrder.extend(blobs_order)


def SetPreLoadBlobs(meta_net_def: Any, pre_load_blobs: Iterable[str]) -> None:
    """Append to the blobs that are to be loaded first."""
    meta_net_def.preLoadBlobs.extend(pre_load_blobs)


def SetRequestOnlyEmbeddings(meta_net_def: Any, request_only_embeddings: Iterable[str]) -> None:
    """Append to the tables that only requests look up."""
    meta_net_def.requestOnlyEmbeddings.extend(request_only_embeddings)


def GetArgumentByName(net_def: Any, arg_name: str) -> Any:
    """The net's `Argument` of this name, or None."""
    return next((arg for arg in net_def.arg if arg.name == arg_name), None)


def AddModelIdArg(meta_net_def: Any, net_def: Any) -> None:
    """Copy the argument 'model_id' of `meta_net_def.predict_net`, if it has one, to `net_def`."""
    model_id = GetArgumentByName(meta_net_def.predict_net, "model_id")
    if model_id is not None:
        own = GetArgumentByName(net_def, "model_id") or net_def.arg.add(name="model_id")
        own.i = model_id.i
