"""From an init net and a predict net to a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, INT32, STRING, as_dtype, as_shape
from paramreg.checkpoints import files
from paramreg.errors import FormatError, SharingError, Site, did_you_mean, listing
from paramreg.formats.nets.guessing import Made, Survey
from paramreg.formats.nets.net_file import NetFile
from paramreg.graph import UNKNOWN, Graph, Op, TensorType, Versions
from paramreg.graph.versions import written_by
from paramreg.init import Half, Initializer
from paramreg.init.base import Recorded, with_stream
from paramreg.model import ModelHelper, manifest
from paramreg.ops import OPERATORS
from paramreg.ops.control.captures import with_captures
from paramreg.passes import derived
from paramreg.passes.shapes import infer_blobs, infer_values
from paramreg.proto.convert import op_from_proto
from paramreg.registry import Parameter, ParameterType, Request, Role
from paramreg.registry.parameter import as_tags

#: The dtypes of quantized weights. Their fills do not run here, and are saved as they are.
_QUANTIZED = {"Int8GivenTensorFill": "uint8", "Int8GivenIntTensorFill": "int32"}


class LostWeights(FormatError):
    """The predict net needs weights that the init net lacks, or fills with placeholders."""

    def __init__(self, path: files.PathLike, names: list[str], is_empty: bool = False) -> None:
        super().__init__(
            f"{path}: {'The file is empty. ' * is_empty}Weights are lost: {listing(names)}. "
            "The init net leaves them out or holds placeholders for them. It may be cut short, "
            "badly exported, or another model's."
        )
        self.names = names


def build_model(init: NetFile, predict: NetFile, input_shapes: Mapping[str, Any]) -> ModelHelper:
    """The model of a pair. What a manifest tells is taken from it, and the rest is inferred."""
    described = init.manifest or predict.manifest
    entries = {entry.name: entry for entry in described.parameters} if described else {}
    model = ModelHelper(predict.graph.name, seed=described.seed if described else 0)
    outside = [*predict.graph.inputs, *written_by(init.graph.ops)]
    with files.reading(predict.path):
        versions = Versions(with_captures(predict.graph.ops, outside))
    with files.reading(init.path):
        needed = {*entries, *versions.external, *predict.graph.outputs}
        made = dict(_made_blobs(init.graph, model.registry.seed, needed))
    with files.reading(predict.path):
        declared = manifest.types(predict.manifest) if predict.manifest else {}
    survey = Survey(predict.graph, versions, made)
    stated = [entry.name for entry in predict.manifest.inputs] if predict.manifest else []
    inputs = survey.inputs({*stated, *(input_shapes.keys() - entries.keys())}, entries)
    for name in input_shapes.keys() - set(inputs):
        hint = did_you_mean(str(name), inputs) or f" Its inputs are {listing(inputs)}."
        raise FormatError(f"{predict.path} has no input {name!r}.{hint}")
    lost = [n for n in survey.uses if n not in inputs and survey.is_lost(n, n in entries)]
    if lost:
        raise LostWeights(init.path, lost, not (init.graph.ops or init.graph.name))

    with files.reading(init.path):
        site = Site(str(init.path), 0)
        for name in dict.fromkeys([*(name for name in entries if name in made), *made]):
            is_idle = name not in survey.uses and (
                name in versions.final or made[name].is_placeholder
            )
            if name in entries or not (name in inputs or is_idle):
                _declare(model, name, made[name], entries.get(name), survey.tag(name), site)
        _link_masters(model)
        _check_adapters(model, predict.graph)
    input_types = {}
    for name in inputs:
        kind = declared.get(name, UNKNOWN)
        if name in input_shapes:
            guess = INT32 if any(use.role == "index" for use in survey.uses[name]) else FLOAT32
            shape = None if input_shapes[name] is None else as_shape(input_shapes[name], free=True)
            kind = TensorType(shape, guess if kind.dtype is None else kind.dtype)
        input_types[name] = kind
    with files.reading(predict.path):
        _add_operators(model, predict, versions, input_types, outside)
    if not any(op.is_gradient or op.type.endswith("Gradient") for op in predict.graph.ops):
        model.file_outputs = tuple(model.outputs)
    model.file_setup = tuple(op for op in init.graph.ops if not op.outputs)
    return model


def _made_blobs(graph: Graph, seed: int, needed: set[str]) -> Iterator[tuple[str, Made]]:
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
        if op.type.startswith("GivenTensor") and not Made(UNKNOWN, [op]).is_blank:
            earlier = given.setdefault(op.outputs[0], op)
            if any(_differ(earlier.args.get(k), op.args.get(k)) for k in ("shape", "values")):
                raise SharingError(f"It fills {op.outputs[0]!r} twice, with different values.")
    read = {value for reads in versions.reads for value in reads}
    for name, value in versions.final.items():
        if name in needed or value not in read:  # The others are temporaries.
            yield name, Made(types[value], [ops[index] for index in versions.ancestors([value])])


def _differ(a: Any, b: Any) -> bool:
    return a is not b and np.asarray(a).tobytes() != np.asarray(b).tobytes()


def _declare(model: ModelHelper, name: str, made: Made, entry: Any, tag: str, site: Site) -> None:
    shape, dtype = made.type
    initializer = Recorded(made.ops, name)
    if quantized := _QUANTIZED.get(made.ops[-1].type):
        shape = as_shape(made.ops[-1].args.get("shape", ()))
        parameter = Parameter(name, shape, as_dtype(quantized), initializer, is_opaque=True)
    elif shape is None or None in shape or dtype is None:  # A reader, or an unknown fill.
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
        parameter = manifest.with_derived_ties(parameter, entry)
    for taken in parameter.names:
        if taken in model.registry or parameter.names.count(taken) > 1:
            raise FormatError(f"Its table of parameters gives the name {taken!r} twice.")
    requests = [
        Request(known, (), site, parameter.shape, event="loaded") for known in parameter.names
    ]
    model.adopt(parameter._replace(requests=tuple(requests)), frozen=bool(entry and entry.frozen))


def _link_masters(model: ModelHelper) -> None:
    registry = model.registry
    for master in [blob for blob in registry.blobs.values() if blob.role is Role.MASTER]:
        owner = registry[master.owner or ""]
        if (owner.shape, owner.dtype.name, master.dtype) != (master.shape, "float16", FLOAT32):
            raise FormatError(f"{master.name!r} cannot be the master of {owner.name!r}.")
        half, original = (
            Half(inner) if isinstance(inner, Initializer) else None
            for inner in (master.initializer, master.original)
        )
        assert half is not None
        registry.declare(owner._replace(master=master.name, initializer=half, original=original))


def _check_adapters(model: ModelHelper, graph: Graph) -> None:
    """A reparameterized weight has its adapters, and only its definition reads them."""
    registry = model.registry
    read = {name for op in graph.ops if not derived.is_definition(op) for name in op.inputs}
    for weight in [p for p in registry.values() if p.reparameterization]:
        assert weight.reparameterization is not None
        rows, *columns = (dim or 0 for dim in weight.shape or (0,))
        found = [registry[name].shape for name in weight.adapters if name in registry]
        if not columns or found != list(weight.reparameterization.shapes(rows, math.prod(columns))):
            raise FormatError(f"It lacks what {weight.reparameterization} adds to {weight.name!r}.")
        if not read.isdisjoint((weight.name, *weight.adapters)):
            raise FormatError(
                f"The predict net reads {weight.name!r} past its {weight.reparameterization}."
            )


def _add_operators(
    model: ModelHelper,
    predict: NetFile,
    versions: Versions,
    inputs: Mapping[str, TensorType],
    outside: list[str],
) -> None:
    graph, registry = predict.graph, model.registry
    ops = list(graph.ops)
    is_derived = any(p.views or p.reparameterization for p in registry.values())
    if predict.manifest:
        ops = derived.restored(ops) if is_derived else ops
        ops = manifest.with_aliases(ops, predict.manifest, registry)
    ops = [op for op in ops if not (is_derived and derived.is_definition(op))]
    ops = list(with_captures(ops, outside))
    known = {*versions.final, *inputs, *registry.blobs}
    outputs = tuple(name for name in dict.fromkeys(graph.outputs) if name in known)
    if graph.outputs and not outputs:
        raise FormatError(f"No operator computes its outputs, {listing(graph.outputs)}.")
    model.adopt_graph(replace(graph, ops=tuple(ops), outputs=outputs), inputs)
    if all(op.type in OPERATORS for op in ops):  # Any other net loads just to be looked at.
        infer_blobs(model.net.ops, {**inputs, **model.net.stored_types()})
