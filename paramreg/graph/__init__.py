"""Nets as immutable data: operators, graphs, tensor types and blob versions."""

from paramreg.arrays import UNKNOWN, Array, Dim, DType, Shape, TensorType
from paramreg.graph.nodes import GradientSlice, Graph, Op, RawArgument
from paramreg.graph.versions import Versions
from paramreg.registry.rules import fresh_name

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
