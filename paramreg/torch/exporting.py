"""A model as a `.pt2` file: an exported program, which PyTorch loads without paramreg."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from paramreg.checkpoints.files import PathLike, replacing
from paramreg.errors import ParamregError, ShapeError, listing, warn
from paramreg.formats.inputs import input_types
from paramreg.graph import TensorType
from paramreg.model import ModelHelper, Net
from paramreg.model.net import Blobs
from paramreg.passes.shapes import infer_blobs
from paramreg.runtime import Workspace
from paramreg.torch.conversion import to_module
from paramreg.torch.source import torch_dtype

#: The sizes that are tried for a free first axis, and before the parameters' own for the other
#: free axes. PyTorch takes a size of 1 for fixed, so that comes last.
_FIRST_SIZES = (3, 1)
_OTHER_SIZES = (64, 224, 227, 256, 299, 416, 32, 28)


def export_program(
    path: PathLike,
    model: ModelHelper,
    ws: Workspace,
    *,
    outputs: Blobs,
    input_shapes: Mapping[str, Any],
) -> None:
    """Write what `outputs` need, in test mode. Free dimensions stay free where the net allows."""
    module, net = to_module(model, ws, outputs=outputs).eval(), model.predict_net(outputs)
    declared = input_types(net, input_shapes)
    examples = [
        torch.zeros(shape, dtype=torch_dtype(dtype)) for shape, dtype in _examples(net, declared)
    ]
    free = {
        name: [axis for axis, size in enumerate(shape or ()) if size is None]
        for name, (shape, _) in declared.items()
    }
    try:
        program = _exported(module, examples, list(free.values()))
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        raise ParamregError(f"PyTorch cannot export {model.name!r}: {cause}") from None
    program.example_inputs = None
    with replacing(path) as file:
        torch.export.save(program, file)

    nodes = {node.name: node for node in program.graph.nodes}
    for (name, axes), placeholder in zip(free.items(), program.graph_signature.user_inputs):
        shape = nodes[placeholder].meta["val"].shape
        for axis in axes:
            if str(shape[axis]).isdigit():
                warn(
                    f"The program fixes axis {axis} of {name!r} at {shape[axis]}. "
                    "For another size, give the input's shape."
                )


def _exported(
    module: torch.nn.Module, examples: list[torch.Tensor], free: list[list[int]]
) -> torch.export.ExportedProgram:
    """Where PyTorch cannot work out which sizes a net takes, only first axes stay free."""
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free]
    try:
        return torch.export.export(module, tuple(examples), dynamic_shapes=shapes or None)
    except RuntimeError:
        if not any(map(any, free)):
            raise
    return _exported(module, examples, [[0] if 0 in axes else [] for axes in free])


def _examples(net: Net, declared: Mapping[str, TensorType]) -> list[tuple[Any, Any]]:
    """A shape and a dtype for each input, with sizes for the free axes that the net accepts."""
    parameters, objections = net.stored_types(), []
    widths = {size for shape, _ in parameters.values() for size in shape or () if size}
    others = [*_OTHER_SIZES, *sorted(widths | {1}, reverse=True)]
    for first, other in itertools.product(_FIRST_SIZES, others):
        sized = {}
        for name, (shape, dtype) in declared.items():
            sizes = [(other if i else first) if n is None else n for i, n in enumerate(shape or ())]
            sized[name] = TensorType(tuple(sizes), dtype)
        try:
            infer_blobs(net.ops, parameters | sized)
        except ParamregError as error:
            objections.append(error)
        else:
            return list(sized.values())
    free = [name for name, (shape, _) in declared.items() if None in (shape or ())]
    raise ShapeError(
        f"PyTorch exports from an example, and no usual size of {listing(free)} fits the net. "
        f"Give the shape. The first attempt failed at {objections[0]}"
    )
