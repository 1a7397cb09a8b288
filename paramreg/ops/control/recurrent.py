"""RecurrentNetwork, which runs a step net once per time step, and its gradient."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paramreg.errors import ParamregError, listing
from paramreg.graph import Array, Graph, Op, Versions
from paramreg.ops.arguments import Ints, Strings
from paramreg.ops.base import Operator, register_op
from paramreg.ops.cases import Case, Draw, case
from paramreg.ops.context import Context, Environment
from paramreg.ops.control.subnets import as_graph, compiled, in_test_mode
from paramreg.ops.emit import Backward, Emitter, Gradients
from paramreg.ops.shapes import Tensor, require, require_rank, same_dim


class _Link(NamedTuple):
    """At step t, the step net's blob `inner` is `width` entries of `outer` from t + `offset`."""

    inner: str
    outer: str
    offset: int
    width: int

    def view(self, sequences: Mapping[str, Array], t: int) -> Array:
        return sequences[self.outer][t + self.offset : t + self.offset + self.width]


def _with_overlaps(step: Graph, links: Sequence[_Link]) -> Graph:
    """The step net, with each write to a link also reaching the links whose windows cover it."""
    emit, current = Emitter(Versions(step.ops).final), dict[str, str]()
    for op in step.ops:
        emit.ops.append(op._replace(inputs=tuple(current.get(name, name) for name in op.inputs)))
        for name in op.outputs:
            current.pop(name, None)
        for part, whole in itertools.permutations(links, 2):
            before = part.offset - whole.offset
            after = whole.width - part.width - before
            if part.inner in op.outputs and part.outer == whole.outer and min(before, after) >= 0:
                sizes = tuple(filter(None, (before, part.width, after)))
                pieces = [emit.fresh() for _ in sizes]
                emit.Split([current.get(whole.inner, whole.inner)], pieces, axis=0, split=sizes)
                place = 1 if before else 0
                pieces[place] = emit.ResizeLike([part.inner, pieces[place]])
                current[whole.inner] = emit.Concat(pieces, axis=0)
    return replace(step, ops=tuple(emit.ops))


