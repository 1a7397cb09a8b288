"""Plans whose steps run in turn, each a fixed number of times. All others are out of scope."""

from collections.abc import Callable
from typing import Any

from paramreg.caffe2.errors import out_of_scope, require
from paramreg.caffe2.python._net import Net

_AREA = "tasks, and plans that do more than run nets in turn"


class ExecutionStep:
    """Runs nets, or other steps, `num_iter` times."""

    def __init__(self, name: str, nets: Any = None, num_iter: int | None = None) -> None:
        self._name = name
        self.num_iter = 1 if num_iter is None else num_iter
        self.parts: list[Net | ExecutionStep] = []
        for part in nets if isinstance(nets, list | tuple) else [nets] if nets else []:
            self.AddStep(part)

    def Name(self) -> str:
        """The step's name."""
        return self._name

    def AddStep(self, step: "Net | ExecutionStep") -> "ExecutionStep":
        """Append a net or a step."""
        require(isinstance(step, Net | ExecutionStep), f"{step!r} is neither a net nor a step.")
        self.parts.append(step)
        return self

    AddNet = AddSubstep = AddStep

    def SetIter(self, num_iter: int) -> None:
        """Set how many times the step runs."""
        self.num_iter = num_iter

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name[:1].isupper():
            raise AttributeError(name)
        raise out_of_scope(f"{type(self).__name__}.{name}", _AREA)


class Plan(ExecutionStep):
    """The steps that `workspace.RunPlan` runs."""

    def __init__(self, name_or_step: str | ExecutionStep) -> None:
        if isinstance(name_or_step, str):
            super().__init__(name_or_step)
        else:
            super().__init__(name_or_step.Name(), name_or_step)

    def AddNet(self, step: Net | ExecutionStep) -> "Plan":
        """Do nothing: a net runs only if a step holds it."""
        return self


def execution_step(
    default_name: str, steps_or_nets: Any, num_iter: int | None = None, **options: Any
) -> ExecutionStep:
    """A step that runs nets or steps in turn."""
    for option, value in options.items():
        if value:
            raise out_of_scope(f"The option {option!r} of a step", _AREA)
    return ExecutionStep(default_name, steps_or_nets, num_iter)


def to_execution_step(step_or_nets: Any, default_name: str | None = None) -> ExecutionStep:
    """A step that runs nets or steps once."""
    return ExecutionStep(default_name or "step", step_or_nets)
