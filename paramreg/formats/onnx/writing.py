"""The ONNX file, and the file of external data beside it."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper

from paramreg.arrays import STRING, raw_bytes
from paramreg.checkpoints.files import PathLike, replacing
from paramreg.errors import ParamregError, ShapeError
from paramreg.formats.onnx.builder import IR_VERSION, OPSET, Body, Node
from paramreg.formats.onnx.translation import Program
from paramreg.graph import Array, DType, TensorType
from paramreg.registry import Parameter
from paramreg.registry.values import Snapshot, whole_value
from paramreg.runtime import Workspace

#: Protobuf reads no message of 2 GiB. The margin is for the fields around the values.
INLINE_LIMIT = 2**31 - 2**20
#: Smaller tensors stay in the model, where shape inference can read them.
_LEAST_EXTERNAL = 1024
#: External tensors start at page boundaries, so that runtimes can map them.
_PAGE = 4096
_TYPE_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "object": "STRING"}


def write(path: PathLike, program: Program, parameters: Sequence[Parameter], ws: Workspace) -> None:
    """Write `program` with one initializer per parameter, reading one value at a time."""
    values = ws.snapshot()
    model = _checked_model(program, parameters)
    initializers = model.graph.initializer
    with replacing(path) as file:
        if model.ByteSize() + sum(parameter.nbytes for parameter in parameters) <= INLINE_LIMIT:
            for parameter in parameters:
                _fill(initializers.add(name=parameter.name), _value(parameter, values))
            file.write(model.SerializeToString())
            return
        location = f"{Path(path).name}.data"
        with replacing(Path(path).with_name(location)) as data:
            for parameter in parameters:
                tensor = initializers.add(name=parameter.name)
                _fill_outside(tensor, _value(parameter, values), data, location)
            file.write(model.SerializeToString())
            file.flush()


def _checked_model(program: Program, parameters: Sequence[Parameter]) -> onnx.ModelProto:
    """The model without initializers, after the checker has seen it with inputs in their place."""
    inputs = program.inputs | {parameter.name: parameter.type for parameter in parameters}
    graph = helper.make_graph(
        [_node(node, program.names) for node in program.nodes],
        program.name,
        [_declaration(name, kind) for name, kind in inputs.items()],
        [_declaration(name, kind) for name, kind in program.outputs.items()],
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="paramreg",
        producer_version=version("paramreg"),
    )
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ParamregError(f"ONNX cannot express {program.name!r}: {cause}") from None
    del model.graph.input[len(program.inputs) :]
    noted: dict[str, object] = {
        "aliases": {n: p.name for p in parameters for n in p.aliases if n not in p.views},
        "tags": {p.name: sorted(p.tags) for p in parameters},
    }
    if views := {n: [p.name, view.to_data()] for p in parameters for n, view in p.views.items()}:
        noted["views"] = views
    if adapters := {name: repr(p.reparameterization) for p in parameters for name in p.adapters}:
        noted["adapters"] = adapters
    helper.set_model_props(model, {f"paramreg.{key}": json.dumps(noted[key]) for key in noted})
    return model


def _node(node: Node, names: dict[int, str]) -> onnx.NodeProto:
    inputs = ["" if number is None else names[number] for number in node.inputs]
    outputs = [names[number] for number in node.outputs]
    attributes = {name: _attribute(value, names) for name, value in node.attributes.items()}
    return helper.make_node(node.kind, inputs, outputs, name=outputs[0], **attributes)


def _attribute(value: Any, names: dict[int, str]) -> Any:
    if isinstance(value, Body):
        inputs, outputs = (
            [_declaration(names[x.number], TensorType(x.known_shape, x.dtype)) for x in side]
            for side in (value.inputs, value.outputs)
        )
        nodes = [_node(node, names) for node in value.nodes]
        return helper.make_graph(nodes, "body", inputs, outputs)
    if isinstance(value, np.ndarray):
        tensor = TensorProto()
        _fill(tensor, value)
        return tensor
    return _type_code(value) if isinstance(value, np.dtype) else value


def _declaration(name: str, kind: TensorType) -> onnx.ValueInfoProto:
    """Each free dimension gets a symbol of its own, since nothing says that two are equal."""
    dims = [f"{name}_dim{i}" if dim is None else dim for i, dim in enumerate(kind.shape or ())]
    return helper.make_tensor_value_info(
        name, _type_code(np.dtype(kind.dtype)), None if kind.shape is None else dims
    )


def _type_code(dtype: DType) -> int:
    name = _TYPE_NAMES.get(dtype.name, dtype.name.upper().replace("_", ""))
    codes = dict(TensorProto.DataType.items())
    if name not in codes:
        raise ParamregError(f"ONNX has no dtype {dtype}.")
    return int(codes[name])


def _value(parameter: Parameter, values: Snapshot) -> Array:
    value = whole_value(values, parameter.name)
    if (found := TensorType.of(value)) != parameter.type:
        raise ShapeError(
            f"{parameter.name!r} is {parameter.type}, but the workspace holds {found}."
        )
    return value


def _describe(tensor: TensorProto, value: Array) -> None:
    tensor.data_type = _type_code(value.dtype)
    tensor.dims.extend(value.shape)


def _fill(tensor: TensorProto, value: Array) -> None:
    _describe(tensor, value)
    if value.dtype == STRING:
        tensor.string_data.extend(s.encode() if isinstance(s, str) else s for s in value.flat)
    else:
        tensor.raw_data = value.tobytes()


def _fill_outside(tensor: TensorProto, value: Array, data: BinaryIO, location: str) -> None:
    if value.nbytes < _LEAST_EXTERNAL or value.dtype == STRING:
        _fill(tensor, value)
        return
    _describe(tensor, value)
    data.write(bytes(-data.tell() % _PAGE))
    tensor.data_location = TensorProto.EXTERNAL
    for key, entry in {"location": location, "offset": data.tell(), "length": value.nbytes}.items():
        tensor.external_data.add(key=key, value=str(entry))
    data.write(raw_bytes(value).data)
