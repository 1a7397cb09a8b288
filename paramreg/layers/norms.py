"""Normalization layers. Each has a scale `<name>_s` and a bias `<name>_b`."""

from paramreg.graph import Shape
from paramreg.init import Initializer
from paramreg.layers.base import ONES, ZEROS, Layer
from paramreg.model import BlobReference, ModelHelper
from paramreg.registry import ParameterTags


def _affine(
    layer: Layer, shape: Shape, scale_init: Initializer | None, bias_init: Initializer | None
) -> list[BlobReference]:
    return [layer.x, layer.weight("s", shape, scale_init, ONES), layer.bias(shape, bias_init)]


def batch_norm(
    model: ModelHelper,
    x: str,
    name: str,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: bool = False,
    order: str = "NCHW",
    scale_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """Normalizes each channel over the batch.

    The running mean `<name>_rm` and variance `<name>_riv` are COMPUTED. Each run in training mode
    keeps the share `momentum` of them; `predict_net` normalizes by them.
    """
    with Layer(model, x, name, reuse) as layer:
        shape = (layer.channels(order),)
        inputs = _affine(layer, shape, scale_init, bias_init)
        inputs += [
            layer.declare(suffix, shape, ParameterTags.COMPUTED, None, start)
            for suffix, start in (("rm", ZEROS), ("riv", ONES))
        ]
        return layer.output(
            "SpatialBN", inputs, epsilon=epsilon, momentum=momentum, is_test=is_test, order=order
        )


def layer_norm(
    model: ModelHelper,
    x: str,
    name: str,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    scale_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """Normalizes each example over the axes from `axis` on."""
    with Layer(model, x, name, reuse) as layer:
        inputs = _affine(layer, (layer.size(axis, onwards=True),), scale_init, bias_init)
        axis %= len(layer.shape)
        return layer.output("LayerNorm", inputs, axis=axis, epsilon=epsilon, elementwise_affine=1)


def instance_norm(
    model: ModelHelper,
    x: str,
    name: str,
    *,
    epsilon: float = 1e-5,
    order: str = "NCHW",
    scale_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """Normalizes each channel of each example."""
    with Layer(model, x, name, reuse) as layer:
        inputs = _affine(layer, (layer.channels(order),), scale_init, bias_init)
        return layer.output("InstanceNorm", inputs, epsilon=epsilon, order=order)


def group_norm(
    model: ModelHelper,
    x: str,
    name: str,
    group: int,
    *,
    epsilon: float = 1e-5,
    order: str = "NCHW",
    scale_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    reuse: bool | None = None,
) -> BlobReference:
    """Normalizes each of `group` groups of channels of each example."""
    with Layer(model, x, name, reuse) as layer:
        inputs = _affine(layer, (layer.channels(order),), scale_init, bias_init)
        return layer.output("GroupNorm", inputs, group=group, epsilon=epsilon, order=order)
