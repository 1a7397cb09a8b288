"""Branches and loops whose bodies are the nets of other models."""

from collections.abc import Iterable
from typing import Any

from paramreg.caffe2.python.control_ops_util import add_if_op, add_while_op


def cond(
    model: Any,
    cond_blob: Any,
    external_blobs: Iterable[Any],
    then_model: Any,
    else_model: Any = None,
) -> None:
    """Run one of two models' nets. Of the blobs around them, they see `external_blobs`."""
    add_if_op(model.net, cond_blob, external_blobs, then_model.net, else_model and else_model.net)


def loop(
    model: Any,
    cond_blob: Any,
    external_blobs: Iterable[Any],
    loop_model: Any,
    cond_model: Any = None,
) -> None:
    """Run a model's net while `cond_blob` is true. `cond_model` sets that before each turn."""
    add_while_op(
        model.net, cond_blob, external_blobs, loop_model.net, cond_model and cond_model.net
    )
