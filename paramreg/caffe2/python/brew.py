"""Layers as functions of a model: `brew.fc(model, x, "fc1", 784, 256)`.

An argument comes from the call, else from `arg_scope`, else from the model's `arg_scope`.
"""

import functools
import inspect
from typing import Any

from paramreg.caffe2.errors import Caffe2RuntimeError, out_of_scope
from paramreg.caffe2.python.helpers import (
    algebra,
    array_helpers,
    control_ops,
    nonlinearity,
    normalization,
    pooling,
    train,
)
from paramreg.caffe2.python.helpers import conv as _conv
from paramreg.caffe2.python.helpers import db_input as _db_input
from paramreg.caffe2.python.helpers import dropout as _dropout
from paramreg.caffe2.python.helpers import elementwise_linear as _elementwise_linear
from paramreg.caffe2.python.helpers import fc as _fc
from paramreg.caffe2.python.helpers.arg_scope import arg_scope, get_current_scope
from paramreg.caffe2.python.helpers.common import Helper
from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.errors import ParamregError, did_you_mean

_BUILT_IN = {
    algebra: "arg_min batch_mat_mul mat_mul reduce_sum sub sum transpose",
    array_helpers: "concat depth_concat",
    control_ops: "cond loop",
    _conv: "conv conv_nd conv_transpose group_conv group_conv_deprecated",
    _db_input: "db_input",
    _dropout: "dropout",
    _elementwise_linear: "elementwise_linear",
    _fc: "fc packed_fc",
    nonlinearity: "prelu relu tanh",
    normalization: "instance_norm layer_norm lrn moments_with_running_stats softmax spatial_bn "
    "spatial_gn",
    pooling: "average_pool max_pool",
    train: "accuracy add_weight_decay iter",
}
_LEFT_OUT = {
    "image and video decoding": "image_input video_input",
    "operators that only run on a GPU": "max_pool_with_index",
    "pruned and decomposed layers": "fc_decomp fc_prune fc_sparse",
    "quantization": "fused_8bit_rowwise_quantized_to_float sparse_lengths_sum_4bit_rowwise_sparse",
}
_registry: dict[str, Helper] = {"arg_scope": arg_scope}


class HelperError(ParamregError, AttributeError):
    """No helper has this name, or one already has it."""


def Register(helper: Helper) -> None:
    """Make a function of a model available as `brew.<its name>`, with default arguments."""
    name = helper.__name__
    if name in _registry:
        raise HelperError(f"brew already has a helper {name!r}; give yours another name.")
    _registry[name] = _with_defaults(helper)


def has_helper(helper_or_helper_name: Helper | str) -> bool:
    """Whether a helper of this name is registered."""
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _registry


def _with_defaults(helper: Helper) -> Helper:
    name, declared = helper.__name__, inspect.signature(helper).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in declared.values())
    positional = [p.name for p in declared.values() if p.kind is p.POSITIONAL_OR_KEYWORD]

    @functools.wraps(helper)
    def call(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args and isinstance(args[0], ModelHelper) else kwargs.get("model")
        if model is None:
            raise Caffe2RuntimeError(f"brew.{name} takes a ModelHelper first, or as model=.")
        defaults = model.arg_scope
        if not takes_any:
            defaults = {key: value for key, value in defaults.items() if key in declared}
        defaults = {**defaults, **get_current_scope().get(name, {})}
        for key in positional[: len(args)]:
            defaults.pop(key, None)
        return helper(*args, **defaults | kwargs)

    return call


def _refuse(name: str, area: str, *_: Any, **__: Any) -> None:
    raise out_of_scope(f"brew.{name}", area)


def __getattr__(name: str) -> Helper:
    if name in _registry:
        return _registry[name]
    for area, names in _LEFT_OUT.items():
        if name in names.split():
            refusal: Any = functools.partial(_refuse, name, area)
            refusal.__name__ = name
            return _with_defaults(refusal)
    raise HelperError(f"brew has no helper {name!r}.{did_you_mean(name, _registry)}")


def __dir__() -> list[str]:
    return [*_registry, "Register", "has_helper"]


for _module, _names in _BUILT_IN.items():
    for _name in _names.split():
        Register(getattr(_module, _name))
globals().update(_registry)  # A module's own attributes are much quicker than its `__getattr__`.
