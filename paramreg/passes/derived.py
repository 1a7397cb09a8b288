"""Turning views and reparameterizations into operators.

Each view and each reparameterized weight gets a definition, the blob `<name>:derived`, before its
first use. That plain form is what files hold. In the factored form, products and lookups go past
the definitions: LoRA's `b @ a` is never formed, and a lookup through `Rows` reads the table
itself, so its gradient stays sparse.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from paramreg.arrays import FLOAT32, FLOAT64, INT64, DType, TensorType, is_float
from paramreg.graph import Op
from paramreg.ops.arguments import dtype_code
from paramreg.ops.control.captures import renamed
from paramreg.ops.control.subnets import with_nested
from paramreg.ops.fills.given import conversion
from paramreg.passes.shapes import infer_op
from paramreg.registry import Parameter
from paramreg.registry.derived import NORM_EPSILON, LoRA, Rows, View

MARK = ":derived"
_CASTS = ("Cast", "HalfToFloat", "FloatToHalf", "Copy", "Alias", "StopGradient")
#: Lookups that are linear in their table, with the place of their ids.
_LOOKUPS = {
    "Gather": 1,
    "SparseLengthsSum": 1,
    "SparseLengthsMean": 1,
    "SparseLengthsWeightedSum": 2,
}


class _Factors(NamedTuple):
    """A matrix of this shape, as `base + left @ right`."""

    base: str
    left: str
    right: str
    shape: tuple[int, int]
    rank: int
    dtype: DType


def view_ops(view: View, source: str, rank: int, blob: str) -> list[Op]:
    """The operators that make `blob` a view of `source`, which has `rank` axes."""
    steps = list(view.chain())
    names = [source, *(f"{blob}.{place}" for place in range(1, len(steps))), blob]
    return [_step_op(step, rank, *pair) for step, *pair in zip(steps, names, names[1:])]


def _step_op(step: View, rank: int, source: str, blob: str) -> Op:
    if not isinstance(step, Rows):
        return Op("Transpose", (source,), (blob,))
    limits = {"starts": (step.start, *[0] * (rank - 1)), "ends": (step.stop, *[-1] * (rank - 1))}
    return Op("Slice", (source,), (blob,), limits)


def norm_ops(source: str, rank: int, dtype: DType, blob: str) -> list[Op]:
    """The operators that make `blob` the length of each row of `source`."""
    squares, sums, floor, safe = (f"{blob}.{place}" for place in range(1, 5))
    return [
        Op("Mul", (source, source), (squares,)),
        Op("ReduceBackSum", (squares,), (sums,), {"num_reduce_dim": rank - 1}),
        Op("ConstantFill", (sums,), (floor,), {"value": NORM_EPSILON, **_typed(dtype)}),
        Op("Add", (sums, floor), (safe,)),
        Op("Sqrt", (safe,), (blob,)),
    ]


def _typed(dtype: DType) -> dict[str, Any]:
    return {} if dtype == FLOAT32 else {"dtype": dtype_code(dtype)}


def lowered(ops: Iterable[Op], parameters: Sequence[Parameter], *, factored: bool) -> list[Op]:
    """`ops`, reading views and reparameterized weights from what the `parameters` store."""
    lowering = _Lowering(parameters, factored)
    for op in ops:
        lowering.add(op)
    needed: set[str] = set()
    kept = []
    for op in reversed(lowering.ops):
        if not (is_definition(op) and op.reads_stored and needed.isdisjoint(op.outputs)):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def is_definition(op: Op) -> bool:
    """Whether lowering added this operator."""
    return bool(op.outputs) and MARK in op.outputs[0]


class _Lowering:
    def __init__(self, parameters: Sequence[Parameter], factored: bool) -> None:
        self.ops: list[Op] = []
        self._factored = factored
        self._derived = {name: p for p in parameters for name in p.views}
        self._derived.update((p.name, p) for p in parameters if p.reparameterization)
        self._defined: set[str] = set()
        self._factors: dict[str, _Factors] = {}
        #: Per blob that is some rows of another: that one, and the rows.
        self._windows: dict[str, tuple[str, range]] = {}
        self._stored = {name for p in self._derived.values() for name in (p.name, *p.adapters)}
        self._like = Op("", (), ())
        self._count = 0

    def add(self, op: Op) -> None:
        """Add one of the net's operators. One that updates a weight reads it as it is stored."""
        self._like, added = op, [op]
        if not (op.is_gradient or op.reads_stored):
            inputs = [
                name if name in op.outputs and name in self._stored else self._read(name)
                for name in op.inputs
            ]
            if inputs != list(op.inputs):
                added = [op._replace(inputs=tuple(inputs))]
            elif not self._stored.isdisjoint(op.inputs):
                added = [op._replace(reads_stored=True)]
        op, factors = added[0], None
        if self._factored and not (op.is_gradient or op.reads_stored):
            factors, op = self._passed_on(op), self._bypassing(op)
        self.ops.append(op)
        for name in op.outputs:
            self._factors.pop(name, None)
        if factors:
            self._factors[op.outputs[0]] = factors
        if not self._stored.isdisjoint(op.outputs):
            self._defined.clear()

    def _emit(self, kind: str, inputs: Sequence[str], blob: str = "", **args: Any) -> str:
        self._count += 1
        blob = blob or f"{self._like.outputs[0] if self._like.outputs else ''}{MARK}{self._count}"
        outputs = (blob, f"{blob}.shape") if kind == "Reshape" else (blob,)
        return self._keep([Op(kind, tuple(inputs), outputs, args)])

    def _keep(self, ops: Sequence[Op]) -> str:
        self.ops += [op._replace(site=self._like.site, via=(), reads_stored=True) for op in ops]
        return ops[-1].outputs[0]

    def _read(self, name: str) -> str:
        """The blob that holds what a use of `name` reads."""
        parameter, blob = self._derived.get(name), name + MARK
        if parameter is None:
            return name
        if name not in self._defined:
            self._defined.add(name)
            if name in parameter.views:
                self._define_view(parameter, parameter.views[name], blob)
            elif isinstance(parameter.reparameterization, LoRA):
                self._define_lora(parameter, parameter.reparameterization, blob)
            else:
                self._define_weight_norm(parameter, blob)
        return blob

    def _define_view(self, parameter: Parameter, view: View, blob: str) -> None:
        rank = len(parameter.shape)
        for step, op in zip(view.chain(), view_ops(view, self._read(parameter.name), rank, blob)):
            found = self._factors.get(op.inputs[0])
            self._view(step, rank, op.inputs[0], op.outputs[0])
            if found and isinstance(step, Rows):
                base, left = (self._view(step, 2, part) for part in found[:2])
                shape = step.stop - step.start, found.shape[1]
                self._factors[op.outputs[0]] = found._replace(base=base, left=left, shape=shape)
            elif found:
                self._factors[op.outputs[0]] = self._transposed(found)

    def _view(self, step: View, rank: int, source: str, blob: str = "") -> str:
        op = _step_op(step, rank, source, blob)
        blob = self._emit(op.type, op.inputs, blob, **op.args)
        if isinstance(step, Rows):
            table, rows = self._windows.get(source, (source, range(step.stop)))
            self._windows[blob] = table, rows[step.start : step.stop]
        return blob

    def _transposed(self, found: _Factors) -> _Factors:
        base, left, right = (self._emit("Transpose", [part]) for part in found[:3])
        return _Factors(base, right, left, (found.shape[1], found.shape[0]), *found[4:])

    def _define_lora(self, weight: Parameter, how: LoRA, blob: str) -> None:
        (a, b), shape = weight.adapters, tuple(dim or 0 for dim in weight.shape)
        if how.scale != 1:
            a = self._emit("Scale", [a], f"{blob}.a", scale=how.scale)
        change = self._emit("MatMul", [b, a], f"{blob}.product")
        if len(shape) > 2:
            change = self._emit("Reshape", [change], f"{blob}.filter", shape=shape)
        self._emit("Add", [weight.name, change], blob)
        if len(shape) == 2:
            self._factors[blob] = _Factors(
                weight.name, b, a, (shape[0], shape[1]), how.rank, weight.dtype
            )

    def _define_weight_norm(self, weight: Parameter, blob: str) -> None:
        w, g, dtype = weight.name, weight.adapters[0], weight.dtype
        is_narrow = dtype not in (FLOAT32, FLOAT64)
        if is_narrow:  # Squares would overflow or vanish.
            w, g = (
                self._keep([conversion(x, f"{blob}.{k}", FLOAT32)]) for k, x in zip("wg", (w, g))
            )
        wide = FLOAT32 if is_narrow else dtype
        norms = self._keep(norm_ops(w, len(weight.shape), wide, f"{blob}.norms"))
        factors = self._emit("Div", [g, norms], f"{blob}.factors")
        scaled = self._emit("Mul", [w, factors], blob + ".wide" * is_narrow, broadcast=1, axis=0)
        if is_narrow:
            self._keep([conversion(scaled, blob, dtype)])

    def _passed_on(self, op: Op) -> _Factors | None:
        """The factors of what a cast or a transpose makes of a factored matrix."""
        found = self._factors.get(op.inputs[0]) if len(op.inputs) == 1 else None
        if found and op.type == "Transpose" and tuple(op.args.get("axes", (1, 0))) in ((), (1, 0)):
            return self._transposed(found)
        if found and op.type in _CASTS:
            dtype = infer_op(op, (TensorType(found.shape, found.dtype),))[0].dtype
            if dtype is None or not is_float(dtype):
                return None
            base, left, right = (self._emit(op.type, [part], **op.args) for part in found[:3])
            return found._replace(base=base, left=left, right=right, dtype=dtype)
        return None

    def _bypassing(self, op: Op) -> Op:
        """The last operator of a product or a lookup that needs no definition; else `op`."""
        found = [self._factors.get(name) for name in op.inputs[:2]]
        if op.type in _LOOKUPS and op.args.get("axis", 0) == 0:
            if not found[0]:
                return self._lookup(op, op.inputs[0])
            base, left = (self._again(self._lookup(op, part)) for part in found[0][:2])
            change = self._product(
                "FCTransposed", left, found[0], found[0].shape[1], found[0].right, -1
            )
        elif op.type in ("FC", "FCTransposed") and found[1] and op.args.get("axis_w", 1) == 1:
            weight, axis = found[1], op.args.get("axis", 1)
            base = self._again(op._replace(inputs=(op.inputs[0], weight.base, op.inputs[2])))
            thin, wide = (weight.right, weight.left) if op.type == "FC" else weight[1:3]
            small = self._product(op.type, op.inputs[0], weight, weight.rank, thin, axis)
            width = weight.shape[op.type != "FC"]
            change = self._product(op.type, small, weight, width, wide, max(axis, -1))
        elif op.type in ("MatMul", "BatchMatMul") and len(op.inputs) == 2 and any(found):
            place = 1 if found[1] else 0
            weight, side = self._factors[op.inputs[place]], "ab"[place]
            if op.args.get(f"axis_{side}", 1) != 1:
                return op

            def beside(other: str, matrix: str) -> tuple[str, str]:
                return (other, matrix) if place else (matrix, other)

            is_left_first = bool(op.args.get(f"trans_{side}")) != bool(place)
            first, second = weight[1:3] if is_left_first else (weight.right, weight.left)
            other = op.inputs[1 - place]
            base = self._again(op._replace(inputs=beside(other, weight.base)))
            small = self._again(op._replace(inputs=beside(other, first)))
            args = {key: op.args[key] for key in (f"trans_{side}", "broadcast") if key in op.args}
            change = self._emit(op.type, beside(small, second), **args)
        else:
            return op
        return Op("Add", (base, change), op.outputs, site=op.site)

    def _product(self, kind: str, x: str, of: _Factors, width: int, factor: str, axis: int) -> str:
        """An FC without a bias, which gives `width` columns."""
        zeros = self._emit("ConstantFill", [], shape=(width,), **_typed(of.dtype))
        return self._emit(kind, [x, factor, zeros], axis=axis)

    def _again(self, op: Op) -> str:
        return self._emit(op.type, op.inputs, **op.args)

    def _lookup(self, op: Op, table: str) -> Op:
        """`op` on `table`, or on the table whose rows that is. An id beyond them is an error."""
        inputs, place = [table, *op.inputs[1:]], _LOOKUPS[op.type]
        if table not in self._windows:
            return op._replace(inputs=tuple(inputs))
        inputs[0], rows = self._windows[table]
        limits = [
            self._emit("ConstantFill", [], shape=(), value=limit, dtype=dtype_code(INT64))
            for limit in (rows.start, rows.stop)
        ]
        wraps = op.args if op.type == "Gather" else {"wrap_indices": False}
        inputs[place] = self._emit("Gather", [self._emit("Range", limits), inputs[place]], **wraps)
        return op._replace(inputs=tuple(inputs), via=(), reads_stored=True)


