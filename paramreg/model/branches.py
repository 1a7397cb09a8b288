"""`net.cond`: an If whose branches are built by two functions."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from paramreg.arrays import BOOL, TensorType
from paramreg.errors import ParamregError, ShapeError, call_site
from paramreg.graph import Graph, Op
from paramreg.graph.versions import read_from_outside, written_by
from paramreg.model.blob import BlobReference, name_in
from paramreg.ops.control.captures import with_captures
from paramreg.ops.control.subnets import without_outputs

if TYPE_CHECKING:
    from paramreg.model.net import Net


def cond(net: "Net", flag: str, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Add the If, and give its results in the form that the branches returned theirs."""
    builder, site = net.builder, call_site()
    if not (callable(then) and callable(otherwise)):
        raise ParamregError(
            "cond takes a flag and two functions, as in cond(flag, lambda: a, lambda: b)."
        )
    with builder.transaction():
        condition = name_in(net, flag)
        _require_flag(condition, builder.type_of(condition))
        branches, forms = [], []
        results: list[str] = []
        for build in (then, otherwise):
            with builder.branch() as ops:
                returned = build()
                is_many = isinstance(returned, list | tuple)
                blobs = returned if is_many else [] if returned is None else [returned]
                forms.append((is_many, [builder.type_of(name_in(net, blob)) for blob in blobs]))
                _require_alike(forms[0], forms[-1])
                results = results or [builder.fresh("If", place) for place in range(len(blobs))]
                for blob, result in zip(blobs, results):
                    net.add("Copy", [blob], [BlobReference(result)])
            branches.append(ops)

        # It reads a parameter once under each name, so that `tie` and `untie` reach the branches.
        as_asked = [[op._replace(inputs=op.via or op.inputs) for op in ops] for ops in branches]
        asked = (condition, *dict.fromkeys(n for ops in as_asked for n in read_from_outside(ops)))
        inputs = tuple(name if name in builder.types else builder.meaning(name) for name in asked)
        nets = {
            f"{key}_net": Graph(key, tuple(ops)) for key, ops in zip(("then", "else"), branches)
        }
        op = Op("If", inputs, tuple(results), nets, site, via=() if inputs == asked else asked)
        written = dict.fromkeys(written_by(one for ops in branches for one in ops))
        shared = [
            name for name in written if name in builder.types or builder.holds_parameter(name)
        ]
        [op] = with_captures([op], shared)
        builder.append(without_outputs(op, written.keys() - {*shared, *results}))
    references = tuple(BlobReference(name, net) for name in results)
    return references if forms[0][0] else next(iter(references), None)


def _require_flag(name: str, kind: TensorType) -> None:
    if not TensorType(None, BOOL).admits(kind) or any(
        dim not in (1, None) for dim in kind.shape or ()
    ):
        raise ShapeError(
            f"cond needs one bool, but {name!r} is {kind}. To choose element by element, use Where."
        )


def _require_alike(*forms: tuple[bool, Sequence[TensorType]]) -> None:
    (is_many, first), (other_is_many, second) = forms
    is_alike = (is_many, len(first)) == (other_is_many, len(second))
    if not (is_alike and all(a.admits(b) for a, b in zip(first, second))):
        then, otherwise = (
            f"[{', '.join(map(str, kinds))}]" if many else str(kinds[0]) if kinds else "nothing"
            for many, kinds in forms
        )
        raise ShapeError(
            f"The branches of cond must return matching blobs:\n  then       {then}\n"
            f"  otherwise  {otherwise}"
        )
