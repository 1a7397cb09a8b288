"""Penalties on a parameter's size, to add to a loss."""

from typing import Any

from paramreg.caffe2.errors import require
from paramreg.caffe2.python import core
from paramreg.caffe2.python._absent import stand_ins

globals().update(
    stand_ins(
        "the regularizers of layers",
        "BoundedGradientProjection ConstantNorm ElasticNetL1NormTrimmed GroupL1Norm L0ApproxNorm "
        "L1NormTrimmed LogBarrier LpNorm MaxNorm SparseL1Norm SparseL2Norm SparseLpNorm",
    )
)


class RegularizationBy:
    """The two moments at which a regularizer may act."""

    AFTER_OPTIMIZER = "after_optimizer"
    ON_LOSS = "on_loss"


class Regularizer:
    """Calling one adds its operators. Subclasses define one of the two `_run_*` methods."""

    def __call__(
        self, net: core.Net, param_init_net: core.Net, param: Any, grad: Any = None, by: Any = None
    ) -> Any:
        """With `by="on_loss"`, the blob of the penalty."""
        moments = (RegularizationBy.ON_LOSS, RegularizationBy.AFTER_OPTIMIZER)
        require(by in moments, f"A regularizer acts by {' or '.join(moments)}, not {by!r}.")
        require(isinstance(param, core.BlobReference), f"{param!r} is not a BlobReference.")
        return getattr(self, f"_run_{by}")(net, param_init_net, param, grad)

    def _run_on_loss(self, net: core.Net, init_net: core.Net, param: Any, grad: Any = None) -> Any:
        return None

    def _run_after_optimizer(self, net: core.Net, init_net: core.Net, param: Any, grad: Any) -> Any:
        return None


def _penalty(net: core.Net, param: Any, suffix: str, p: int, factor: float) -> Any:
    blob = net.LpNorm([param], net.NextScopedBlob(f"{param}_{suffix}"), p=p)
    return net.Scale([blob], blob, scale=float(factor))


class _Norm(Regularizer):
    _p: int

    def __init__(self, reg_lambda: float) -> None:
        require(reg_lambda >= 0, f"reg_lambda must not be negative, but is {reg_lambda}.")
        self.reg_lambda = reg_lambda

    def _run_on_loss(self, net: core.Net, init_net: core.Net, param: Any, grad: Any = None) -> Any:
        return _penalty(net, param, f"l{self._p}_regularization", self._p, self.reg_lambda)


class L1Norm(_Norm):
    """`reg_lambda` times the sum of magnitudes."""

    _p = 1


class L2Norm(_Norm):
    """`reg_lambda` times the sum of squares."""

    _p = 2


class ElasticNet(Regularizer):
    """`l1` times the sum of magnitudes, plus `l2` times the sum of squares."""

    def __init__(self, l1: float, l2: float) -> None:
        self.l1, self.l2 = l1, l2

    def _run_on_loss(self, net: core.Net, init_net: core.Net, param: Any, grad: Any = None) -> Any:
        parts = [_penalty(net, param, f"l{p}_blob", p, k) for p, k in ((1, self.l1), (2, self.l2))]
        return net.Add(parts, net.NextScopedBlob(f"{param}_elastic_net_regularization"))
