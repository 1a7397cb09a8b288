"""What all layers do: claim a name, size themselves by their input, and create parameters."""

from collections.abc import Sequence
from typing import Any

from paramreg import init
from paramreg.arrays import FLOAT16, FLOAT32, count, is_float
from paramreg.errors import ParamregError, ShapeError, SharingError, call_site, warn
from paramreg.graph import DType, Shape
from paramreg.init import Initializer
from paramreg.model import BlobReference, ModelHelper
from paramreg.model.blob import full_name, name_in
from paramreg.registry import ParameterTags, ParameterType

XAVIER, ZEROS, ONES = init.Xavier(), init.Constant(0.0), init.Constant(1.0)


class Layer:
    """One call of a layer function, as a `with` block that is all or nothing."""

    def __init__(self, model: ModelHelper, x: str, name: str, reuse: bool | None) -> None:
        if not isinstance(model, ModelHelper):
            raise ParamregError(f"A layer takes the model first, not a {type(model).__name__}.")
        net = self.net = model.net
        self.model, self.name, self._reuse = model, full_name(name), reuse
        source = name_in(net, x)
        self.x = x if isinstance(x, BlobReference) else BlobReference(source)
        self._shape, dtype = net.type_of(source)
        #: The dtype that the layer computes in.
        self.dtype: DType = dtype if dtype is not None and is_float(dtype) else FLOAT32

    def __enter__(self) -> "Layer":
        sites, site = self.model.layer_sites, call_site()
        if self.name in sites and not self._reuse:
            raise SharingError(
                f"The layer name {self.name!r} at {site} was already used at "
                f"{sites[self.name]}. Rename one, or pass reuse=True to share their parameters."
            )
        self._transaction = self.model.transaction()
        self._transaction.__enter__()
        sites.setdefault(self.name, site)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._transaction.__exit__(*failure)

    @property
    def shape(self) -> Shape:
        """The input's shape, whose rank must be known."""
        if self._shape is None:
            raise ShapeError(
                f"The layer {self.name!r} cannot tell the shape of {self.x!r}. Declare the "
                "model's inputs (load_nets takes input_shapes=), or Reshape it."
            )
        return self._shape

    def size(self, axis: int, *, onwards: bool = False) -> int:
        """The input's size on one axis, or on all from that one."""
        shape = self.shape
        if not -len(shape) <= axis < len(shape):
            raise ShapeError(
                f"The layer {self.name!r} needs axis {axis} of {self.x!r}, which has the shape "
                f"{shape}."
            )
        size = count(shape[axis:]) if onwards else shape[axis]
        if size is None:
            raise ShapeError(
                f"The layer {self.name!r} takes its size from axis {axis}{' onwards' * onwards} "
                f"of {self.x!r}, but that is free in {shape}."
            )
        return size

    def channels(self, order: str) -> int:
        """The input's number of channels."""
        return self.size(-1 if order == "NHWC" else 1)

    def declare(
        self,
        suffix: str,
        shape: Shape,
        tag: str,
        initializer: Initializer | None,
        default: Initializer,
        param_type: ParameterType | None = None,
    ) -> BlobReference:
        """The parameter `<name>_<suffix>`, in its own dtype."""
        dtype: DType | None = self.dtype
        if dtype == FLOAT16 and tag != ParameterTags.COMPUTED:
            default = init.Half(default)
        is_converted = isinstance(initializer, init.Given) and initializer.dtype != FLOAT16
        if not is_converted and (dtype == FLOAT32 or getattr(initializer, "master", None)):
            dtype = None
        name = BlobReference(f"{self.name}_{suffix}")
        known = self.model.registry.blobs.get(name.name) if self._reuse is None else None
        is_loaded = known and known.requests and known.requests[0].event == "loaded"
        if is_loaded and tag == ParameterTags.WEIGHT and name in self.net.builder.registered():
            warn(
                f"The layer {self.name!r} shares {name.name!r} with the loaded net. Rename it for "
                "weights of its own, or pass reuse=True."
            )
        return self.model.create_param(
            name,
            shape,
            initializer,
            tag,
            default_initializer=default,
            dtype=dtype,
            param_type=param_type,
            reuse=self._reuse,
        )

    def computing(self, blob: BlobReference) -> BlobReference:
        """A parameter in the dtype that the layer computes in."""
        dtype = self.model.registry[blob].dtype
        if dtype == self.dtype:
            return blob
        is_half = (dtype, self.dtype) == (FLOAT16, FLOAT32)
        converted: BlobReference = (
            self.net.HalfToFloat(blob) if is_half else self.net.Cast(blob, to=self.dtype)
        )
        return converted

    def weight(
        self,
        suffix: str,
        shape: Shape,
        initializer: Initializer | None,
        default: Initializer = XAVIER,
    ) -> BlobReference:
        """A WEIGHT, ready to compute with."""
        return self.computing(
            self.declare(suffix, shape, ParameterTags.WEIGHT, initializer, default)
        )

    def bias(self, shape: Shape, initializer: Initializer | None) -> BlobReference:
        """The BIAS `<name>_b`, ready to compute with."""
        return self.computing(self.declare("b", shape, ParameterTags.BIAS, initializer, ZEROS))

    def output(self, kind: str, inputs: Sequence[str], **args: Any) -> BlobReference:
        """Add the layer's last operator, whose output takes the layer's name."""
        name = BlobReference(self.net.unused_name(self.name))
        result: BlobReference = self.net.add(kind, inputs, [name], **args)
        return result
