"""What the optimizers' operators share: the shape rule, and the ways to walk over parameters."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from paramreg import kernels
from paramreg.arrays import FLOAT32, FLOAT64
from paramreg.errors import ParamregError
from paramreg.graph import Array, DType, TensorType
from paramreg.ops.base import Operator
from paramreg.ops.control.counters import require_counter
from paramreg.ops.math.elementwise import BLOCK
from paramreg.ops.shapes import (
    Tensor,
    count,
    require,
    require_float,
    require_integer,
    same_dim,
    same_shape,
)
from paramreg.ops.sparse.lookups import check_ids, take


def require_number(tensor: Tensor, label: str) -> None:
    """Demand one floating-point number."""
    require_float(tensor)
    require(count(tensor.shape) in (1, None), f"{label} must hold one number")


def require_fraction(**values: float) -> None:
    """Demand decay rates from 0 up to, but not including, 1."""
    for name, value in values.items():
        if not 0 <= value < 1:
            raise ParamregError(f"{name!r} must be in [0, 1), not {value}")


def blend(average: Array, value: Array, decay: float) -> None:
    """Move a running average toward `value`, in place."""
    average *= decay
    average += (1 - decay) * value


class Update(Operator):
    """One step of an optimizer, on whole tensors or on the rows `indices`.

    The inputs are found by their labels: grad, lr, and if present indices and iter or step.
    Those in `updates` are the state, the parameter included. The other outputs are by-products
    with the gradient's shape.
    """

    stops_gradient = True
    #: The place in the state of the tensor that has one number per row, if there is one.
    row_state: ClassVar[int | None] = None

    def setup(self) -> None:
        labels = [slot.label for slot in self.signature()[0]]
        self._grad, self._lr = labels.index("grad"), labels.index("lr")
        self._ids = labels.index("indices") if "indices" in labels else None
        self._counters = [i for i, label in enumerate(labels) if label in ("iter", "step")]
        self._state = {target: source for source, target in self.updates if source < self.n_inputs}
        self._by_products = [i for i in range(self.n_outputs) if i not in self._state]

    def factors(self, lr: float, *counter: int) -> tuple[float, ...]:
        """The numbers that `rule` and the compiled loop need in this step."""
        return (lr,)

    def rule(self, factors: Sequence[float], grad: Array, *state: Any, **_: Any) -> Sequence[Array]:
        """Change a block of each tensor of the state in place, and return the by-products."""
        raise NotImplementedError

    def compiled_rule(self, by_products: bool) -> kernels.UpdateRule | None:
        """The compiled form of `rule`, on the state and then on `by_products` if asked."""
        return None

    def default_outputs(self) -> int:
        return max(self._state) + 1

    def _sources(self) -> list[int]:
        """For each output, the input whose type it has."""
        return [self._state.get(i, self._grad) for i in range(self.n_outputs)]

    def infer(self, *inputs: Tensor) -> list[Tensor]:
        grad, state = inputs[self._grad], [inputs[i] for i in self._state.values()]
        require_number(inputs[self._lr], "lr")
        for position in self._counters:
            require_counter(inputs[position], self.signature()[0][position].label)
        require_float(grad)
        shape = state[0].shape
        for place, tensor in enumerate(state):
            require_float(tensor)
            same_shape(tensor.shape, shape[:1] if place == self.row_state else shape)
        if self._ids is not None:
            require(shape, "the parameter must have at least one axis")
            require_integer(inputs[self._ids], "indices")
            shape = (*inputs[self._ids].shape, *shape[1:])
        same_dim(
            "the sizes of the gradient and of what it updates", count(grad.shape), count(shape)
        )
        return [inputs[i] for i in self._sources()]

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return [dtypes[i] for i in self._sources()]

    def prepare(self, *inputs: TensorType) -> None:
        rule = self.compiled_rule(any(self.wanted[i] for i in self._by_products))
        shape, dtype = inputs[self._grad]
        if rule and shape and dtype == FLOAT32:
            kernels.prepare_update(rule, count(shape) or 0)

    def run(self, *inputs: Array) -> tuple[Array | None, ...]:
        grad = np.asarray(inputs[self._grad])
        results = {target: np.asarray(inputs[source]) for target, source in self._state.items()}
        state = list(results.values())
        counters = [inputs[i].item() for i in self._counters]
        factors = self.factors(inputs[self._lr].item(), *counters)
        ids = None if self._ids is None else check_ids(inputs[self._ids], len(state[0])).ravel()
        kept = {}
        for place, target in enumerate(self._by_products):
            if self.wanted[target]:
                kept[place] = results[target] = np.empty(grad.shape, grad.dtype)

        rule = self.compiled_rule(bool(kept))
        if not (rule and kernels.update(rule, factors, ids, grad, *state, *kept.values())):
            if ids is None:
                self._run_blocks(factors, grad, state, kept)
            else:
                self._run_rows(factors, ids, grad, state, kept)
        return tuple([results.get(i) for i in range(self.n_outputs)])

    def _run_blocks(
        self, factors: Sequence[float], grad: Array, state: Sequence[Array], kept: dict[int, Array]
    ) -> None:
        operands = [x.reshape(state[0].shape) for x in (grad, *kept.values())]
        dtype = _working_dtype(state)
        if state[0].ndim and grad.size <= BLOCK and all([x.dtype == dtype for x in (grad, *state)]):  # noqa: C419
            by_products = self.rule(factors, operands[0], *state)
            for place, target in zip(kept, operands[1:]):
                target[...] = by_products[place]
            return
        access: list[Any] = [["readonly"], *[["writeonly"]] * len(kept)]
        with np.nditer(
            [*operands, *state],
            ["external_loop", "buffered", "zerosize_ok"],
            access + [["readwrite"]] * len(state),
            op_dtypes=[dtype] * (len(operands) + len(state)),
            casting="unsafe",
            buffersize=min(BLOCK, grad.size),
        ) as blocks:
            for block, *rest in blocks:
                by_products = self.rule(factors, block, *rest[len(kept) :])
                for place, target in zip(kept, rest):
                    target[...] = by_products[place]

    def _run_rows(
        self,
        factors: Sequence[float],
        ids: Array,
        grad: Array,
        state: Sequence[Array],
        kept: dict[int, Array],
    ) -> None:
        dtype, width = _working_dtype(state), count(state[0].shape[1:]) or 0
        grad = grad.reshape(len(ids), width)
        for places in _distinct_batches(ids, max(1, BLOCK // max(1, width))):
            rows = ids[places]
            taken = [np.ascontiguousarray(take(table, rows), dtype) for table in state]
            matrices = [block.reshape(len(rows), -1) for block in taken]
            by_products = self.rule(factors, np.asarray(take(grad, places), dtype), *matrices)
            for table, block in zip(state, taken):
                table[rows] = block
            for place, target in kept.items():
                target.reshape(grad.shape)[places] = by_products[place]


def _working_dtype(state: Sequence[Array]) -> DType:
    """Halves are too coarse to compute in."""
    return FLOAT64 if any(tensor.dtype == FLOAT64 for tensor in state) else FLOAT32


def _distinct_batches(ids: Array, limit: int) -> Iterator[Array]:
    """Places in `ids`, at most `limit` at a time. Repeats of an id come in later batches."""
    places = ids.argsort(kind="stable")
    ordered, steps = ids[places], np.arange(len(ids))
    is_first = np.ones(len(ids), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    repeats = steps - np.maximum.accumulate(steps * is_first)
    places = places[repeats.argsort(kind="stable")]
    start = 0
    for end in np.bincount(repeats).cumsum().tolist():
        for low in range(start, end, limit):
            yield places[low : min(low + limit, end)]
        start = end
