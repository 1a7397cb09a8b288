"""The error function. numpy lacks it, and scipy's is too slow for a transformer's Gelu.

The coefficients are a minimax fit on 0 < x ≤ 4, beyond which erf is 1 in float32.
"""

from typing import Any

import numpy as np

from paramreg.arrays import FLOAT32, FLOAT64
from paramreg.graph import Array
from paramreg.ops.math.elementwise import blocks

# erf(x) ≈ tanh(x · T(x²)), highest powers first. T is positive everywhere.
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
