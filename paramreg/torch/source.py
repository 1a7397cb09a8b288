"""From operators to the Python source of a `forward` method, with a line per operator.

A translator gives the expression for an output. Most are formulas, such as `torch.relu({0})`.
The others are plain PyTorch functions, which the source calls as `ops.<name>`.
"""

import inspect
import keyword
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from paramreg.arrays import FLOAT32
from paramreg.errors import ParamregError
from paramreg.graph import UNKNOWN, Array, DType, Op, TensorType
from paramreg.ops import bind
from paramreg.ops.base import in_operator
from paramreg.passes.partial import for_testing
from paramreg.passes.shapes import infer_op

#: A tensor that holds sizes, bounds or the like, as a flat list of Python numbers. A translator
#: gets an input in this form if it annotates it so.
Numbers: TypeAlias = Sequence[int]
Writer: TypeAlias = Callable[["Node"], str]
_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Per operator, the writer of each output, or of a run of outputs that come as a tuple.
TRANSLATORS: dict[str, list[tuple[int | slice, Writer]]] = defaultdict(list)
#: Per operator, the writers of its outputs' `Numbers`, which give "" if they cannot know them.
#: A shape that is computed from shapes thus never goes through the device.
NUMBERS: dict[str, list[tuple[int, Writer]]] = defaultdict(list)
#: The names that the source may use.
GLOBALS: dict[str, Any] = {
    "torch": torch,
    "F": torch.nn.functional,
    "ops": SimpleNamespace(),
    "inf": math.inf,
    "nan": math.nan,
}
_VARIABLE = re.compile(r"(?<![.\w'])[A-Za-z_]\w*\b(?!=[^=])")


class Code(str):
    """An expression, as opposed to a string that needs quotes."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Value:
    """A blob at one point of the source."""

    #: The variable or the attribute that holds the tensor.
    tensor: str
    type: TensorType = UNKNOWN
    #: The variable that holds its `Numbers`, if they are known without reading the tensor.
    known: str = ""
    #: Whether it is a table that gets sparse gradients.
    is_sparse: bool = False

    @property
    def numbers(self) -> str:
        """The expression of its `Numbers`."""
        return self.known or f"{self.tensor}.flatten().tolist()"


@dataclass(frozen=True)
class Node:
    """An operator that is being translated."""

    script: "Script"
    #: The operator as the net has it, and with its arguments bound.
    source: Op
    op: Any
    inputs: Sequence[Value]

    def call(self, function: Callable[..., Any], **given: Any) -> str:
        """A call of `function` on the inputs.

        Its keyword-only parameters come from `given`, or else are the operator's arguments of
        those names. They are left out where they have their defaults.
        """
        parameters = inspect.signature(function).parameters.values()
        slots = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        arguments = [
            x.numbers if slot.annotation in (Numbers, Numbers | None) else x.tensor
            for x, slot in zip(self.inputs, slots + slots[-1:] * len(self.inputs))
        ]
        given = {"device": Code("device"), "dtype": Code("dtype"), **given}
        for name, default in [(p.name, p.default) for p in parameters if p not in slots]:
            value = given[name] if name in given else getattr(self.op, name)
            if value != default:
                arguments.append(f"{name}={value!r}")
        return f"ops.{function.__name__}({', '.join(arguments)})"


def torch_dtype(dtype: DType) -> torch.dtype:
    """PyTorch's counterpart of a dtype."""
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype):
        raise ParamregError(f"PyTorch has no tensors of {dtype}")
    return found


def dtype_of(dtype: DType) -> Code:
    """The expression of a dtype. float32 follows the module, so that the module can be cast."""
    return Code("dtype" if dtype == FLOAT32 else torch_dtype(dtype))


def callable_in_source(function: _Function) -> _Function:
    """Let the source call a function as `ops.<name>`."""
    setattr(GLOBALS["ops"], function.__name__, function)
    return function


def writes(names: str, output: int | slice = 0) -> Callable[[Writer], Writer]:
    """Register a function that writes the expression of an output of these operators."""

    def register(writer: Writer) -> Writer:
        for name in names.split():
            TRANSLATORS[name].append((output, writer))
        return writer

    return register


def formulas(table: Mapping[str, str], output: int = 0) -> None:
    """Register format strings, in which {0} and so on are the inputs, and {op} is the operator."""
    for names, formula in table.items():

        def write(node: Node, formula: str = formula) -> str:
            return formula.format(*[x.tensor for x in node.inputs], op=node.op)

        writes(names, output)(write)


