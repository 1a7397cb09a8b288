"""The kernel of a node that stands for a run of operators."""

from collections.abc import Callable, Sequence
from typing import Any

from paramreg.errors import ParamregError
from paramreg.graph import TensorType
from paramreg.ops import bind, jit
from paramreg.ops.base import in_operator
from paramreg.passes.flow import Node
from paramreg.passes.memory import deaths
from paramreg.passes.shapes import infer_op

_REMEMBERED = 64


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
        self._replays: dict[object, Callable[[Sequence[Any]], Any] | None] = {}

    def run(self, *inputs: Any) -> tuple[Any, ...]:
        """The values that the node writes."""
        key = tuple([(x.shape, x.strides) for x in inputs])
        try:
            replay = self._replays[key]
        except KeyError:
            if len(self._replays) >= _REMEMBERED:
                self._replays.clear()
            replay = self._replays[key] = self._record(inputs)
        return (replay and replay(inputs)) or self._walk(inputs, None)

    def _record(self, inputs: Sequence[Any]) -> Any:
        tapes = jit.module("tape")
        try:
            tape = tapes.Tape(inputs)
            return tape.finish(self._walk(tape.inputs, tape))
        except (tapes.Unrecordable, ParamregError, MemoryError):  # A mapped table may be huge.
            return None

    def _walk(self, inputs: Sequence[Any], tape: Any) -> tuple[Any, ...]:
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
