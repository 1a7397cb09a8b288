"""Building a model from the steps of its file."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from paramreg.checkpoints.files import PathLike
from paramreg.errors import FormatError, Site
from paramreg.formats.yaml import steps, values
from paramreg.formats.yaml.blobs import Blobs
from paramreg.formats.yaml.document import read_document
from paramreg.formats.yaml.nodes import Limits, Node, Variables
from paramreg.formats.yaml.steps import DECLARATIONS, LAYERS, Block, Step
from paramreg.model import BlobReference, ModelHelper
from paramreg.ops import OPERATORS
from paramreg.registry.rules import NameScope, ParameterSharing, current_scope

Fields = Mapping[str, Node]
#: The arguments of layers that name one blob.
BLOB_ARGUMENTS = ("memory", "mask", "lengths", "weights")
_PARAM_READERS: dict[str, values.Reader] = {
    "dtype": values.text,
    "init": values.initializer,
    "tags": values.texts,
    "param_type": values.text,
    "reuse": values.truth,
}


class Built(NamedTuple):
    """A model, and the lines that declare a parameter with `reuse: true`."""

    model: ModelHelper
    reuses: frozenset[Site]


def build_file(path: PathLike, limits: Limits) -> Built:
    """The model in a file."""
    try:
        return _build(read_document(os.fspath(path), limits), Path(path).stem, limits)
    except RecursionError:
        raise FormatError(f"{path}: It nests more deeply than Python can follow.") from None


def _build(root: Node, stem: str, limits: Limits) -> Built:
    fields = root.fields("A model", steps.MODEL_KEYS, ["steps"])
    variables = Variables({}, limits)
    for name, entry in fields["vars"].entries().items() if "vars" in fields else ():
        variables = variables.having({name: variables.fill(entry.value)})
    main = steps.Parser(fields.pop("blocks", None), variables).group(
        root, {"steps": fields.pop("steps")}
    )
    steps.count(main, variables, {})

    fields = {key: variables.fill(node) for key, node in fields.items() if key != "vars"}
    header = values.arguments(fields, {"name": values.text, "seed": values.integer})
    with fields.get("seed", root).blamed():
        name = header.get("name", stem.encode(errors="replace").decode())
        model = ModelHelper(name, seed=header.get("seed"))
    builder = _Builder(model, limits)
    with _sharing(fields.get("share")):
        for kind in DECLARATIONS:
            builder.declare_all(kind, fields.get(f"{kind}s"))
        builder.run(main, variables)
    if "outputs" in fields:
        with fields["outputs"].blamed():
            builder.blobs.set_outputs(fields["outputs"])
    else:
        with root.blamed():
            builder.blobs.set_default_outputs()
    return Built(model, frozenset(builder.reuses))


def _sharing(node: Node | None) -> ExitStack:
    """The entered rules of a `share` key."""
    stack = ExitStack()
    if node is not None:
        rules = {
            source and values.text(key): values.target(target) if target.value != "" else ""
            for source, (key, target) in node.entries().items()
        }
        with node.blamed():
            stack.enter_context(ParameterSharing(rules))
    return stack


def _scope(node: Node | None, variables: Variables) -> NameScope:
    return NameScope("" if node is None else values.text(variables.fill(node)))


class _Builder:
    """Runs steps on a model. Each step leaves its results in `blobs.previous`."""

    def __init__(self, model: ModelHelper, limits: Limits) -> None:
        self.model, self.net, self.limits = model, model.net, limits
        self.blobs = Blobs(model)
        self.reuses: set[Site] = set()

    def run(self, step: Step, variables: Variables) -> None:
        if step.kind == "group" and step.block is None:
            self._group(step, variables)
        elif step.block is not None:
            self._use(step, step.block, variables)
        else:
            fields = {key: variables.fill(node) for key, node in step.fields.items()}
            with step.node.blamed():
                if step.kind in DECLARATIONS:
                    self._declare(step.kind, fields)
                elif step.kind in LAYERS:
                    self._layer(step, fields)
                else:
                    self._operator(step, fields)
            steps.require_room(step.node, self.net.op_count(), self.limits)

    def declare_all(self, kind: str, node: Node | None) -> None:
        """The model's `inputs` or `params`. A lone input is what the first step reads."""
        for key, value in node.entries().values() if node else ():
            fields = {"shape": value}
            if isinstance(value.value, dict):
                fields = value.fields(f"The {kind} {key}", DECLARATIONS[kind], ["shape"])
            with key.blamed():
                self._declare(kind, {"name": key, **fields})
        if len(self.model.inputs) > 1:
            self.blobs.previous = ()

    def _declare(self, kind: str, fields: Fields) -> None:
        name, shape = values.text(fields["name"]), values.shape(fields["shape"])
        args = values.arguments(fields, _PARAM_READERS)
        self.blobs.labels.pop(current_scope() + name, None)
        if kind == "input":
            self.blobs.previous = (self.model.input(name, shape, **args),)
        else:
            blob = self.model.create_param(name, shape, args.pop("init", None), **args)
            if args.get("reuse"):
                self.reuses.add(self.model.registry[blob].requests[-1].site)

    def _operator(self, step: Step, fields: Fields) -> None:
        definition = OPERATORS[step.kind]
        inputs = self.blobs.several(fields["in"]) if "in" in fields else ()
        if "in" not in fields and any(slot.mark in ("", "+") for slot in definition.signature()[0]):
            inputs = (self.blobs.last(step.node),)
        names = values.texts(fields["out"]) if "out" in fields else []
        args = values.arguments(fields, values.operator_readers(step.kind))
        made = self.net.add(step.kind, inputs, names or None, **args)
        self.blobs.previous = made if isinstance(made, tuple) else (made,)
        for name in names:
            self.blobs.labels.pop(current_scope() + name, None)

    def _layer(self, step: Step, fields: Fields) -> None:
        blobs, layer, name = self.blobs, LAYERS[step.kind], values.text(fields["name"])
        inputs = blobs.several(fields["in"]) if "in" in fields else (blobs.last(step.node),)
        if len(inputs) != 1:
            raise fields["in"].error(f"A layer takes one input, not {len(inputs)}.")
        readers, required = values.signature(layer, 3)
        readers = readers | {key: blobs.one for key in BLOB_ARGUMENTS if key in readers}
        readers |= {
            "state": self._state,
            "initial_states": lambda node: [blobs.several(item) for item in node.items()],
        }
        args: dict[str, Any] = {"state": None} if "state" in required else {}
        args |= values.arguments(fields, readers)
        for key in required:
            if key not in args:
                raise fields[key].unexpected(f"a value for {key!r}")
        if step.kind == "unroll":
            self._require_room_to_unroll(step.node, inputs[0], args)
        made = layer(self.model, inputs[0], name, **args)
        if step.kind == "unroll":
            blobs.previous = (made[0], *(part for state in made[1] for part in state))
            blobs.last_states.update(blobs.previous[1:])
        else:
            blobs.previous = made[1] if isinstance(made, tuple) else (made,)
        blobs.label(name, blobs.previous[0])
        self._label_results(fields.get("out"))

    def _state(self, node: Node) -> tuple[BlobReference, ...] | None:
        return self.blobs.several(node) if any(map(self.blobs.state, node.items())) else None

    def _require_room_to_unroll(self, node: Node, x: BlobReference, args: dict[str, Any]) -> None:
        """Only here is the number of steps known: it is the input's second dimension."""
        time = x.shape[1] if x.shape and len(x.shape) == 3 else 0
        cells = (time or 0) * args.get("num_layers", 1) * (1 + args.get("bidirectional", False))
        size = steps.LAYER_SIZES.get(f"{args.get('cell', 'lstm')}_cell", 1)
        steps.require_room(node, self.net.op_count() + cells * size, self.limits)

    def _label_results(self, node: Node | None) -> None:
        names, results = values.texts(node) if node else [], self.blobs.previous
        if node and len(names) > len(results):
            raise node.error(f"'out' has {len(names)} names for {len(results)} results.")
        for name, blob in zip(names, results):
            self.blobs.label(name, blob)
            self.blobs.out_names[blob] = current_scope() + name

    def _use(self, step: Step, block: Block, variables: Variables) -> None:
        blobs = self.blobs
        fields = {key: variables.fill(node) for key, node in step.fields.items()}
        if "in" in fields:
            blobs.previous = blobs.several(fields["in"])
        given = len(blobs.previous)
        if block.inputs and (
            given < len(block.inputs) or ("in" in fields and given > len(block.inputs))
        ):
            raise step.node.error(
                f"The block {step.node} takes 'in: [{', '.join(block.inputs)}]', but got {given}."
            )
        with _scope(step.fields.get("name"), variables) as scope:
            own = [scope + name for name in block.inputs]
            hidden = {name: blobs.labels[name] for name in own if name in blobs.labels}
            blobs.labels.update(zip(own, blobs.previous))
            self._group(block.steps, block.variables(step, variables))
            for name in own:
                blobs.labels.pop(name, None)
            blobs.labels.update(hidden)
        if "name" in fields and blobs.previous:
            blobs.label(values.text(fields["name"]), blobs.previous[0])
        self._label_results(fields.get("out"))

    def _group(self, step: Step, variables: Variables) -> None:
        blobs = self.blobs
        per_turn = ("steps", "scope")
        fields = {k: variables.fill(node) for k, node in step.fields.items() if k not in per_turn}
        if "in" in fields:
            blobs.previous = blobs.several(fields["in"])
        times, turns = step.turns(variables)
        slices = self._slices(fields.get("each"), times)
        carried = self._first_values(fields.get("carry"))
        results: list[BlobReference] = []
        with _sharing(fields.get("share")):
            for index, turn in enumerate(turns):
                with _scope(step.fields.get("scope"), turn):
                    for name, blob in carried.items():
                        blobs.label(name, blob)
                    for name, parts in slices.items():
                        blobs.label(name, parts[index])
                    if slices:
                        blobs.previous = tuple(parts[index] for parts in slices.values())
                    for inner in step.body:
                        self.run(inner, turn)
                    carried = {name: blobs.state(Node(step.node.site, name)) for name in carried}
                results += blobs.previous[:1]
        for name, blob in carried.items():
            blobs.label(name, blob)
        if "collect" in fields:
            name = values.text(fields["collect"])
            with fields["collect"].blamed():
                blobs.previous = (self.net.Concat(results, name, axis=1, add_axis=1),)
            blobs.labels.pop(current_scope() + name, None)
        self._label_results(fields.get("out"))

    def _slices(self, node: Node | None, times: int) -> dict[str, tuple[BlobReference, ...]]:
        """For each name in `each`, the slices of its blob along axis 1."""
        slices = {}
        for key, source in node.entries().values() if node else ():
            blob = self.blobs.one(source)
            if not times or (blob.shape is not None and blob.shape[1:2] not in ((times,), (None,))):
                raise source.error(
                    f"'each' needs the {times} turns on axis 1, but {source} has the shape "
                    f"{blob.shape}."
                )
            with source.blamed():
                parts = self.net.Split(blob, times, axis=1, add_axis=1)
            slices[values.text(key)] = parts if isinstance(parts, tuple) else (parts,)
        return slices

    def _first_values(self, node: Node | None) -> dict[str, BlobReference | None]:
        if node is None or not isinstance(node.value, dict):
            return dict.fromkeys(values.texts(node) if node else ())
        return {
            values.text(key): None if first.is_null else self.blobs.one(first)
            for key, first in node.value.values()
        }
