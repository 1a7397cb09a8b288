"""Losses."""

from numbers import Integral, Real

from paramreg.arrays import FLOAT32, INT32, INT64, is_float
from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import TensorType
from paramreg.layers.base import Layer
from paramreg.model import BlobReference, ModelHelper
from paramreg.ops.emit import TEMPORARY


def cross_entropy(
    model: ModelHelper,
    logits: str,
    name: str,
    labels: str,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> BlobReference:
    """The mean cross entropy of `logits`, whose last axis holds the classes, as in PyTorch.

    `labels` has the other axes, and holds class numbers. Those that equal `ignore_index` do not
    count; if none counts, the loss is NaN and the gradients are zero. Labels that are floats have
    the shape of `logits`, and hold probabilities. `label_smoothing` is the share of each label
    that is spread evenly over all classes.
    """
    if not (isinstance(label_smoothing, Real) and 0 <= float(label_smoothing) <= 1):
        raise ParamregError(f"label_smoothing is a number from 0 to 1, not {label_smoothing!r}.")
    if not isinstance(ignore_index, Integral):
        raise ParamregError(f"ignore_index is an integer, not {ignore_index!r}.")
    with Layer(model, logits, name, reuse=True) as layer:
        net, shape = model.net, layer.shape
        if net.unused_name(layer.name) != layer.name:
            raise ParamregError(f"Cannot name a loss {layer.name!r}: that already is a blob.")
        given = net.Alias(labels)
        is_soft = is_float(given.dtype)
        if not shape or not TensorType(shape if is_soft else shape[:-1], None).admits(
            TensorType(given.shape, None)
        ):
            raise ShapeError(
                f"The loss {layer.name!r} has logits of the shape {shape}, with the classes last, "
                f"so it needs integer labels of the shape {shape[:-1]} or probabilities of the "
                f"shape {shape}, but {str(labels)!r} is {net.type_of(given)}."
            )
        dtype = FLOAT32 if layer.dtype.itemsize < 4 else layer.dtype
        rows = net.Flatten(layer.x, axis=len(shape) - 1)
        if dtype != layer.dtype:
            rows = net.Cast(rows, to=dtype)
        if is_soft:
            shares = net.ResizeLike([net.Cast(given, to=dtype), rows])
            loss = _of_probabilities(model, rows, shares, label_smoothing)
        else:
            ids = net.Cast(net.FlattenToVec(given), to=INT64)
            loss = _of_classes(model, rows, ids, ignore_index, label_smoothing)
        return layer.output("Cast", [loss], to=layer.dtype)


def _softmax_loss(model: ModelHelper, inputs: list[str], label_prob: bool = False) -> BlobReference:
    """The probabilities are named as bookkeeping, so they are no output of the model."""
    names = [model.net.builder.fresh(f"SoftmaxWithLoss{part}", 0) for part in (TEMPORARY + "P", "")]
    outputs = [BlobReference(name) for name in names]
    loss: BlobReference = model.net.SoftmaxWithLoss(inputs, outputs, label_prob=label_prob)[1]
    return loss


def _of_probabilities(
    model: ModelHelper, rows: BlobReference, shares: BlobReference, smoothing: float
) -> BlobReference:
    net = model.net
    if smoothing:
        classes = net.Cast(net.Shape(rows, axes=(1,)), to=rows.dtype)
        shares = shares * (1 - smoothing) + smoothing / classes
    return _softmax_loss(model, [rows, shares], label_prob=True)


def _of_classes(
    model: ModelHelper, rows: BlobReference, ids: BlobReference, ignored: int, smoothing: float
) -> BlobReference:
    """No array of one-hot labels is made, which for a vocabulary would be large."""
    net = model.net
    counts = net.NE([ids, net.constant(ignored, INT64)])
    ids, weights = ids * net.Cast(counts, to=INT64), net.Cast(counts, to=rows.dtype)
    loss = _softmax_loss(model, [rows, net.Cast(ids, to=INT32), weights])
    total = net.SumElements(weights)
    if smoothing:  # The mean of −log p over the classes is that of the label, plus its lead.
        starts = net.Cast(net.RangeFill(ids), to=INT64) * net.Shape(rows, axes=(1,))
        own = net.Gather([net.FlattenToVec(rows), starts + ids], dense_gradient=True)
        leads = own - net.ReduceMean(rows, axes=(1,), keepdims=False)
        counted = net.Where([counts, leads, weights])
        loss += net.SumElements(counted) * smoothing / net.Clip(total, min=1.0)
    mean: BlobReference = loss + 0 / total  # NaN if no label counts.
    return mean
