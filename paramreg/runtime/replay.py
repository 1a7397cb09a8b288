"""The kernel of a node that stands for a run of operators."""

from collections.abc import Sequence
from typing import Any

from paramreg import kernels
from paramreg.errors import ParamregError
from paramreg.graph import TensorType
from paramreg.graph.caches import BoundedCache
from paramreg.ops import bind
from paramreg.ops.base import in_operator
from paramreg.ops.tensor.joining import Split
from paramreg.passes.flow import Node
from paramreg.passes.memory import deaths
from paramreg.passes.shapes import infer_op

#: The bytes of the recordings that one run of operators keeps, and those of a failed one.
_CAPACITY, _LEAST_COST = 1 << 23, 1 << 10


class Replayer:
    """Records the run once for each layout of its inputs, and replays it from then on.

    What a tape cannot do, or refuses, goes to the operators' own kernels, which also tell why.
    """

    def __init__(self, node: Node) -> None:
        needed = {*node.writes, *(value for part in node.parts for value in part.reads)}
        self._node, self._dying = node, deaths(node.parts, set(node.writes))
        self._operators = [
            bind(part.op, tuple([value in needed for value in part.writes])) for part in node.parts
        ]
        splits = [part for part in node.parts if issubclass(part.definition, Split)]
        sizes = {value for part in splits for value in part.reads[1:]}
        #: The inputs whose values are sizes, and so belong to the layout.
        self._sizes = [place for place, value in enumerate(node.reads) if value in sizes]
        self._replays = BoundedCache["kernels.Replay | None"](_CAPACITY)

    def run(self, *inputs: Any) -> tuple[Any, ...]:
        """The values that the node writes."""
        key = *[(x.shape, x.strides) for x in inputs], *[inputs[i].tobytes() for i in self._sizes]
        try:
            replay = self._replays[key]
        except KeyError:
            replay = self._record(inputs)
            self._replays.keep(key, replay, _LEAST_COST + (replay.program.nbytes if replay else 0))
        return (replay and replay.run(inputs)) or self._walk(inputs, None)

    def _record(self, inputs: Sequence[Any]) -> "kernels.Replay | None":
        try:
            return kernels.record(inputs, lambda tape: self._walk(tape.inputs, tape))
        except ParamregError:
            return None

    def _walk(self, inputs: Sequence[Any], tape: "kernels.Tape | None") -> tuple[Any, ...]:
        values = dict(zip(self._node.reads, inputs))
        for part, operator, dying in zip(self._node.parts, self._operators, self._dying):
            given = [values[value] for value in part.reads]
            if tape is not None:  # Sizes that depend on values have passed no shape rule yet.
                infer_op(part.op, tuple(map(TensorType.of, given)))
            try:
                result = operator.run(*given) if tape is None else operator.record(tape, *given)
            except (ParamregError, ValueError, IndexError, MemoryError) as error:
                raise in_operator(part.op, error) from error
            values.update(zip(part.writes, result if type(result) is tuple else (result,)))
            for value in dying:
                del values[value]
        return tuple([values[value] for value in self._node.writes])
