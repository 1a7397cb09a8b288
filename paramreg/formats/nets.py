"""Saving and loading a model as Caffe2's init net and predict net."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from paramreg.errors import FormatError, ParamregError, listing, warn
from paramreg.formats import caffe2_limits, files, net_files, predictor
from paramreg.formats.demand import requested_bytes
from paramreg.formats.discovery import build_model
from paramreg.formats.files import PathLike
from paramreg.formats.net_files import NetFile
from paramreg.graph import Graph, Op, Versions
from paramreg.graph.types import FLOAT32, FLOAT64, require_memory
from paramreg.model import ModelHelper, manifest
from paramreg.model.init_net import init_ops
from paramreg.model.net import Blobs
from paramreg.ops.given import given_ops, with_exact_values
from paramreg.params import Parameter, ParameterTags, Registry, Role
from paramreg.passes.shapes import with_types
from paramreg.proto import schema
from paramreg.proto.convert import append_ops
from paramreg.runtime import Workspace

_Seal = schema.message_class("paramreg.Seal")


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
    if sum(p.size * _wire_bytes(p) for p in as_values) > net_files.MAX_BYTES:
        raise net_files.too_large("The init net")
    source, valued = Workspace(registry) if ws is None else ws, {p.name for p in as_values}
    rounded: list[str] = []
    foreign: list[str] = []

    def groups() -> Iterator[list[Op]]:
        for parameter in parameters:
            ops = (
                _value_ops(parameter, source)
                if parameter.name in valued
                else init_ops(registry, parameter)
            )
            ops = list(map(with_exact_values, ops))
            rounded.extend(parameter.name for op in ops if "paramreg_exact" in op.args)
            foreign.extend(parameter.name for op in ops if not caffe2_limits.in_caffe2(op))
            yield ops

    described.seal.kind, described.seal.predict_digest = _Seal.PREDICT, net_files.digest(graph)
    of_init = _init_manifest(model, parameters)
    of_init.seal.kind, of_init.seal.predict_digest = _Seal.INIT, described.seal.predict_digest
    init_path, predict_path = (
        Path(folder, f"{n}_net.pb{'txt' * text}") for n in ("init", "predict")
    )

    def init_data() -> Iterator[bytes]:
        yield from net_files.encoded(Graph(f"{graph.name}_init"), groups(), of_init, text)
        if rounded:
            warn(
                f"Caffe2 reads the float64 values of {listing(rounded)} rounded to float32. "
                "paramreg reads them exactly."
            )
        if foreign:
            warn(f"Real Caffe2 cannot run the init net: it lacks the dtype of {listing(foreign)}.")

    predict_data = net_files.encoded(graph, [list(graph.ops)], described, text)
    net_files.write_pair(init_path, init_data(), predict_path, predict_data)
    return init_path, predict_path


def save_predictor(path: PathLike, model: ModelHelper, ws: Workspace, *, outputs: Blobs) -> None:
    """Write one minidb file that Caffe2's `predictor_exporter` loads, with tags and ties kept."""
    graph, described, parameters = _exported(model, ws, outputs)
    described.ClearField("parameters")
    described.MergeFrom(_init_manifest(model, parameters))
    graph = replace(graph, args={**graph.args, manifest.ARGUMENT: described.SerializeToString()})
    names = [name for p in parameters for name in (p.name, p.master) if name]
    inputs = [name for name in graph.inputs if name not in names]
    values = ((name, ws.held.peek(name)) for name in names)
    predictor.write_predictor(path, graph, values, inputs, list(graph.outputs))


