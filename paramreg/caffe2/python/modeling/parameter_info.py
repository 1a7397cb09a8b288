"""What a Caffe2-style model knows of one parameter."""

import copy
import math
from typing import Any

from paramreg.caffe2.errors import Caffe2AssertionError, Caffe2ValueError, require
from paramreg.caffe2.python import core


class ParameterTags:
    """The built-in tags."""

    BIAS = "BIAS"
    WEIGHT = "WEIGHT"
    COMPUTED_PARAM = "COMPUTED_PARAM"


class ParameterType:
    """Whether a gradient covers a whole parameter or some of its rows."""

    DENSE = "dense"
    SPARSE = "sparse"


class ParameterInfo:
    """A parameter's blob, shape, gradient, copies in other precisions, and optimizer."""

    #: In another model's view of a parameter, the info that holds what all views agree on.
    _origin: "ParameterInfo | None" = None
    _optimizer: Any = None
    _cloned_init_net: tuple[core.Net, core.BlobReference] | None = None

    def __init__(
        self,
        param_id: int | None,
        param: core.BlobReference,
        key: Any = None,
        shape: Any = None,
        length: int | None = None,
        grad: Any = None,
        blob_copy: dict[int, core.BlobReference] | None = None,
    ) -> None:
        if not isinstance(param, core.BlobReference):
            raise Caffe2AssertionError(f"A parameter is a BlobReference, not {param!r}.")
        self.param_id = param_id
        self.name = str(param)
        self.blob = param
        self.key = key
        self.shape = shape
        self.length = max(length, 1) if length else 1
        self.grad = grad
        self.blob_copy = blob_copy

    @property
    def size(self) -> int | None:
        """The number of elements, if the shape is known."""
        return None if self.shape is None else math.prod(dimensions(self.shape))

    @property
    def parameter(self) -> core.BlobReference:
        """The same as `blob`."""
        return self.blob

    @property
    def optimizer(self) -> Any:
        """The optimizer that overrides the model's for this parameter. It can be set once."""
        return (self._origin or self)._optimizer

    @optimizer.setter
    def optimizer(self, value: Any) -> None:
        require(self.optimizer is None, f"{self.name!r} already has an optimizer.")
        (self._origin or self)._optimizer = value

    def with_grad(self, grad: Any) -> "ParameterInfo":
        """The same parameter as another model sees it."""
        view = copy.copy(self)
        view.grad, view._origin = grad, self._origin or self
        return view

    def grad_type(self) -> str | None:
        """`ParameterType.DENSE` or `SPARSE`, or None without a gradient."""
        if self.grad is None:
            return None
        is_sparse = isinstance(self.grad, core.GradientSlice)
        return ParameterType.SPARSE if is_sparse else ParameterType.DENSE

    def cloned_init_net(self) -> tuple[core.Net, core.BlobReference]:
        """A net that initializes a copy of this parameter and nothing else, and that copy."""
        if self._cloned_init_net is None:
            source = self.blob.Net()
            if source is None or not source.BlobIsDefined(self.blob):
                raise Caffe2ValueError(f"No net initializes {self.name!r}, so none can be cloned.")
            name = f"param_{self.param_id}_{self.name}_init"
            net, outputs = source.ClonePartial(name, [], [self.blob])
            self._cloned_init_net = net, outputs[0]
        return self._cloned_init_net

    def __str__(self) -> str:
        return self.name


def master_copy(info: ParameterInfo) -> Any:
    """The float32 blob behind a float16 parameter, or None."""
    return (info.blob_copy or {}).get(core.DataType.FLOAT)


def dimensions(shape: Any) -> tuple[int, ...]:
    """A shape given as a sequence or as one number, as a tuple."""
    return tuple(map(int, shape)) if hasattr(shape, "__iter__") else (int(shape),)
