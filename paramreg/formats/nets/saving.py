"""Saving a model as Caffe2's init net and predict net."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from paramreg.arrays import FLOAT32, FLOAT64
from paramreg.checkpoints import files
from paramreg.checkpoints.files import PathLike
from paramreg.errors import ParamregError, listing, warn
from paramreg.formats.nets import caffe2_limits, net_file, predictor
from paramreg.graph import Graph, Op
from paramreg.init.base import init_ops
from paramreg.model import ModelHelper, manifest
from paramreg.model.init_net import first_value_ops
from paramreg.model.net import Blobs
from paramreg.ops.control.captures import without_captures
from paramreg.ops.fills.given import given_ops, with_exact_values
from paramreg.passes.shapes import with_types
from paramreg.proto import schema
from paramreg.proto.convert import append_ops
from paramreg.registry import Parameter, ParameterTags, Registry, Role
from paramreg.registry.values import Snapshot, whole_value
from paramreg.runtime import Workspace


def save_nets(
    folder: PathLike,
    model: ModelHelper,
    ws: Workspace | None = None,
    *,
    outputs: Blobs,
    text: bool = False,
) -> tuple[Path, Path]:
    """Write `init_net.pb` and `predict_net.pb`, or `.pbtxt`, and return their paths.

    The predict net computes `outputs` in test mode. The init net holds the parameters that it
    needs and all COMPUTED ones: their values in `ws`, or without `ws` their initializers. Real
    Caffe2 runs both, or a warning says why not.
    """
    graph, described, parameters = _exported(model, ws, outputs)
    registry = model.registry
    as_values = [p for p in parameters if _needs_values(registry, p, ws)]
    if sum(p.size * _wire_bytes(p) for p in as_values) > net_file.MAX_BYTES:
        raise net_file.too_large("The init net")
    source = (Workspace(registry) if ws is None else ws).snapshot()
    valued = {p.name for p in as_values}
    rounded: list[str] = []
    foreign: list[str] = []

    def groups() -> Iterator[list[Op]]:
        for parameter in parameters:
            is_valued = parameter.name in valued
            ops = (
                _value_ops(parameter, source) if is_valued else first_value_ops(registry, parameter)
            )
            ops = list(map(with_exact_values, ops))
            rounded.extend(parameter.name for op in ops if "paramreg_exact" in op.args)
            foreign.extend(parameter.name for op in ops if not caffe2_limits.in_caffe2(op))
            yield ops

    of_init, digest = _init_manifest(model, parameters), net_file.digest(graph)
    described.seal.CopyFrom(schema.Seal(kind="PREDICT", predict_digest=digest))
    of_init.seal.CopyFrom(schema.Seal(kind="INIT", predict_digest=digest))
    suffix, folder = "pbtxt" if text else "pb", files.as_path(folder)
    init_path, predict_path = folder / f"init_net.{suffix}", folder / f"predict_net.{suffix}"

    def init_data() -> Iterator[bytes]:
        yield from net_file.encoded(Graph(f"{graph.name}_init"), groups(), of_init, text)
        if rounded:
            warn(
                f"Caffe2 reads the float64 values of {listing(rounded)} rounded to float32. "
                "paramreg reads them exactly."
            )
        if foreign:
            warn(f"Real Caffe2 cannot run the init net: it lacks the dtype of {listing(foreign)}.")

    predict_data = net_file.encoded(graph, [list(graph.ops)], described, text)
    net_file.write_pair(init_path, init_data(), predict_path, predict_data)
    return init_path, predict_path


def save_predictor(path: PathLike, model: ModelHelper, ws: Workspace, *, outputs: Blobs) -> None:
    """Write one minidb file that Caffe2's `predictor_exporter` loads, with tags and ties kept."""
    graph, described, parameters = _exported(model, ws, outputs)
    described.ClearField("parameters")
    described.MergeFrom(_init_manifest(model, parameters))
    graph = replace(graph, args={**graph.args, manifest.ARGUMENT: described.SerializeToString()})
    names = [name for p in parameters for name in (p.name, p.master) if name]
    inputs = [name for name in graph.inputs if name not in names]
    snapshot = ws.snapshot()
    values = ((name, whole_value(snapshot, name)) for name in names)
    predictor.write_predictor(path, graph, values, inputs, list(graph.outputs))


