"""The initializers of an ONNX model. Those in files of external data are mapped."""

import functools
import json
import math
import mmap
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from paramreg.arrays import STRING, Array, DType, as_dtype, as_shape, raw_bytes
from paramreg.checkpoints import files, storage
from paramreg.checkpoints.records import Bytes
from paramreg.checkpoints.storage import Unreadable
from paramreg.checkpoints.stored import Stored, Table
from paramreg.errors import FormatError

# The field of the IR version, and the tag of a later field of a model.
_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_NAMES = {"FLOAT": "float32", "DOUBLE": "float64", "STRING": "object"}


def is_onnx(data: Bytes) -> bool:
    """Whether the data starts like an ONNX model."""
    return _START.match(data[:3]) is not None


def _parse(path: Path) -> Any:
    """The `ModelProto` of a file, without its external data."""
    with files.reading(path):
        try:
            import onnx
        except ImportError:
            raise FormatError("It is an ONNX model. To read it: pip install onnx") from None
        model = onnx.ModelProto.FromString(path.read_bytes())
        if not model.HasField("graph") or not model.opset_import:
            raise FormatError("It is an ONNX model that is cut short.")
    return model


def _graphs(graph: Any) -> Iterator[Any]:
    """A graph, and those within its branches and loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _graphs(inner)


def _initializers(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each initializer with a name of its own and its graph. Two branches may use one name."""
    counts: Counter[str] = Counter()
    for graph in _graphs(model.graph):
        for tensor in graph.initializer:
            if isinstance(name := tensor.name, bytes):
                raise FormatError(f"The name {name[:40]!r} is not UTF-8 text.")
            counts[name] += 1
            yield name if counts[name] == 1 else f"{name}#{counts[name]}", graph, tensor


def _external(model: Any) -> list[Any]:
    """The initializers and the constants of nodes whose values are in other files."""
    graphs = list(_graphs(model.graph))
    nodes = [node for holder in (*graphs, *model.functions) for node in holder.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [t for node in nodes for a in node.attribute for t in (a.t, *a.tensors)]
    return [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]


def data_files(path: Path) -> set[Path]:
    """The files of a model's external data."""
    entries = (entry for tensor in _external(_parse(path)) for entry in tensor.external_data)
    return {path.parent / str(entry.value) for entry in entries if entry.key == "location"}


def read(path: Path) -> tuple[dict[str, Stored], Table]:
    """The initializers, with the ties and tags that `export_onnx` notes."""
    model, mapped = _parse(path), functools.cache(files.mapped)
    with files.reading(path):
        tensors = {name: _stored(path, tensor, mapped) for name, _, tensor in _initializers(model)}
        noted = {str(entry.key): entry.value for entry in model.metadata_props}
        parts = [
            f"{json.dumps(part)}:{noted[f'paramreg.{part}']}"
            for part in ("aliases", "tags", "views", "adapters")
            if f"paramreg.{part}" in noted
        ]
        table = Table.from_json("{" + ",".join(['"version":2', *parts]) + "}")
    # Optimizers of ONNX files drop and rename initializers, and keep the metadata.
    table.aliases = {alias: name for alias, name in table.aliases.items() if name in tensors}
    table.views = {alias: view for alias, view in table.views.items() if view.root in tensors}
    return tensors, table


def _stored(path: Path, tensor: Any, mapped: Callable[[Path], Bytes]) -> Stored:
    shape, codes = tuple(tensor.dims), tensor.DataType
    as_shape(shape)
    code = codes.Name(tensor.data_type) if tensor.data_type in codes.values() else "unknown"
    kind = _NAMES.get(code, code.lower().replace("float8", "float8_"))
    is_packed = re.fullmatch(r"u?int[1-7]|float[1-7]e.*|undefined|unknown", kind)
    if is_packed or storage.kind_of(kind) is None:
        why = f"{tensor.name!r} has the dtype {code}, which numpy cannot hold."
        return Unreadable(path, why, kind).stored(shape)
    dtype = as_dtype(kind)
    if tensor.data_location != tensor.EXTERNAL or dtype == STRING:
        return Stored(shape, dtype, functools.partial(_inline, path, tensor, dtype))
    place = {entry.key: str(entry.value) for entry in tensor.external_data}
    location, offset = Path(place.get("location", "")), place.get("offset", "0")
    if location.anchor or ".." in location.parts or "\0" in str(location):
        raise FormatError(f"{tensor.name!r} is in {str(location)!r}, outside the model's folder.")
    data, size = mapped(path.parent / location), math.prod(shape) * dtype.itemsize
    if not re.fullmatch("[0-9]{1,19}", offset) or int(offset) + size > len(data):
        raise FormatError(f"{tensor.name!r} lies beyond the end of {location}, which is cut short.")
    if place.get("length", str(size)) != str(size):
        raise FormatError(f"The values of {tensor.name!r} do not fit its shape, {shape}.")
    return Stored(shape, dtype, functools.partial(storage.view, data, int(offset), shape, dtype))


def _inline(path: Path, tensor: Any, dtype: DType) -> Array:
    from onnx import numpy_helper

    try:
        if dtype == STRING:
            return np.array(list(tensor.string_data), STRING).reshape(tensor.dims)
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(tensor.dims)
        if dtype.type.__module__ != "numpy":  # Their bits, which old versions of onnx misread.
            bits = np.array(tensor.int32_data).astype(f"u{dtype.itemsize}")
            return bits.view(dtype).reshape(tensor.dims)
        return np.asarray(numpy_helper.to_array(tensor))
    except ValueError:
        raise files.located(path, f"The values of {tensor.name!r} do not fit its shape.") from None


def write_without_copies(
    source: Path, target: Path, duplicates: Iterable[tuple[Sequence[str], Sequence[str]]]
) -> None:
    """Write a model in which a node makes each duplicate from the first initializer of its group.

    Each group comes with those of its names that are transposed. External data goes to one file
    beside the target.
    """
    from onnx import helper

    model = _parse(source)
    main = model.graph
    graph_of = {name: (graph, tensor) for name, graph, tensor in _initializers(model)}
    for (first, *others), transposed in duplicates:
        home, kept = graph_of[first]
        if home is not main:  # Every branch sees the main graph's.
            others, kept = [first, *others], main.initializer.add()
            kept.CopyFrom(graph_of[first][1])
            kept.name = f"{first}/shared"
        for name in others:
            graph, tensor = graph_of[name]
            kind = "Transpose" if name in transposed else "Identity"
            graph.node.insert(0, helper.make_node(kind, [kept.name], [tensor.name]))
            for entries in (graph.input, graph.initializer):
                for place in [i for i, entry in enumerate(entries) if entry.name == tensor.name]:
                    del entries[place]
    outside = _external(model)
    mapped, location = functools.cache(files.mapped), f"{target.name}.data"
    with files.replacing(target) as file, ExitStack() as stack:
        data = stack.enter_context(files.replacing(target.with_name(location))) if outside else file
        for tensor in outside:
            stored = _stored(source, tensor, mapped)
            data.write(bytes(-data.tell() % mmap.PAGESIZE))
            del tensor.external_data[:]
            where = {"location": location, "offset": data.tell(), "length": storage.nbytes(stored)}
            for key, value in where.items():
                tensor.external_data.add(key=key, value=str(value))
            for block in storage.blocks(stored.load()):
                data.write(raw_bytes(block).data)
        file.write(model.SerializeToString())
