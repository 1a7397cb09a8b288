"""What the elementwise families share: unary operators, formulas and blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from paramreg import kernels
from paramreg.graph import Array, TensorType
from paramreg.ops.base import KeepsDtype, Operator, define, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require_float, require_numbers, same_shape

#: Elements per block: a few float32 blocks fit in a core's cache.
BLOCK = 1 << 15

_BITS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}
_Definition = TypeVar("_Definition", bound="type[Unary]")


def blocks(*arrays: Array) -> Iterator[Sequence[Array]]:
    """Matching cache-sized pieces of two or more arrays of one shape. The first is writable."""
    if arrays[0].size <= BLOCK:
        yield arrays
        return
    access: Any = [["readwrite"], *[["readonly"]] * (len(arrays) - 1)]
    with np.nditer(arrays, ["external_loop", "buffered"], access, buffersize=BLOCK) as pieces:
        yield from pieces


def masked(values: Array, mask: Any) -> Any:
    """`values` where `mask` holds, and zero elsewhere, even in place of infinity or NaN."""
    return (values.view(_BITS[values.itemsize]) * mask).view(values.dtype)


def nonzero(g: Backward, blob: str) -> str:
    """One of the node's blobs, with ones in place of its zeros."""
    return str(g.Where([g.EQ([blob, g.filled(blob, 0)]), g.filled(blob, 1), blob]))


def define_gradient(forward: type[Operator], mixin: type[Operator], inputs: str) -> None:
    """Register XGradient for the operator X: X with the methods of `mixin` laid over it."""
    name = forward.__name__
    members = {"inputs": inputs, "outputs": "dX", "examples": Operator.examples}
    define(f"{name}Gradient", f"The gradient of {name}.", mixin, forward, **members)


@dataclass(frozen=True)
class Term:
    """A blob in a gradient rule's formula. Arithmetic on it emits operators, as `x.Sin()` does."""

    g: Backward
    blob: str
    #: One of the node's blobs, which gives constants their shape and dtype.
    like: str

    def __getattr__(self, kind: str) -> Callable[..., "Term"]:
        def apply(*others: "Term | float", **args: Any) -> Term:
            blobs = [self._term(other).blob for other in others]
            return Term(self.g, self.g.add(kind, [self.blob, *blobs], **args), self.like)

        return apply

    def _term(self, value: "Term | float") -> "Term":
        if isinstance(value, Term):
            return value
        return Term(self.g, self.g.filled(self.like, value), self.like)

    def __add__(self, other: "Term | float") -> "Term":
        return self.Add(other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.Sub(other)

    def __rsub__(self, other: float) -> "Term":
        return self._term(other).Sub(self)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.Mul(other) if isinstance(other, Term) else self.Scale(scale=float(other))

    def __neg__(self) -> "Term":
        return self.Negative()

    def __pow__(self, exponent: float) -> "Term":
        return self.Pow(exponent=float(exponent))

    __radd__ = __add__
    __rmul__ = __mul__


class Unary(KeepsDtype):
    """A function of each element. Its methods get arrays of at least one axis.

    Its slope is a function of one blob, the *point*: X if the gradient operator reads X, else Y.
    """

    takes_integers: ClassVar[bool] = False
    #: Where examples draw their values from.
    domain: ClassVar[tuple[float, float]] = (-2.0, 2.0)
    #: The arguments of examples, beyond the one with none.
    variants: ClassVar[tuple[dict[str, Any], ...]] = ()
    gradient_inputs: ClassVar[tuple[str, ...]]
    #: Its name in `kernels.formulas`, if it and its gradient are there.
    formula: ClassVar[str] = ""

    def forward(self, x: Array) -> Any:
        """The function."""
        raise NotImplementedError

    def slope(self, point: Array) -> Any:
        """The derivative, in a new array."""
        raise NotImplementedError

    def backward(self, point: Array, dy: Array) -> Any:
        """`dy` times the slope."""
        dx = self.slope(point)
        dx *= dy
        return dx

    def bend(self, point: Term) -> Term | None:
        """The derivative of the slope by the point, or None if that is zero."""
        return None

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(x.shape, require_numbers(x) if self.takes_integers else require_float(x))

    def run(self, x: Array) -> Any:
        return self.forward(x) if x.ndim else self.forward(x.reshape(1)).reshape(())

    def records(self, *inputs: TensorType) -> bool:
        return bool(self.formula)

    def record(self, tape: "kernels.Tape", *inputs: Array) -> Any:
        return tape.apply(self.formula, *inputs)

    def gradient(self, g: Backward) -> Gradients:
        blobs = {"X": g.inputs[0], "Y": g.outputs[0], "dY": g.grad()}
        inputs = [blobs[label] for label in self.gradient_inputs]
        return [g.add(f"{type(self).__name__}Gradient", inputs, **g.args)]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        low, high = cls.domain
        for args in ({}, *cls.variants):
            yield case(draw.floats(*draw.shape(), low=low, high=high), **args)
        yield case(draw.floats(low=low, high=high))


class _UnaryGradient(Unary):
    def setup(self) -> None:
        super().setup()
        labels = self.gradient_inputs
        self._point, self._dy = labels.index("X" if "X" in labels else "Y"), labels.index("dY")

    def infer(self, *inputs: Tensor) -> Tensor:
        return Tensor(same_shape(*[x.shape for x in inputs]), require_float(*inputs))

    def run(self, *inputs: Array) -> Any:
        point, dy = inputs[self._point], inputs[self._dy]
        if dy.ndim:
            return self.backward(point, dy)
        return self.backward(point.reshape(1), dy.reshape(1)).reshape(())

    def record(self, tape: "kernels.Tape", *inputs: Array) -> Any:
        return tape.apply(f"{self.formula}_gradient", inputs[self._point], inputs[self._dy])

    def gradient(self, g: Backward) -> Gradients:
        point, dy = g.inputs[self._point], g.inputs[self._dy]
        grads: list[str | None] = [None] * self.n_inputs
        inputs = [*g.inputs[: self._dy], g.grad(), *g.inputs[self._dy + 1 :]]
        grads[self._dy] = g.add(type(self).__name__, inputs, **g.args)
        bend = self.bend(Term(g, point, point))
        if bend is not None:
            grads[self._point] = g.Mul([g.Mul([g.grad(), dy]), bend.blob])
        return grads


def unary(gradient_inputs: str) -> Callable[[_Definition], _Definition]:
    """Class decorator that registers a `Unary`, and its gradient operator with these inputs."""

    def register(forward: _Definition) -> _Definition:
        forward.gradient_inputs = tuple(gradient_inputs.split())
        define_gradient(forward, _UnaryGradient, gradient_inputs)
        return register_op(forward)

    return register
