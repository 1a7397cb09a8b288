"""Initializers: each adds the operators that make a parameter's first value to an init net."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from paramreg.caffe2.errors import Caffe2TypeError, Caffe2ValueError
from paramreg.caffe2.python import core
from paramreg.caffe2.python.modeling.parameter_info import ParameterInfo

#: A fill operator's name and its arguments, such as `("ConstantFill", {"value": 1.0})`.
Fill: TypeAlias = tuple[str, Mapping[str, Any]]


class Initializer:
    """Fills a parameter with one operator."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name = operator_name
        self.operator_kwargs = kwargs

    def update(self, operator_name: str, kwargs: dict[str, Any]) -> None:
        """Name the operator, if the constructor did not."""
        if self.operator_name is not None:
            raise Caffe2ValueError(f"This initializer already uses {self.operator_name}.")
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def create_param(self, param_name: Any, init_net: core.Net, shape: Any) -> ParameterInfo:
        """Add the operators to `init_net`."""
        return ParameterInfo(None, self._fill(param_name, init_net, shape), None, shape)

    def _fill(self, name: Any, init_net: core.Net, shape: Any) -> Any:
        if self.operator_name is None:
            raise Caffe2ValueError(f"The initializer of {str(name)!r} names no operator.")
        return getattr(init_net, self.operator_name)([], name, shape=shape, **self.operator_kwargs)


class ExternalInitializer:
    """Adds no operator: the value is fed, loaded or made by another model."""

    def create_param(self, param_name: Any, init_net: core.Net, shape: Any) -> ParameterInfo:
        """Name the blob."""
        if isinstance(param_name, core.BlobReference):
            blob = core.BlobReference(str(param_name), init_net)
        elif isinstance(param_name, str):
            blob = core.ScopedBlobReference(param_name, init_net)
        else:
            raise Caffe2TypeError(f"A parameter's name is a string or a blob, not {param_name!r}.")
        return ParameterInfo(None, blob, shape=shape)


class PseudoFP16Initializer(Initializer):
    """A float16 parameter with a float32 copy, `<name>_fp32`."""

    def create_param(self, param_name: Any, init_net: core.Net, shape: Any) -> ParameterInfo:
        """Fill the copy, and round it."""
        full = self._fill(param_name + "_fp32", init_net, shape)
        half = init_net.FloatToHalf(full, param_name)
        return ParameterInfo(None, half, shape=shape, blob_copy={core.DataType.FLOAT: full})


class ReversePseudoFP16Initializer(Initializer):
    """A float32 parameter with a float16 copy, `<name>_fp16`."""

    def create_param(self, param_name: Any, init_net: core.Net, shape: Any) -> ParameterInfo:
        """Fill the parameter, and round it."""
        full = self._fill(param_name, init_net, shape)
        half = init_net.FloatToHalf(full, param_name + "_fp16")
        return ParameterInfo(None, full, shape=shape, blob_copy={core.DataType.FLOAT16: half})


pFP16Initializer = PseudoFP16Initializer  # Its name until 2018.


def update_initializer(
    initializer_class: Any,
    operator_name_and_kwargs: Fill | None,
    default_operator_name_and_kwargs: Fill,
) -> Any:
    """An instance of the class, by default `Initializer`, for the given fill or the default."""
    fill = operator_name_and_kwargs or default_operator_name_and_kwargs
    return (initializer_class or Initializer)(fill[0], **fill[1])
