"""A net compiled once into bound kernels, and its execution."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramreg import kernels
from paramreg.arrays import read_only
from paramreg.collector import without_collector
from paramreg.errors import ParamregError, UnknownOperatorError, did_you_mean
from paramreg.graph import Graph, Op, TensorType, Versions
from paramreg.graph.caches import BoundedCache
from paramreg.graph.interrupts import interrupt_deferred
from paramreg.ops import OPERATORS, bind
from paramreg.ops.base import in_operator
from paramreg.ops.context import Context, Environment, Halt
from paramreg.ops.control.subnets import with_nested
from paramreg.passes import memory
from paramreg.passes.flow import Flow, Node
from paramreg.passes.rewrites import REWRITES
from paramreg.passes.tapes import choose_engine
from paramreg.runtime.cells import Cell, Store
from paramreg.runtime.finite import checking
from paramreg.runtime.replay import Replayer

#: About how many shapes of inputs a plan keeps as checked, and how many lists of steps.
_CHECKED_SHAPES, _VARIANTS = 1 << 18, 1 << 7


class _Step(NamedTuple):
    kernel: Callable[..., Any]
    reads: tuple[int, ...]
    #: Per output, its value, or -1 if nothing needs it.
    writes: tuple[int, ...]
    dying: tuple[int, ...]
    #: Whether it has a context, updates an input or writes a persistent blob.
    is_special: bool
    node: Node


def require_known_operators(ops: Iterable[Op]) -> None:
    """Name every missing operator at once."""
    unknown = list(dict.fromkeys(op.type for op in with_nested(ops) if op.type not in OPERATORS))
    if unknown:
        hint = did_you_mean(unknown[0], OPERATORS) if len(unknown) == 1 else ""
        raise UnknownOperatorError(
            f"The net needs operators that paramreg does not have: {', '.join(unknown)}.{hint} "
            "You can add them with register_op."
        )


class Plan:
    """Runs the part of a net that the blobs `keep` and the writes to `persistent` need.

    Writes wait until the first update in place, and that waits for every check of the input, so
    a refused run changes nothing. If a run fails after that point, the store is marked as torn.
    From then on, a first Ctrl-C waits for the end of the run.
    """

    @without_collector
    def __init__(
        self,
        graph: Graph,
        keep: Iterable[str],
        persistent: Container[str],
        *,
        versions: Versions | None = None,
        plan_memory: bool = True,
        rewrite: bool = True,
    ) -> None:
        require_known_operators(graph.ops)
        self._flow = Flow.of(versions or Versions(graph.ops), keep, persistent)
        self._seed, self._plan_memory, self._rewrite = graph.seed, plan_memory, rewrite
        #: The blobs that a run needs from outside.
        self.inputs = tuple(self._flow.inputs)
        self.is_random = any(node.is_random for node in self._flow.nodes)
        self._by_sizes = BoundedCache[tuple[Flow, list[_Step]]](_VARIANTS)
        self._by_shapes = BoundedCache[tuple[Flow, list[_Step]]](_CHECKED_SHAPES)
        self._types: Sequence[TensorType] = ()
        self._memories: dict[int, dict[str, Any]] = {}

    def run(
        self, store: Store, feeds: Mapping[str, Any], environment: Environment
    ) -> dict[str, Any]:
        """The kept blobs. Each input comes from `feeds`, else from the store's cell.

        A result may be a read-only view of an input. One that a `Halt` cut off is left out.
        """
        cells = store.cells
        flow, steps = self._compiled(
            [feeds[name] if name in feeds else cells[name].read() for name in self.inputs],
            environment.check_finite,
        )
        execution = _Execution(flow, store, environment, self._memories)
        for name, value in flow.inputs.items():
            if name in feeds:
                execution.slots[value] = feeds[name]
            else:
                execution.slots[value], execution.homes[value] = cells[name].read(), cells[name]
        token = kernels.is_left_to_blas.set(flow.suits_blas)
        try:
            with execution.exits, np.errstate(all="ignore"), environment.limiting_memory():
                execution.run(steps, self.is_random)
        finally:
            kernels.is_left_to_blas.reset(token)
        results = {name: execution.slots[value] for name, value in flow.results.items()}
        return {name: result for name, result in results.items() if result is not None}

    def _compiled(self, values: Sequence[Any], check_finite: bool) -> tuple[Flow, list[_Step]]:
        """The steps for inputs of about these sizes, once their shapes passed the shape rules."""
        shapes = tuple([(getattr(v, "shape", None), getattr(v, "dtype", None)) for v in values])
        compiled = self._by_shapes.get((shapes, check_finite))
        if compiled is None:
            types = [TensorType(*pair) for pair in shapes]
            exact = self._types = self._flow.infer(dict(zip(self.inputs, types)), self._types)
            ranks = tuple(TensorType(t.shape and (None,) * len(t.shape), t.dtype) for t in types)
            flow = self._flow.typed(exact)
            compiled = self._by_shapes.get(rounded := (ranks, check_finite, *flow.sizes))
            if compiled is None:
                choose_engine(flow)
                key = ranks, check_finite, flow.suits_blas, flow.suits_tapes, *flow.sizes
                compiled = self._by_sizes.get(key) or self._by_sizes.keep(
                    key, self._compile(flow, check_finite)
                )
                self._by_shapes.keep(rounded, compiled, len(rounded) // 16)
            self._by_shapes.keep((shapes, check_finite), compiled, len(shapes) + 8)
        return compiled

    @without_collector
    def _compile(self, flow: Flow, check_finite: bool) -> tuple[Flow, list[_Step]]:
        """Rounded sizes may guide the passes; they may rely only on ranks."""
        if self._rewrite and not check_finite:
            for rewrite in REWRITES:
                rewrite(flow)
                flow.prune()
        if self._plan_memory and not check_finite:
            memory.accumulate_early(flow)
            memory.update_early(flow)
        needed = flow.roots() | flow.readers().keys()
        dying = memory.deaths(flow.nodes, set(flow.results.values()))
        steps = []
        for node, last_reads in zip(flow.nodes, dying):
            if node.op.seed is None and self._seed is not None:
                node = node._replace(op=node.op._replace(seed=self._seed))
            wanted = tuple([value in needed for value in node.writes])
            if node.parts:
                kernel: Callable[..., Any] = Replayer(node).run
            else:
                kernel = (operator := bind(node.op, wanted)).run
                operator.prepare(*[flow.types[value] for value in node.reads])
                kernel = checking(kernel, node) if check_finite else kernel
            writes = tuple([value if value in needed else -1 for value in node.writes])
            is_special = bool(node.definition.takes_context or node.definition.updates)
            is_special |= not flow.stores.keys().isdisjoint(node.writes)
            frees = last_reads if self._plan_memory else ()
            steps.append(_Step(kernel, node.reads, writes, frees, is_special, node))
        return flow, steps


class _Execution:
    """The state of one run."""

    def __init__(
        self, flow: Flow, store: Store, environment: Environment, memories: dict[int, Any]
    ) -> None:
        #: Every live value. The extra last slot takes the outputs that nothing needs.
        self.slots: list[Any] = [None] * (flow.value_count + 1)
        #: The cell of each value that is a version of a persistent blob.
        self.homes: dict[int, Cell] = {}
        self._stores, self._store = flow.stores, store
        self._environment, self._memories = environment, memories
        self._pending: dict[str, Cell] = {}
        self._latest: dict[str, int] = {}
        self._has_changed = self._is_writing = False
        self.exits = contextlib.ExitStack()

    def run(self, steps: Sequence[_Step], is_random: bool) -> None:
        slots, was_torn = self.slots, self._store.torn
        try:
            for kernel, reads, writes, dying, is_special, node in steps:
                inputs = [slots[value] for value in reads]
                for value in dying:
                    slots[value] = None
                if is_special:
                    self._run_special(kernel, inputs, writes, node)
                    continue
                result = kernel(*inputs)
                if type(result) is tuple:
                    for value, output in zip(writes, result):
                        slots[value] = output
                    slots[-1] = output = None
                else:
                    slots[writes[0]] = result
                result = None
        except Halt:
            pass
        except (ParamregError, ValueError, IndexError, MemoryError) as error:
            if isinstance(error, ParamregError) and not self._has_changed:
                self._store.torn = was_torn  # Kernels refuse before they write.
            if node.parts and isinstance(error, ParamregError):
                raise  # It already names the part.
            raise in_operator(node.op, error) from error
        self._commit()
        self._store.random_runs += is_random
        self._store.torn = was_torn

    def _run_special(
        self, kernel: Callable[..., Any], inputs: list[Any], writes: Sequence[int], node: Node
    ) -> None:
        definition, op = node.definition, node.op
        changes_store = False
        for source, target in definition.updates:
            if source < len(inputs):
                home = self.homes.get(node.reads[source])
                written = self._stores.get(node.writes[target]) if target < len(writes) else None
                if home is not None and written == op.inputs[source]:
                    self._begin_writing()
                    inputs[source], changes_store = None, True
                    inputs[source] = home.take()
                    self._store.torn = True
                else:
                    inputs[source] = np.array(inputs[source])
        if definition.takes_context:
            label = f"{node.origin} {op.outputs[:1]}"
            memory = self._memories.setdefault(node.origin, {})
            kernel = functools.partial(kernel, Context(op, label, self._environment, memory))
        if definition.has_effects and self._environment.blobs is not None:
            self._commit()  # It may look at any blob.
        result = kernel(*inputs)

        updated = {id(inputs[source]) for source, _ in definition.updates if source < len(inputs)}
        for value, output in zip(writes, result if type(result) is tuple else (result,)):
            if value in self._stores:
                if id(output) in updated:  # It was taken from its cell, or copied.
                    cell = Cell(output, owned=True)
                else:
                    cell = _adopted(output, [x for x in inputs if id(x) not in updated])
                name = self._stores[value]
                self.homes[value] = cell
                if value > self._latest.get(name, -1):  # Rewrites may reorder writes.
                    self._latest[name], self._pending[name] = value, cell
                output = cell.read()
            self.slots[value] = output
        self.slots[-1] = None
        if changes_store or self._has_changed:
            self._commit()

    def _begin_writing(self) -> None:
        if not self._is_writing:
            self._is_writing = True
            self.exits.enter_context(interrupt_deferred())

    def _commit(self) -> None:
        if self._pending:
            self._begin_writing()
            self._has_changed = self._store.torn = True
            self._store.cells.update(self._pending)
            self._pending.clear()


def _adopted(output: Any, inputs: Sequence[Any]) -> Cell:
    """A cell for a kernel's output, copied if it might be part of an input."""
    if not isinstance(output, np.ndarray | np.generic):
        return Cell(output)
    arrays = [other for other in inputs if isinstance(other, np.ndarray)]
    if isinstance(output, np.generic) or any(np.may_share_memory(output, x) for x in arrays):
        return Cell(np.array(output, order="C"), owned=True)
    return Cell(output, owned=True) if output.flags.writeable else Cell(read_only(output))
