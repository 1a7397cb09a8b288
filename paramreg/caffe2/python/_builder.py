"""The part of Caffe2's `Net` that adds operators and names blobs."""

import functools
import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from paramreg.caffe2.errors import Caffe2AssertionError, Caffe2KeyError, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python._blobs import (
    BlobReference,
    ScopedName,
    blob_name,
    scoped_names,
)
from paramreg.caffe2.python._body import Body
from paramreg.caffe2.python._operators import (
    require_in_scope,
    settings_of,
)
from paramreg.errors import did_you_mean
from paramreg.graph import Graph, Op
from paramreg.ops import OPERATORS, lookup
from paramreg.proto import convert

_CONSTANTS = {
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "bool": "GivenTensorBoolFill",
}


class Builder:
    """Adds operators to a net's body."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._reserved: set[str] = set()
        self._last_suffix: dict[str, int] = {}

    def Name(self) -> str:
        """The net's name, which no other net has."""
        return self._body.name

    __str__ = Name

    def Proto(self) -> Any:
        """The `NetDef`. From now on it is the net, so edits to it count."""
        return self._body.hand_out()

    def all_or_nothing(self) -> AbstractContextManager[None]:
        """A block whose operators are taken out of the net again if it fails."""
        return self._body.all_or_nothing()

    _net = property(Proto)

    def graph(self) -> Graph:
        """The net as it is now, without handing out its `NetDef`."""
        return self._body.graph()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(f"A Net has no attribute {op_type!r}.")
        if op_type not in OPERATORS:
            require_in_scope(op_type)
            lookup(op_type)
        add = vars(self)[op_type] = functools.partial(self._CreateAndAddToSelf, op_type)
        return add

    def _CreateAndAddToSelf(
        self, op_type: str, /, inputs: Any, outputs: Any = None, **kwargs: Any
    ) -> Any:
        """Add an operator. `outputs` is their names, their number, or None for one."""
        if outputs is None:
            outputs = self.NextName(op_type)
        elif type(outputs) is int:
            outputs = [self.NextName(op_type, place) for place in range(outputs)]
        names = scoped_names(outputs)
        self._body.add(op_type, scoped_names(inputs), names, settings_of(kwargs))
        if len(names) == 1:
            return BlobReference(names[0], self)
        return tuple([BlobReference(name, self) for name in names]) or None

    def extend_ops(self, new_ops: Iterable[Any]) -> None:
        """Append operators, each an `OperatorDef` or an `Op`."""
        self._body.extend([o if isinstance(o, Op) else convert.op_from_proto(o) for o in new_ops])

    _ExtendOps = extend_ops

    def insert_op_at_idx(self, op: Any, op_idx: int) -> None:
        """Insert an `OperatorDef`, and declare its blobs as external."""
        self._body.insert([(op_idx, convert.op_from_proto(op))])
        self._body.inputs.extend(op.input)
        self._body.outputs.extend(op.output)

    def Const(self, array: Any, blob_out: Any = None, dtype: Any = None) -> Any:
        """A blob with the given value. Floats become float32."""
        outputs = blob_out or 1
        if isinstance(array, bool):
            return self.ConstantFill([], outputs, dtype=caffe2_pb2.TensorProto.BOOL, value=array)
        value = np.array(array, dtype)
        kind = _CONSTANTS.get(value.dtype.name, "GivenTensorFill")
        if value.dtype.kind in "USO":
            kind = "GivenTensorStringFill"
        elif kind == "GivenTensorFill":
            value = value.astype(np.float32)
        return self._CreateAndAddToSelf(kind, [], outputs, shape=value.shape, values=value)

    # Blobs and their names.

    def BlobIsDefined(self, blob: object) -> bool:
        """Whether the blob is an external input or an operator's output."""
        return blob_name(blob) in self._body.defined()

    def UsesBlob(self, blob: object) -> bool:
        """Whether the blob is an external input or an operator's input."""
        name = blob_name(blob)
        return name in self._body.inputs or any(name in op.inputs for op in self.graph().ops)

    def UsedBlobNames(self) -> set[str]:
        """Every blob that the net mentions."""
        return {*self._body.versions().final, *self._body.inputs, *self._body.outputs}

    def GetBlobRef(self, blob_name: object) -> BlobReference:
        """A reference to a blob that the net defines."""
        if not self.BlobIsDefined(blob_name):
            hint = did_you_mean(str(blob_name), self._body.defined())
            raise Caffe2KeyError(f"The net {self} has no blob {str(blob_name)!r}.{hint}")
        return BlobReference(blob_name, self)

    def NextName(self, prefix: str | None = None, output_id: int | None = None) -> str:
        """A name that no blob has in the current name scope, without that scope."""
        defined = self._body.defined()
        if not prefix:
            base = f"{self}_blob_"
            number = self._last_suffix.get(base, -1) + 1
            number = next(
                n for n in itertools.count(number) if ScopedName(f"{base}{n}") not in defined
            )
            self._last_suffix[base] = number
            return f"{base}{number}"
        base, tail = f"{self}/{prefix}", "" if output_id is None else f":{output_id}"
        name = base + tail
        first = ScopedName(name)
        if first in defined:
            number = self._last_suffix.get(first, 2)
            while ScopedName(name := f"{base}_{number}{tail}") in defined:
                number += 1
            self._last_suffix[first] = number
        return name

    def NextBlob(self, prefix: object = "unnamed") -> BlobReference:
        """A reference that no blob has and no earlier call gave. It takes no name scope."""
        name = base = blob_name(prefix)
        numbers, defined = itertools.count(), self._body.defined()
        while name in self._reserved or name in defined:
            name = f"{base}_auto_{next(numbers)}"
        self._reserved.add(name)
        return BlobReference(name)

    def NextScopedBlob(self, prefix: str = "unnamed") -> BlobReference:
        """`NextBlob` inside the current name scope."""
        return self.NextBlob(ScopedName(prefix))

    # External inputs and outputs.

    def AddExternalInput(self, *inputs: object) -> Any:
        """Declare inputs by their full names. Gives one reference, or a list of several."""
        names, body = list(map(blob_name, inputs)), self._body
        require(names, "AddExternalInput needs at least one blob.")
        defined = body.defined()
        for name in names:
            if name in defined and name in body.inputs:
                raise Caffe2AssertionError(f"The net {self} already has the input {name!r}.")
        body.inputs.extend(names)
        defined.update(dict.fromkeys(names))
        references = [BlobReference(name, self) for name in names]
        return references[0] if len(references) == 1 else references

    def AddExternalOutput(self, *outputs: object) -> None:
        """Declare outputs by their full names."""
        for blob in outputs:
            require(self.BlobIsDefined(blob), f"The net {self} has no blob {str(blob)!r}.")
        self._body.outputs.extend(list(map(blob_name, outputs)))

    AddExternalInputs, AddExternalOutputs = AddExternalInput, AddExternalOutput

    def AddScopedExternalInputs(self, *inputs: str) -> Any:
        """Declare inputs inside the current name scope."""
        return self.AddExternalInput(*map(ScopedName, inputs))

    def AddScopedExternalOutputs(self, *outputs: str) -> None:
        """Declare outputs inside the current name scope."""
        self.AddExternalOutput(*map(ScopedName, outputs))

    @property
    def external_inputs(self) -> list[BlobReference]:
        """The declared inputs."""
        return [BlobReference(name, self) for name in self._body.inputs]

    @property
    def external_outputs(self) -> list[BlobReference]:
        """The declared outputs."""
        return [BlobReference(name, self) for name in self._body.outputs]

    def is_external_input(self, blob: object) -> bool:
        """Whether the blob is a declared input."""
        return blob_name(blob) in self._body.inputs
