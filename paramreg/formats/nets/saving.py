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
from paramreg.graph import Graph, Op, Versions
from paramreg.graph.versions import read_from_outside
from paramreg.init.base import init_ops
from paramreg.model import ModelHelper, manifest
from paramreg.model.builder import NetBuilder
from paramreg.model.gradients import known_blobs
from paramreg.model.init_net import first_value_ops
from paramreg.model.net import Blobs
from paramreg.ops import OPERATORS
from paramreg.ops.emit import is_temporary
from paramreg.ops.fills.given import given_ops, with_exact_values
from paramreg.passes import partial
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
    Caffe2 runs both, or a warning says why not. A loaded net is saved whole, unless `outputs`
    leaves out one of its own.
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
        yield _setup(model, parameters)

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
    names = [name for p in parameters if not p.is_opaque for name in (p.name, p.master) if name]
    fills = [op for p in parameters if p.is_opaque for op in first_value_ops(model.registry, p)]
    inputs = [name for name in graph.inputs if name not in model.registry]
    snapshot = ws.snapshot()
    values = ((name, whole_value(snapshot, name)) for name in names)
    setup = [*fills, *_setup(model, parameters)]
    predictor.write_predictor(path, graph, values, inputs, list(graph.outputs), setup)


def _exported(
    model: ModelHelper, ws: Workspace | None, outputs: Blobs
) -> tuple[Graph, Any, list[Parameter]]:
    """The predict net as Caffe2 needs it, its manifest, and the parameters to save with it."""
    if not isinstance(model, ModelHelper) or not isinstance(ws, Workspace | None):
        raise ParamregError("Saving takes a path, a model and its workspace, in that order.")
    if ws is not None and ws.registry is not model.registry:
        raise ParamregError(f"The workspace holds another registry than that of {model.name!r}.")
    builder = _predict_net(model, outputs)
    types = {name: builder.type_of(name) for name in builder.requested} | builder.input_types
    ops = caffe2_limits.fitted(builder.ops, types, builder.unused_name)
    builder = builder.derive(builder.header.name, ops, builder.header.outputs)
    graph, described = builder.exported()
    needed = builder.stored_types()
    plain = builder.lowered(builder.ops, factored=False)
    obstacles = dict.fromkeys(caffe2_limits.obstacles(plain, builder.input_types | needed))
    if obstacles:
        warn(f"Real Caffe2 cannot run the predict net: {'; '.join(obstacles)}.")
    declared = [model.registry.blobs[name] for name in model.net.stored_types()]
    parameters = [p for p in declared if p.name in needed or ParameterTags.COMPUTED in p.tags]
    owners = {p.name for p in parameters}
    saved = [p for p in parameters if p.role is not Role.MASTER or p.owner not in owners]
    return graph, schema.Manifest.FromString(described), saved


def _predict_net(model: ModelHelper, outputs: Blobs) -> NetBuilder:
    """What `outputs` need. Of a loaded net, also what a file holds beside that.

    With all of the file's outputs, that is every operator. With fewer, it is each unknown
    operator without outputs whose inputs are still there, since it can only act on them.
    """
    if model.file_outputs is None:
        return model.predict_net(outputs).builder
    source, names = model.net.builder, known_blobs(model.net, outputs)
    is_whole = set(model.file_outputs) <= set(names)
    if names or not is_whole:
        model.predict_net(outputs)  # It refuses outputs that cannot be saved.
    tested = list(map(partial.for_testing, source.graph(lowered=False).ops))
    lost = (read_from_outside(tested).keys() & source.types.keys()) - source.input_types.keys()
    versions = Versions(partial.without(tested, gone=lost, gradients=True) if lost else tested)
    kept = set(versions.ancestors(versions.final[name] for name in names if name in versions.final))
    present = {value for place in kept for value in versions.reads[place] + versions.writes[place]}
    for place, op in enumerate(versions.ops):
        is_loaded = (
            op.site is None and not op.is_gradient and not any(map(is_temporary, op.outputs[:1]))
        )
        acts = not op.outputs and op.type not in OPERATORS
        if is_loaded and (is_whole or (acts and present.issuperset(versions.reads[place]))):
            kept.add(place)
    ops = [versions.ops[place] for place in sorted(kept)]
    return source.derive(model.name or "predict", ops, names)


def _setup(model: ModelHelper, parameters: list[Parameter]) -> list[Op]:
    """The operators without outputs that the model's init net had, if their inputs are saved."""
    saved = {parameter.name for parameter in parameters}
    for op in model.file_setup:
        if not saved.issuperset(op.inputs):
            warn(f"The init net is saved without {op}, whose inputs it no longer holds.")
    return [op for op in model.file_setup if saved.issuperset(op.inputs)]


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
    fills = given_ops(master, whole_value(values, master), "")
    return [*fills, Op("FloatToHalf", (master,), (name,))]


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
