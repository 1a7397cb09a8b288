"""Matrix products: compiled ones if the `fast` extra is there, else those of BLAS.

After a product, OpenBLAS's threads spin for a tenth of a second, on the cores that compiled loops
need. So BLAS keeps only products that are too small to wake them, or that outlast that time.
"""

import numpy as np

from paramreg.graph import Array
from paramreg.graph.types import FLOAT32
from paramreg.ops import jit

_MOST_WORK = 1 << 34
#: Multiplications in a product take about this much less time than other work on an element.
_WORK_PER_ELEMENT = 32
_FEW_ROWS = 16


def suits_compiled(multiplications: int, *operands: Array) -> bool:
    """Whether to use `compiled.products`. Narrow products take the time of reading an operand."""
    work = max(multiplications // _WORK_PER_ELEMENT, operands[0].size >> 3, operands[1].size >> 3)
    is_large = multiplications and jit.worthwhile(*operands, work=work)
    return bool(is_large and not jit.is_left_to_blas.get() and jit.module("tiles").SUIT_PROCESSOR)


def product(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b`, plus `bias` in each row. Half precision, which BLAS lacks, goes through float32."""
    if a.itemsize == 2:
        y = product(a.astype(FLOAT32), b.astype(FLOAT32)).astype(a.dtype)
    elif (
        a.ndim > 1 < b.ndim
        and (work := a.size * b.shape[-1]) <= _MOST_WORK
        and suits_compiled(work, a, b)
    ):
        bias = None if bias is None else np.ascontiguousarray(bias, FLOAT32).reshape(b.shape[-1])
        return _compiled(a, b, bias)
    else:
        y = _for_blas(a) @ _for_blas(b)
    if bias is not None:
        y += bias
    return y


def _compiled(a: Array, b: Array, bias: Array | None) -> Array:
    multiply = jit.module("products").multiply
    if b.ndim == 2 and b.strides[0] == b.itemsize and len(a) < _FEW_ROWS and a.ndim == 2:
        transposed = np.empty((b.shape[1], len(a)), FLOAT32)  # Spares transposing all of B.
        multiply(b.T, a.T, transposed, row_bias=bias)
        return np.ascontiguousarray(transposed.T)
    if a.shape[:-2] != b.shape[:-2]:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    y = np.empty((*a.shape[:-1], b.shape[-1]), FLOAT32)
    if y.size:
        multiply(a, b, y, (a.ndim - 2, 1), column_bias=bias)
    return y


def _for_blas(x: Array) -> Array:
    """`x`, copied if neither matrix axis is contiguous: matmul would fall back to a slow loop."""
    return x if x.itemsize in x.strides[-2:] else np.ascontiguousarray(x)
