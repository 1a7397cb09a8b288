"""One model's view of a parameter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paramreg.arrays import FLOAT32, as_dtype
from paramreg.errors import ParamregError
from paramreg.graph import DType, GradientSlice, Shape
from paramreg.init.base import init_ops
from paramreg.model.blob import BlobReference
from paramreg.model.builder import NetBuilder
from paramreg.model.net import Net, net_of
from paramreg.registry import Parameter, ParameterType

if TYPE_CHECKING:
    from paramreg.model.helper import ModelHelper


class _Copies(Mapping[DType, BlobReference]):
    """Blobs by dtype, in any spelling of it."""

    def __init__(self, blobs: dict[DType, BlobReference]) -> None:
        self._blobs = blobs

    def __getitem__(self, dtype: Any) -> BlobReference:
        return self._blobs[as_dtype(dtype)]

    def __iter__(self) -> Iterator[DType]:
        return iter(self._blobs)

    def __len__(self) -> int:
        return len(self._blobs)

    def __repr__(self) -> str:
        return repr({dtype.name: blob for dtype, blob in self._blobs.items()})


@dataclass(frozen=True, repr=False)
class ParameterInfo:
    """A parameter as one model sees it. It follows later requests, ties and gradients."""

    _model: "ModelHelper"
    _name: str

    @property
    def _declaration(self) -> Parameter:
        return self._model.registry[self._name]

    @property
    def param_id(self) -> int:
        """Its number in the registry, in order of creation."""
        return self._model.registry.numbers[self.name]

    @property
    def name(self) -> str:
        """The canonical name."""
        return self._declaration.name

    @property
    def blob(self) -> BlobReference:
        """The canonical blob."""
        return BlobReference(self.name, self._model.net)

    @property
    def shape(self) -> Shape:
        """The shape."""
        return self._declaration.shape

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._declaration.size

    @property
    def dtype(self) -> DType:
        """The numpy dtype."""
        return self._declaration.dtype

    @property
    def tags(self) -> frozenset[str]:
        """The tags of all requests together."""
        return self._declaration.tags

    @property
    def aliases(self) -> tuple[str, ...]:
        """Its other names, in the order in which they were first requested."""
        return tuple(self._declaration.aliases)

    @property
    def blob_copy(self) -> Mapping[Any, BlobReference]:
        """Its copies by dtype: `blob_copy["float32"]` is the master of an `init.Half`."""
        master = self._declaration.master
        return _Copies({FLOAT32: BlobReference(master, self._model.net)} if master else {})

    @property
    def grad(self) -> BlobReference | GradientSlice | None:
        """Its gradient from the model's latest `add_gradients` or `minimize`, if it got one."""
        return self._model.gradients.get(self.name)

    def grad_type(self) -> ParameterType | None:
        """Whether `grad` is dense or sparse; None without a gradient."""
        if self.grad is None:
            return None
        return ParameterType.SPARSE if isinstance(self.grad, GradientSlice) else ParameterType.DENSE

    def cloned_init_net(self) -> tuple[Net, BlobReference]:
        """A net that makes this parameter's first value alone, and the blob that it makes.

        The value has the very bits that the full init net gives. The blob has a name of its
        own, so running the net leaves the live parameter alone.
        """
        parameter, registry = self._declaration, self._model.registry
        name = f"param_{self.param_id}_{parameter.name}_init"
        blob, stream = f"{name}/{parameter.name}", parameter.stream_name or parameter.name
        ops = init_ops(parameter._replace(name=blob, stream_name=stream), registry.seed)
        if not ops:
            raise ParamregError(
                f"{parameter.name!r} is External: its value comes from outside, so it has no "
                "init net to clone."
            )
        net = net_of(NetBuilder(name, None, (blob,)))
        net.builder.extend(ops)
        return net, BlobReference(blob, net)

    def __repr__(self) -> str:
        parameter = self._declaration
        aliases = f", also {', '.join(parameter.aliases)}" if parameter.aliases else ""
        return f"<ParameterInfo {parameter.name}: {parameter.type}{aliases}>"
