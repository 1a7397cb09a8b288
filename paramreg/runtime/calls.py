"""A call of `Workspace.run`, checked and compiled once for its net, feeds and fetches."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, FLOAT64, convert, read_only
from paramreg.errors import ParamregError, UnknownNameError, did_you_mean, listing
from paramreg.graph import Array, Graph, Op, TensorType, Versions
from paramreg.graph.interrupts import interrupt_deferred
from paramreg.init.base import init_ops
from paramreg.model.builder import NetBuilder
from paramreg.model.usage import Usage
from paramreg.ops.context import Environment
from paramreg.registry import Registry
from paramreg.registry.registry import attached
from paramreg.runtime.cells import Store
from paramreg.runtime.finite import require_finite_updates
from paramreg.runtime.plan import Plan, require_known_operators


class Call:
    """The plan for one net, one set of feeds and one list of fetches.

    In a workspace that `is_loose`, any blob may be fed, and all that an init net makes is kept.
    """

    def __init__(
        self,
        builder: NetBuilder,
        registry: Registry,
        fed: Collection[str],
        fetch: Sequence[str],
        *,
        is_loose: bool,
        **options: bool,
    ) -> None:
        graph, versions = builder.graph(), builder.versions()
        local = attached(registry, Usage).group.localize(graph, registry.blobs)
        local, unfed = _with_empty_caches(local, builder.input_types.keys() - fed)
        if local is not graph:
            graph, versions = local, Versions(local.ops)
        own = set(registry.blobs if builder.registry is None else builder.stored_types())
        for name in fed:
            _check_feed_name(builder, str(name), not is_loose and registry.canonical(name) in own)
        known = versions.final.keys() | fed
        #: The blob behind each name of `fetch`.
        self.blobs = [name if name in known else _stored_name(registry, name) for name in fetch]
        for name in self.blobs:
            if name not in known and name not in registry:
                hint = did_you_mean(name, [*versions.final, *fed])
                raise UnknownNameError(f"{builder.title} has no blob {name!r} to fetch.{hint}")
        keep = [name for name in self.blobs if name in versions.final and name not in own]
        self.keeps_all = is_loose and not versions.external
        if self.keeps_all:
            keep, own = list(versions.final), set()

        opaque = [blob for blob in registry.blobs.values() if blob.is_opaque and blob.name in own]
        require_known_operators([*(op for blob in opaque for op in init_ops(blob, 0)), *graph.ops])
        self.plan = Plan(graph, keep, own, versions=versions, **options)
        #: The caches that are not fed, where something reads them before their layer does.
        self._empty = {n: _empty(builder.input_types[n]) for n in unfed if n in self.plan.inputs}
        #: The registered blobs that the run reads.
        self.stored = [n for n in self.plan.inputs if n not in fed and n not in self._empty]
        missing = [name for name in self.stored if name not in own]
        if missing:
            raise ParamregError(f"{builder.title} needs a feed for {listing(missing)}.")
        written = set(filter(versions.is_written, own))
        #: Whether a run changes the workspace, its random state included.
        self.updates = bool(written) or self.keeps_all or self.plan.is_random
        #: The float16 parameters that the net writes without their masters.
        self.bypassed = [
            p for n in written if (p := registry.blobs[n]).master and p.master not in written
        ]
        self._input_types = builder.input_types
        # numpy's default float is not Caffe2's. Where no dtype is declared, the weights decide.
        dtypes = {blob.dtype for blob in registry.blobs.values()}
        self._narrows = bool(dtypes) and FLOAT64 not in dtypes

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The feeds as read-only arrays of their declared types."""
        arrays = dict(self._empty)
        for name, value in feeds.items():
            declared = self._input_types[name]
            array = convert(value, declared, name)
            if declared.dtype is None and self._narrows and array.dtype == FLOAT64:
                array = array.astype(FLOAT32)
            arrays[name] = read_only(array)
        return arrays

    def run_on_copies(
        self, store: Store, fed: Mapping[str, Array], environment: Environment
    ) -> dict[str, Any]:
        """Like `plan.run`, but the store changes only at the end, and only to finite values."""
        inputs, trial = {**fed, **{n: store.cells[n].read() for n in self.stored}}, Store()
        results = self.plan.run(trial, inputs, environment)
        require_finite_updates(inputs, {name: cell.read() for name, cell in trial.cells.items()})
        with interrupt_deferred():
            store.cells.update(trial.cells)
            store.random_runs += trial.random_runs
        return results


def _with_empty_caches(graph: Graph, absent: Container[str]) -> tuple[Graph, list[str]]:
    """The net with its `absent` caches, such as those of attention, made empty, and their names.

    Each is cut from what is appended to it, since only that tells the size of the batch.
    """
    ops, unfed = [], []
    for op in graph.ops:
        if op.type == "Concat" and op.args.get("paramreg_cache") and op.inputs[0] in absent:
            axis = op.args["axis"]
            window = {"starts": (0,) * (axis + 1), "ends": (*(-1,) * axis, 0)}
            ops.append(Op("Slice", op.inputs[1:], op.inputs[:1], window, op.site))
            unfed.append(op.inputs[0])
        ops.append(op)
    return graph.holding(tuple(ops)) if unfed else graph, unfed


def _empty(kind: TensorType) -> Array:
    return read_only(np.zeros([dim or 0 for dim in kind.shape or (0,)], kind.dtype or FLOAT32))


def _stored_name(registry: Registry, name: str) -> str:
    meant = registry.meaning(name)
    return meant if isinstance(meant, str) else name


def _check_feed_name(builder: NetBuilder, name: str, is_parameter: bool) -> None:
    if is_parameter:
        raise ParamregError(
            f"{name!r} is a parameter, not an input. Set it with ws[{name!r}] = array. If it is "
            "data in someone else's file, name it in load_nets(input_shapes=...)."
        )
    if name not in builder.input_types:
        inputs = f" Its inputs are {listing(builder.input_types) or 'none'}."
        hint = did_you_mean(name, builder.input_types) or inputs
        raise UnknownNameError(f"{builder.title} has no input {name!r}.{hint}")
