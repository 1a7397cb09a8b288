"""A predict net without its init net: a model to look at, whose parameters have no values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paramreg.arrays import CAFFE2_CODES
from paramreg.checkpoints import files
from paramreg.errors import FormatError
from paramreg.formats.nets import net_file
from paramreg.formats.nets.discovery import build_model
from paramreg.formats.nets.guessing import TAG_OF_ROLE, Survey
from paramreg.graph import Graph, Op, Versions
from paramreg.model import ModelHelper, manifest
from paramreg.ops.control.captures import with_captures


def lone_predict_net(path: Path) -> Path | None:
    """The file, if a path names a net that is not called an init net, or a folder with only one."""
    if not path.is_dir():
        return (
            path if "init" not in path.name and path.suffix.startswith((".pb", ".proto")) else None
        )
    if any(path.glob("*init*")) or any(path.glob("*.minidb")):
        return None
    return files.find(path, "predict_net.*", "*.pb", "*.pbtxt", advice="Name one.")


def outline(path: Path, input_shapes: Mapping[str, Any], *, verify: bool = True) -> ModelHelper:
    """The model of a predict net. A parameter's type is known only if a manifest tells it."""
    predict = net_file.read_net(path, verify=verify)
    with files.reading(path):
        versions = Versions(with_captures(predict.graph.ops, set(predict.graph.inputs)))
    if not versions.external:
        raise FormatError(f"{path} reads no input, like an init net. Give its predict net too.")
    tags = {}
    if predict.manifest:
        with files.reading(path):
            types = manifest.types(predict.manifest)
        fills = [_fill(entry.name, *types[entry.name]) for entry in predict.manifest.parameters]
    else:
        for name, uses in Survey(predict.graph, versions, {}).uses.items():
            roles = [use.role for use in uses if use.role in TAG_OF_ROLE and use.role != "index"]
            if roles and name not in input_shapes:
                tags[name] = frozenset({TAG_OF_ROLE[roles[0]]})
        fills = [_fill(name, None, None) for name in tags]
    init = net_file.NetFile(path, Graph("", tuple(fills)), None, is_text=False)
    model = build_model(init, predict, input_shapes)
    for name in tags:
        model.registry.declare(model.registry[name]._replace(tags=tags[name]))
    return model


def _fill(name: str, shape: Any, dtype: Any) -> Op:
    """An operator that gives a blob its type. One that is unknown leaves the type open."""
    if shape is None or dtype not in CAFFE2_CODES or dtype.hasobject:
        return Op("UnknownFill", (), (name,))
    return Op("ConstantFill", (), (name,), {"shape": shape, "dtype": CAFFE2_CODES[dtype]})
