"""What other people's nets do not tell: which blobs are inputs, which are lost, and their tags."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from paramreg.arrays import is_float
from paramreg.graph import Graph, Op, TensorType, Versions
from paramreg.ops import OPERATORS
from paramreg.ops.control.captures import READS
from paramreg.ops.control.subnets import role_of, uses_of
from paramreg.registry import ParameterTags

TAG_OF_ROLE = {
    "computed": ParameterTags.COMPUTED,
    "weight": ParameterTags.WEIGHT,
    "table": ParameterTags.WEIGHT,
    "bias": ParameterTags.BIAS,
    "index": ParameterTags.COMPUTED,
    "boxes": ParameterTags.COMPUTED,
}
_NEVER_DATA = ("weight", "bias", "computed")
_NEED_A_MATRIX = ("FC", "Conv", "ConvTranspose")


class Use(NamedTuple):
    """One input of one operator."""

    op: Op
    position: int

    @property
    def role(self) -> str:
        """What a parameter in that place is, or an empty string."""
        return role_of(self.op, self.position)

    def innermost(self) -> list[tuple[Op, int]]:
        """Itself or, for an If or the like, the uses in its nets."""
        return uses_of(*self) if READS in self.op.args else [self]


class Made(NamedTuple):
    """A blob as the init net leaves it."""

    type: TensorType
    ops: list[Op]

    @property
    def size(self) -> int:
        """Its number of elements, as far as that is known."""
        return math.prod(dim or 0 for dim in self.type.shape or ())

    @property
    def is_blank(self) -> bool:
        """Whether it is all zeros, from one fill."""
        kind, args = self.ops[-1].type, self.ops[-1].args
        if kind != "ConstantFill" and not kind.startswith("GivenTensor"):
            return False
        values = np.asarray(args.get("values", args.get("value", 0)))
        return not (np.count_nonzero(values.ravel()[:16]) or np.count_nonzero(values))

    @property
    def is_placeholder(self) -> bool:
        """Whether it looks like what exporters write for a blob that has no value."""
        return self.type.shape in ((0,), (1,), (1, 1)) and self.is_blank


class Survey:
    """How a predict net uses the blobs that it does not make, and what the init net makes."""

    def __init__(self, predict: Graph, versions: Versions, made: Mapping[str, Made]) -> None:
        self.made, self._versions = made, versions
        self._readers: dict[int, list[tuple[int, Use]]] = {}
        for index, (op, reads) in enumerate(zip(versions.ops, versions.reads)):
            for position, value in enumerate(reads):
                self._readers.setdefault(value, []).append((index, Use(op, position)))
        used = {
            name: [Use(*inner) for _, use in self._readers[value] for inner in use.innermost()]
            for name, value in versions.external.items()
        }
        used.update((name, []) for name in predict.outputs if name not in versions.final)
        #: Per blob that comes from outside, its uses; the declared ones first.
        self.uses = {name: used[name] for name in (*predict.inputs, *used) if name in used}

    def inputs(self, stated: Collection[str], parameters: Collection[str]) -> list[str]:
        """The blobs that are fed, given those that are known to be inputs or parameters."""
        candidates = [
            name
            for name, uses in self.uses.items()
            if uses and name not in parameters and not any(use.role in _NEVER_DATA for use in uses)
        ]
        # Most exporters write placeholders for all inputs or for none.
        all_filled = all(name in self.made for name in candidates)
        has_placeholders = any(n in self.made and self.made[n].is_placeholder for n in candidates)
        found = {
            *stated,
            *(n for n in candidates if self._is_input(n, all_filled, has_placeholders)),
        }
        if not found and not parameters:
            found = self._likeliest(candidates)
        return [name for name in self.uses if name in found]

    def _likeliest(self, candidates: list[str]) -> set[str]:
        """Some exporters save a sample of the data as if it were a weight."""

        def likelihood(name: str) -> tuple[bool, ...]:
            made, uses = self.made[name], self.uses[name]
            is_ids = all(use.role == "index" for use in uses)
            is_first = any(use.position == 0 and len(use.op.inputs) > 1 for use in uses)
            return made.is_placeholder, is_ids or self._reaches_a_layer(name), is_first

        ranks = {
            n: likelihood(n) for n in candidates if all(u.role != "table" for u in self.uses[n])
        }
        top = max(ranks.values(), default=(False, False))
        best = [name for name, rank in ranks.items() if rank == top]
        # Each tower has an input. Among other equals, the largest is the likeliest.
        return set(best if top[1] else sorted(best, key=lambda n: -self.made[n].size)[:1])

    def _is_input(self, name: str, all_filled: bool, has_placeholders: bool) -> bool:
        made = self.made.get(name)
        if made is None or made.type.shape == (0,):
            return True
        roles = {use.role for use in self.uses[name]}
        if not made.is_placeholder:
            is_data = roles == {"index"} or self._reaches_a_layer(name)
            return all_filled and not has_placeholders and made.is_blank and is_data
        # A given [1] of zero is more likely a trained scalar than a placeholder.
        is_scalar = made.type.shape == (1,) and made.ops[-1].type != "ConstantFill"
        is_likely = all_filled and (roles == {"index"} or (roles == {""} and not is_scalar))
        return is_likely or self._reaches_a_layer(name)

    def _reaches_a_layer(self, name: str) -> bool:
        """Whether it is what a layer works on, perhaps after steps that involve no other data."""
        pending = [self._versions.external[name]]
        while pending:
            for index, use in self._readers.get(pending.pop(), ()):
                for op, position in use.innermost():
                    is_first = position == 0 and len(op.inputs) > 1 and READS not in op.args
                    if is_first and Use(op, 1).role == "weight":
                        return True
                if use.position == 0 and all(other in self.made for other in use.op.inputs[1:]):
                    pending += self._versions.writes[index][:1]
        return False

    def is_lost(self, name: str, is_listed: bool) -> bool:
        """Whether a blob that is no input lacks its value. A manifest's word for it counts."""
        made = self.made.get(name)
        if made is None:
            return is_listed or bool(self.uses[name])
        return (
            not is_listed
            and made.is_placeholder
            and any(self._misfits(made, use) for use in self.uses[name])
        )

    def _misfits(self, made: Made, use: Use) -> bool:
        """Whether no real parameter of a placeholder's shape could be in this place."""
        (op, position), role, shape = use, use.role, made.type.shape
        if op.type == "FC" and (role, shape) in (("weight", (1, 1)), ("bias", (1,))):
            partner = self.made.get(op.inputs[3 - position]) if len(op.inputs) == 3 else None
            return partner is not None and (partner.type.shape or (1,))[0] != 1
        needs_more_axes = role == "weight" and op.type in _NEED_A_MATRIX
        return role in (*_NEVER_DATA, "table") and (shape != (1,) or needs_more_axes)

    def tag(self, name: str) -> str:
        """The tag of a parameter, by how operators use it."""
        kind, uses = self.made[name].type, self.uses.get(name, [])
        if not is_float(kind.dtype):
            return ParameterTags.COMPUTED
        roles = {use.role for use in uses}
        for role, tag in TAG_OF_ROLE.items():
            if role in roles:
                return tag
        # Converted nets hold their constants, such as a divisor or a resize's scales, as blobs.
        if self._versions.is_written(name) or kind.shape == () or not any(map(_could_train, uses)):
            return ParameterTags.COMPUTED
        is_added = all(use.op.type in ("Add", "Sub", "Sum") for use in uses)
        return ParameterTags.BIAS if is_added else ParameterTags.WEIGHT


def _could_train(use: Use) -> bool:
    definition = OPERATORS.get(use.op.type)
    is_setting = use.position > 0 and use.op.type.startswith(("Resize", "Upsample"))
    return definition is not None and not definition.stops_gradient and not is_setting
