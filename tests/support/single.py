"""One operator, called like a function."""

import numpy as np

from paramreg.graph import Op, TensorType
from paramreg.passes.gradients import Request, differentiate
from tests.support.operators import evaluate


def floats(*values):
    return np.array(values, "float32")


def _node(kind, inputs, outputs, args):
    feeds = {f"x{i}": value for i, value in enumerate(inputs)}
    return Op(kind, tuple(feeds), tuple(f"y{i}" for i in range(outputs)), args), feeds


def call(kind, *inputs, outputs=1, **args):
    """The output, or a list of several."""
    op, feeds = _node(kind, inputs, outputs, args)
    blobs = evaluate([op], feeds)
    return blobs["y0"] if outputs == 1 else [blobs[name] for name in op.outputs]


def slopes(kind, *inputs, **args):
    """The gradients of the output's sum, for each floating-point input."""
    op, feeds = _node(kind, inputs, 1, args)
    wrt = [name for name, value in feeds.items() if value.dtype.kind == "f"]
    types = {name: TensorType.of(value) for name, value in feeds.items()}
    result = differentiate([op], Request([("y0", None)], wrt, types))
    blobs = evaluate([*result.forward, *result.backward], feeds)
    return [blobs[result.gradients[name]] for name in wrt]
