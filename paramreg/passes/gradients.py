"""Reverse-mode differentiation of a list of operators."""

import itertools
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from paramreg.arrays import FLOAT16, is_float
from paramreg.collector import collector_paused
from paramreg.errors import ParamregError
from paramreg.graph import UNKNOWN, GradientSlice, Op, TensorType, fresh_name
from paramreg.graph.versions import written_by
from paramreg.ops import OPERATORS, Operator, bind
from paramreg.ops.base import in_operator
from paramreg.ops.emit import Backward, Gradient
from paramreg.passes import sums
from paramreg.passes.labels import Labels


@dataclass(frozen=True)
class Request:
    """What to differentiate, and in which form the gradients are wanted."""

    #: Each loss, with its head gradient or None for ones.
    losses: Sequence[tuple[str, Gradient | None]]
    #: The blobs whose gradients are wanted; None means all, as in Caffe2. A blob that is
    #: overwritten stands for the value that came from outside, if any did, else for its last.
    wrt: Collection[str] | None = None
    #: What is known of the blobs that come from outside. Without any, no types are inferred.
    types: Mapping[str, TensorType] = field(default_factory=dict)
    infer: bool = True
    #: Blobs whose gradient must be dense, and blobs that only lookups may use.
    dense: Container[str] = ()
    sparse: Container[str] = ()
    #: Whether sparse gradients come flat, with each row once, and never as float16.
    merge_rows: bool = True
    #: Names beyond the operators' own that new blobs must avoid.
    reserved: Collection[str] = ()
    #: Whether `x_grad` may overwrite a blob of that name, as in Caffe2.
    reuse_names: bool = False
    #: Whether the weights of a weighted sum get a gradient only if its operator asks, as in Caffe2.
    weights_on_request: bool = False


@dataclass(frozen=True)
class Result:
    """The operators that compute the gradients, and the blobs that hold them."""

    #: The given operators, plus a Copy of each value that a gradient needs and a later
    #: operator overwrites. The same object if there is no such value.
    forward: Sequence[Op]
    backward: list[Op]
    gradients: dict[str, Gradient]


def differentiate(ops: Sequence[Op], request: Request) -> Result:
    """The gradients of the sum of the request's losses. Blobs that do not affect it get none."""
    with collector_paused():
        walk = _Pass(ops, request)
        result = walk.run()
        vars(walk.g).clear()  # Its methods refer back to it, so only a collection would free it.
        return result


