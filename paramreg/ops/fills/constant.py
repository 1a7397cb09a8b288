"""Fills that draw no random numbers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from paramreg.arrays import (
    FLOAT16,
    FLOAT32,
    INT64,
    STRING,
    as_dtype,
    as_shape,
    byte_string,
    is_float,
    require_memory,
)
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, TensorType
from paramreg.ops.arguments import DTypeCode, Ints
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context
from paramreg.ops.shapes import Tensor, require, require_integer_vector, same_dtype


def aligned(make: Callable[[int, DType], Array], size: int, dtype: DType) -> Array:
    """`np.empty` or `np.zeros`, starting on a cache line if large, so that rows span fewer."""
    if size < 1 << 15 or dtype.hasobject:
        return make(size, dtype)
    room = make(size + 64, dtype)
    return room[-room.ctypes.data % 64 // dtype.itemsize :][:size]


class Fill(Operator):
    """Makes a tensor of the given `shape`, or of its input's shape plus `extra_shape`."""

    inputs = "like?"
    stops_gradient = True
    takes_context = True
    shape: Ints = ()
    extra_shape: Ints = ()
    input_as_shape: bool = False

    def setup(self) -> None:
        as_shape(self.shape + self.extra_shape)
        require(not (self.n_inputs and self.shape), "takes an input or a shape, not both")
        needs_input = self.extra_shape or self.input_as_shape
        require(self.n_inputs or not needs_input, "extra_shape and input_as_shape need an input")

    def result_dtype(self) -> DType:
        """The dtype of the output."""
        return FLOAT32

    def infer(self, *inputs: Tensor) -> Tensor | TensorType:
        if not inputs:
            return Tensor(self.shape, self.result_dtype())
        shape = inputs[0].shape
        if self.input_as_shape:
            require_integer_vector(inputs[0], "a shape")
            if shape[0] is None:
                return TensorType(None, self.result_dtype())
            require(shape[0] <= 32, "a shape has at most 32 axes")
            shape = (None,) * shape[0]
        return Tensor(shape + self.extra_shape, self.result_dtype())

    def infer_dtypes(self, *dtypes: DType | None) -> list[DType]:
        return [self.result_dtype()]

    def run(self, context: Context, *inputs: Array) -> Array:
        shape = self.shape
        if inputs and self.input_as_shape:
            shape = tuple(map(int, inputs[0])) + self.extra_shape
            as_shape(shape)
        elif inputs:
            shape = inputs[0].shape + self.extra_shape
        nbytes = math.prod(shape) * self.result_dtype().itemsize
        if nbytes > 1 << 16:
            require_memory(f"the shape {shape}", nbytes, context.environment.max_memory)
        return self.fill(context, shape, *inputs[1:])

    def fill(self, context: Context, shape: Ints, *extra: Any, **_: Any) -> Array:
        """The whole tensor. `extra` holds the inputs after the first."""
        raise NotImplementedError


class ElementwiseFill(Fill):
    """A fill that can make any run of its elements alone."""

    def fill(self, context: Context, shape: Ints) -> Array:
        whole = self.elements(context, shape, 0, math.prod(shape))
        whole.resize(shape, refcheck=False)  # Unlike reshape, this keeps owning the data.
        return whole

    def elements(self, context: Context, shape: Ints, start: int, stop: int) -> Array:
        """The flattened tensor's elements from `start` up to `stop`."""
        raise NotImplementedError


class _Valued(Fill):
    """A fill with a `value`, whose own type decides the dtype unless `dtype` is given."""

    value: Any = 0.0
    dtype: DTypeCode = None

    def setup(self) -> None:
        super().setup()
        dtype = self.result_dtype()
        if dtype == STRING:
            self.value = byte_string(str(self.args.get("value", "")))
            return
        if not isinstance(self.value, int | float | np.number | np.bool_):
            raise ParamregError(f"'value' must be a number, not {self.value!r}")
        if not is_float(dtype):
            with np.errstate(invalid="ignore"):
                fits = np.array(self.value).astype(dtype) == self.value
            require(fits, f"the value {self.value} does not fit {dtype}")
        # Caffe2 reads a float only from `f` and an integer only from `i`.
        self.value = float(self.value) if is_float(dtype) else int(self.value)
        if "value" in self.args:
            self.args["value"] = self.value

    def result_dtype(self) -> DType:
        if self.dtype is not None:
            return as_dtype(self.dtype)
        return INT64 if isinstance(self.value, int | np.integer) else FLOAT32


@register_op
class ConstantFill(_Valued, ElementwiseFill):
    """One value everywhere, from `value` or a second input. An integer value gives int64."""

    inputs = "like? value?"

    def fill(self, context: Context, shape: Ints, value: Array | None = None) -> Array:
        if value is not None:
            return np.full(shape, value.reshape(()), self.result_dtype())
        return super().fill(context, shape)

    def elements(self, context: Context, shape: Ints, start: int, stop: int) -> Array:
        if self.value == 0 and math.copysign(1, self.value) > 0:
            # Untouched pages cost no memory.
            return aligned(np.zeros, stop - start, self.result_dtype())
        return np.full(stop - start, self.value, self.result_dtype())

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape())
        yield case(shape=draw.shape(), value=1.5)
        yield case(value=draw.dim())
        yield case(draw.floats(*draw.shape()), value=2, dtype="int32", extra_shape=(2,))
        yield case(np.array(draw.shape(), "int64"), input_as_shape=1, value=1, dtype="float64")
        yield case(shape=(2, 0), value=1, dtype="bool")
        yield case(draw.floats(2, 3), draw.floats(1))


@register_op
class Float16ConstantFill(ConstantFill):
    """One float16 value everywhere."""

    def result_dtype(self) -> DType:
        return FLOAT16

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape(), value=0.3)


@register_op
class DiagonalFill(_Valued):
    """`value` on the diagonal and zeros elsewhere."""

    def fill(self, context: Context, shape: Ints) -> Array:
        square = len(shape) == 2 or (len(shape) > 2 and len(set(shape)) == 1)
        require(square, f"the shape {shape} must have two axes, or more of equal size")
        result = np.zeros(shape, self.result_dtype())
        np.fill_diagonal(result, self.value, wrap=True)
        return result

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=(draw.dim(2, 7), draw.dim()), value=2.5)
        yield case(shape=(draw.dim(),) * 3, value=3, dtype="int32")


@register_op
class RangeFill(ElementwiseFill):
    """0, 1, 2 and so on, as float32."""

    def elements(self, context: Context, shape: Ints, start: int, stop: int) -> Array:
        return np.arange(start, stop).astype(FLOAT32)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(shape=draw.shape())


@register_op
class Range(Operator):
    """Evenly spaced values, from the inputs (stop), (start, stop) or (start, stop, step)."""

    inputs = "start stop? step?"
    stops_gradient = checks_values = takes_context = True

    def infer(self, *bounds: Tensor) -> Tensor:
        return Tensor((None,), same_dtype(*bounds))

    def run(self, context: Context, *bounds: Array) -> Array:
        given = [bound.item() for bound in bounds]
        start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
        require(step, "the step must not be 0")
        length = max(0, math.ceil((stop - start) / step))
        require_memory("the range", 8 * length, context.environment.max_memory)
        return np.asarray(start + step * np.arange(length), bounds[0].dtype)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(np.int32(draw.dim()))
        yield case(np.int64(9), np.int64(1), np.int64(-2 * draw.dim(1, 2)))
        yield case(np.float32(0.5), np.float32(draw.dim()))