def _exported(
    model: ModelHelper, ws: Workspace | None, outputs: Blobs
) -> tuple[Graph, Any, list[Parameter]]:
    """The predict net as Caffe2 needs it, its manifest, and the parameters to save with it."""
    if not isinstance(model, ModelHelper) or not isinstance(ws, Workspace | None):
        raise ParamregError("Saving takes a path, a model and its workspace, in that order.")
    if ws is not None and ws.registry is not model.registry:
        raise ParamregError(f"The workspace holds another registry than that of {model.name!r}.")
    net = model.predict_net(outputs)
    graph, described = net.draft.exported()
    needed = net.draft.persistent()
    typed = list(with_types(graph.ops, {**net.draft.input_types, **needed}, strict=False))
    obstacles = dict.fromkeys(why for node in typed for why in caffe2_limits.obstacles(*node))
    if obstacles:
        warn(f"Real Caffe2 cannot run the predict net: {'; '.join(obstacles)}.")
    graph = replace(graph, ops=tuple(caffe2_limits.spelled_out(*node) for node in typed))
    declared = [model.registry.blobs[name] for name in model.net.draft.persistent()]
    parameters = [p for p in declared if p.name in needed or ParameterTags.COMPUTED in p.tags]
    owners = {p.name for p in parameters}
    return (
        graph,
        described,
        [p for p in parameters if p.role is not Role.MASTER or p.owner not in owners],
    )


def _needs_values(registry: Registry, parameter: Parameter, ws: Workspace | None) -> bool:
    """Whether the init net holds a parameter's values, rather than its initializer."""
    if parameter.is_opaque:
        return False
    if ws is not None:
        return True
    ops = init_ops(registry, parameter)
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


def _value_ops(parameter: Parameter, ws: Workspace) -> list[Op]:
    name, master = parameter.name, parameter.master
    if master is None:
        return given_ops(name, ws.held.peek(name), f"{name}:init0")
    return [*given_ops(master, ws.held.peek(master), ""), Op("FloatToHalf", (master,), (name,))]


def _init_manifest(model: ModelHelper, parameters: list[Parameter]) -> Any:
    """The parameters, with the seed and the initializers that can draw them again."""
    registry = model.registry
    names = [name for p in parameters for name in (p.name, p.master) if name]
    described = manifest.describe(registry, names, {}, (), model.net.draft.frozen)
    described.seed = registry.seed
    for entry in described.parameters:
        parameter = registry.blobs[entry.name]
        owner = registry[parameter.owner or ""] if parameter.role is Role.MASTER else parameter
        original = owner.original and (owner.original.master or owner.original)
        ops = [] if parameter.master else parameter.init_ops(registry.seed, original)
        if not any(op.type.startswith("Given") for op in ops) and not parameter.is_opaque:
            append_ops(entry.initializer, ops)
    return described


def load_nets(
    source: PathLike,
    predict: PathLike | None = None,
    *,
    input_shapes: Mapping[str, Any] | None = None,
    verify: bool = True,
    allow_files: bool = False,
    max_memory: int | None = None,
) -> tuple[ModelHelper, Workspace]:
    """The model and the workspace of an init net and a predict net, binary or text.

    `source` is the init net, a folder that holds both, or a minidb predictor. In other people's
    files, inputs, parameters and tags are inferred; `input_shapes` can declare the inputs.

    `verify=False` loads binary nets that were edited after `save_nets` wrote them. Operators may
    open files only with `allow_files`. The fills may ask for `max_memory` bytes, by default the
    machine's physical memory.
    """
    source, predict = _locate(Path(source), predict)
    if predict is None:
        graphs = predictor.read_predictor(source)
        with files.reading(source):
            init_file, predict_file = (net_files.checked(source, graph) for graph in graphs)
    else:
        init_file = net_files.read_net(source, verify=verify)
        predict_file = net_files.read_net(net_files.current_predict(source, predict), verify=verify)
        _check_roles(init_file, predict_file)
        if verify:
            _check_seals(init_file, predict_file)
    model = build_model(init_file, predict_file, input_shapes or {})
    if verify and not (init_file.is_text or predict_file.is_text):
        _check_types(model, init_file, predict_file)
    blobs = model.registry.blobs
    for file, requested in (
        (init_file, sum(parameter.nbytes for parameter in blobs.values())),
        (init_file, requested_bytes(init_file.graph.ops, {})),
        (predict_file, requested_bytes(predict_file.graph.ops, {n: blobs[n].type for n in blobs})),
    ):
        with files.reading(file.path):
            require_memory("Its fills' total", requested, max_memory)
    return model, Workspace(model, allow_files=allow_files, max_memory=max_memory)