class _Recurrent(Operator):
    takes_context = checks_values = True

    step_net: Any
    timestep: str = "timestep"
    recurrent_states: Strings = ()
    initial_recurrent_state_ids: Ints = ()
    link_internal: Strings = ()
    link_external: Strings = ()
    link_offset: Ints = ()
    link_window: Ints = ()
    alias_src: Strings = ()
    alias_dst: Strings = ()
    alias_offset: Ints = ()
    #: The outputs that have a gradient, and the inputs of the step net that get one.
    outputs_with_grads: Ints = (0,)
    param: Ints = ()

    def setup(self) -> None:
        self._graph = as_graph(self.step_net)
        widths = self.link_window or (1,) * len(self.link_internal)
        links = self.link_internal, self.link_external, self.link_offset, widths
        states = self.recurrent_states, self.initial_recurrent_state_ids
        aliases = self.alias_src, self.alias_offset
        for what, lists in (("links", links), ("states", states), ("aliases", aliases)):
            if len(set(map(len, lists))) > 1:
                raise ParamregError(f"the lists that describe its {what} differ in length")
        self._links = list(map(_Link._make, zip(*links)))
        #: The position of each state's initial value among the forward inputs.
        self._initial = dict(zip(*states))
        self._sequences = [n for n in dict.fromkeys(self.link_external) if n not in self._initial]
        if len(self._sequences) > 1:
            raise ParamregError(f"takes one input sequence, not {listing(self._sequences)}")
        if not self._initial.keys() >= set(self.alias_src):
            raise ParamregError(f"its outputs must be states, unlike {listing(self.alias_src)}")

    @functools.cached_property
    def _step(self) -> Any:
        return compiled(_with_overlaps(self._graph, self._links), self.link_internal)

    def constants(self, names: Sequence[str]) -> dict[str, int]:
        """The position among the forward inputs of each blob that all steps read alike.

        The step net names them as the outer net did when it was built. If they have been renamed
        since, they still follow the initial states in the order of the step net's inputs.
        """
        own = {*self.link_internal, self.timestep}
        needed = [name for name in self._step.reads if name not in own]
        if set(needed) <= set(names):
            return {name: names.index(name) for name in needed}
        listed, first = [n for n in self._graph.inputs if n not in own], 1 + len(self._initial)
        if len(listed) != len(names) - first or not set(needed) <= set(listed):
            missing = listing(name for name in needed if name not in names)
            raise ParamregError(f"its step net reads {missing}, which are not among its inputs")
        return {name: first + listed.index(name) for name in needed}

    def _allocate(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """The input sequence, and each state's sequence with its initial entries filled in."""
        length, batch = inputs[0].shape[:2]
        sequences = dict.fromkeys(self._sequences, inputs[0])
        for state, position in self._initial.items():
            initial = inputs[position]
            lead = len(initial) if initial.ndim == 3 else 1
            sequences[state] = np.zeros((lead + length, batch, initial.shape[-1]), initial.dtype)
            sequences[state][:lead] = initial
        return sequences

    def _feeds(self, sequences: Mapping[str, Array], t: int) -> dict[str, Array]:
        feeds = {link.inner: link.view(sequences, t) for link in self._links}
        return {**feeds, self.timestep: np.array([t], np.int32)}


def _environment(context: Context, key: int, t: int) -> Environment:
    return replace(context.environment, entropy=(key, t), blobs=None)


@register_op
class RecurrentNetwork(_Recurrent):
    """Runs `step_net` along the first axis of X, carrying states from step to step.

    The last output holds the key of the steps' random numbers.
    """

    inputs = "X states_and_parameters*"
    outputs = "states+"
    is_random = True  # Its step net may be.

    def setup(self) -> None:
        super().setup()
        if not all(0 <= position < self.n_inputs for position in self._initial.values()):
            raise ParamregError(f"an initial state is not among its {self.n_inputs} inputs")

    def default_outputs(self) -> int:
        return len(self.alias_src) + 1

    def complete_outputs(self, inputs: Sequence[str], named: Sequence[str]) -> list[str | None]:
        return [*named, *[None] * (self.default_outputs() - len(named))]

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        require(inputs[0].rank >= 2, "X must have a time axis and a batch axis")
        length, batch = inputs[0].shape[:2]
        outputs = []
        for state, offset in zip(self.alias_src, self.alias_offset):
            initial = inputs[self._initial[state]]
            require_rank(initial, "an initial state", 1, 2, 3)
            lead, rows, size = (1, None)[: 3 - initial.rank] + initial.shape
            rows = same_dim("the batch sizes of X and an initial state", batch, rows)
            if length is None or lead is None:
                steps = 1 if offset == -1 else None
            else:
                steps = len(range(lead + length)[offset:])
            outputs.append(Tensor((steps, rows, size), initial.dtype))
        return (*outputs, Tensor((), np.dtype(np.int64)))

    def run(self, context: Context, *inputs: Array) -> tuple[Array, ...]:
        key, sequences = context.key() % 2**63, self._allocate(inputs)
        constants = {name: inputs[i] for name, i in self.constants(context.op.inputs).items()}
        written = [link for link in self._links if link.inner in self._step.writes]
        for t in range(len(inputs[0])):
            feeds = {**constants, **self._feeds(sequences, t)}
            results = self._step.forward(feeds, _environment(context, key, t))
            for link in written:
                entry, result = link.view(sequences, t), results[link.inner]
                if result.size != entry.size or link.outer not in self._initial:
                    raise ParamregError(
                        f"the step net gives {link.inner!r} the shape {result.shape}, "
                        f"which is not that of a state, {entry.shape}"
                    )
                entry[...] = result.reshape(entry.shape)
        aliases = zip(self.alias_src, self.alias_offset)
        return (*(sequences[state][offset:] for state, offset in aliases), np.array(key, np.int64))

    def gradient(self, g: Backward) -> Gradients:
        constants = self.constants(g.inputs)
        found = self._step.differentiable([name for name, i in constants.items() if g.needs[i]])
        param = tuple(constants[name] for name in found)
        given = {i: grad for i, grad in enumerate(g.grads[: len(self.alias_src)]) if grad}
        positions = [0, *param, *self._initial.values()]
        args = {**g.args, "param": param, "outputs_with_grads": tuple(given)}
        inputs = [*given.values(), *g.inputs, *g.outputs]
        names = [g.fresh() for _ in positions]
        g.RecurrentNetworkGradient(inputs, names, **args)
        # One input, such as a blob of zeros, may be the initial value of several states.
        parts = [[n for n, at in zip(names, positions) if at == i] for i in range(len(g.inputs))]
        return [g.Sum(part) if len(part) > 1 else next(iter(part), None) for part in parts]

    def for_testing(self, op: Op) -> Op:
        return op._replace(
            args={**op.args, "step_net": self._graph.holding(in_test_mode(self._graph.ops))}
        )

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        t, n, d = draw.shape(3)
        ops = (
            Op("Mul", ("h_prev", "scale"), ("kept",), {"broadcast": 1}),
            Op("Add", ("kept", "x_t"), ("kept",)),
            Op("Tanh", ("kept",), ("h",)),
        )
        args: dict[str, Any] = {
            "step_net": Graph("step", ops, ("x_t", "h_prev", "scale")),
            "recurrent_states": ("hs",),
            "initial_recurrent_state_ids": (1,),
            "link_internal": ("h_prev", "h", "x_t"),
            "link_external": ("hs", "hs", "x"),
            "link_offset": (0, 1, 0),
            "alias_src": ("hs", "hs"),
            "alias_offset": (1, -1),
        }
        for shape in ((d,), (n, d), (1, n, d)):
            inputs = draw.floats(t, n, d), draw.floats(*shape), draw.floats(d)
            yield case(*inputs, outputs=3, caffe2="nothing", **args)


@register_op
class RecurrentNetworkGradient(_Recurrent):
    """Backpropagation through time: the gradients of X, the inputs `param` and the initial states.

    It differentiates `step_net` itself, and ignores Caffe2's `backward_step_net`.
    """

    inputs = "gradients_inputs_and_outputs+"
    outputs = "gradients+"

    def _parts(self, items: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The outputs' gradients, the forward inputs and the forward outputs."""
        first, last = len(self.outputs_with_grads), len(items) - len(self.alias_src) - 1
        return items[:first], items[first:last], items[last:]

    def infer(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        forward = self._parts(inputs)[1]
        return tuple(forward[i] for i in (0, *self.param, *self._initial.values()))

    def run(self, context: Context, *given: Array) -> tuple[Array, ...]:
        heads, inputs, outputs = self._parts(given)
        positions = self.constants(self._parts(context.op.inputs)[1])
        constants = {name: inputs[i] for name, i in positions.items()}
        sequences = self._recall(inputs, outputs)
        totals = {name: np.zeros_like(sequence) for name, sequence in sequences.items()}
        for index, head in zip(self.outputs_with_grads, heads):
            totals[self.alias_src[index]][self.alias_offset[index] :] += head

        sums = {i: np.zeros_like(inputs[i]) for i in self.param}
        read = [link for link in self._links if link.inner in self._step.reads]
        written = [link for link in self._links if link.inner in self._step.writes]
        wrt = [link.inner for link in read] + [n for n, i in positions.items() if i in sums]
        for t in reversed(range(len(inputs[0]))):
            grads = {link.inner: link.view(totals, t) for link in written}
            feeds = {**constants, **self._feeds(sequences, t)}
            found = self._step.backward(
                feeds, grads, wrt, _environment(context, int(outputs[-1]), t)
            )
            targets = [(link.inner, link.view(totals, t)) for link in read]
            targets += [(name, sums[i]) for name, i in positions.items() if i in sums]
            for name, total in targets:
                if name in found:
                    total += found[name].reshape(total.shape)

        dx = totals[self._sequences[0]] if self._sequences else np.zeros_like(inputs[0])
        initial = [_initial_gradient(totals[s], inputs[i]) for s, i in self._initial.items()]
        return (dx, *(sums[i] for i in self.param), *initial)

    def _recall(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> dict[str, Array]:
        """The sequences as the forward operator left them."""
        sequences, known = self._allocate(inputs), set()
        for state, offset, output in zip(self.alias_src, self.alias_offset, outputs):
            sequences[state][offset:] = output
            if len(output) >= len(inputs[0]):
                known.add(state)
        if missing := [state for state in self._initial if state not in known]:
            raise ParamregError(f"needs every step of {listing(missing)} among the outputs")
        return sequences


def _initial_gradient(total: Array, initial: Array) -> Array:
    """The part of a state's gradient that belongs to its initial value."""
    gradient: Array = total[: len(initial)] if initial.ndim == 3 else total[0]
    return gradient.sum(axis=0) if initial.ndim == 1 else gradient
