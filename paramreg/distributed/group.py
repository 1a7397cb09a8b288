"""Joining a registry to the job, once all ranks agree on it."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.distributed.lookups import localized
from paramreg.errors import ParamregError
from paramreg.graph import Graph
from paramreg.init.base import init_ops
from paramreg.model.usage import NetGroup
from paramreg.mpi import JobError, world
from paramreg.ops import OPERATORS, Operator
from paramreg.ops.collectives import Collective
from paramreg.registry import Parameter, Registry
from paramreg.registry.values import Result

#: Per subject, such as a parameter, what ranks must agree in.
Facts = dict[str, dict[str, str]]


class MpiGroup(NetGroup):
    """All ranks that the launcher started."""

    def __init__(self) -> None:
        self.rank, self.size = world().rank, world().size

    def together(self, activity: str, action: Callable[[], Result]) -> list[Result]:
        try:
            result = action()
        except ParamregError as error:
            return world().meet(activity, problem=str(error))
        return world().meet(activity, result)

    def localize(self, graph: Graph, blobs: Mapping[str, Parameter]) -> Graph:
        tables = {name: blob for name, blob in blobs.items() if blob.shard is not None}
        return replace(graph, ops=tuple(localized(graph.ops, tables))) if tables else graph

    def withdraw(self, graph: Graph, blobs: Mapping[str, Parameter], error: ParamregError) -> None:
        is_collective = any(
            issubclass(OPERATORS.get(op.type, Operator), Collective)
            or any(name in blobs and blobs[name].shard is not None for name in op.inputs)
            for op in graph.ops
        )
        if is_collective and not isinstance(error, JobError):
            world().meet(f"running {graph.name}", problem=str(error))


def require_agreement(activity: str, facts: Facts) -> None:
    """Compare a digest of `facts` between the ranks, and name what differs."""
    if len(set(world().meet(activity, _digest(facts)))) == 1:
        return
    first, *others = world().meet(activity, facts)
    for rank, other in enumerate(others, 1):
        for subject in {**first, **other}:
            if subject not in first or subject not in other:
                has, lacks = (0, rank) if subject in first else (rank, 0)
                raise JobError(f"Rank {has} has {subject}, but rank {lacks} does not.")
        for subject, aspects in first.items():
            for aspect in {**aspects, **other[subject]}:
                ours, theirs = (side[subject].get(aspect, "none") for side in (first, other))
                if ours != theirs:
                    raise JobError(
                        f"The ranks differ in the {aspect} of {subject}: {ours} on rank 0, but "
                        f"{theirs} on rank {rank}."
                    )


def registry_facts(registry: Registry) -> Facts:
    """All that decides a registry's parameters and their first values."""
    facts = {repr(name): _facts(registry[name]) for name in sorted(registry)}
    return {"the registry": {"seed": str(registry.seed)}, **facts}


def _facts(parameter: Parameter) -> dict[str, str]:
    ops = init_ops(parameter, 0)
    recipe = [
        (op.type, op.seed, [(k, _exact(v)) for k, v in sorted(op.args.items())]) for op in ops
    ]
    return {
        "type": str(parameter.type),
        "aliases": str(sorted(parameter.aliases)),
        "views": str(sorted(map(repr, parameter.views.items()))),
        "reparameterization": str(parameter.reparameterization),
        "tags": str(sorted(parameter.tags)),
        "initializer": f"{ops[0].type if ops else 'External'} (digest {_digest(recipe)})",
        "placement": "whole" if parameter.shard is None else "sharded",
    }


def _exact(value: Any) -> Any:
    """An argument in a form whose `repr` leaves nothing out."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.hasobject:
        return value.tolist()
    return hashlib.blake2b(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).digest()


def _digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
