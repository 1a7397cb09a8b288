"""Finding an init net and its predict net, checking that they belong together, and loading them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paramreg.arrays import require_memory
from paramreg.checkpoints import files, onnx_file, pickles
from paramreg.checkpoints.files import PathLike
from paramreg.errors import FormatError, expect, listing
from paramreg.formats.nets import detectron, net_file, predictor
from paramreg.formats.nets.discovery import build_model
from paramreg.formats.nets.net_file import NetFile
from paramreg.graph import Graph, Versions
from paramreg.model import ModelHelper, manifest
from paramreg.ops.control.captures import with_captures
from paramreg.passes.shapes import memory_estimate
from paramreg.proto import schema
from paramreg.runtime import Workspace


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

    `source` is the init net, a folder that holds both, a minidb predictor, or Detectron's pickle
    of the weights for `predict`. In other people's files, inputs, parameters and tags are inferred;
    `input_shapes` makes blobs inputs of those shapes.

    `verify=False` loads binary nets that were edited after `save_nets` wrote them. Operators may
    open files only with `allow_files`. The fills may ask for `max_memory` bytes, by default the
    machine's physical memory.
    """
    expect(input_shapes, Mapping | None, "input_shapes maps names to shapes")
    expect(max_memory, int | float | None, "max_memory is a number of bytes")
    source, predict = _locate(files.as_path(source), predict)
    if predict is None:
        graphs = predictor.read_predictor(source)
        with files.reading(source):
            init_file, predict_file = (net_file.checked(source, graph) for graph in graphs)
    elif not _is_empty(source) and _is_pickle(source):
        predict_file = net_file.read_net(predict, verify=verify)
        init_file = detectron.as_init_net(source, predict_file.graph)
    else:
        nothing = NetFile(source, Graph(""), None, False)
        init_file = nothing if _is_empty(source) else net_file.read_net(source, verify=verify)
        predict_file = net_file.read_net(net_file.current_predict(source, predict), verify=verify)
        _check_roles(init_file, predict_file)
        if verify:
            _check_seals(init_file, predict_file)
    model = build_model(init_file, predict_file, input_shapes or {})
    if verify and not (init_file.is_text or predict_file.is_text):
        _check_types(model, init_file, predict_file)
    blobs = model.registry.blobs
    for file, requested in (
        (init_file, sum(parameter.nbytes for parameter in blobs.values())),
        (init_file, memory_estimate(init_file.graph.ops, {})),
        (predict_file, memory_estimate(predict_file.graph.ops, {n: blobs[n].type for n in blobs})),
    ):
        with files.reading(file.path):
            require_memory("Its fills' total", requested, max_memory)
    return model, Workspace(model, allow_files=allow_files, max_memory=max_memory)


def _is_pickle(path: Path) -> bool:
    with files.mapped(path) as data:
        return pickles.is_pickle(data)


def _locate(source: Path, predict: PathLike | None) -> tuple[Path, PathLike | None]:
    """The init net and the predict net, or a predictor file and None."""
    if predict is not None:
        return source, files.as_path(predict)
    if source.is_dir():
        only = _find(source, "*init*", "init_net.*") or _find(source, "*.minidb", "predictor.*")
        if only is None:
            raise FormatError(f"{source} holds no init net, such as init_net.pb, and no minidb.")
        source = only
    if not ("init" in source.name and _is_empty(source)):
        with files.mapped(source) as data:
            if predictor.is_predictor(data):
                return source, None
            if onnx_file.is_onnx(data):
                net_file.read_net(source)  # Which tells what it is.
    twin = source.with_name(source.name.replace("init", "predict"))
    if "init" not in source.name:
        raise FormatError(
            f"{source} is not a minidb predictor. Give an init net and a predict net, or their "
            "folder."
        )
    if Path(net_file.current_predict(source, twin)).exists():
        return source, twin
    found = _find(source.parent, "*predict*", "predict_net.*")
    plain = source.name.replace("_init", "")  # As in model_init.pb beside model.pb.
    for name in ("exec_net.pb", "run_net.pb", plain):
        if found is None and name != source.name and source.with_name(name).is_file():
            found = source.with_name(name)
    if found is None:
        raise FormatError(f"There is no predict net beside {source}. Give its path too.")
    return source, found


def _is_empty(path: Path) -> bool:
    """Whether it is what protobuf writes for the init net of a model without weights."""
    return path.is_file() and not path.stat().st_size


def _find(folder: Path, loose: str, usual: str) -> Path | None:
    return files.find(folder, usual, loose, advice="Give the paths of the two nets.")


def _check_roles(init: NetFile, predict: NetFile) -> None:
    def is_init(file: NetFile) -> bool:
        if file.manifest and file.manifest.HasField("seal"):
            return bool(file.manifest.seal.kind == schema.Seal.INIT)
        with files.reading(file.path):
            return not Versions(with_captures(file.graph.ops)).external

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
        actual = net_file.digest(predict.graph)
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
