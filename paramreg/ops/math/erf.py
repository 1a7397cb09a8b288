"""The error function. numpy lacks it, and scipy's is too slow for a transformer's Gelu.

The coefficients are minimax fits on 0 < x ≤ 4, beyond which erf is 1 in float32.
"""

from typing import Any

import numpy as np

from paramreg.graph import Array
from paramreg.graph.types import FLOAT32, FLOAT64
from paramreg.ops import jit
from paramreg.ops.math.elementwise import blocks

# erf(x) ≈ x · P(x²) / Q(x²), highest powers first.
_P = np.array(
    [1.98674863e-6, 2.8456648e-4, 3.88342663e-3, 0.0531019915, 0.19354716, 1.12837914], FLOAT32
)
_Q = np.array([3.74198576e-5, 1.18558891e-3, 0.0152074158, 0.115350839, 0.50485926, 1], FLOAT32)
# erf(x) ≈ tanh(x · T(x²)), which takes numpy fewer passes. T is positive everywhere.
_T = (
    1.41896321e-7,
    -5.66907155e-6,
    8.76401205e-5,
    -6.197902e-4,
    -1.91826254e-4,
    0.102769055,
    1.12837927,
)


def erf(x: Array, scale: float = 1.0, *, gate: bool = False) -> Any:
    """erf(scale · x), or with `gate`, x · (1 + erf(scale · x)) / 2. `x` has at least one axis."""
    if x.dtype == FLOAT64:
        import scipy.special

        y = scipy.special.erf(x * scale)
        return x * (y + 1) / 2 if gate else y
    single = x.astype(FLOAT32, copy=False)
    y = np.empty_like(single)
    if jit.worthwhile(single) and single.strides == y.strides:
        flat = y.ravel("K"), jit.operand(single.ravel("K"))
        _rational(y.size, jit.parts(y.size), *flat, np.float32(scale), gate)
    else:
        for target, piece in blocks(y, single):
            _through_tanh(target, piece, scale, gate)
    return y.astype(x.dtype, copy=False)


def _through_tanh(y: Array, x: Array, scale: float, gate: bool) -> None:
    z = x * scale
    square = z * z
    np.multiply(square, _T[0], out=y)
    for coefficient in _T[1:-1]:
        y += coefficient
        y *= square
    y += _T[-1]
    y *= z
    np.tanh(y, out=y)
    if gate:
        y += 1
        y *= 0.5
        y *= x


@jit.shared
def _rational(start: int, stop: int, y: Array, x: Array, scale: Any, gate: bool) -> None:
    x, y = x[start:stop], y[start:stop]
    one, half, limit = np.float32(1), np.float32(0.5), np.float32(3.9)
    for i in range(x.size):
        z = x[i] * scale
        square = z * z
        p, q = _P[0], _Q[0]
        for k in range(1, 6):
            p = p * square + _P[k]
            q = q * square + _Q[k]
        value = min(z * p / q, one) if z > 0 else max(z * p / q, -one)
        value = one if z > limit else -one if z < -limit else value
        y[i] = x[i] * (half + half * value) if gate else value
