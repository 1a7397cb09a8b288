"""Compiled loops for the gradients of convolution with one input channel per group.

They work on the slabs of `patches`, X padded. Each channel is flat, and is walked as lines: a
line is a stretch of the output that is contiguous in the input too, or evenly spaced there.
Indices are unsigned, which spares the check for negative ones and lets the loops vectorize.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.ops import jit
from paramreg.ops.vision.geometry import Axis


def suits(x: Array, w: Array, groups: int) -> bool:
    """Whether the convolution is depthwise, and worth a compiled loop."""
    return groups > 1 and w.shape[1] == 1 and jit.worthwhile(x, w)


def add_weight_gradient(x: Array, dw: Array, dy: Array, axes: Sequence[Axis]) -> None:
    """Add the gradient for the weights to the contiguous array `dw`."""
    _add_weights(*_operands(x, dw, dy, axes))


def add_input_gradient(dx: Array, w: Array, dy: Array, axes: Sequence[Axis]) -> None:
    """Add the gradient for the input to `dx`."""
    _add_inputs(*_operands(dx, w, dy, axes))


def _operands(x: Array, w: Array, y: Array, axes: Sequence[Axis]) -> tuple[Any, ...]:
    """The arrays made flat; where each tap and line starts in `x`; the step within a line."""
    images = x.shape[-1]
    taps = starts = np.zeros(1, np.intp)
    step = 1
    for i, (axis, size) in enumerate(zip(axes, y.shape[2:])):
        pitch = math.prod(x.shape[3 + i :])
        offsets = max(-axis.head, 0) + np.arange(axis.kernel) * axis.dilation
        taps = np.add.outer(taps, offsets * pitch).ravel()
        if i < len(axes) - 1 or (images > 1 and axis.stride > 1):
            starts = np.add.outer(starts, np.arange(size) * axis.stride * pitch).ravel()
        else:
            step = axis.stride
    return (
        x.reshape(*x.shape[:2], -1),
        np.ascontiguousarray(w).reshape(len(w), len(taps)),
        y.reshape(*y.shape[:2], len(starts), math.prod(y.shape[2:]) // max(len(starts), 1)),
        taps.astype(np.uintp),
        starts.astype(np.uintp),
        np.uintp(step),
    )


@jit.loop
def _add_weights(x: Array, dw: Array, dy: Array, taps: Array, starts: Array, step: Any) -> None:
    for slab, feature in np.ndindex(dy.shape[:2]):
        inputs, outputs = x[slab, feature * x.shape[1] // len(dw)], dy[slab, feature]
        for tap in range(len(taps)):
            for line in range(len(starts)):
                at, total = starts[line] + taps[tap], np.float32(0)
                for i in range(np.uintp(dy.shape[3])):
                    total += outputs[line, i] * inputs[at + step * np.uintp(i)]
                dw[feature, tap] += total


@jit.loop
def _add_inputs(dx: Array, w: Array, dy: Array, taps: Array, starts: Array, step: Any) -> None:
    for slab, feature in np.ndindex(dy.shape[:2]):
        inputs, outputs = dx[slab, feature * dx.shape[1] // len(w)], dy[slab, feature]
        for tap in range(len(taps)):
            weight = w[feature, tap]
            for line in range(len(starts)):
                at = starts[line] + taps[tap]
                for i in range(np.uintp(dy.shape[3])):
                    inputs[at + step * np.uintp(i)] += weight * outputs[line, i]