def _locate(source: Path, predict: PathLike | None) -> tuple[Path, PathLike | None]:
    """The init net and the predict net, or a predictor file and None."""
    if predict is not None:
        return source, predict
    if source.is_dir():
        only = _find(source, "*init*", "init_net.*") or _find(source, "*.minidb", "predictor.*")
        if only is None:
            raise FormatError(f"{source} holds no init net, such as init_net.pb, and no minidb.")
        source = only
    with files.mapped(source) as data:
        if predictor.is_predictor(data):
            return source, None
    twin = source.with_name(source.name.replace("init", "predict"))
    if "init" not in source.name:
        raise FormatError(
            f"{source} is not a minidb predictor. Give an init net and a predict net, or their "
            "folder."
        )
    if Path(net_files.current_predict(source, twin)).exists():
        return source, twin
    found = _find(source.parent, "*predict*", "predict_net.*")
    if found is None:
        raise FormatError(f"There is no predict net beside {source}. Give its path too.")
    return source, found


def _find(folder: Path, loose: str, usual: str) -> Path | None:
    for pattern in (usual, loose):
        found = sorted(p for p in folder.glob(pattern) if p.is_file() and p.name[0] != ".")
        if len(found) > 1:
            raise FormatError(
                f"{folder} holds {listing(p.name for p in found)}. Give the paths of the two nets."
            )
        if found:
            return found[0]
    return None


def _check_roles(init: NetFile, predict: NetFile) -> None:
    def is_init(file: NetFile) -> bool:
        if file.manifest and file.manifest.HasField("seal"):
            return bool(file.manifest.seal.kind == _Seal.INIT)
        return not Versions(file.graph.ops).external

    if not is_init(init):
        if is_init(predict):
            raise FormatError(
                f"The nets are swapped: {init.path} is a predict net, and {predict.path} an init "
                "net."
            )
        needs = listing(Versions(init.graph.ops).external, 3)
        raise FormatError(f"{init.path} is not an init net: it reads {needs} from outside.")
    if is_init(predict):
        what = "reads no input, like an init net" if predict.graph.ops else "has no operators"
        raise FormatError(f"{predict.path} is not a predict net: it {what}.")


def _check_seals(init: NetFile, predict: NetFile) -> None:
    """Text nets are there to be edited, so only a binary predict net is held to its digest."""
    sealed = [f for f in (predict, init) if f.manifest and f.manifest.HasField("seal")]
    if sealed and not predict.is_text:
        actual = net_files.digest(predict.graph)
        for file in sealed:
            if file.manifest.seal.predict_digest != actual:
                cause = (
                    "was changed after it was saved"
                    if file is predict
                    else f"is not the predict net that {init.path} was saved with"
                )
                raise FormatError(
                    f"{predict.path} {cause}. If that is on purpose, pass verify=False."
                )


def _check_types(model: ModelHelper, *nets: NetFile) -> None:
    for file in nets:
        with files.reading(file.path):
            stated = manifest.types(file.manifest) if file.manifest else {}
        for entry in file.manifest.parameters if file.manifest else ():
            made = model.registry.blobs.get(entry.name)
            if made is None or not stated[entry.name].admits(made.type):
                raise FormatError(
                    f"{file.path} lists {entry.name!r} as {stated[entry.name]}, but {nets[0].path} "
                    f"makes {made.type if made else 'no such blob'}. If that is on purpose, pass "
                    "verify=False."
                )
