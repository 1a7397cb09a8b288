"""Counters, accuracy and weight decay."""

from typing import Any

from paramreg.caffe2.errors import Caffe2RuntimeError
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python import core, scope
from paramreg.caffe2.python.helpers.common import Blob, Model


def iter(model: Model, blob_out: Blob, **kwargs: Any) -> Blob:
    """A counter of the net's runs."""
    kwargs.pop("device_option", None)
    counter = {"shape": [1], "value": 0, "dtype": core.DataType.INT64}
    cpu = core.DeviceOption(caffe2_pb2.CPU, 0)
    model.param_init_net.ConstantFill([], blob_out, device_option=cpu, **counter, **kwargs)
    return model.net.Iter(blob_out, blob_out, **kwargs)


def accuracy(model: Model, blob_in: Any, blob_out: Blob, **kwargs: Any) -> Blob:
    """The share of labels that are among the `top_k` predictions."""
    args = {name: kwargs[name] for name in ("top_k", "device_option") if name in kwargs}
    return model.net.Accuracy(blob_in, blob_out, **args)


def add_weight_decay(model: Model, weight_decay: float) -> None:
    """Add `weight_decay` times each weight of the current scope to its gradient."""
    if weight_decay <= 0:
        return
    here = scope.CurrentNameScope()
    weights = [w for w in model.weights if not here or w.GetNameScope() == here]
    if weights and not model.param_to_grad:
        raise Caffe2RuntimeError("Call AddGradientOperators before add_weight_decay.")
    decay = model.param_init_net.ConstantFill([], "wd", shape=[1], value=float(weight_decay))
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    for weight in weights:
        if (grad := model.param_to_grad.get(weight)) is not None:
            model.net.WeightedSum([grad, one, weight, decay], grad)
