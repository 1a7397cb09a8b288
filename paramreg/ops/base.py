"""What an operator is, and the table of all of them."""

import functools
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from paramreg import kernels
from paramreg.errors import ParamregError, UnknownOperatorError, did_you_mean, listing
from paramreg.graph import DType, Op, TensorType
from paramreg.ops.arguments import Reader, reader_for
from paramreg.ops.cases import Case, Draw

if typing.TYPE_CHECKING:
    from paramreg.ops.emit import Backward, Gradients

#: Arguments that real nets carry on any operator, and that mean nothing on a CPU.
IGNORED_ARGUMENTS = frozenset(
    {
        "cudnn_exhaustive_search",
        "engine",
        "exhaustive_search",
        "float16_compute",
        "order",
        "shared_buffer",
        "use_cudnn",
        "ws_nbytes_limit",
    }
)


class Slot(NamedTuple):
    """One input or output in an operator's signature."""

    label: str
    role: str
    #: "" required, "?" optional, "*" any number, "+" at least one, "~" bookkeeping.
    mark: str


class Operator:
    """An operator's definition: signature, arguments, shape rule, kernel, gradient, examples.

    A subclass declares its arguments as annotated attributes, with defaults unless they are
    required. An instance is the operator with its arguments bound. It keeps no state between
    calls, since many nodes and threads share it.
    """

    #: Labels, such as "X W:weight b:bias?". A mark at the end of one makes it optional (?),
    #: repeatable (* or +) or, for an output, bookkeeping that the builder names by itself (~).
    #: A role after the colon tells what a parameter in that place is: weight, bias, computed,
    #: table (looked up in), index (integer ids, labels or lengths) or boxes (get no gradient).
    inputs: ClassVar[str] = "X"
    outputs: ClassVar[str] = "Y"
    #: No gradient flows through it: comparisons, fills, shapes.
    stops_gradient: ClassVar[bool] = False
    #: The kernel can refuse values of the right shape, such as ids out of range.
    checks_values: ClassVar[bool] = False
    #: The kernel takes a `Context` before its inputs: for random numbers, files or blob names.
    takes_context: ClassVar[bool] = False
    #: It draws random numbers from its `Context`, so in an initializer it gets a stream of its own.
    is_random: ClassVar[bool] = False
    #: It acts beyond its outputs, so it runs even if nothing reads them.
    has_effects: ClassVar[bool] = False
    #: Pairs of (input, output): the kernel gets that input writable, changes it and returns it.
    updates: ClassVar[tuple[tuple[int, int], ...]] = ()
    #: Real Caffe2 has it. `register_op` sets this to False outside paramreg.
    in_caffe2: ClassVar[bool] = True

    def __init__(
        self,
        args: Mapping[str, Any],
        n_inputs: int,
        n_outputs: int,
        wanted: tuple[bool, ...] | None = None,
    ) -> None:
        self.n_inputs = n_inputs
        self.n_outputs = n_outputs
        #: Which outputs are read. A kernel may return None for the others.
        self.wanted = (True,) * n_outputs if wanted is None else wanted
        #: The arguments, with the declared ones in their declared types.
        self.args = dict(args)
        for name, (read, kind) in self.arguments().items():
            if name in args:
                try:
                    self.args[name] = value = read(args[name])
                except (TypeError, ValueError, OverflowError):
                    shown = repr(args[name])[:60]
                    raise ParamregError(f"{name!r} must be {kind}, not {shown}") from None
                setattr(self, name, value)
            elif not hasattr(self, name):
                raise ParamregError(f"needs the argument {name!r}, {kind}")
        self.setup()

    def setup(self) -> None:
        """Check the arguments together, and derive from them what the other methods need."""

    def infer(self, *inputs: Any, **_: Any) -> Any:
        """The shape rule: from one `Tensor` per input to one `Tensor` per output.

        It raises `ShapeError` for inputs that do not fit. It is called only when every input's
        rank and dtype are known, though any dimension may be `None`. By default the output is
        like the first input.
        """
        return inputs[0]

    def stand_in(self, *others: Any, **_: Any) -> Any:
        """For a first input of unknown rank, a `Tensor` that gives the same outputs, if any."""
        return None

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        """The outputs' dtypes while some input's rank is unknown. By default, unknown."""
        return ()

    def run(self, *inputs: Any, **_: Any) -> Any:
        """The kernel: from arrays to an array or a tuple of them.

        Inputs passed the shape rule, may have any strides, and must not be written to. Outputs
        may be views of inputs. Outputs beyond those that the node has are dropped.
        """
        raise NotImplementedError

    def prepare(self, *inputs: TensorType) -> None:
        """Internal: do slow setup before a run starts, while stopping is still harmless."""

    def record(self, tape: "kernels.Tape", *inputs: Any, **_: Any) -> Any:
        """Internal: do what `run` does, but through a tape, on float32."""
        raise NotImplementedError

    def records(self, *inputs: TensorType) -> bool:
        """Internal: whether `record` serves these arguments, and inputs like these."""
        return True

    def gradient(self, g: "Backward") -> "Gradients":
        """The gradient rule: emit operators on `g`; return each input's gradient, or None."""
        raise ParamregError("has no gradient")

    def for_testing(self, op: Op) -> Op:
        """The node as it runs outside training."""
        return op

    def default_outputs(self) -> int:
        """How many outputs the builder returns when the caller names none."""
        return count_slots(self.outputs, "", "+")

    def complete_outputs(self, inputs: Sequence[str], named: Sequence[str]) -> list[str | None]:
        """`named` plus the outputs that a node needs besides. `None` asks for a fresh name."""
        return [*named, *[None] * (count_slots(self.outputs, "", "+", "~") - len(named))]

    @classmethod
    def examples(cls, draw: Draw) -> Iterator[Case]:
        """Random inputs and arguments. They drive the tests of values, shapes and gradients."""
        return iter(())

    @classmethod
    @functools.cache
    def arguments(cls) -> dict[str, tuple[Reader, str]]:
        """Internal: each declared argument's reader and description."""
        hints = typing.get_type_hints(cls, include_extras=True)
        return {
            name: reader_for(hint)
            for name, hint in hints.items()
            if typing.get_origin(hint) is not ClassVar
        }

    @classmethod
    @functools.cache
    def signature(cls) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
        """Internal: the input and output slots."""
        return _parse_slots(cls.inputs), _parse_slots(cls.outputs)

    @classmethod
    def role(cls, position: int) -> str:
        """Internal: the role of the input at `position`, or an empty string."""
        slots = cls.signature()[0]
        return slots[position].role if position < len(slots) else ""

    @classmethod
    def summary(cls) -> str:
        """Internal: the first paragraph of the docstring, on one line."""
        return " ".join(inspect.cleandoc(cls.__doc__ or "").split("\n\n")[0].split())