def _exported(
    model: ModelHelper, ws: Workspace | None, outputs: Blobs
) -> tuple[Graph, Any, list[Parameter]]:
    """The predict net as Caffe2 needs it, its manifest, and the parameters to save with it."""
    if not isinstance(model, ModelHelper) or not isinstance(ws, Workspace | None):
        raise ParamregError("Saving takes a path, a model and its workspace, in that order.")
    if ws is not None and ws.registry is not model.registry:
        raise ParamregError(f"The workspace holds another registry than that of {model.name!r}.")
    builder = model.predict_net(outputs).builder
    ops = list(caffe2_limits.out_of_place(builder.ops, builder.unused_name))
    builder = builder.derive(builder.header.name, ops, builder.header.outputs)
    graph, described = builder.exported()
    needed = builder.stored_types()
    typed = list(with_types(graph.ops, {**builder.input_types, **needed}, strict=False))
    obstacles = dict.fromkeys(why for node in typed for why in caffe2_limits.obstacles(*node))
    if obstacles:
        warn(f"Real Caffe2 cannot run the predict net: {'; '.join(obstacles)}.")
    ops = [caffe2_limits.spelled_out(*node) for node in typed]
    graph = replace(graph, ops=tuple(without_captures(ops, graph.outputs)))
    declared = [model.registry.blobs[name] for name in model.net.stored_types()]
    parameters = [p for p in declared if p.name in needed or ParameterTags.COMPUTED in p.tags]
    owners = {p.name for p in parameters}
    saved = [p for p in parameters if p.role is not Role.MASTER or p.owner not in owners]
    return graph, schema.Manifest.FromString(described), saved


def _needs_values(registry: Registry, parameter: Parameter, ws: Workspace | None) -> bool:
    """Whether the init net holds a parameter's values, rather than its initializer."""
    if parameter.is_opaque:
        return False
    if ws is not None:
        return True
    ops = first_value_ops(registry, parameter)
    if not ops:
        raise ParamregError(
            f"{parameter.name!r} is External, so saving needs the workspace that holds its value."
        )
    constant = ops[0].args.get("value", 0) if parameter.dtype == FLOAT64 else 0
    is_given = ops[0].type.startswith("Given")
    return (
        is_given
        or float(FLOAT32.type(constant)) != constant
        or not all(map(caffe2_limits.in_caffe2, ops))
    )


def _wire_bytes(parameter: Parameter) -> int:
    """At least how many bytes of a net one element takes."""
    return 4 if parameter.dtype.kind == "f" else 1


def _value_ops(parameter: Parameter, values: Snapshot) -> list[Op]:
    name, master = parameter.name, parameter.master
    if master is None:
        return given_ops(name, whole_value(values, name), f"{name}:init0")
    return [
        *given_ops(master, whole_value(values, master), ""),
        Op("FloatToHalf", (master,), (name,)),
    ]


def _init_manifest(model: ModelHelper, parameters: list[Parameter]) -> Any:
    """The parameters, with the seed and the initializers that can draw them again."""
    registry = model.registry
    names = [name for p in parameters for name in (p.name, p.master) if name]
    blobs = map(registry.blobs.__getitem__, names)
    listed = manifest.describe(registry, blobs, {}, (), model.frozen_parameters())
    described = schema.Manifest.FromString(listed)
    described.seed = registry.seed
    for entry in described.parameters:
        parameter = registry.blobs[entry.name]
        owner = registry[parameter.owner or ""] if parameter.role is Role.MASTER else parameter
        original = owner.original and (owner.original.master or owner.original)
        ops = [] if parameter.master else init_ops(parameter, registry.seed, original)
        if not any(op.type.startswith("Given") for op in ops) and not parameter.is_opaque:
            append_ops(entry, ops, "initializer")
    return described
