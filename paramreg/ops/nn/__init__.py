"""Normalizations, softmax, losses and the other parts of a neural network."""

from paramreg.ops.nn import (
    affine,
    batch_norm,
    cross_entropy,
    dropout,
    fused,
    local_response,
    logistic,
    losses,
    normalization,
    recurrent_units,
    softmax,
)
