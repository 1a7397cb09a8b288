"""Export to ONNX. Only `export_onnx` needs the `onnx` extra, and only when it is called."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from paramreg.checkpoints.files import PathLike
from paramreg.errors import ParamregError
from paramreg.model import ModelHelper
from paramreg.model.net import Blobs
from paramreg.runtime import Workspace

__all__ = ["export_onnx", "exportable_operators"]


def export_onnx(
    path: PathLike,
    model: ModelHelper,
    ws: Workspace,
    *,
    outputs: Blobs,
    input_shapes: Mapping[str, Any] | None = None,
) -> None:
    """Write what `outputs` need, in test mode, as an ONNX model with the values in `ws`.

    Each parameter is one initializer, however often it is used. Free dimensions stay symbolic.
    `input_shapes` maps inputs to shapes, in which `None` is free; an input of unknown rank that
    it leaves out gets one that fits its uses. Values over 2 GiB in all go to `<path>.data`.
    """
    if find_spec("onnx") is None:
        raise ParamregError('Exporting to ONNX needs the onnx extra: pip install ".[onnx]"')
    if not (isinstance(model, ModelHelper) and isinstance(ws, Workspace)):
        given = f"{type(model).__name__} and {type(ws).__name__}"
        raise ParamregError(f"export_onnx takes a path, a model and a workspace, not {given}.")
    from paramreg.formats.onnx.translation import translate
    from paramreg.formats.onnx.writing import write

    program = translate(model.predict_net(outputs), {} if input_shapes is None else input_shapes)
    write(path, program, [model.registry[name] for name in program.parameters], ws)


def exportable_operators() -> list[str]:
    """The names of the operators that `export_onnx` translates, sorted."""
    from paramreg.formats.onnx.translators import TRANSLATORS

    return sorted(TRANSLATORS)
