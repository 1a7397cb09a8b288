"""Name scopes and device scopes. Each thread and task has its own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from paramreg.caffe2.errors import Caffe2AssertionError, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.registry.rules import caffe2_scope

_NAMESCOPE_SEPARATOR = "/"
_device: ContextVar[Any] = ContextVar("caffe2_device_scope", default=None)

#: The prefix of new blob names: empty, or ending in a slash.
CurrentNameScope = caffe2_scope.get
#: The `DeviceOption` of new operators, or None.
CurrentDeviceScope = _device.get


@contextmanager
def NameScope(prefix: str | None, reset: bool = False) -> Iterator[None]:
    """Puts `prefix` before the blob names made inside. `reset` drops the enclosing scopes."""
    if prefix is not None and not isinstance(prefix, str):
        raise Caffe2AssertionError(f"NameScope takes a string, not {prefix!r}.")
    outer = "" if reset else caffe2_scope.get()
    token = caffe2_scope.set(outer + prefix + _NAMESCOPE_SEPARATOR if prefix else outer)
    try:
        yield
    finally:
        caffe2_scope.reset(token)


def DeviceScope(scope: Any, node_name: str | None = None) -> AbstractContextManager[None]:
    """Gives a `DeviceOption` to the operators made inside.

    The enclosing scope's node name and extra information carry over.
    """
    option, outer = caffe2_pb2.DeviceOption(), _device.get()
    if scope is None:
        require(node_name, "DeviceScope needs a DeviceOption or a node name.")
    else:
        require(
            isinstance(scope, type(option)), f"DeviceScope takes a DeviceOption, not {scope!r}."
        )
        option.CopyFrom(scope)
    if node_name:
        option.node_name = node_name
    if outer is not None:
        if outer.HasField("node_name") and not option.HasField("node_name"):
            option.node_name = outer.node_name
        option.extra_info.extend(outer.extra_info)
    option.extra_info.sort()
    return _on_device(option)


def EmptyNameScope() -> AbstractContextManager[None]:
    """Leaves all name scopes."""
    return NameScope("", reset=True)


def EmptyDeviceScope() -> AbstractContextManager[None]:
    """Leaves all device scopes."""
    return _on_device(None)


@contextmanager
def _on_device(option: Any) -> Iterator[None]:
    token = _device.set(option)
    try:
        yield
    finally:
        _device.reset(token)
