"""From a model's names to a file's: `params=`, `names=` and `rename=`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paramreg.errors import FormatError, ParamregError, expect
from paramreg.registry import Parameter, Role
from paramreg.registry.values import as_name

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
#: PyTorch counts a batch norm's steps under this name. Other models have no such thing.
STEP_COUNT = ".num_batches_tracked"
_IN_TORCH = {
    **dict.fromkeys(("w", "s", "slope"), "weight"),
    "b": "bias",
    "rm": "running_mean",
    "riv": "running_var",
}


def renamer(rename: Rename) -> Callable[[str], str | None]:
    """`rename` as a function. A mapping leaves the names that it lacks as they are."""
    expect(rename, Mapping | Callable | None, "rename is a mapping or a function")

    def apply(name: str) -> str | None:
        result = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if not isinstance(result, str | None):
            raise ParamregError(
                f"rename gave {result!r} for {name!r}; it must give a name or None."
            )
        return result if result is None else str(result)

    return apply


def spellings(blobs: Iterable[Parameter], names: str | None) -> dict[str, str]:
    """Every name of the parameters among `blobs`, with its spelling under `names=`."""
    if names not in (None, "torch"):
        raise ParamregError(f"names is None or 'torch', not {names!r}.")
    parameters = [blob for blob in blobs if blob.role is Role.PARAMETER]
    if names is None:
        return {name: name for parameter in parameters for name in parameter.names}
    spelled: dict[str, str] = {}
    owners: dict[str, str] = {}
    for parameter in parameters:
        for name in parameter.names:
            stem = parameter.owner or name  # An adapter is named after its weight.
            spelled[name] = in_torch(stem) + name.removeprefix(stem)
            if (other := owners.setdefault(spelled[name], name)) != name:
                raise FormatError(
                    f"names='torch' spells both {other!r} and {name!r} as {spelled[name]!r}."
                )
    return spelled


def in_torch(name: str) -> str:
    """A name as PyTorch would spell it: `a/fc_w` is `a.fc.weight`."""
    found = re.fullmatch(r"(.*[^/])_([a-z]+)", name)
    if found and found[2] in _IN_TORCH:
        name = f"{found[1]}.{_IN_TORCH[found[2]]}"
    return name.replace("/", ".")


def chosen(params: Any, holder: object, canonical: Callable[[str], str]) -> set[str] | None:
    """The canonical names of a selection. A module's may hold its tensors."""
    if params is None:
        return None
    is_one = isinstance(params, str) or hasattr(params, "shape") or not isinstance(params, Iterable)
    name_of = getattr(holder, "name_of", as_name)
    found = {canonical(name_of(one)) for one in ([params] if is_one else params)}
    if not found:
        raise ParamregError("The selection params= is empty.")
    return found
