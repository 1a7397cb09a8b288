"""`check_finite`: finding the operator that makes the first NaN or infinity of a run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from paramreg.arrays import is_float
from paramreg.errors import ParamregError, listing
from paramreg.passes.flow import Node

_FINITE, _INFINITE, _NAN = range(3)


def _is_floats(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and is_float(value.dtype)


def _worst(*values: Any) -> int:
    bad = [x for x in values if _is_floats(x) and not np.isfinite(x).all()]
    return _NAN if any(np.isnan(x).any() for x in bad) else _INFINITE if bad else _FINITE


def _described(name: str, value: Any) -> str:
    """A line with a blob's type and range."""
    if not isinstance(value, np.ndarray | np.generic):
        return f"{name}: not a tensor"
    array, facts = np.asarray(value), []
    if is_float(array.dtype):
        counts = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()}
        facts = [f"{count} {kind}" for kind, count in counts.items() if count]
        array = array[np.isfinite(array)].astype(float)
    if array.size and array.dtype.kind in "fiu":
        facts.insert(0, f"from {array.min():.6g} to {array.max():.6g}")
    return ", ".join([f"{name}: {value.dtype} {value.shape}", *facts])


def _arguments(node: Node) -> Iterator[Any]:
    for value in node.op.args.values():
        if isinstance(value, float | tuple | np.ndarray | np.floating):
            yield np.asarray(value)


def checking(kernel: Callable[..., Any], node: Node) -> Callable[..., Any]:
    """`kernel`, refusing to make a NaN from no NaN, or an infinity from finite numbers.

    Constants count as inputs, since a mask may hold −∞ on purpose.
    """
    op, definition = node.op, node.definition
    if op.type.startswith("Given"):
        return kernel
    changed = {source for source, _ in definition.updates}

    def checked(*given: Any) -> Any:
        inputs = [
            np.array(x) if place in changed else x
            for place, x in enumerate(given[definition.takes_context :])
        ]
        result = kernel(*given)
        outputs = result if type(result) is tuple else (result,)
        made = _worst(*outputs[: len(op.outputs)])
        if made and made > _worst(*inputs, *_arguments(node)):
            lines = [
                *(f"input {_described(repr(name), x)}" for name, x in zip(op.inputs, inputs)),
                *(
                    f"output {_described(repr(name), y)}"
                    for name, y in zip(op.outputs, outputs)
                    if _worst(y)
                ),
            ]
            what, where = "a NaN" if made == _NAN else "an infinity", " in the backward pass"
            raise ParamregError(
                "\n  ".join([f"makes {what}{where * node.is_gradient}:", *lines])
                + "\nNothing was updated."
            )
        return result

    return checked


def require_finite_updates(inputs: Mapping[str, Any], written: Mapping[str, Any]) -> None:
    """Refuse to spread a NaN or an infinity that came from outside into stored values."""
    spoiled = [n for n, value in written.items() if _worst(value) and not _worst(inputs.get(n))]
    if spoiled:
        lines = [f"\n  {_described(repr(name), x)}" for name, x in inputs.items() if _worst(x)]
        raise ParamregError(
            f"The run would put a NaN or an infinity into {listing(spoiled, 3)}. No operator made "
            f"it: it comes from an input or a constant.{''.join(lines[:6])}\nNothing was updated."
        )
