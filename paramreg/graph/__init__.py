"""Nets as immutable data: operators, graphs, tensor types and blob versions."""

from paramreg.arrays import UNKNOWN, Array, Dim, DType, Shape, TensorType
from paramreg.graph.nodes import GradientSlice, Graph, Op, RawArgument, fresh_name
from paramreg.graph.versions import Versions

__all__ = [
    "UNKNOWN",
    "Array",
    "DType",
    "Dim",
    "GradientSlice",
    "Graph",
    "Op",
    "RawArgument",
    "Shape",
    "TensorType",
    "Versions",
    "fresh_name",
]
