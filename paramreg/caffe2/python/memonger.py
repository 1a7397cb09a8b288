"""Caffe2 saves memory by renaming blobs. Here the compiled plan frees them, so nets stay as is."""

from typing import Any

from paramreg.caffe2.python import core
from paramreg.proto.convert import graph_to_proto


def _unchanged(net: Any, *args: object, **kwargs: object) -> Any:
    """A copy of the net's `NetDef`."""
    return graph_to_proto(core.as_graph(net))


share_grad_blobs = optimize_inference_for_dag = _unchanged
optimize_inference_fast = release_blobs_when_used = _unchanged
