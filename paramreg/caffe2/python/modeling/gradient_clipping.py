"""Clipping each dense gradient by itself."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from paramreg.caffe2.errors import Caffe2ValueError, require
from paramreg.caffe2.python import core
from paramreg.caffe2.python.modeling.net_modifier import NetModifier


@dataclass(eq=False)
class GradientClipping(NetModifier):
    """Clips gradients in place, "by_norm" or "by_value". It leaves sparse ones as they are."""

    L1_NORM = "l1_norm"
    L2_NORM = "l2_norm"
    BY_NORM = "by_norm"
    BY_VALUE = "by_value"

    grad_clip_method: str
    clip_norm_type: str = L2_NORM
    clip_threshold: float = 0.1
    #: The threshold is relative to the parameter's norm.
    use_parameter_norm: bool = False
    compute_norm_ratio: bool = False
    clip_max: float = 1
    clip_min: float = -1
    blobs_to_include: Iterable[Any] | None = None
    blobs_to_exclude: Iterable[Any] | None = None

    def __post_init__(self) -> None:
        for value, choices in (
            (self.grad_clip_method, (self.BY_NORM, self.BY_VALUE)),
            (self.clip_norm_type, (self.L1_NORM, self.L2_NORM)),
        ):
            require(value in choices, f"Clipping needs {' or '.join(choices)}, not {value!r}.")

    def modify_net(
        self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Any = None
    ) -> None:
        require(grad_map is not None, "Clipping needs grad_map, the gradient of each parameter.")
        grads = {str(param): grad for param, grad in grad_map.items()}
        included = grads if self.blobs_to_include is None else self.blobs_to_include
        names, excluded = list(map(str, included)), set(map(str, self.blobs_to_exclude or ()))
        for name in names:
            if name not in grads:
                raise Caffe2ValueError(f"{name!r} has no gradient to clip.")
        for name in names:
            grad = grads[name]
            if name in excluded or isinstance(grad, core.GradientSlice):
                continue
            if self.grad_clip_method == self.BY_VALUE:
                net.Clip([grad], [grad], max=float(self.clip_max), min=float(self.clip_min))
                continue
            norms = [self._norm(net, grad)]
            if self.use_parameter_norm:
                norms.append(self._norm(net, core.BlobReference(name)))
                if self.compute_norm_ratio:
                    net.Div(norms, [net.NextScopedBlob(f"{name}_norm_ratio")])
            net.ClipTensorByScaling([grad, *norms], [grad], threshold=float(self.clip_threshold))

    def _norm(self, net: core.Net, blob: Any) -> Any:
        p = 2 if self.clip_norm_type == self.L2_NORM else 1
        total = net.LpNorm([blob], net.NextScopedBlob(f"{blob}_l{p}_norm"), p=p)
        return net.Pow([total], exponent=0.5) if p == 2 else total
