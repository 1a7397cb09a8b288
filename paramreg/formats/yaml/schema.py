"""The JSON Schema of model files, derived from the loader's own tables.

`model.schema.json` beside this module is the output of `paramreg schema`.
"""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from paramreg.formats.yaml import steps, values

Schema = dict[str, Any]

_NAME: Schema = {"type": ["string", "number", "boolean"]}
_VARIABLE: Schema = {"type": "string", "pattern": r"\$"}
_OPERATOR_NAME = "^[A-Z]"


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _table(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def _record(properties: Mapping[str, Schema], required: Iterable[str] = ()) -> Schema:
    closed = {"type": "object", "properties": dict(properties), "additionalProperties": False}
    return closed | ({"required": list(required)} if required else {})


_KEYS: dict[str, tuple[Schema, str]] = {
    "name": (_NAME, "Its name."),
    "seed": (_ref("integer"), "Decides the parameters' first values."),
    "vars": ({"type": "object"}, "Values that $name stands for."),
    "inputs": (_table(_either(_ref("shape"), _ref("input"))), "The blobs that are fed."),
    "params": (_table(_either(_ref("shape"), _ref("param"))), "Explicit parameters."),
    "share": (
        _table(_either(_ref("target"), {"type": "null"})),
        "Sharing rules: {source: target}.",
    ),
    "blocks": (_table(_either(_ref("steps"), _ref("block"))), "Named lists of steps."),
    "steps": (_ref("steps"), "Layers, operators, blocks and groups, in order."),
    "outputs": (_ref("names"), "The blobs that the model gives."),
    "in": (_ref("names"), "What it reads; by default, the result of the step before."),
    "out": (_ref("names"), "Names for its results."),
    "scope": (_NAME, "The name scope of its steps."),
    "repeat": (_either(_ref("integer"), {"type": "array"}), "A count, or a list of values."),
    "as": (_NAME, "The variable that repeat sets; i by default."),
    "each": (_table(_NAME), "{name: blob}: each turn gets one slice along axis 1."),
    "carry": (_either(_ref("names"), {"type": "object"}), "Names that pass to the next turn."),
    "collect": (_NAME, "A blob that stacks the turns' results on axis 1."),
    "shape": (_ref("shape"), "Its dimensions; null is a free one."),
    "dtype": (_NAME, "Such as float32 or int64."),
    "init": (_ref("initializer"), "What makes its first value."),
    "tags": (_ref("names"), "WEIGHT, BIAS, COMPUTED, or tags of your own."),
    "param_type": (_NAME, "DENSE or SPARSE."),
    "reuse": (_ref("truth"), "Demands an existing parameter, or a new one."),
}
_BY_READER: dict[values.Reader, Schema] = {
    values.integer: _ref("integer"),
    values.number: _ref("number"),
    values.truth: _ref("truth"),
    values.text: _NAME,
    values.initializer: _ref("initializer"),
}


def _keys(names: Iterable[str]) -> dict[str, Schema]:
    return {name: _ref(f"key-{name}") for name in names}


def _layer(function: Any) -> Schema:
    readers, required = values.signature(function, 3)
    arguments = {name: _BY_READER.get(reader, {}) for name, reader in readers.items()}
    record = _record(
        _keys(steps.CALL_KEYS) | arguments, ["name", *(n for n in required if n != "state")]
    )
    return {"description": (inspect.getdoc(function) or "").splitlines()[0], **record}


def describe() -> Schema:
    """The schema. It leaves the arguments of operators and blocks open: users add their own."""
    calls = {name: _layer(function) for name, function in steps.LAYERS.items()}
    declared = {}
    for kind, keys in steps.DECLARATIONS.items():
        calls[kind] = _record(_keys(["name", *keys]), ["name", "shape"])
        declared[kind] = _record(_keys(keys), ["shape"])
    open_call = {"type": ["object", "null"], "properties": _keys(steps.CALL_KEYS)}
    one_key = {"type": "object", "minProperties": 1, "maxProperties": 1}
    maker = _either(
        {"enum": list(values.INITIALIZERS)}, {"type": "string", "pattern": _OPERATOR_NAME}
    )
    integer = {"type": "string", "pattern": r"^[-+]?[0-9_]+([eE]\+?[0-9]+)?$"}
    definitions = {
        "integer": _either({"type": "integer"}, integer, _VARIABLE),
        "number": _either(
            {"type": "number"}, {"type": "string", "pattern": r"^[-+.0-9]"}, _VARIABLE
        ),
        "truth": _either({"enum": [True, False, 0, 1, "yes", "no", "on", "off"]}, _VARIABLE),
        "names": _either(_NAME, _list(_NAME)),
        "shape": _either(
            _ref("integer"), _list(_either(_ref("integer"), {"enum": [None, "None"]}))
        ),
        "initializer": _either(
            maker, one_key | {"propertyNames": maker}, _list(_ref("initializer")), _VARIABLE
        ),
        "target": _either(
            _NAME,
            _record({"transposed": _ref("target")}, ["transposed"]),
            _record(
                rows := {"rows": _ref("target"), "start": _ref("integer"), "stop": _ref("integer")},
                rows,
            ),
        ),
        "steps": _list(_either(_NAME, _ref("steps"), _ref("group"), _ref("call")))
        | {"minItems": 1},
        "group": _record(_keys(steps.GROUP_KEYS), ["steps"]),
        "call": one_key | {"properties": calls, "additionalProperties": open_call},
        "block": _record(_keys(steps.BLOCK_KEYS) | {"inputs": _ref("names")}, ["steps"]),
        **declared,
        **{f"key-{k}": {"description": text, "allOf": [s]} for k, (s, text) in _KEYS.items()},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "paramreg model",
        **_record(_keys(steps.MODEL_KEYS), ["steps"]),
        "definitions": definitions,
    }
