"""Layers: functions `f(model, x, name, ...)` that create parameters and add operators.

A layer infers its input's size, and names its parameters as Caffe2 does (`<name>_w`, `<name>_b`)
and its output `<name>`. Using one full name twice in a model needs `reuse=True`, so that a
pasted line cannot tie weights by accident. A layer that fails leaves the model as it was.
"""

from paramreg.layers.attention import multi_head_attention
from paramreg.layers.dense import conv, conv_transpose, embedding, embedding_bag, fc, prelu
from paramreg.layers.losses import cross_entropy
from paramreg.layers.norms import batch_norm, group_norm, instance_norm, layer_norm
from paramreg.layers.recurrent import gru_cell, lstm_cell, rnn_cell, unroll

__all__ = [
    "batch_norm",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "embedding",
    "embedding_bag",
    "fc",
    "group_norm",
    "gru_cell",
    "instance_norm",
    "layer_norm",
    "lstm_cell",
    "multi_head_attention",
    "prelu",
    "rnn_cell",
    "unroll",
]
