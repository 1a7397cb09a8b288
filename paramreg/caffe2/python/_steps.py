"""Plans whose steps run in turn, each a fixed number of times. All others are out of scope."""

from collections.abc import Iterable, Iterator
from typing import Any

from paramreg.caffe2.errors import Caffe2RuntimeError, out_of_scope, require
from paramreg.caffe2.proto import caffe2_pb2
from paramreg.caffe2.python._net import Net
from paramreg.proto.convert import graph_to_proto

_AREA = "tasks, and plans that do more than run nets in turn"


def _refuse(self: object, name: str) -> Any:
    if not name[:1].isupper():
        raise AttributeError(name)
    raise out_of_scope(f"{type(self).__name__}.{name}", _AREA)


class ExecutionStep:
    """Runs nets, or other steps, `num_iter` times."""

    def __init__(self, name: str, nets: Any = None, num_iter: int | None = None) -> None:
        self._step = caffe2_pb2.ExecutionStep(name=name, num_iter=num_iter)
        self._nets: dict[str, Net] = {}
        for part in nets if isinstance(nets, list | tuple) else [nets] if nets else []:
            self.AddSubstep(part)

    def Name(self) -> str:
        """The step's name."""
        return str(self._step.name)

    def Proto(self) -> Any:
        """The step's message, which is the step: edits to it count."""
        return self._step

    def Nets(self) -> list[Net]:
        """The nets of this step and of the steps inside it."""
        return list(self._nets.values())

    def AddSubstep(self, substep: "Net | ExecutionStep") -> "ExecutionStep":
        """Append a net, or a step as it is now."""
        require(
            isinstance(substep, Net | ExecutionStep), f"{substep!r} is neither a net nor a step."
        )
        step = self._step
        if isinstance(substep, Net):
            self._nets[substep.Name()] = substep
            (step.substep.add() if step.substep else step).network.append(substep.Name())
        else:
            if step.network:  # A message lists nets or steps, never both.
                step.substep.add(network=step.network)
                step.ClearField("network")
            self._nets |= substep._nets
            step.substep.append(substep._step)
        return self

    AddNet = AddStep = AddSubstep

    def SetIter(self, num_iter: int) -> None:
        """Set how many times the step runs."""
        self._step.num_iter = num_iter

    __getattr__ = _refuse


class Plan:
    """The steps that `workspace.RunPlan` runs, with copies of their nets."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        if isinstance(name_or_step, str):
            self._plan = caffe2_pb2.PlanDef(name=name_or_step)
        else:
            self._plan = caffe2_pb2.PlanDef(name=name_or_step.Name())
            self.AddStep(name_or_step)

    def Name(self) -> str:
        """The plan's name."""
        return str(self._plan.name)

    def Proto(self) -> Any:
        """The `PlanDef`, which is the plan: edits to it count."""
        return self._plan

    def AddNets(self, nets: Iterable[Net]) -> None:
        """Add nets as they are now. A net runs only if a step names it."""
        for net in nets:
            if all(other.name != net.Name() for other in self._plan.network):
                graph_to_proto(net.graph(), self._plan.network.add())

    def AddNet(self, net: Net) -> None:
        """`AddNets` for one net."""
        self.AddNets([net])

    def AddStep(self, step: Any) -> None:
        """Append a step."""
        step = to_execution_step(step)
        self._plan.execution_step.append(step.Proto())
        self.AddNets(step.Nets())

    __getattr__ = _refuse


def execution_step(
    default_name: str, steps_or_nets: Any, num_iter: int | None = None, **options: Any
) -> ExecutionStep:
    """A step that runs nets or steps in turn."""
    for option, value in options.items():
        if value:
            raise out_of_scope(f"The option {option!r} of a step", _AREA)
    return ExecutionStep(default_name, steps_or_nets, num_iter)


def to_execution_step(step_or_nets: Any, default_name: str | None = None) -> ExecutionStep:
    """A step, or one that runs nets, steps or what a `NetBuilder` built once."""
    if isinstance(step_or_nets, ExecutionStep):
        return step_or_nets
    if hasattr(step_or_nets, "current_net"):  # A NetBuilder.
        parts = [p if isinstance(p, Net) else to_execution_step(p) for p in step_or_nets.get()]
        return ExecutionStep(default_name or step_or_nets.name or "step", parts)
    return ExecutionStep(default_name or "step", step_or_nets)


def as_plan_def(plan: Any) -> Any:
    """The `PlanDef` of a plan, a step, nets or serialized bytes."""
    if isinstance(plan, bytes):
        return caffe2_pb2.PlanDef.FromString(plan)
    if isinstance(plan, caffe2_pb2.PlanDef):
        return plan
    return (plan if isinstance(plan, Plan) else Plan(to_execution_step(plan))).Proto()


def schedule(plan: Any) -> Iterator[str]:
    """The names of the nets of a `PlanDef`, in the order in which they run."""
    pending, nets = list(plan.execution_step), {net.name for net in plan.network}
    for step in pending:
        pending += step.substep
        for field, value in step.ListFields():
            if value and field.name not in ("name", "substep", "network", "num_iter"):
                raise out_of_scope(f"The option {field.name!r} of a step", _AREA)
        if step.network and step.substep:
            raise Caffe2RuntimeError(f"The step {step.name!r} has both nets and steps.")
        if unknown := [name for name in step.network if name not in nets]:
            raise Caffe2RuntimeError(f"The plan has no net {unknown[0]!r}.")
    return _in_turn(plan.execution_step)


def _in_turn(steps: Iterable[Any]) -> Iterator[str]:
    for step in steps:
        for _ in range(step.num_iter if step.HasField("num_iter") else 1):
            yield from step.network
            yield from _in_turn(step.substep)
