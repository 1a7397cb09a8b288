"""Running a step net over a sequence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from paramreg.caffe2.errors import require
from paramreg.caffe2.python import core
from paramreg.proto.convert import graph_to_proto


def recurrent_net(
    net: core.Net,
    cell_net: core.Net,
    inputs: Sequence[tuple[Any, Any]],
    initial_cell_inputs: Sequence[tuple[Any, Any]],
    links: Mapping[Any, Any],
    timestep: Any = None,
    scope: str | None = None,
    outputs_with_grads: Sequence[int] = (0,),
    recompute_blobs_on_backward: Any = None,
    forward_only: bool = False,
) -> tuple[Any, ...]:
    """Add a RecurrentNetwork to `net`. Returns, for each state, all its steps and its last one.

    `inputs` pairs a blob of `cell_net` with the sequence that it steps through, and
    `initial_cell_inputs` each previous state with its first value. `links` maps each previous
    state to the next. Gradients flow through every output, and the backward pass recomputes each
    step, so the last three arguments change nothing.
    """
    require(len(inputs) == 1, f"recurrent_net takes one input sequence, not {len(inputs)}.")
    ((step_input, sequence),) = inputs
    prefix = net.NextName("recurrent") if scope is None else scope
    clock = "timestep" if timestep is None else str(timestep)
    following = {str(previous): new for previous, new in links.items()}

    states, outputs, ties = [], [], []
    for previous, _ in initial_cell_inputs:
        require(str(previous) in following, f"`links` does not say what follows {str(previous)!r}.")
        state, new = f"{prefix}/{previous}_states", following[str(previous)]
        states.append(state)
        outputs += [new + "_all", new + "_last"]
        ties += [(str(previous), state, 0), (str(new), state, 1)]
    full_name = sequence if isinstance(sequence, core.BlobReference) else core.ScopedName(sequence)
    ties.append((str(step_input), str(full_name), 0))

    step = cell_net.graph()
    linked = {clock, *(inner for inner, _, _ in ties)}
    constants = [core.BlobReference(name) for name in step.inputs if name not in linked]
    step_net = graph_to_proto(replace(step, rest=b""))
    step_net.type = "simple"
    results = net.RecurrentNetwork(
        [sequence, *(initial for _, initial in initial_cell_inputs), *constants],
        [*outputs, f"{prefix}/step_workspaces"],
        step_net=step_net,
        timestep=clock,
        recurrent_states=states,
        initial_recurrent_state_ids=list(range(1, len(states) + 1)),
        link_internal=[inner for inner, _, _ in ties],
        link_external=[outer for _, outer, _ in ties],
        link_offset=[offset for _, _, offset in ties],
        alias_src=[state for state in states for _ in range(2)],
        alias_dst=list(map(str, outputs)),
        alias_offset=[1, -1] * len(states),
    )
    return tuple(results[:-1])
