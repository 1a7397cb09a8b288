"""A pickle of weights, as Detectron publishes them, in the place of an init net."""

import numpy as np

from paramreg.checkpoints import pickles, storage
from paramreg.checkpoints.files import PathLike
from paramreg.errors import FormatError
from paramreg.formats.nets.net_file import NetFile
from paramreg.graph import Array, Graph
from paramreg.ops.control.subnets import with_nested
from paramreg.ops.fills.given import given_ops

#: Detectron's nets have their blobs under this scope, and its pickles have them without.
_SCOPE = "gpu_0/"


def as_init_net(path: PathLike, predict: Graph) -> NetFile:
    """An init net that gives a predict net the arrays of a pickle, but for optimizer state."""
    ops = list(with_nested(predict.ops))
    read = {name for op in ops for name in op.inputs}
    arrays: dict[str, Array] = {}
    for name, stored in pickles.read(path)[0].items():
        if name in read or (storage.is_readable(stored) and not name.endswith("_momentum")):
            array = stored.load()
            name = _SCOPE + name if name not in read and _SCOPE + name in read else name
            arrays[name] = array.astype(np.float32) if array.dtype == np.float64 else array

    # A converted net has each AffineChannel folded into the convolution before it: that adds the
    # AffineChannel's bias `<name>_b`, and its weight must take in the scale `<name>_s`.
    for op in ops:
        if op.type == "Conv" and len(op.inputs) == 3 and op.inputs[2].endswith("_b"):
            weight, scale = op.inputs[1], op.inputs[2].removesuffix("b") + "s"
            if weight in arrays and scale in arrays and scale not in read:
                w, factors = arrays[weight], arrays.pop(scale)
                if factors.shape != w.shape[:1]:
                    raise FormatError(f"{path}: {scale!r} does not fit the filters of {weight!r}.")
                arrays[weight] = w * factors.reshape(-1, *[1] * (w.ndim - 1))

    fills = [op for name, x in arrays.items() for op in given_ops(name, x, f"{name}_wide")]
    return NetFile(path, Graph("init", tuple(fills)), None, False)
