"""Which of a checkpoint's masters and training state go to which blobs of a model."""

from collections.abc import Mapping, Sequence

from paramreg.errors import FormatError
from paramreg.formats import sharded
from paramreg.formats.checkpoint import Checkpoint
from paramreg.formats.saving import following
from paramreg.params import Registry
from paramreg.runtime.values import Spare

#: State that only by chance has as many rows as its parameter.
_NOT_BY_ROW = ("/step", "/accumulated_indices", "/accumulated_values")


def inherited(
    file: Checkpoint, registry: Registry, heirs: Mapping[str, Sequence[str]], is_whole: bool
) -> dict[str, Spare]:
    """The file's state, under the names that the model gives it or would give it.

    `heirs` holds, per parameter of the file, those of the model that took its value as it is.
    Counters belong to no parameter, and come along only with a whole model.
    """
    labels = _labels(file.table.optimizers, registry)
    state = {}
    for stored, owner in file.table.state.items():
        if stored not in file.tensors:
            raise FormatError(f"{file.path} lists the state {stored!r}, but does not hold it.")
        tensor = file.tensors[stored]
        if owner is None and is_whole:
            state[_relabelled(stored, "", labels)] = Spare(None, tensor.load())
        for heir in heirs.get(owner or "", ()):
            table = registry[heir]
            by_row = tensor.shape[:1] == table.shape[:1] and not stored.endswith(_NOT_BY_ROW)
            rows = table.shard if by_row else None
            name = _relabelled(following(stored, owner or "", heir), f"{heir}:", labels)
            state[name] = Spare(
                heir, tensor.load() if rows is None else sharded.rows_of(tensor, rows)
            )
    return state


def _labels(stored: Mapping[str, str], registry: Registry) -> dict[str, str]:
    """Per optimizer of the file, its label here: they may have been made in another order."""
    labels: dict[str, str] = {}
    for label, purpose in stored.items():
        twins = (own for own, use in registry.optimizers.items() if use.purpose == purpose)
        twin = next((own for own in twins if own not in labels.values()), None)
        if twin is not None:
            labels[label] = twin
    displaced = {label: f"{label}_earlier" for label in labels.values() if label not in labels}
    return displaced | labels


def _relabelled(name: str, prefix: str, labels: Mapping[str, str]) -> str:
    label, slash, slot = name.removeprefix(prefix).partition("/")
    return f"{prefix}{labels[label]}/{slot}" if slash and label in labels else name
