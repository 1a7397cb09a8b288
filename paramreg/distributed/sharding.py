"""Splitting a table by rows over the ranks."""

from paramreg.distributed.group import MpiGroup, registry_facts, require_agreement
from paramreg.distributed.lookups import localized
from paramreg.errors import ParamregError
from paramreg.model import ModelHelper, ParameterInfo
from paramreg.model.usage import Usage
from paramreg.mpi import owned_rows, rank, size
from paramreg.registry import ParameterType
from paramreg.registry.registry import attached


def shard(model: ModelHelper, name: str | ParameterInfo) -> range:
    """Split a SPARSE parameter by rows over the ranks, and return the rows of this one.

    From then on `ws[name]` and the table's optimizer state are only those rows, and all ranks
    run each net that looks rows up together. Every rank calls this, before `minimize`.
    """
    if not isinstance(model, ModelHelper):
        raise ParamregError(f"shard takes a model and a name, not a {type(model).__name__}.")
    registry = model.registry
    table = registry[model.param_info(name).name]
    if table.shard is not None:
        return table.shard
    if not table.shape or table.param_type is ParameterType.DENSE:
        what = "declared DENSE" if table.shape else "a scalar"
        raise ParamregError(f"{table.name!r} is {what}; only a SPARSE table can be sharded.")
    if table.views or table.reparameterization or table.owner:
        raise ParamregError(
            f"{table.name!r} has views or a reparameterization, so it cannot be sharded. Untie or "
            "merge it first."
        )
    usage = attached(registry, Usage)
    if table.name in usage.differentiated.union(
        *(use.stepped for use in usage.optimizers.values())
    ):
        raise ParamregError(
            f"{table.name!r} already has a gradient. Shard it before add_gradients or minimize."
        )
    localized(model.net.ops, {table.name: table})  # Refuses other uses, on one rank too.

    rows = owned_rows(table.shape[0] or 0, rank())
    table = table._replace(param_type=ParameterType.SPARSE)
    if size() > 1:
        require_agreement(f"sharding {table.name!r}", registry_facts(registry))
        usage.group, table = MpiGroup(), table._replace(shard=rows)
    registry.declare(table)
    for builder in list(usage.builders):
        builder.fall_behind()
    return rows
