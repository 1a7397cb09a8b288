"""Operators that keep values and shapes: copies and changes of dtype."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from paramreg import kernels
from paramreg.arrays import FLOAT16, FLOAT32, STRING, as_dtype, is_float
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType
from paramreg.ops.arguments import DTypeCode, dtype_code
from paramreg.ops.base import KeepsDtype, Operator, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require


class _Unchanged(KeepsDtype):
    """Returns its input itself, which is safe because nothing writes to a shared array."""

    def run(self, x: Array, *_: Array) -> Array:
        return x

    def record(self, tape: "kernels.Tape", x: Array, *_: Array) -> Array:
        return x

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()))
        yield case(draw.ints(9, *draw.shape()))


class _Identity(_Unchanged):
    def gradient(self, g: Backward) -> Gradients:
        return [g.grad()]


class _DeviceCopy(_Identity):
    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()), caffe2="nothing")  # Caffe2 needs a GPU for it.


define("Copy", "X under another name.", _Identity)
define("Alias", "X under another name, like Copy.", _Identity)
define(
    "EnsureDense",
    "X, with a gradient that is dense even if only lookups use the output.",
    _Identity,
)
define("EnsureCPUOutput", "X, which is on the CPU already.", _Identity)
define("CopyFromCPUInput", "X, which stays on the CPU.", _Identity)
define(
    "CopyCPUToGPU", "X, which stays on the CPU, so that nets written for a GPU run.", _DeviceCopy
)
define(
    "CopyGPUToCPU",
    "X, which is on the CPU already, so that nets written for a GPU run.",
    _DeviceCopy,
)


@register_op
class AliasWithName(_Identity):
    """X, like Copy. Tracing tools label it with the arguments, which change nothing."""

    name: str = ""
    is_backward: bool = False

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()), name="boxes", is_backward=draw.dim(0, 1))


@register_op
class CopyOnDeviceLike(_Identity):
    """X, whatever the second input. Caffe2 writes the gradient of Copy with it."""

    inputs = "X like"

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()), draw.floats(2))


@register_op
class StopGradient(_Unchanged):
    """X, as a constant that no gradient flows through."""

    stops_gradient = True


@register_op
class Cast(Operator):
    """X in the dtype `to`. Floats are cut toward zero to make integers."""

    to: DTypeCode = dtype_code(FLOAT32)
    #: The dtype of the gradient, if that of X is unknown.
    from_type: DTypeCode = dtype_code(FLOAT32)

    def setup(self) -> None:
        self.dtype = as_dtype(self.to)
        if self.dtype == STRING:
            raise ParamregError("cannot cast to strings")

    def infer(self, x: Tensor) -> Tensor:
        require(x.dtype != STRING, "cannot cast from strings")
        return Tensor(x.shape, self.dtype)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [self.dtype]

    def run(self, x: Array) -> Array:
        return x.astype(self.dtype, copy=False)

    def gradient(self, g: Backward) -> Gradients:
        known = g.type_of(g.inputs[0]).dtype
        source = as_dtype(self.from_type) if known is None else known
        if not (is_float(source) and is_float(self.dtype)):
            return [None]
        return [g.Cast([g.grad()], to=dtype_code(source))]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        shape = draw.shape()
        yield case(draw.floats(*shape), to="double")
        yield case(draw.floats(*shape).astype("float64"), to=1, from_type=13)
        yield case(draw.floats(*shape), to=draw.choice(["int32", "int64", "int8"]))
        yield case(draw.ints(3, *shape), to="bool")
        yield case(draw.bools(*shape))


class _PrecisionChange(Operator):
    source: ClassVar[DType]
    target: ClassVar[DType]

    def infer(self, x: Tensor) -> Tensor:
        require(x.dtype == self.source, f"X must be {self.source}, not {x.dtype}; use Cast")
        return Tensor(x.shape, self.target)

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [self.target]

    def run(self, x: Array) -> Array:
        return x.astype(self.target)

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield case(draw.floats(*draw.shape()).astype(cls.source))


@register_op
class FloatToHalf(_PrecisionChange):
    """float32 values rounded to float16. With `clip`, none overflows to infinity."""

    source, target = FLOAT32, FLOAT16
    clip: bool = False

    def run(self, x: Array) -> Array:
        return super().run(x.clip(-65504, 65504) if self.clip else x)

    def gradient(self, g: Backward) -> Gradients:
        return [g.HalfToFloat([g.grad()])]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        yield from super().examples(draw)
        yield case(draw.floats(8, low=-2e5, high=2e5), clip=1)


@register_op
class HalfToFloat(_PrecisionChange):
    """float16 values as float32."""

    source, target = FLOAT16, FLOAT32

    def gradient(self, g: Backward) -> Gradients:
        return [g.FloatToHalf([g.grad()])]
