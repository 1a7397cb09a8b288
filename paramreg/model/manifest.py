"""The `Manifest` message, in which the registry travels with a net."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError

from paramreg.errors import FormatError
from paramreg.graph import Graph, Op, TensorType
from paramreg.graph.types import as_dtype, as_shape
from paramreg.params import Parameter, Registry
from paramreg.proto import schema, wire

#: The argument of a `NetDef` that holds the manifest.
ARGUMENT = "paramreg"
VERSION = 1

_Parameter, _Input, _Use = (
    schema.message_class(f"paramreg.{name}") for name in ("Parameter", "Input", "AliasUse")
)
_PARAMETERS, _INPUTS, _USES = wire.fields(schema.Manifest, "parameters inputs alias_uses")
_NAME, _ALIASES, _ONLY_ALIASED, _OWNER = wire.fields(_Parameter, "name aliases only_aliased owner")
_OP, _INPUT, _ALIAS = wire.fields(_Use, "op input alias")
_INPUT_NAME = wire.Field(_Input, "name")
_VIA = operator.attrgetter("via")
_at_input = functools.lru_cache(64)(_INPUT.integer)


def describe(
    registry: Registry,
    blobs: Iterable[Parameter],
    inputs: Mapping[str, TensorType],
    ops: Sequence[Op],
    frozen: Collection[str] = (),
) -> bytes:
    """The serialized manifest of a net that uses these registered `blobs`."""
    frozen = set(map(registry.canonical, frozen))
    # Most entries differ from an earlier one only in their names.
    known: dict[object, str] = {}
    pieces = [wire.encoded(schema.Manifest(version=VERSION))]
    for p in blobs:
        name = p.name
        key = (p.shape, p.dtype, p.is_opaque, p.tags, p.param_type, p.role, name in frozen)
        text = known.get(key) or known.setdefault(key, _unnamed(p, name in frozen))
        text = _NAME.text(name) + text
        if p.aliases:
            text += "".join(map(_ALIASES.text, p.aliases))
        if p.only_aliased:
            text += _ONLY_ALIASED.integer(1)
        if p.owner:
            text += _OWNER.text(p.owner)
        pieces.append(_PARAMETERS[len(text)] + text)
    for name, declared in inputs.items():
        if declared not in known:
            _write_type((entry := _Input()).type, declared)
            known[declared] = wire.encoded(entry)
        pieces.append(_INPUTS.nested(_INPUT_NAME.text(name) + known[declared]))
    for index, op in itertools.compress(enumerate(ops), map(_VIA, ops)):
        place, sources = _OP.integer(index), op.inputs
        for position, asked in enumerate(op.via):
            if asked != sources[position]:
                text = place + _at_input(position) + _ALIAS.text(asked)
                pieces.append(_USES[len(text)] + text)
    return wire.joined(pieces)


def attached(graph: Graph, described: bytes | None) -> Graph:
    """A net with its serialized manifest, if it has one."""
    return graph if described is None else replace(graph, args={**graph.args, ARGUMENT: described})


def _unnamed(parameter: Parameter, is_frozen: bool) -> str:
    entry = _Parameter(
        tags=sorted(parameter.tags),
        param_type=parameter.param_type and parameter.param_type.name,
        role=parameter.role or None,
        frozen=is_frozen or None,
    )
    _write_type(entry.type, parameter.type)
    return wire.encoded(entry)


def _write_type(message: Any, declared: TensorType) -> None:
    if declared.dtype is not None:
        message.dtype = declared.dtype.name
    if declared.shape is None:
        message.unknown_rank = True
    else:
        message.dims.extend(-1 if dim is None else dim for dim in declared.shape)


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
