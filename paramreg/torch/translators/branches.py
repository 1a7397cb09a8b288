"""If as a choice between two nested functions, and the Do that holds a branch in Caffe2's nets."""

from collections.abc import Callable

import torch
from torch import Tensor

from paramreg.formats.translation import blobs_after
from paramreg.graph import Graph, TensorType
from paramreg.passes.shapes import infer_op
from paramreg.torch.source import Node, callable_in_source, formulas, writes

_UNWRITTEN = "torch.zeros(0, device=device)"

formulas(
    {
        "IsEmpty": "torch.tensor({0}.numel() == 0, device=device)",
        "CreateScope": _UNWRITTEN,  # Nothing reads it.
    }
)


def _wanted(node: Node) -> list[str]:
    return [name for name, wanted in zip(node.op.paramreg_writes, node.op.wanted) if wanted]


def _results(node: Node, net: Graph | None) -> list[str]:
    """Add the lines of a net, and give the expression of each output that is read."""
    wanted = _wanted(node)
    blobs = blobs_after(
        node.op, net, node.inputs, lambda ops, given: node.script.translate(ops, given, wanted)
    )
    return [blobs[name].tensor if name in blobs else _UNWRITTEN for name in wanted]


def _all_outputs(node: Node, results: list[str]) -> str:
    given = dict(zip(_wanted(node), results))
    return "".join(f"{given.get(name)}, " for name in node.op.paramreg_writes) + "None,"


@writes("Do", slice(None))
def _do(node: Node) -> str:
    return _all_outputs(node, _results(node, node.op.net))


def _suits_cond(node: Node) -> bool:
    """Whether the branches update no buffer, and are not known to differ in a rank or a dtype."""
    op, given = node.source, tuple(x.type for x in node.inputs)
    if any(name in op.outputs and "." in x.tensor for name, x in zip(op.inputs, node.inputs)):
        return False
    results = [kind for kind, wanted in zip(infer_op(op, given), node.op.wanted) if wanted]
    return all(map(_is_known, results)) or not all(map(_is_known, given))


def _is_known(kind: TensorType) -> bool:
    return kind.shape is not None and kind.dtype is not None


@writes("If", slice(None))
def _if(node: Node) -> str:
    script = node.script
    then = script.define("then", [], lambda: _results(node, node.op.then_net))
    otherwise = script.define("otherwise", [], lambda: _results(node, node.op.else_net))
    options = "" if _suits_cond(node) else ", compiles=False"
    call = f"ops.branch({node.inputs[0].tensor}, {then}, {otherwise}{options})"
    chosen = script.assign("chosen", call)
    return _all_outputs(node, [f"{chosen}[{place}]" for place in range(len(_wanted(node)))])


@callable_in_source
def branch(
    flag: Tensor,
    then: Callable[[], list[Tensor]],
    otherwise: Callable[[], list[Tensor]],
    compiles: bool = True,
) -> list[Tensor]:
    """What one of the functions gives. A traced graph keeps both, if `torch.cond` takes them."""
    if not (torch.compiler.is_exporting() or (compiles and torch.compiler.is_compiling())):
        return then() if flag.is_meta or flag else otherwise()
    # There, a branch must not hand on a tensor from outside.
    return list(
        torch.cond(
            flag, lambda: [y.clone() for y in then()], lambda: [y.clone() for y in otherwise()]
        )
    )
