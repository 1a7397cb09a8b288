"""If, and the Do that holds each branch in nets from Caffe2's builders."""

import functools
from typing import Any

from paramreg.arrays import STRING
from paramreg.formats.onnx.builder import Builder, Value
from paramreg.formats.onnx.translators.table import Results, translate_ops, translates
from paramreg.formats.translation import blobs_after


def _nothing(g: Builder) -> Value:
    """Stands for a scope or a trace, which no node reads."""
    return g.value(STRING, "scope")


translates("CreateScope")(lambda g, op: _nothing(g))


@translates("Do")
def _do(g: Builder, op: Any, *inputs: Value) -> Results:
    blobs = blobs_after(op, op.net, inputs, functools.partial(translate_ops, g))
    return [*(blobs.get(name) or _nothing(g) for name in op.paramreg_writes), _nothing(g)]


@translates("If")
def _if(g: Builder, op: Any, *inputs: Value) -> Results:
    written: list[dict[str, Value]] = []
    nodes = []
    for net in (op.then_net, op.else_net):
        with g.nested() as made:
            written.append(blobs_after(op, net, inputs, functools.partial(translate_ops, g)))
        nodes.append(made)
    found = written[0] | written[1]
    names = [name for name in op.paramreg_writes if name in found and found[name].dtype != STRING]

    def results_of(blobs: dict[str, Value]) -> list[Value]:
        return [blobs.get(name) or g.constant([], found[name].dtype) for name in names]

    then = g.body((), lambda: results_of(written[0]), nodes[0])
    otherwise = g.body((), lambda: results_of(written[1]), nodes[1])
    dtypes = [found[name].dtype for name in names]
    results = dict(
        zip(names, g.nodes("If", inputs[:1], dtypes, then_branch=then, else_branch=otherwise))
    )
    return [*(results.get(name) or _nothing(g) for name in op.paramreg_writes), _nothing(g)]
