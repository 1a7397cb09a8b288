"""What the helpers have in common."""

from collections.abc import Callable
from typing import Any, TypeAlias

from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.caffe2.python.modeling.initializers import ExternalInitializer, Fill, Initializer

Model: TypeAlias = ModelHelper
#: A name, which is relative to the current scope, or a `BlobReference`, which is not.
Blob: TypeAlias = Any
Helper: TypeAlias = Callable[..., Any]

XAVIER: Fill = ("XavierFill", {})
ZEROS: Fill = ("ConstantFill", {})


def constant(value: float) -> Fill:
    """The fill that sets every element to `value`."""
    return "ConstantFill", {"value": value}


def parameter(
    model: Model, name: Blob, shape: Any, fill: Fill, tags: Any = None, kind: Any = None
) -> Blob:
    """Request a parameter. `kind` is a class of initializers, used if the model initializes."""
    if model.init_params:
        return model.create_param(name, shape, (kind or Initializer)(fill[0], **fill[1]), tags)
    return model.create_param(name, shape, ExternalInitializer(), tags)


def named(helper: Helper, name: str, operator: str) -> Helper:
    """`helper`, under the name by which `brew` and `arg_scope` know it."""
    helper.__name__ = helper.__qualname__ = name
    helper.__doc__ = f"Add a {operator} operator."
    return helper


def plain(name: str, operator: str) -> Helper:
    """A helper that passes everything on to one operator."""

    def helper(model: Model, blob_in: Blob, blob_out: Blob, **kwargs: Any) -> Blob:
        return getattr(model.net, operator)(blob_in, blob_out, **kwargs)

    return named(helper, name, operator)


def ordered(name: str, operator: str) -> Helper:
    """A helper for one operator that records the storage order and the engine."""

    def helper(
        model: Model,
        blob_in: Blob,
        blob_out: Blob,
        use_cudnn: bool = False,
        order: str = "NCHW",
        **kwargs: Any,
    ) -> Blob:
        if use_cudnn:
            kwargs["engine"] = "CUDNN"
        return getattr(model.net, operator)(blob_in, blob_out, order=order, **kwargs)

    return named(helper, name, operator)
