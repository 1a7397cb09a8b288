"""Multi-head attention."""

import math

from paramreg.errors import ShapeError, SharingError
from paramreg.init import Initializer
from paramreg.layers.base import Layer
from paramreg.layers.dense import fc
from paramreg.model import BlobReference, ModelHelper
from paramreg.registry.rules import NameScope


def multi_head_attention(
    model: ModelHelper,
    x: str,
    name: str,
    num_heads: int,
    *,
    memory: str | None = None,
    mask: str | None = None,
    causal: bool = False,
    cache: bool = False,
    dropout: float = 0.0,
    weight_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """Attention of `x`, shaped (batch, time, width), to itself or to `memory`.

    `mask` is (batch, memory's time), nonzero where a position may be attended to. `causal` hides
    later positions. The parameters are those of the `fc` layers `query`, `key`, `value` and
    `output` in the scope `name`.

    `cache` declares the inputs `<name>/past_keys` and `<name>/past_values`, shaped (batch, heads,
    time, width of a head), which are empty unless they are fed. `<name>/keys` and `<name>/values`
    are those with the new positions appended, to be fed to the next run. `mask` and `causal` count
    the past.
    """
    net = model.net
    with Layer(model, x, name, reuse) as layer:
        if len(layer.shape) != 3 or num_heads < 1 or layer.size(2) % num_heads:
            raise ShapeError(
                f"The layer {layer.name!r} needs (batch, time, width) with a width that "
                f"{num_heads} heads divide, but {layer.x!r} has the shape {layer.shape}."
            )
        width = layer.size(2)
        # Added to a score, even twice, this makes its probability exactly 0.
        hidden = -2e4 if layer.dtype.itemsize == 2 else -1e9
        source = layer.x if memory is None else net.Alias(memory)
        visible = None if mask is None else net.Cast(net.Cast(mask, to="bool"), to=layer.dtype)

        def project(blob: str, part: str) -> BlobReference:
            return fc(model, blob, part, width, axis=2, weight_init=weight_init, reuse=reuse)

        def heads(blob: str, part: str) -> BlobReference:
            split = net.Reshape(project(blob, part), shape=(0, 0, num_heads, width // num_heads))
            transposed: BlobReference = net.Transpose(split, axes=(0, 2, 1, 3))
            return transposed

        def extended(part: str) -> BlobReference:
            new, whole = heads(source, part), f"{layer.name}/{part}s"
            if not cache:
                return new
            if net.unused_name(whole) != whole:
                raise SharingError(
                    f"The cache {whole!r} exists, and each use of a layer needs its own. Give "
                    "this one another name, and tie it with a sharing rule."
                )
            shape = (None, num_heads, None, width // num_heads)
            past = model.input(f"past_{part}s", shape, layer.dtype)
            both: BlobReference = net.add(
                "Concat", [past, new], f"{part}s", axis=2, paramreg_cache=True
            )
            return both

        with NameScope(layer.name, reset=True):
            query = heads(layer.x, "query") * (1 / math.sqrt(width // num_heads))
            keys = extended("key")
            scores = net.BatchMatMul([query, keys], trans_b=1)
            if visible is not None:
                scores += net.ExpandDims((1 - visible) * hidden, dims=(1, 2))
            if causal:
                rows, columns = _positions(model, query), _positions(model, keys)
                if cache:
                    rows += net.Cast(net.Shape("past_keys", axes=(2,)), to=rows.dtype)
                later = net.LT([net.ExpandDims(rows, dims=(1,)), columns])
                scores += net.Cast(later, to=layer.dtype) * hidden
            weights = net.Softmax(scores, axis=3)
            if dropout:
                weights = net.Dropout(weights, ratio=dropout)
            mixed = net.BatchMatMul([weights, extended("value")])
            joined = net.Reshape(net.Transpose(mixed, axes=(0, 2, 1, 3)), shape=(0, 0, width))
            return project(joined, "output")


def _positions(model: ModelHelper, heads: str) -> BlobReference:
    """0, 1, 2, ... along the time axis, whose length may be free."""
    length = model.net.Shape(heads, axes=(2,))
    positions: BlobReference = model.net.RangeFill(length, input_as_shape=1)
    return positions
