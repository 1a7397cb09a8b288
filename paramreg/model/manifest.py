"""The `Manifest` message, in which the registry travels with a net."""

import functools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError

from paramreg.arrays import as_dtype, as_shape
from paramreg.errors import FormatError, ShapeError
from paramreg.graph import Graph, Op, TensorType
from paramreg.passes import derived
from paramreg.proto import schema
from paramreg.registry import Parameter, Registry
from paramreg.registry.derived import Reparameterization, View

#: The argument of a `NetDef` that holds the manifest.
ARGUMENT = "paramreg"
#: A net without views and reparameterizations is written as version 1.
VERSION = 2


def describe(
    registry: Registry,
    blobs: Iterable[Parameter],
    inputs: Mapping[str, TensorType],
    ops: Sequence[Op],
    frozen: Collection[str] = (),
) -> bytes:
    """The serialized manifest of a net that uses these registered `blobs`."""
    frozen = set(map(registry.canonical, frozen))
    message, written = schema.Manifest(version=1), functools.cache(_type_message)
    for p in blobs:
        entry = message.parameters.add(name=p.name, tags=sorted(p.tags), type=written(p.type))
        if p.aliases:
            entry.aliases.extend(p.aliases)
        if p.only_aliased:
            entry.only_aliased = True
        if p.param_type:
            entry.param_type = p.param_type.name
        if p.role:
            entry.role = p.role
        if p.owner:
            entry.owner = p.owner
        if p.name in frozen:
            entry.frozen = True
        if p.views:
            entry.views = json.dumps({alias: view.to_data() for alias, view in p.views.items()})
        if p.reparameterization:
            entry.reparameterization = json.dumps(p.reparameterization.to_data())
        if p.views or p.reparameterization:
            message.version = VERSION
    for name, declared in inputs.items():
        message.inputs.add(name=name, type=written(declared))
    for index, op in enumerate(ops):
        for position, asked in enumerate(op.via):
            if asked != op.inputs[position].removesuffix(derived.MARK):
                message.alias_uses.add(op=index, input=position, alias=asked)
    return bytes(message.SerializeToString())


def attached(graph: Graph, described: bytes | None) -> Graph:
    """A net with its serialized manifest, if it has one."""
    return graph if described is None else replace(graph, args={**graph.args, ARGUMENT: described})


def _type_message(declared: TensorType) -> Any:
    message = schema.message_class("paramreg.Type")()
    if declared.dtype is not None:
        message.dtype = declared.dtype.name
    if declared.shape is None:
        message.unknown_rank = True
    else:
        message.dims.extend(-1 if dim is None else dim for dim in declared.shape)
    return message


def read(graph: Graph) -> Any:
    """The manifest of a net, or None if it has none."""
    stored = graph.args.get(ARGUMENT)
    if stored is None:
        return None
    try:
        data = stored if isinstance(stored, bytes) else stored.encode(errors="surrogateescape")
        message = schema.Manifest.FromString(data)
    except (DecodeError, AttributeError):
        raise FormatError("Its table of parameters is damaged.") from None
    if message.version > VERSION:
        raise FormatError(
            f"It has format version {message.version}, but this paramreg reads up to "
            f"{VERSION}. Upgrade paramreg."
        )
    texts = [message.model, *(use.alias for use in message.alias_uses)]
    for entry in (*message.parameters, *message.inputs):
        texts += [entry.name, entry.type.dtype]
    for entry in message.parameters:
        texts += [*entry.tags, *entry.aliases, entry.param_type, entry.owner]
    is_whole = message.version and message.IsInitialized()
    if not is_whole or not all(isinstance(text, str) for text in texts):
        raise FormatError("Its table of parameters is damaged.")
    return message


def types(message: Any) -> dict[str, TensorType]:
    """The declared type of each parameter and input."""
    return {entry.name: _read_type(entry.type) for entry in (*message.parameters, *message.inputs)}


def with_derived_ties(parameter: Parameter, entry: Any) -> Parameter:
    """A parameter with the views and the reparameterization that its entry gives it."""
    try:
        steps = json.loads(entry.views or "{}")
        views = {alias: View.from_data(parameter.name, steps[alias]) for alias in steps}
        for alias, view in views.items():
            parameter.aliases.index(alias), view.shape_of(parameter.shape)
        data = json.loads(entry.reparameterization or "null")
        how = data and Reparameterization.from_data(data)
    except (ValueError, TypeError, RecursionError, ShapeError):
        raise FormatError(f"Its table of parameters is damaged at {parameter.name!r}.") from None
    return parameter._replace(views=views, reparameterization=how or None)


def _read_type(message: Any) -> TensorType:
    shape = as_shape([None if dim == -1 else dim for dim in message.dims], free=True)
    return TensorType(
        None if message.unknown_rank else shape, as_dtype(message.dtype) if message.dtype else None
    )


def with_aliases(ops: Sequence[Op], message: Any, registry: Registry) -> list[Op]:
    """`ops` knowing again which inputs were requested under an alias, if edits left them so."""
    ops = list(ops)
    for use in message.alias_uses:
        if use.op < len(ops):
            op = ops[use.op]
            if op.inputs[use.input : use.input + 1] == (registry.canonical(use.alias),):
                via = list(op.via or op.inputs)
                via[use.input] = use.alias
                ops[use.op] = op._replace(via=tuple(via))
    return ops
