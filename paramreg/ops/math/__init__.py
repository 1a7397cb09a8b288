"""Arithmetic, elementwise functions, matrix products and reductions."""

from paramreg.ops.math import (
    activations,
    arithmetic,
    comparisons,
    distances,
    elementwise,
    functions,
    linear,
    norms,
    ranking,
    rectifiers,
    reductions,
    sums,
)
