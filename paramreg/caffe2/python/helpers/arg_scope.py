"""Default arguments for helpers. Each thread and task has its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from paramreg.caffe2.errors import require

_defaults: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar(
    "caffe2_arg_scope", default=MappingProxyType({})
)

#: The default arguments, by the name of the helper.
get_current_scope = _defaults.get


@contextmanager
def arg_scope(single_helper_or_list: Any, **kwargs: Any) -> Iterator[None]:
    """Makes `kwargs` the defaults of these helpers in a `with` block. Inner blocks win."""
    is_list = isinstance(single_helper_or_list, list | tuple)
    defaults = dict(_defaults.get())
    for helper in single_helper_or_list if is_list else [single_helper_or_list]:
        require(callable(helper), f"arg_scope takes helpers such as brew.conv, not {helper!r}.")
        defaults[helper.__name__] = {**defaults.get(helper.__name__, {}), **kwargs}
    token = _defaults.set(defaults)
    try:
        yield
    finally:
        _defaults.reset(token)
