"""From an init net and a predict net to a model: finding its inputs, parameters and tags."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from paramreg.errors import FormatError, SharingError, Site, did_you_mean, listing
from paramreg.formats import files
from paramreg.formats.net_files import NetFile
from paramreg.graph import UNKNOWN, Graph, Op, TensorType, Versions
from paramreg.graph.types import FLOAT32, INT32, STRING, as_shape, is_float
from paramreg.init import Half
from paramreg.model import ModelHelper, manifest
from paramreg.ops import OPERATORS, Operator
from paramreg.params import Initializer, Parameter, ParameterTags, ParameterType, Request, Role
from paramreg.params.initializer import Recorded, with_stream
from paramreg.params.parameter import as_tags
from paramreg.passes.shapes import infer_blobs, infer_values
from paramreg.proto.convert import op_from_proto
from paramreg.runtime.steps import role_of

_TAG_OF_ROLE = {
    "computed": ParameterTags.COMPUTED,
    "weight": ParameterTags.WEIGHT,
    "table": ParameterTags.WEIGHT,
    "bias": ParameterTags.BIAS,
    "index": ParameterTags.COMPUTED,
}
_ALWAYS_PARAMETERS = ("weight", "bias", "computed")


class LostWeights(FormatError):
    """The predict net needs weights that the init net lacks, or fills with placeholders."""

    def __init__(self, path: files.PathLike, names: list[str]) -> None:
        super().__init__(
            f"{path}: Weights are lost: {listing(names)}. The init net leaves them out or holds "
            "placeholders for them. It may be cut short, badly exported, or another model's."
        )
        self.names = names


class _Use(NamedTuple):
    op: Op
    position: int

    @property
    def role(self) -> str:
        return role_of(self.op, self.position)


class _Made(NamedTuple):
    """A blob as the init net leaves it."""

    type: TensorType
    ops: list[Op]

    @property
    def is_blank(self) -> bool:
        """Whether it is all zeros, from one fill."""
        kind, args = self.ops[-1].type, self.ops[-1].args
        if kind != "ConstantFill" and not kind.startswith("GivenTensor"):
            return False
        values = np.asarray(args.get("values", args.get("value", 0)))
        # Before numpy 2, `any` refuses strings.
        return not (np.count_nonzero(values) if values.dtype.kind in "SU" else values.any())

    @property
    def is_placeholder(self) -> bool:
        """Whether it looks like what exporters write for a blob that has no value."""
        return self.type.shape in ((1,), (1, 1)) and self.is_blank


def build_model(init: NetFile, predict: NetFile, input_shapes: Mapping[str, Any]) -> ModelHelper:
    """The model of a pair. What a manifest tells is taken from it, and the rest is inferred."""
    described = init.manifest or predict.manifest
    entries = {entry.name: entry for entry in described.parameters} if described else {}
    model = ModelHelper(predict.graph.name, seed=described.seed if described else 0)
    with files.reading(init.path):
        made = dict(
            _made_blobs(
                init.graph, model.registry.seed, {*entries, *Versions(predict.graph.ops).external}
            )
        )
    versions = Versions(predict.graph.ops)
    uses: dict[str, list[_Use]] = {name: [] for name in versions.external}
    for op, reads in zip(versions.ops, versions.reads):
        for position, value in enumerate(reads):
            if versions.producers[value] < 0:
                uses[versions.names[value]].append(_Use(op, position))
    uses.update((name, []) for name in predict.graph.outputs if name not in versions.final)

    with files.reading(predict.path):
        declared = manifest.types(predict.manifest) if predict.manifest else {}
    stated = [entry.name for entry in predict.manifest.inputs] if predict.manifest else []
    inputs = _find_inputs(predict.graph, made, uses, entries, stated)
    lost = [n for n in uses if n not in inputs and _is_lost(n, made, uses[n], n in entries)]
    if lost:
        raise LostWeights(init.path, lost)

    with files.reading(init.path):
        for name in dict.fromkeys([*(name for name in entries if name in made), *made]):
            is_spare = name not in uses and (name in versions.final or made[name].is_placeholder)
            if name in entries or not (name in inputs or is_spare):
                written = name in uses and versions.final.get(name) != versions.external.get(name)
                tag = _infer_tag(made[name], uses.get(name, []), written)
                _declare(model, name, made[name], entries.get(name), tag, Site(str(init.path), 0))
        _link_masters(model)
    for name in input_shapes.keys() - set(inputs):
        hint = did_you_mean(name, inputs) or f" Its inputs are {listing(inputs)}."
        raise FormatError(f"{predict.path} has no input {name!r}.{hint}")
    for name in inputs:
        kind = declared.get(name, UNKNOWN)
        if name in input_shapes:
            guess = INT32 if any(use.role == "index" for use in uses[name]) else FLOAT32
            shape = as_shape(input_shapes[name], free=True)
            kind = TensorType(shape, guess if kind.dtype is None else kind.dtype)
        model.net.draft.input_types[name] = kind
    with files.reading(predict.path):
        _add_operators(model, predict, versions)
    return model


def _made_blobs(graph: Graph, seed: int, needed: set[str]) -> Iterator[tuple[str, _Made]]:
    """Every blob that an init net leaves behind, with the operators that make it."""
    ops = [
        with_stream(op._replace(seed=graph.seed) if op.seed is None else op, seed, op.outputs[0], 0)
        for op in graph.ops
        if op.outputs
    ]
    versions = Versions(ops)
    if versions.external:
        raise FormatError(f"The init net reads {listing(versions.external, 3)} from outside.")
    types = infer_values(versions, {})
    given: dict[str, Op] = {}
    for op in ops:
        if op.type.startswith("GivenTensor") and not _Made(UNKNOWN, [op]).is_blank:
            earlier = given.setdefault(op.outputs[0], op)
            if any(_differ(earlier.args.get(k), op.args.get(k)) for k in ("shape", "values")):
                raise SharingError(f"It fills {op.outputs[0]!r} twice, with different values.")
    read = {value for reads in versions.reads for value in reads}
    for name, value in versions.final.items():
        if name in needed or value not in read:  # The others are temporaries.
            yield name, _Made(types[value], [ops[index] for index in versions.ancestors([value])])


def _differ(a: Any, b: Any) -> bool:
    return a is not b and np.asarray(a).tobytes() != np.asarray(b).tobytes()


def _find_inputs(
    graph: Graph,
    made: Mapping[str, _Made],
    uses: Mapping[str, list[_Use]],
    entries: Mapping[str, Any],
    stated: list[str],
) -> list[str]:
    """The blobs that are fed. Declared inputs that nothing reads are left out."""
    listed = [name for name in dict.fromkeys([*graph.inputs, *uses]) if name in uses]
    candidates = [
        name
        for name in listed
        if name not in entries and not any(use.role in _ALWAYS_PARAMETERS for use in uses[name])
    ]

    # An exporter writes placeholders for all inputs or for none.
    fills_inputs = all(name in made for name in candidates)

    def is_data(name: str) -> bool:
        """Whether some operator works on it, rather than with it."""
        return any(use.role == "index" or (use.position, use.role) == (0, "") for use in uses[name])

    def feeds_a_layer(name: str) -> bool:
        definitions = (
            OPERATORS.get(use.op.type, Operator) for use in uses[name] if not use.position
        )
        return any(definition.role(1) == "weight" for definition in definitions)

    def is_input(name: str) -> bool:
        if name in stated or name not in made:
            return name in stated or bool(uses[name])
        if made[name].is_placeholder and not fills_inputs:
            return feeds_a_layer(name)
        if made[name].is_placeholder:  # A given [1] of zero is more likely a trained scalar.
            is_scalar = made[name].type.shape == (1,) and made[name].ops[-1].type != "ConstantFill"
            return is_data(name) or not (is_scalar or any(use.role for use in uses[name]))
        return made[name].is_blank and feeds_a_layer(name) and name == listed[0]

    found = [name for name in listed if name in stated or (name in candidates and is_input(name))]
    if (
        not found and not entries
    ):  # Some exporters save a sample of the data as if it were a weight.
        found = [name for name in candidates if is_data(name)][:1]
    return found


def _is_lost(name: str, made: Mapping[str, _Made], uses: list[_Use], is_listed: bool) -> bool:
    if name not in made:
        return is_listed or bool(uses)
    if is_listed or not made[name].is_placeholder:
        return False
    shape = made[name].type.shape
    for op, position in uses:
        role = _Use(op, position).role
        if op.type == "FC" and (role, shape) in (("weight", (1, 1)), ("bias", (1,))):
            partner = made.get(op.inputs[3 - position])
            if partner and (partner.type.shape or (1,))[0] != 1:
                return True
        elif role in ("weight", "bias", "computed", "table") and (
            shape != (1,) or (role == "weight" and op.type in ("FC", "Conv", "ConvTranspose"))
        ):
            return True
    return False


def _infer_tag(made: _Made, uses: list[_Use], written: bool) -> str:
    roles = {use.role for use in uses}
    for role, tag in _TAG_OF_ROLE.items():
        if role in roles and is_float(made.type.dtype):
            return tag
    if written or not uses or not is_float(made.type.dtype):
        return ParameterTags.COMPUTED
    is_added = all(use.op.type in ("Add", "Sub", "Sum") for use in uses)
    return ParameterTags.BIAS if is_added else ParameterTags.WEIGHT


def _declare(model: ModelHelper, name: str, made: _Made, entry: Any, tag: str, site: Site) -> None:
    shape, dtype = made.type
    initializer = Recorded(made.ops, name)
    if shape is None or None in shape or dtype is None:  # A reader, or an unknown operator's blob.
        parameter = Parameter(name, (), STRING, initializer, is_opaque=True)
    else:
        parameter = Parameter(name, shape, dtype, initializer)
    if entry is None:
        parameter = parameter._replace(tags=frozenset({tag}))
    else:
        ops = [op_from_proto(op) for op in entry.initializer]
        if ops and (Versions(ops).external or name not in ops[-1].outputs):
            raise FormatError(f"The initializer of {name!r} in its table of parameters is damaged.")
        parameter = parameter._replace(
            tags=as_tags(entry.tags),
            aliases=tuple(entry.aliases),
            param_type=ParameterType(entry.param_type) if entry.param_type else None,
            role=Role(entry.role),
            owner=entry.owner or None,
            original=Recorded(ops, name) if ops else None,
            only_aliased=entry.only_aliased,
        )
        model.net.draft.frozen |= {name} if entry.frozen else set()
    for taken in parameter.names:
        if taken in model.registry or parameter.names.count(taken) > 1:
            raise FormatError(f"Its table of parameters gives the name {taken!r} twice.")
    requests = [
        Request(known, (), site, parameter.shape, event="loaded") for known in parameter.names
    ]
    model.registry.declare(parameter, requests)
    model.param_init_net.draft.requested[name] = None
    model.net.draft.requested.update(dict.fromkeys(parameter.names))


def _link_masters(model: ModelHelper) -> None:
    registry = model.registry
    for master in [blob for blob in registry.blobs.values() if blob.role is Role.MASTER]:
        owner = registry[master.owner or ""]
        if (owner.shape, owner.dtype.name, master.dtype) != (master.shape, "float16", FLOAT32):
            raise FormatError(f"{master.name!r} cannot be the master of {owner.name!r}.")
        original: Initializer | None = master.original and Half(master.original)
        half = Half(master.initializer)
        registry.declare(owner._replace(master=master.name, initializer=half, original=original))


def _add_operators(model: ModelHelper, predict: NetFile, versions: Versions) -> None:
    net, graph = model.net, predict.graph
    ops = list(graph.ops)
    if predict.manifest:
        ops = manifest.with_aliases(ops, predict.manifest, model.registry)
    known = {*versions.final, *net.draft.input_types, *model.registry.blobs}
    outputs = tuple(name for name in dict.fromkeys(graph.outputs) if name in known)
    if graph.outputs and not outputs:
        raise FormatError(f"No operator computes its outputs, {listing(graph.outputs)}.")
    net.draft.header = replace(graph, ops=(), inputs=(), outputs=outputs)
    net.draft.extend(ops)
    if all(op.type in OPERATORS for op in ops):  # Any other net loads just to be looked at.
        infer_blobs(ops, net.draft.input_types | net.draft.persistent())
