"""The base of objects that add operators to a finished net."""

import abc
from typing import Any

from paramreg.caffe2.python import core


class NetModifier(abc.ABC):
    """Calling one runs its `modify_net`."""

    @abc.abstractmethod
    def modify_net(
        self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Any = None
    ) -> None:
        """Add operators to `net`. `grad_map` gives each parameter's gradient."""

    def __call__(
        self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Any = None
    ) -> None:
        self.modify_net(net, init_net=init_net, grad_map=grad_map, blob_to_device=blob_to_device)
