"""Building nets in `with` blocks: `ops.Add(...)` adds to the innermost builder's net.

`ops.IfNet` and `ops.WhileNet` make If and While operators. What needs a plan's stop blobs or
tasks, such as `ops.If` and `ops.loop`, is out of scope.
"""

from collections.abc import Iterable
from typing import Any

from paramreg.caffe2.errors import out_of_scope, require
from paramreg.caffe2.python import context, core
from paramreg.caffe2.python.control_ops_util import add_if_op, add_while_op


class NetBuilder(context.Managed):
    """Collects nets, and the builders inside it, in order.

    Its branches and loops see the blobs of `initial_scope` and those that came before them. With
    `_use_control_ops`, all that it collected becomes one net at the end of its block.
    """

    def __init__(
        self,
        name: str | None = None,
        initial_scope: Iterable[Any] | None = None,
        _use_control_ops: bool = False,
    ) -> None:
        parent = NetBuilder.innermost()
        self.name: str = "/".join(filter(None, (parent.name if parent else "", name)))
        self._outer: set[str] = {
            *map(str, initial_scope or ()),
            *(parent._visible() if parent else ()),
        }
        self._children: list[Any] = []
        self._merges, self._is_built = _use_control_ops, False

    def __str__(self) -> str:
        return self.name or "Un-named NetBuilder"

    def _visible(self) -> set[str]:
        return self._outer.union(*(net.UsedBlobNames() for net in self._nets()))

    def _nets(self) -> list[core.Net]:
        parts = (c._nets() if isinstance(c, NetBuilder) else [c] for c in self._children)
        return [net for part in parts for net in part if isinstance(net, core.Net)]

    def add(self, child: Any) -> Any:
        """Append a net, a builder or a step, and return it."""
        require(not self._is_built, f"{self} has been built already.")
        fits = not self._merges or isinstance(child, core.Net | NetBuilder)
        require(fits, f"{self} makes one net, so it cannot hold {child!r}.")
        self._children.append(child)
        return child

    def current_net(self, name: str | None = None) -> core.Net:
        """The net that operators go to. With a `name`, a new one."""
        require(not self._is_built, f"{self} has been built already.")
        if name is not None or not self._children or not isinstance(self._children[-1], core.Net):
            self.add(core.Net(name or self.name or "net"))
        net: core.Net = self._children[-1]
        return net

    def get(self) -> list[Any]:
        """What it collected. Nothing can be added afterwards."""
        self._is_built = True
        return self._children

    def __exit__(self, failure: Any = None, *_: object) -> None:
        super().__exit__()
        if failure is None and self._merges:
            self._children = self._finished(self._merged())
        self._is_built = True

    def _merged(self) -> core.Net:
        net, *others = self._nets() or [core.Net("empty_net")]
        for other in others:
            net.AppendNet(other)
        outputs = net.Proto().external_output
        outputs[:] = [name for name in outputs if name in self._outer]
        return net

    def _finished(self, body: core.Net) -> list[core.Net]:
        """The nets that stand for this builder, given all its operators as one."""
        return [body] if self._children else []


class _If(NetBuilder):
    def __init__(self, cond: Any, name: str | None) -> None:
        super().__init__(name, _use_control_ops=True)
        self._cond = cond
        self.branches: list[core.Net] = []

    def _finished(self, body: core.Net) -> list[core.Net]:
        self.branches.append(body)
        net = core.Net(f"{self.name}/if_net")
        add_if_op(net, self._cond, self._outer, *self.branches)
        return [net]


class _Else(NetBuilder):
    def __init__(self, name: str | None) -> None:
        super().__init__(name, _use_control_ops=True)
        self._if: Any = next(reversed(_current()._children), None)
        is_next = isinstance(self._if, _If) and len(self._if.branches) == 1
        require(is_next, "ops.Else must come right after the block of an ops.IfNet.")

    def _finished(self, body: core.Net) -> list[core.Net]:
        self._if._children = self._if._finished(body)
        return []


class _While(NetBuilder):
    condition: core.Net | None = None

    def _finished(self, body: core.Net) -> list[core.Net]:
        require(self.condition, "ops.WhileNet needs an ops.Condition.")
        assert self.condition is not None
        net, [flag] = core.Net(f"{self.name}/while_net"), self.condition.graph().ops[-1].outputs
        add_while_op(net, core.BlobReference(flag), self._outer, body, self.condition)
        return [net]


class _Condition(NetBuilder):
    def __init__(self, name: str | None) -> None:
        super().__init__(name, _use_control_ops=True)
        self._loop: Any = _current()
        is_first = isinstance(self._loop, _While) and not (
            self._loop._children or self._loop.condition
        )
        require(is_first, "ops.Condition must come first in the block of an ops.WhileNet, once.")

    def _finished(self, body: core.Net) -> list[core.Net]:
        last = body.graph().ops[-1:]
        has_flag = last and len(last[0].outputs) == 1
        require(has_flag, "The last operator of an ops.Condition must give one bool.")
        self._loop.condition = body
        return []


def _current() -> Any:
    return NetBuilder.current()


class Operations:
    """Operators as methods, which add to the current builder."""

    def net(self, net: core.Net | None = None, name: str | None = None) -> Any:
        """The current net. Given a net or a name, that net or a new one comes next."""
        require(net is None or name is None, "Give a net or a name, not both.")
        return _current().current_net(name) if net is None else _current().add(net)

    def IfNet(self, cond: Any, name: str | None = None) -> Any:
        """A block that runs if the blob `cond` is true."""
        return _current().add(_If(cond, name))

    def Else(self, name: str | None = None) -> NetBuilder:
        """The other branch of the `IfNet` just before."""
        return _Else(name)

    def WhileNet(self, name: str | None = None) -> Any:
        """A block that runs while its `Condition` is true."""
        return _current().add(_While(name, _use_control_ops=True))

    def Condition(self, name: str | None = None) -> NetBuilder:
        """A block that runs before each turn of a `WhileNet`. Its last result decides."""
        return _Condition(name)

    def __getattr__(self, op_type: str) -> Any:
        if op_type.startswith("_") or NetBuilder.innermost() is None:
            raise AttributeError(f"ops.{op_type} needs the block of a NetBuilder.")
        if op_type == "If" or op_type.islower():
            raise out_of_scope(f"ops.{op_type}", "tasks and stop blobs; use IfNet and WhileNet")
        return getattr(self.net(), op_type)


ops = Operations()
