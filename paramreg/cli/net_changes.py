"""`paramreg diff` between two models: what changed in their nets."""

import difflib
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from paramreg.cli.comparison import Change
from paramreg.cli.sources import Loaded
from paramreg.errors import listing
from paramreg.graph import Graph, Op
from paramreg.ops import OPERATORS


def changes(a: Loaded, b: Loaded) -> Iterator[Change]:
    """The differences in inputs, outputs and operators."""
    for part in ("inputs", "outputs"):
        were, are = getattr(a.model, part), getattr(b.model, part)
        if were != are:
            yield Change(part, are, f"They were {listing(were)}, and are {listing(are)}.")
    for name, was in a.model.net.input_types.items():
        now = b.model.net.input_types.get(name, was)
        if now != was:
            yield Change("inputs", [name], f"{name!r} was {was}, and is {now}.")
    old, new = (side.model.predict_net(side.model.outputs).plain_graph().ops for side in (a, b))
    before, after = list(map(_described, old)), list(map(_described, new))
    for action, i, j, k, m in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if action != "equal":
            for verb, ops, texts in (
                ("Removed", old[i:j], before[i:j]),
                ("Added", new[k:m], after[k:m]),
            ):
                for op, text in zip(ops, texts):
                    yield Change("operator", op.outputs, f"{verb} {text}.")


def _described(op: Op) -> str:
    """An operator as it was asked for, without the arguments that are at their defaults."""
    definition = OPERATORS.get(op.type)
    args = [
        f"{key}={_shown(value)}"
        for key, value in sorted(op.args.items())
        if _shown(value) != _shown(getattr(definition, key, None))
    ]
    inputs = map(repr, op.via or op.inputs)
    return f"{op.type}({', '.join([*inputs, *args])}) -> {', '.join(map(repr, op.outputs))}"


def _shown(value: Any) -> str:
    """An argument as a net file holds it: floats are float32, and switches are integers."""
    if isinstance(value, Graph):
        return f"[{'; '.join(map(_described, value.ops))}]"
    if isinstance(value, tuple | np.ndarray):
        if isinstance(value, np.ndarray) and value.size > 16 and not value.dtype.hasobject:
            return f"<{value.size} values {hashlib.sha256(value.tobytes()).hexdigest()[:8]}>"
        items = value.reshape(-1).tolist() if isinstance(value, np.ndarray) else value
        return f"[{', '.join(map(_shown, items))}]"
    if isinstance(value, float):
        return str(np.float32(value)).removesuffix(".0")
    return repr(int(value) if isinstance(value, bool) else value)