def translates(
    names: str, output: int | slice = 0, **derived: Callable[[Node], Any]
) -> Callable[[_Function], _Function]:
    """Register a function that computes an output from the inputs, as `Node.call` passes them.

    `derived` gives those of its keyword-only parameters that are no arguments of the operator.
    """

    def register(function: _Function) -> _Function:
        def write(node: Node) -> str:
            return node.call(function, **{name: get(node) for name, get in derived.items()})

        writes(names, output)(write)
        return callable_in_source(function)

    return register


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken, self._uses = set(reserved), Counter[str]()

    def fresh(self, name: str) -> str:
        """An identifier that resembles `name`."""
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        made = stem = stem if stem[:1].isalpha() else f"n{stem}"
        while made in self._taken or keyword.iskeyword(made):
            self._uses[stem] += 1
            made = f"{stem}_{self._uses[stem] + 1}"
        self._taken.add(made)
        return made


class Statement(NamedTuple):
    """Source that gives values to variables. No variable gets a second one."""

    targets: Sequence[str]
    text: str


class Script:
    """The source of a `forward` method under construction."""

    def __init__(self) -> None:
        self.names = Names([*GLOBALS, "self", "device", "dtype", "list", "zip"])
        #: The arrays that the source reads as `self.constants[i]`.
        self.constants: list[Array] = []
        self._statements: list[Statement] = []

    def assign(self, name: str, expression: str) -> str:
        """Add an assignment to a new variable, which is named after a blob."""
        variable = self.names.fresh(name)
        self._statements.append(Statement([variable], f"{variable} = {expression}"))
        return variable

    def translate(self, ops: Sequence[Op], blobs: dict[str, Value], kept: Iterable[str]) -> None:
        """Add the lines of `ops`, which read from `blobs` and write to it. `kept` is read later."""
        read = {*kept, *(name for op in ops for name in op.inputs)}
        for op in ops:
            inputs, tested = [blobs[name] for name in op.inputs], for_testing(op)
            types = infer_op(tested, tuple([x.type for x in inputs]))
            node = Node(self, op, bind(op, tuple([name in read for name in op.outputs])), inputs)
            before = {name: x.type for name, x in zip(op.inputs, inputs)}
            try:
                blobs.update(self._results(node, before | dict(zip(tested.outputs, types))))
            except ParamregError as error:
                raise in_operator(op, error) from None

    def _results(self, node: Node, types: Mapping[str, TensorType]) -> dict[str, Value]:
        results: dict[str, Value] = {}
        outputs = node.source.outputs
        for which, write in TRANSLATORS[node.source.type]:
            if isinstance(which, slice):
                names, expression = outputs[which], write(node)
                variables = list(map(self.names.fresh, names))
                left = ", ".join(variables) if len(names) > 1 else f"({variables[0]},)"
                self._statements.append(Statement(variables, f"{left} = {expression}"))
                results |= {n: Value(v, types.get(n, UNKNOWN)) for n, v in zip(names, variables)}
            elif which < len(outputs):
                name = outputs[which]
                results[name] = Value(self.assign(name, write(node)), types[name])
        for which, write in NUMBERS[node.source.type]:
            if which < len(outputs) and (expression := write(node)):
                known = self.assign(f"{outputs[which]}_list", expression)
                results[outputs[which]] = replace(results[outputs[which]], known=known)
        return results

    def define(
        self, name: str, parameters: Sequence[str], body: Callable[[], Sequence[str]]
    ) -> str:
        """Add a nested function, of the lines that `body` adds. It returns what `body` does."""
        outer, self._statements = self._statements, []
        lines = self.finished([f"return [{', '.join(body())}]"])
        self._statements, name = outer, self.names.fresh(name)
        outer.append(Statement([name], definition(name, parameters, lines)))
        return name

    def finished(self, ending: Sequence[str]) -> list[str]:
        """The lines that those of `ending` need, then those. A variable goes after its last use."""
        own = {variable for targets, _ in self._statements for variable in targets}
        live = variables_in("\n".join(ending))
        # Python cannot delete what a nested function reads.
        nested = [text for _, text in self._statements if text.startswith("def ")]
        own -= variables_in("\n".join(nested))
        lines = []
        for targets, text in reversed(self._statements):
            if not live.isdisjoint(targets):
                last = (variables_in(text) & own) - live
                lines.append(f"{text}; del {', '.join(sorted(last))}" if last else text)
                live |= variables_in(text)
        return [*reversed(lines), *ending]


def variables_in(text: str) -> set[str]:
    """The names in a piece of source, but for attributes and keywords of calls."""
    return set(_VARIABLE.findall(text))


def definition(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    """The source of a function."""
    body = "\n".join(lines).replace("\n", "\n    ")
    return f"def {name}({', '.join(parameters)}):\n    {body}"
