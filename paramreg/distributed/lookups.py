"""Turning a net on whole tables into the net that one rank runs on its rows."""

from collections.abc import Mapping, Sequence

from paramreg.errors import ParamregError
from paramreg.graph import Op
from paramreg.ops import OPERATORS, Operator, bind
from paramreg.ops.collectives import RowsToOwners
from paramreg.ops.emit import Emitter
from paramreg.ops.sparse.lookups import Gather
from paramreg.registry import Parameter


def localized(ops: Sequence[Op], tables: Mapping[str, Parameter]) -> list[Op]:
    """`ops` with each lookup in one of the sharded `tables` reading rows from their owners.

    Once gradients have gone to their owners, the updates that follow work on this rank's rows.
    """
    emit = Emitter({name for op in ops for name in (*op.inputs, *op.outputs)})
    emit.stem = "sharded"
    for index, op in enumerate(ops):
        emit.site = op.site
        if op.type == RowsToOwners.__name__:
            return [*emit.ops, *ops[index:]]
        read = [tables[name] for name in op.inputs if name in tables]
        if not read:
            _keep_own_rows(emit, op, tables)
        elif op.type == "FloatToHalf" and op.outputs[0] == read[0].owner:
            emit.ops.append(op)  # An init net rounds the master.
        elif op.type == "Shape":
            shape = emit.GivenTensorInt64Fill([], shape=(len(read[0].shape),), values=read[0].shape)
            axes = op.args.get("axes") or range(len(read[0].shape))
            chosen = emit.GivenTensorInt64Fill([], shape=(len(axes),), values=tuple(axes))
            emit.Gather([shape, chosen], op.outputs)
        else:
            _look_up(emit, op, read[0])
    return emit.ops


def _look_up(emit: Emitter, op: Op, table: Parameter) -> None:
    """Fetch the rows that `op` names, and let it work on those."""
    definition = OPERATORS.get(op.type, Operator)
    place = op.inputs.index(table.name)
    is_lookup = definition.role(place) == "table" and not definition.updates
    operator = bind(op) if is_lookup else None
    if operator is None or (isinstance(operator, Gather) and operator.axis != 0):
        hint = " Train it with distributed.DataParallel." if table.name in op.outputs else ""
        raise ParamregError(
            f"{table.name!r} is split over ranks, so only lookups of rows may use it, not {op}."
            + hint
        )
    ids = [slot.label for slot in definition.signature()[0]].index("indices")
    inputs = list(op.inputs)
    inputs[place], inputs[ids] = emit.RowsFromOwners(
        [table.name, inputs[ids]],
        2,
        subject=table.name,
        rows=table.shape[0],
        wrap_indices=isinstance(operator, Gather) and operator.wraps(),
    )
    emit.ops.append(op._replace(inputs=tuple(inputs), via=()))


def _keep_own_rows(emit: Emitter, op: Op, tables: Mapping[str, Parameter]) -> None:
    """Add `op`. Of a whole table that it makes, as an init net does, keep this rank's rows."""
    wholes = {name: emit.fresh() for name in op.outputs if name in tables}
    emit.ops.append(op.renamed(wholes) if wholes else op)
    for name, whole in wholes.items():
        rows = tables[name].shard or range(0)
        emit.Slice([whole], [name], starts=(rows.start,), ends=(rows.stop,))
