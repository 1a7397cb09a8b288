"""Operator examples as nodes, and the plainest way to run nodes."""

import numpy as np

from paramreg.graph import Op, TensorType
from paramreg.ops import OPERATORS, bind
from paramreg.ops.cases import Draw
from paramreg.ops.context import Context, Environment
from paramreg.passes.shapes import infer_op

SEEDS = range(3)

#: These have no examples of their own. Their translators are tested on whole nets.
NESTING = {"If", "Do", "CreateScope"}


def defined_in_paramreg():
    return sorted(
        name for name, kind in OPERATORS.items() if kind.__module__.startswith("paramreg")
    )


def with_examples():
    return [name for name in defined_in_paramreg() if any(OPERATORS[name].examples(Draw(0)))]


def nodes(name, seeds=SEEDS):
    """Each example of an operator as (case, node, feeds)."""
    definition = OPERATORS[name]
    for seed in seeds:
        for case in definition.examples(Draw(seed)):
            inputs = [f"x{i}" for i in range(len(case.inputs))]
            operator = definition(case.args, len(inputs), case.outputs or 1)
            named = [f"y{i}" for i in range(case.outputs or operator.default_outputs())]
            for source, target in definition.updates:
                if target < len(named):
                    named[target] = inputs[source]
            outputs = operator.complete_outputs(inputs, named)
            outputs = [given or f"extra{i}" for i, given in enumerate(outputs)]
            op = Op(name, tuple(inputs), tuple(outputs), operator.args)
            yield case, op, dict(zip(inputs, case.inputs))


def evaluate(ops, feeds):
    """Every blob after `ops`. Kernels get read-only inputs and must match their shape rules."""
    blobs = dict(feeds)
    for op in ops:
        operator = bind(op)
        inputs = [np.asarray(blobs[name]).view() for name in op.inputs]
        expected = infer_op(op, tuple(map(TensorType.of, inputs)))
        for array in inputs:
            array.flags.writeable = False
        for position, _ in operator.updates:
            if position < len(inputs):
                inputs[position] = inputs[position].copy()
        context = [Context(op, op.outputs[0], Environment())] if operator.takes_context else []
        with np.errstate(all="ignore"):
            result = operator.run(*context, *inputs)
        results = result if isinstance(result, tuple) else (result,)
        assert len(results) >= len(op.outputs), op
        for name, value, kind in zip(op.outputs, results, expected):
            assert kind.admits(TensorType.of(value)), f"{op}: {name} is not {kind}: {value!r}"
            blobs[name] = np.asarray(value)
    return blobs


def dense(gradient, blobs, like):
    """A gradient's value as an array of the shape of `like`."""
    result = np.zeros_like(like)
    if isinstance(gradient, str):
        assert blobs[gradient].shape == like.shape
        return blobs[gradient]
    if gradient is not None:
        np.add.at(result, blobs[gradient.indices], blobs[gradient.values])
    return result
