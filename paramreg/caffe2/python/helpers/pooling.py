"""Pooling."""

from paramreg.caffe2.python.helpers.common import ordered

max_pool = ordered("max_pool", "MaxPool")
average_pool = ordered("average_pool", "AveragePool")