class _Pass:
    """Walks the operators backwards, on names that tell each blob's versions apart."""

    def __init__(self, ops: Sequence[Op], request: Request) -> None:
        self.ops, self.request = ops, request
        self.taken = {*request.reserved, *request.types}
        self.types = dict(request.types)
        self.labels = labels = Labels(ops, self.taken)
        #: The label of each value whose gradient is wanted, with its blob's name.
        self.targets = labels.of_all() if request.wrt is None else labels.of(request.wrt)
        if request.infer:
            self.types.update(labels.types(request.types))
        self.g = Backward(self.taken, self.types)
        self.g.weights_on_request = request.weights_on_request
        self.parts: dict[str, list[Gradient]] = {}
        self.totals: dict[str, Gradient] = {}
        self.bound: dict[Hashable, Operator] = {}

    def run(self) -> Result:
        labels, targets = self.labels, self.targets
        active = self.taken if self.request.wrt is None else self._downstream_of(targets)
        self._seed_losses()
        for op, inputs, outputs in zip(self.ops[::-1], labels.inputs[::-1], labels.outputs[::-1]):
            if not self.parts.keys().isdisjoint(outputs):
                self._step_back(op, inputs, outputs, active)
        for label, name in targets.items():
            self._finish(label, name)
        gradients = {name: self.totals[at] for at, name in targets.items() if at in self.totals}
        backward, gradients = self._name_results(self._prune(gradients), gradients)
        read = itertools.chain((op.inputs for op in backward), map(blobs_of, gradients.values()))
        return Result(labels.keeping(itertools.chain.from_iterable(read)), backward, gradients)

    def _downstream_of(self, targets: Collection[str]) -> set[str]:
        """The values that a change in `targets` can reach."""
        active, types = set(targets), self.types
        stopping = {kind for kind, definition in OPERATORS.items() if definition.stops_gradient}
        for op, inputs, outputs in zip(self.ops, self.labels.inputs, self.labels.outputs):
            if not (active.isdisjoint(inputs) or op.type in stopping):
                for label in outputs:
                    dtype = types.get(label, UNKNOWN).dtype
                    if dtype is None or is_float(dtype):
                        active.add(label)
        return active

    def _seed_losses(self) -> None:
        for loss, head in self.request.losses:
            self.g.stem = f"{loss}_grad"
            self.parts.setdefault(loss, []).append(head or self.g.filled(loss, 1.0))

    def _step_back(
        self, op: Op, inputs: Sequence[str], outputs: Sequence[str], active: set[str]
    ) -> None:
        """Turn the gradients of one operator's outputs into those of its inputs."""
        g, parts, needs = self.g, self.parts, [label in active for label in inputs]
        if not any(needs) or OPERATORS.get(op.type, Operator).stops_gradient:
            return
        key = (op.type, id(op.args) if op.args else 0, len(inputs), len(outputs))
        rule = self.bound.get(key) or self.bound.setdefault(key, bind(op))
        g.stem, g.site = f"{op.outputs[0]}_grad", op.site
        g.grads = [*map(self._dense_total, outputs)]
        g.inputs, g.outputs, g.needs, g.args = inputs, outputs, needs, rule.args
        try:
            results = rule.gradient(g)
        except ParamregError as error:
            raise self._explain(op, error) from None
        for name, label, needed, part in zip(op.inputs, inputs, needs, results):
            if needed and part is not None:
                if name in self.request.sparse and isinstance(part, str):
                    raise ParamregError(
                        f"{name!r} is declared SPARSE, but {op} uses all of it. Only lookups may "
                        "use it; leave out param_type to allow both."
                    )
                parts.setdefault(label, []).append(part)

    @staticmethod
    def _explain(op: Op, error: ParamregError) -> ParamregError:
        if op.is_gradient and op.type.endswith("Gradient"):
            forward = op.type.removesuffix("Gradient")
            error = ParamregError(f"{error}, so {forward} has no second-order gradient")
        return in_operator(op, error)

    def _dense_total(self, label: str) -> str | None:
        parts = self.parts.pop(label, None)
        if parts is None:
            return None
        dense = parts[0]
        if len(parts) > 1 or not isinstance(dense, str):
            dense = sums.densified(self.g, label, sums.total(self.g, label, parts))
        if label in self.targets:
            self.totals[label] = dense
        return dense

    def _finish(self, label: str, name: str) -> None:
        """Sum the gradient of a value that no operator passed on."""
        if label not in self.parts:
            return
        g = self.g
        g.stem, g.site = f"{name}_grad", None
        summed = sums.total(g, label, self.parts.pop(label))
        if name in self.request.dense:
            summed = sums.densified(g, label, summed)
        elif isinstance(summed, GradientSlice) and self.request.merge_rows:
            indices, values = sums.flattened(g, label, summed)
            if g.type_of(label).dtype == FLOAT16:  # A row's many gradients could overflow it.
                values = g.HalfToFloat([values])
            summed = sums.merged(g, GradientSlice(indices, values))
        self.totals[label] = summed

    def _prune(self, gradients: Mapping[str, Gradient]) -> list[Op]:
        """The emitted operators that `gradients` need."""
        needed = {blob for gradient in gradients.values() for blob in blobs_of(gradient)}
        kept = []
        for op in reversed(self.g.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return kept[::-1]

    def _name_results(
        self, ops: list[Op], gradients: Mapping[str, Gradient]
    ) -> tuple[list[Op], dict[str, Gradient]]:
        """Give each wanted gradient a blob of its own, named `<blob>_grad`."""
        unnamed = set(written_by(ops))
        names: dict[str, str] = {}
        copies: list[Op] = []

        def claim(blob: str, wish: str) -> str:
            name = wish if self.request.reuse_names else fresh_name(wish, self.taken)
            self.taken.add(name)
            if blob in unnamed:
                unnamed.remove(blob)
                names[blob] = name
            elif blob != name:  # An operator passed its own gradient on, as Sum does.
                copies.append(Op("Copy", (blob,), (name,), is_gradient=True))
            return name

        named: dict[str, Gradient] = {}
        heads = dict(self.request.losses) if self.request.reuse_names else {}
        for name, gradient in gradients.items():
            if gradient == heads.get(name):  # Caffe2 leaves a head gradient its own name.
                named[name] = gradient
            elif isinstance(gradient, str):
                named[name] = claim(gradient, f"{name}_grad")
            else:
                indices = gradient.indices
                if indices in unnamed:
                    indices = claim(indices, f"{name}_grad_indices")
                values = claim(gradient.values, f"{name}_grad_values")
                named[name] = GradientSlice(names.get(indices, indices), values)
        return [op.renamed(names) for op in ops + copies], named


def blobs_of(gradient: Gradient) -> tuple[str, ...]:
    """The one or two blobs that hold a gradient."""
    return (gradient,) if isinstance(gradient, str) else gradient
