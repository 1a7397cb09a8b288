"""If, While and Do, which run nested nets, and their gradient."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.arrays import BOOL, read_only
from paramreg.errors import ParamregError, ShapeError, listing
from paramreg.graph import UNKNOWN, Array, Graph, Op, TensorType
from paramreg.ops.arguments import Ints, Strings
from paramreg.ops.base import Operator, register_op
from paramreg.ops.context import Context
from paramreg.ops.control import subnets as nested
from paramreg.ops.control.captures import SCOPE
from paramreg.ops.emit import Backward, Gradients
from paramreg.ops.shapes import Tensor, require

#: The value of a blob that had none, and that only a branch which was not taken writes.
UNWRITTEN = read_only(np.zeros(0, np.float32))
#: The type of a scope or a trace: one Python object.
BOX = TensorType((), np.dtype(object))

Types = dict[str, TensorType]
Blobs = dict[str, Any]


def _boxed(content: object) -> Array:
    box = np.empty((), object)
    box[()] = content
    return box


def _frames(scope: Any) -> tuple[Any, ...]:
    """What a scope holds: nothing, or the blobs of the latest `Do` and the frames before them."""
    is_scope = TensorType.of(scope) == BOX and isinstance(scope[()], tuple)
    require(is_scope, "needs a scope made by CreateScope")
    return tuple(scope[()])


def _is_true(condition: Array) -> bool:
    if condition.size != 1 or condition.dtype != BOOL:
        raise ShapeError(f"its condition must be one bool, not {TensorType.of(condition)}")
    return bool(condition.item())


def _either(first: Types, second: Types) -> Types:
    """What is known of blobs that have the types `first` or the types `second`."""
    merged = {}
    for name in first.keys() | second.keys():
        a, b = first.get(name, UNKNOWN), second.get(name, UNKNOWN)
        shape = None
        if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
            shape = tuple([m if m == n else None for m, n in zip(a.shape, b.shape)])
        is_alike = a.dtype is not None and b.dtype is not None and a.dtype == b.dtype
        merged[name] = TensorType(shape, a.dtype if is_alike else None)
    return merged


class _Nesting(Operator):
    """Runs nets on blobs by name. The last output is a trace of those runs, for the gradient."""

    inputs = "condition blobs*"
    outputs = "blobs*"
    takes_context = checks_values = True
    is_random = True  # Its nets may be.

    #: See `captures`.
    paramreg_reads: Strings = ()
    paramreg_writes: Strings = ()
    paramreg_listed: Ints = ()

    @functools.cached_property
    def _nets(self) -> dict[str, Any]:
        return self._compiled({})

    def _compiled(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {
            key: nested.compiled_subnet(net.holding(tuple(op.renamed(names) for op in net.ops)))
            for key, net in self.args.items()
            if isinstance(net, Graph)
        }

    def _merged(self, op: Op) -> dict[str, str]:
        """One name for all that stand for one written blob, as tied running statistics do."""
        writes = list(zip(self.paramreg_writes, op.outputs))
        first = {blob: name for name, blob in reversed(writes)}
        pairs = (*zip(self.paramreg_reads, op.inputs), *writes)
        return {name: first[blob] for name, blob in pairs if first.get(blob, name) != name}

    def steer(self, blobs: Blobs, call: Callable[..., None], context: Context) -> None:
        """Run the operator. `call` runs one of its nets, by name, on `blobs`."""
        raise NotImplementedError

    def types_after(self, types: Types) -> Types:
        """The types of the blobs after the operator, given those before."""
        raise NotImplementedError

    def reached(self, heads: set[str], wrt: Collection[str]) -> set[str]:
        """The blobs that have a gradient before the operator, if `heads` have one after it."""
        raise NotImplementedError

    def _after(self, net: str, types: Types) -> Types:
        return dict(self._nets[net].types_after(types)) if net in self._nets else types

    def _before(self, net: str, heads: set[str], wrt: Collection[str]) -> set[str]:
        return set(self._nets[net].reached(heads, wrt)) if net in self._nets else heads

    def infer(self, *inputs: Tensor) -> Sequence[TensorType]:
        return self._output_types([TensorType(x.shape, x.dtype) for x in inputs])

    def infer_dtypes(self, *dtypes: Any) -> Sequence[Any]:
        return [kind.dtype for kind in self._output_types([TensorType(None, d) for d in dtypes])]

    def _output_types(self, inputs: Sequence[TensorType]) -> Sequence[TensorType]:
        if not self.paramreg_listed:
            return []
        types = self.types_after(dict(zip(self.paramreg_reads, inputs)))
        return [*(types.get(name, UNKNOWN) for name in self.paramreg_writes), BOX]

    def run(self, context: Context, *inputs: Array) -> tuple[Array, ...]:
        require(self.paramreg_listed, "does not list the blobs of its nets; use net.cond")
        outputs, live = context.op.outputs, context.environment.blobs or {}
        names = context.remember("names", lambda: self._merged(context.op))
        nets = context.remember("nets", lambda: self._compiled(names)) if names else self._nets
        writes = [names.get(name, name) for name in self.paramreg_writes]
        blobs = {name: live.get(blob, UNWRITTEN) for name, blob in zip(writes, outputs)}
        for name, value in zip(self.paramreg_reads, inputs):
            blobs[name] = blobs[names.get(name, name)] = value
        wanted = {name for name, is_wanted in zip(writes, self.wanted) if is_wanted}
        trace: list[Any] | None = [] if self.wanted[-1] else None
        key, runs = context.key(), itertools.count()

        def call(net: str, *, keep_all: bool = False) -> None:
            if net in nets:
                environment = replace(context.environment, entropy=(key, next(runs)), blobs=blobs)
                nets[net].run(blobs, None if keep_all else wanted, environment, trace)

        self.steer(blobs, call, context)
        return (*map(blobs.__getitem__, writes), _boxed(trace))

    def gradient(self, g: Backward) -> Gradients:
        heads = {name: grad for name, grad in zip(self.paramreg_writes, g.grads) if grad}
        reads = dict(zip(self.paramreg_reads, g.inputs))
        needed = [name for name, need in zip(self.paramreg_reads, g.needs) if need]
        through = tuple(dict.fromkeys([*needed, *self.carried()]))
        reached = self.reached(set(heads), through)
        grads = {name: g.fresh() for name in dict.fromkeys(needed) if name in reached}
        if grads:
            inputs = [g.outputs[-1], *map(reads.__getitem__, grads), *heads.values()]
            args = {"of": tuple(heads), "wrt": tuple(grads), "through": through}
            g.SubnetGradient(inputs, list(grads.values()), **args)
        return [grads.pop(name, None) for name in self.paramreg_reads]

    def carried(self) -> Sequence[str]:
        """The blobs that one run of a net hands to the next."""
        return ()

    def for_testing(self, op: Op) -> Op:
        return nested.rewritten(op, nested.in_test_mode)


@register_op
class If(_Nesting):
    """Runs `then_net` if the condition is true, else `else_net`, on the blobs around it."""

    then_net: Graph
    else_net: Graph | None = None

    def steer(self, blobs: Blobs, call: Callable[..., None], context: Context) -> None:
        call("then_net" if _is_true(blobs[self.paramreg_reads[0]]) else "else_net")

    def types_after(self, types: Types) -> Types:
        return _either(self._after("then_net", types), self._after("else_net", types))

    def reached(self, heads: set[str], wrt: Collection[str]) -> set[str]:
        return self._before("then_net", heads, wrt) | self._before("else_net", heads, wrt)


@register_op
class While(_Nesting):
    """Runs `loop_net` while the condition is true. `cond_net` runs before each test of it."""

    loop_net: Graph
    cond_net: Graph | None = None

    def steer(self, blobs: Blobs, call: Callable[..., None], context: Context) -> None:
        while True:
            call("cond_net", keep_all=True)
            if not _is_true(blobs[self.paramreg_reads[0]]):
                return
            call("loop_net", keep_all=True)

    def types_after(self, types: Types) -> Types:
        types, earlier = self._after("cond_net", types), None
        while types != earlier:
            earlier = types
            types = _either(types, self._after("cond_net", self._after("loop_net", types)))
        return types

    def carried(self) -> Sequence[str]:
        return self.paramreg_writes

    def reached(self, heads: set[str], wrt: Collection[str]) -> set[str]:
        heads = self._before("cond_net", heads, wrt)
        while more := self._before("cond_net", self._before("loop_net", heads, wrt), wrt) - heads:
            heads = heads | more
        return heads


@register_op
class Do(_Nesting):
    """Runs `net` on blobs of its own, of which `inner_blobs` stand for its inputs and outputs.

    The last input and output is a scope. It keeps those blobs for a later Do that has
    `reuse_workspace` or is a gradient operator.
    """

    inputs = "blobs_and_scope+"
    outputs = "blobs_and_scope+"
    net: Graph
    inner_blobs: Strings = ()
    outer_blobs_idx: Ints = ()
    copy_external_blobs: bool = False
    reuse_workspace: bool = False

    def steer(self, blobs: Blobs, call: Callable[..., None], context: Context) -> None:
        frames, is_gradient = _frames(blobs[SCOPE]), context.op.is_gradient
        if frames and (is_gradient or self.reuse_workspace):
            kept, frames = frames
            blobs.update(kept)
        if missing := [name for name in self._nets["net"].reads if name not in blobs]:
            raise ParamregError(f"its net reads {listing(missing)}, which inner_blobs lacks")
        call("net", keep_all=True)
        if not is_gradient:
            shared = {SCOPE, *(() if self.copy_external_blobs else self.inner_blobs)}
            frames = {name: blob for name, blob in blobs.items() if name not in shared}, frames
        blobs[SCOPE] = _boxed(frames)

    def types_after(self, types: Types) -> Types:
        return self._after("net", types)

    def reached(self, heads: set[str], wrt: Collection[str]) -> set[str]:
        return self._before("net", heads, wrt)


@register_op
class SubnetGradient(Operator):
    """Follows the trace of an If, While or Do backwards, from the gradients of the blobs `of`.

    It gives those of the blobs `wrt`: zeros for one that no net used in this run.
    """

    inputs = "trace blobs_and_gradients+"
    outputs = "gradients+"
    takes_context = True
    in_caffe2 = False
    of: Strings
    wrt: Strings
    #: The blobs whose gradients each net passes on.
    through: Strings

    def infer(self, trace: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return list(inputs[: len(self.wrt)])

    def infer_dtypes(self, *dtypes: Any) -> Sequence[Any]:
        return dtypes[1 : 1 + len(self.wrt)]

    def run(self, context: Context, trace: Array, *inputs: Array) -> tuple[Array, ...]:
        is_trace = TensorType.of(trace) == BOX and isinstance(trace[()], list)
        require(is_trace, "must run in one net with its forward operator")
        grads = dict(zip(self.of, inputs[len(self.wrt) :]))
        for subnet, values in reversed(trace[()]):
            subnet.backward(values, grads, self.through, replace(context.environment, blobs=None))
        return tuple(grads[n] if n in grads else np.zeros_like(x) for n, x in zip(self.wrt, inputs))


@register_op
class CreateScope(Operator):
    """An empty scope for Do."""

    inputs = ""
    outputs = "scope"
    stops_gradient = True

    def infer(self) -> TensorType:
        return BOX

    def run(self) -> Array:
        return _boxed(())


@register_op
class HasScope(Operator):
    """Whether a scope still holds the blobs of a Do."""

    inputs = "scope"
    stops_gradient = checks_values = True

    def infer(self, scope: Tensor) -> Tensor:
        return Tensor((1,), BOOL)

    def run(self, scope: Array) -> Array:
        return np.array([bool(_frames(scope))])
