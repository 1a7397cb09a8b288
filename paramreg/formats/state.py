"""Which of a checkpoint's masters and training state go to which blobs of a model."""

from collections.abc import Mapping, Sequence

from paramreg.checkpoints import sharded
from paramreg.checkpoints.reader import Checkpoint
from paramreg.errors import FormatError
from paramreg.params import Registry
from paramreg.runtime.spare import Entry, Spare, following

#: State that only by chance has as many rows as its parameter.
_NOT_BY_ROW = ("/step", "/accumulated_indices", "/accumulated_values")


def inherited(
    file: Checkpoint, registry: Registry, heirs: Mapping[str, Sequence[str]], is_whole: bool
) -> Spare:
    """The file's state, under the names that the model gives it or would give it.

    `heirs` holds, per parameter of the file, those of the model that took its value as it is.
    Counters belong to no parameter, and come along only with a whole model.
    """
    state = {}
    for stored, owner in file.table.state.items():
        if stored not in file.tensors:
            raise FormatError(f"{file.path} lists the state {stored!r}, but does not hold it.")
        tensor = file.tensors[stored]
        if owner is None and is_whole:
            state[stored] = Entry(None, tensor.load())
        for heir in heirs.get(owner or "", ()):
            table = registry[heir]
            by_row = tensor.shape[:1] == table.shape[:1] and not stored.endswith(_NOT_BY_ROW)
            rows = table.shard if by_row else None
            name = following(stored, owner or "", heir)
            state[name] = Entry(
                heir, tensor.load() if rows is None else sharded.rows_of(tensor, rows)
            )
    spare = Spare(state, dict(file.table.optimizers))
    spare.relabel(registry)
    return spare