def restored(ops: Sequence[Op]) -> list[Op]:
    """Operators in the plain form, reading by name again. The definitions stay among them."""
    names = {name: name.removesuffix(MARK) for op in with_nested(ops) for name in op.inputs}
    return [op if is_definition(op) else renamed(op, names) for op in ops]


def with_fitting_zero_biases(ops: list[Op], parameters: Mapping[str, TensorType]) -> list[Op]:
    """`ops`, in which the zeros that an FC has for want of a bias match its resized weight."""
    shapes = {name: kind.shape for name, kind in parameters.items()}
    zeros: dict[str, int] = {}
    for index, op in enumerate(ops):
        if op.type == "ConstantFill" and not op.inputs and not op.args.get("value"):
            zeros[op.outputs[0]] = index
        elif op.type in _CASTS and op.inputs[0] in shapes:
            shapes[op.outputs[0]] = shapes[op.inputs[0]]
        elif op.type == "FC" and op.inputs[2] in zeros and (shape := shapes.get(op.inputs[1])):
            fill = ops[place := zeros[op.inputs[2]]]
            if op.args.get("axis_w", 1) == 1 and len(fill.args.get("shape", ())) == 1:
                ops[place] = fill._replace(args={**fill.args, "shape": shape[:1]})
    return ops