@functools.cache
def count_slots(slots: str, *marks: str) -> int:
    """How many of an operator's inputs or outputs carry one of these marks."""
    return sum(slot.mark in marks for slot in _parse_slots(slots))


def _parse_slots(text: str) -> tuple[Slot, ...]:
    slots = []
    for word in text.split():
        bare = word.rstrip("?*+~")
        label, _, role = bare.partition(":")
        slots.append(Slot(label, role, word[len(bare) :]))
    return tuple(slots)


OPERATORS: dict[str, type[Operator]] = {}
_Definition = TypeVar("_Definition", bound=type[Operator])


def register_op(definition: _Definition) -> _Definition:
    """Class decorator that makes an `Operator` subclass available on every net, by its name.

    >>> @register_op
    ... class Double(Operator):
    ...     def run(self, x):
    ...         return 2 * x
    ...     def gradient(self, g):
    ...         return [g.Double([g.grad()])]
    """
    if not (isinstance(definition, type) and issubclass(definition, Operator)):
        raise ParamregError(f"register_op decorates a subclass of Operator, not {definition!r}.")
    name = definition.__name__
    if not name[0].isupper():
        raise ParamregError(f"An operator's name starts with a capital letter, unlike {name!r}.")
    # A module or notebook cell that runs again may replace its own operators.
    earlier = OPERATORS.get(name, definition)
    if earlier.__module__ != definition.__module__:
        raise ParamregError(f"The operator {name} is already defined in {earlier.__module__}.")
    if not definition.__module__.startswith("paramreg.") and "in_caffe2" not in vars(definition):
        definition.in_caffe2 = False
    OPERATORS[name] = definition
    return definition


def define(name: str, summary: str, *bases: type[Operator], **members: Any) -> Any:
    """Register an operator that is made of `bases`, in the module of the last one."""
    members = {"__doc__": summary, "__module__": bases[-1].__module__, **members}
    return register_op(type(name, bases, members))


def lookup(name: str) -> type[Operator]:
    """The definition of an operator."""
    try:
        return OPERATORS[name]
    except KeyError:
        hint = did_you_mean(name, OPERATORS)
        raise UnknownOperatorError(f"There is no operator {name!r}.{hint}") from None


def bind(op: Op, wanted: tuple[bool, ...] | None = None) -> Operator:
    """The node's operator with its arguments. Like Caffe2, this ignores undeclared arguments."""
    definition = lookup(op.type)
    try:
        input_slots, output_slots = definition.signature()
        _check_count("takes", "input", input_slots, len(op.inputs))
        _check_count("gives", "output", output_slots, len(op.outputs))
        return definition(op.args, len(op.inputs), len(op.outputs), wanted)
    except ParamregError as error:
        raise in_operator(op, error) from None


def check_argument_names(definition: type[Operator], names: Iterable[str]) -> None:
    """Refuse an argument that the operator would ignore, which is most likely a typo."""
    declared = definition.arguments()
    for name in names:
        if name not in declared and name not in IGNORED_ARGUMENTS:
            known = [other for other in declared if not other.startswith("paramreg_")]
            hint = did_you_mean(name, known) or f" It takes {listing(known, 24) or 'none'}."
            raise ParamregError(f"{definition.__name__} has no argument {name!r}.{hint}")


def _check_count(verb: str, noun: str, slots: Sequence[Slot], given: int) -> None:
    least = sum(slot.mark in ("", "+") for slot in slots)
    open_ended = any(slot.mark in ("*", "+") for slot in slots)
    if given < least or (given > len(slots) and not open_ended):
        if open_ended:
            expected = f"{least} or more"
        else:
            expected = str(least) if least == len(slots) else f"{least} to {len(slots)}"
        labels = f" ({', '.join(slot.label for slot in slots)})" if slots else ""
        plural = "" if expected == "1" else "s"
        raise ParamregError(f"{verb} {expected} {noun}{plural}{labels}, not {given}")


def in_operator(op: Op, error: Exception) -> ParamregError:
    """`error`, retold with the node at fault."""
    kind = type(error) if isinstance(error, ParamregError) else ParamregError
    text = str(error) or type(error).__name__
    return kind(f"{op}: {text}{'' if text.endswith(('.', '?')) else '.'}")


class KeepsDtype(Operator):
    """An operator whose first output has the dtype of its first input."""

    def infer_dtypes(self, *dtypes: DType | None) -> Sequence[DType | None]:
        return dtypes[:1]
