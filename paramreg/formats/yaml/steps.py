"""The steps of a model file: keys checked and operators counted, before any is built."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from paramreg import layers
from paramreg.errors import did_you_mean
from paramreg.formats.yaml import values
from paramreg.formats.yaml.nodes import Limits, Node, Variables, require_depth
from paramreg.ops import OPERATORS

LAYERS = {name: getattr(layers, name) for name in layers.__all__}
MODEL_KEYS = ("name", "seed", "vars", "inputs", "params", "share", "blocks", "steps", "outputs")
BLOCK_KEYS = ("inputs", "vars", "steps")
LOOP_KEYS = ("as", "each", "carry", "collect")
GROUP_KEYS = ("steps", "scope", "share", "in", "out", "repeat", *LOOP_KEYS)
CALL_KEYS = ("name", "in", "out")
#: The keys of a declaration, besides its name.
DECLARATIONS = {
    "input": ("shape", "dtype"),
    "param": ("shape", "dtype", "init", "tags", "param_type", "reuse"),
}
#: The fewest operators that a layer adds, where that is more than one.
LAYER_SIZES = {"rnn_cell": 4, "gru_cell": 14, "lstm_cell": 13, "multi_head_attention": 16}


@dataclass(eq=False)
class Step:
    """An operator, a layer, a declaration, a "group" of steps, or the use of a block."""

    kind: str
    node: Node
    fields: Mapping[str, Node]
    body: list["Step"] = field(default_factory=list)
    block: "Block | None" = None
    #: The variables that decide how many operators it adds.
    sizing: frozenset[str] = frozenset()
    #: How many levels of groups and blocks it holds.
    depth: int = 0

    def turns(self, variables: Variables) -> tuple[int, Iterator[Variables]]:
        """How often a group runs, and the variables of each turn."""
        if "repeat" not in self.fields:
            return 1, iter([variables])
        node = variables.fill(self.fields["repeat"])
        count = len(node.value) if isinstance(node.value, tuple) else values.integer(node)
        if count < 0:
            raise node.unexpected("a count of 0 or more")
        counted = (Node(node.site, str(turn)) for turn in range(count))
        items = node.value if isinstance(node.value, tuple) else counted
        return count, (variables.having({self.loop_variable: item}) for item in items)

    @property
    def loop_variable(self) -> str:
        """The variable that `repeat` sets."""
        return values.text(self.fields["as"]) if "as" in self.fields else "i"


@dataclass(eq=False)
class Block:
    """Steps with a name. They see the model's variables and the block's own."""

    inputs: list[str]
    defaults: Mapping[str, Node]
    steps: Step
    outer: Variables

    def variables(
        self, use: Step, caller: Variables, names: frozenset[str] | None = None
    ) -> Variables:
        """The variables inside one use, or only those of `names`."""
        return self.outer.having(
            {
                name: caller.fill(use.fields[name]) if name in use.fields else default
                for name, default in self.defaults.items()
                if names is None or name in names
            }
        )


class Parser:
    """Parses each node once, however many aliases and blocks lead to it."""

    def __init__(self, blocks: Node | None, variables: Variables) -> None:
        self._variables = variables
        self._sources = blocks.entries() if blocks else {}
        self._blocks: dict[str, Block] = {}
        self._open: list[str] = []
        self._steps: dict[Node, Step] = {}
        for name, (key, _) in self._sources.items():
            if name in {*LAYERS, *DECLARATIONS, *OPERATORS, *GROUP_KEYS}:
                raise key.error(f"{key} is a layer, an operator or a keyword. Rename the block.")
            self._block(key, 0)

    def group(self, node: Node, fields: Mapping[str, Node], depth: int = 0) -> Step:
        """The steps in `fields`, with their scope, rules and loop."""
        require_depth(node, depth, self._variables.limits)
        listed = fields["steps"]
        if not isinstance(listed.value, tuple) or not listed.value:
            raise listed.unexpected("a list of one or more steps, each after a dash")
        for key in LOOP_KEYS:
            if key in fields and "repeat" not in fields:
                raise fields[key].error(f"{key!r} belongs to a loop. Add 'repeat'.")
        step = Step("group", node, fields, [self._step(item, depth + 1) for item in listed.value])
        step.sizing = frozenset(name for inner in step.body for name in inner.sizing)
        if "repeat" in fields:
            step.sizing = step.sizing - {step.loop_variable} | fields["repeat"].mentions
        step.depth = 1 + max(inner.depth for inner in step.body)
        require_depth(node, step.depth, self._variables.limits)
        return step

    def _step(self, node: Node, depth: int) -> Step:
        if node not in self._steps:
            keys = node.value if isinstance(node.value, dict) else {}
            if isinstance(node.value, tuple):  # Such as an alias of a list of steps.
                step = self.group(node, {"steps": node}, depth)
            elif not keys.keys().isdisjoint(("steps", "repeat", "scope", "share")):
                step = self.group(node, node.fields("A group", GROUP_KEYS, ["steps"]), depth)
            else:
                step = self._call(*values.call(node), depth)
            self._steps[node] = step
        return self._steps[node]

    def _call(self, key: Node, body: Node, depth: int) -> Step:
        kind = values.text(key)
        if kind in self._sources:
            block = self._block(key, depth)
            required = [name for name, default in block.defaults.items() if default.value == ""]
            fields = body.fields(f"The block {key}", [*CALL_KEYS, *block.defaults], required)
            passed = [
                fields[name] for name in block.steps.sizing & block.defaults.keys() & fields.keys()
            ]
            sizing = frozenset(name for node in passed for name in node.mentions)
            return Step(kind, key, fields, block=block, sizing=sizing, depth=block.steps.depth)
        if kind in DECLARATIONS:
            known, required = ["name", *DECLARATIONS[kind]], ["name", "shape"]
        elif kind in LAYERS:
            readers, needed = values.signature(LAYERS[kind], 3)
            known = [*CALL_KEYS, *readers]
            required = ["name", *(name for name in needed if name != "state")]
        elif kind in OPERATORS:
            known, required = ["in", "out", *values.operator_readers(kind)], []
        else:
            names = [*self._sources, *LAYERS, *DECLARATIONS, *OPERATORS]
            raise key.error(
                f"There is no layer, operator or block {key}.{did_you_mean(kind, names)}"
            )
        return Step(kind, key, body.fields(kind, known, required))

    def _block(self, key: Node, depth: int) -> Block:
        name = values.text(key)
        if name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(name) :], name])
            raise key.error(f"The block {key} uses itself, without end: {cycle}.")
        if name not in self._blocks:
            node = self._sources[name].value
            if isinstance(node.value, dict):
                fields = node.fields(f"The block {key}", BLOCK_KEYS, ["steps"])
            else:
                fields = {"steps": node}
            defaults = {}
            for variable, entry in fields["vars"].entries().items() if "vars" in fields else ():
                if variable in CALL_KEYS:
                    raise entry.key.error(f"Every block has the key {entry.key}. Rename this one.")
                defaults[variable] = self._variables.fill(entry.value)
            self._open.append(name)
            steps = self.group(node, {"steps": fields["steps"]}, depth)
            self._open.pop()
            inputs = values.texts(fields["inputs"]) if "inputs" in fields else []
            self._blocks[name] = Block(inputs, defaults, steps, self._variables)
        return self._blocks[name]


def require_room(node: Node, operators: int, limits: Limits) -> None:
    """Refuse a count of operators beyond the limit."""
    if operators > limits.operators:
        raise node.error(
            f"This expands to more than the limit of {limits.operators:,} operators. "
            "`max_operators` raises it."
        )


def count(step: Step, variables: Variables, known: dict[object, int]) -> int:
    """The fewest operators and declarations that a step adds, refused if they pass the limit."""
    if step.block is None and step.kind != "group":
        return LAYER_SIZES.get(step.kind, 1)
    key = (step, *(_identity(variables.values.get(name)) for name in sorted(step.sizing)))
    if key in known:
        return known[key]
    if step.block is not None:
        inside = step.block.variables(step, variables, step.block.steps.sizing)
        total = count(step.block.steps, inside, known)
    else:
        times, turns = step.turns(variables)
        varies = any(step.loop_variable in inner.sizing for inner in step.body)
        total = max(times, 1)  # Each turn counts as one to begin with.
        for turn in turns:
            require_room(step.node, total, variables.limits)
            extra = sum(count(inner, turn, known) for inner in step.body) - 1
            total += extra if varies else extra * times
            if not varies:
                break
    require_room(step.node, total, variables.limits)
    known[key] = total
    return total


def _identity(node: Node | None) -> object:
    return node.value if node is not None and isinstance(node.value, str) else node
