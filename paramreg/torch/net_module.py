"""A module whose `forward` is generated source."""

import functools
import hashlib
import linecache
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

import paramreg.torch.translators  # noqa: F401 (the source calls their functions)
from paramreg.torch.source import GLOBALS


class NetModule(nn.Module):
    """What `to_module` returns. Each source has a subclass of its own."""

    #: The source of `forward`.
    code: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        #: The net's literal tensors. They are no buffers, since no checkpoint would restore them.
        self.constants: list[Tensor] = []
        #: The canonical name in the model behind each tensor's dotted name, and its declaration.
        self._paramreg_names: dict[str, str] = {}
        self._paramreg_source: dict[str, Any] = {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Constants follow to another device, but keep their values through `meta`."""
        for i, constant in enumerate(self.constants):
            if (device := fn(constant[:0]).device).type != "meta":
                self.constants[i] = constant.to(device)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return empty_module, (type(self).__name__, self.code), state

    def __repr__(self) -> str:
        tensors = [*self.named_parameters(), *self.named_buffers()]
        width = max((len(name) for name, _ in tensors), default=0)
        table = "".join(f"\n    # {name:{width}}  {tuple(x.shape)}" for name, x in tensors)
        method = self.code.replace("\n", "\n    ")
        return f"class {type(self).__name__}(torch.nn.Module):{table}\n\n    {method}"


def empty_module(name: str, code: str) -> NetModule:
    """A module without tensors yet, whose class has this name and this source of `forward`."""
    return _subclass(name, code)()


@functools.lru_cache(64)
def _subclass(name: str, code: str) -> type[NetModule]:
    file = f"<{name} {hashlib.sha256(code.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(code), None, f"{code}\n".splitlines(True), file)  # For tracebacks.
    scope = dict(GLOBALS)
    exec(compile(code, file, "exec"), scope)
    return type(name, (NetModule,), {"forward": scope["forward"], "code": code})
