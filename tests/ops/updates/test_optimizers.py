"""The optimizers' operators, beyond what their examples show."""

import tracemalloc

import numpy as np
import pytest

from paramreg import kernels
from paramreg.errors import ParamregError, ShapeError
from paramreg.graph import Op
from paramreg.ops import OPERATORS, bind
from paramreg.ops.cases import Draw
from paramreg.ops.control.counters import Mutex
from paramreg.ops.updates import stepping
from tests.ops.test_every_operator import serialized
from tests.support.operators import evaluate, nodes
from tests.support.peers import run_in_caffe2
from tests.support.single import call, floats

UPDATES = sorted(name for name, kind in OPERATORS.items() if issubclass(kind, stepping.Update))
SPARSE = [name for name in UPDATES if "Sparse" in name]


def step_in_torch(kind, param, grads, settings):
    import torch

    weight = torch.tensor(param, requires_grad=True)
    optimizer = getattr(torch.optim, kind)([weight], lr=0.01, **settings)
    for grad in grads:
        weight.grad = torch.tensor(grad)
        optimizer.step()
    return weight.detach().numpy()


def history(dtype):
    draw = Draw(0)
    scales = np.geomspace(1, 1e-3, 12).reshape(-1, 1, 1)
    return draw.floats(5, 3).astype(dtype), (draw.floats(12, 5, 3) * scales).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_update_follows_torch(torch, amsgrad, dtype):
    param, grads = history(dtype)
    settings = {"betas": (0.8, 0.7), "eps": 1e-2, "amsgrad": amsgrad}
    expected = torch(step_in_torch, "Adam", param, grads, settings)
    state = [param, *np.zeros((2 + amsgrad, *param.shape), dtype)]
    for step, grad in enumerate(grads, 1):
        inputs = *state[:3], grad, floats(0.01), np.array([step]), *state[3:]
        state = call("AdamUpdate", *inputs, outputs=len(state), beta1=0.8, beta2=0.7, epsilon=1e-2)
    np.testing.assert_allclose(state[0], expected, atol=1e-6)


@pytest.mark.parametrize("momentum", [0.0, 0.9])
@pytest.mark.parametrize("centered", [False, True])
def test_rmsprop_update_follows_torch(torch, momentum, centered):
    param, grads = history("float32")
    args = {"alpha": 0.9, "momentum": momentum, "centered": centered}
    expected = torch(step_in_torch, "RMSprop", param, grads, {**args, "eps": 1e-2})
    state = [param, *np.zeros((1 + (momentum > 0) + centered, *param.shape), "float32")]
    for grad in grads:
        inputs = *state[:2], grad, floats(0.01), *state[2:]
        state = call("RMSPropUpdate", *inputs, outputs=len(state), epsilon=1e-2, **args)
    np.testing.assert_allclose(state[0], expected, atol=1e-6)


def state_after(op, feeds):
    """The updated blobs, from a kernel that is asked for nothing else."""
    wanted = tuple(name in op.inputs for name in op.outputs)
    results = bind(op, wanted).run(*[feeds[name].copy() for name in op.inputs])
    return [result for result in results if result is not None]


@pytest.mark.parametrize("name", UPDATES)
def test_compiled_loops_and_small_blocks_change_nothing(name, monkeypatch):
    pytest.importorskip("numba")
    for _, op, feeds in nodes(name):
        expected = state_after(op, feeds)
        for module, limit in [(kernels, "LEAST_ELEMENTS"), (stepping, "BLOCK")]:
            with monkeypatch.context() as patch:
                patch.setattr(module, limit, 3)
                for got, want in zip(state_after(op, feeds), expected, strict=True):
                    np.testing.assert_allclose(got, want, 1e-5, 1e-5)


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-5), ("float16", 3e-2)])
def test_other_precisions_keep_their_dtype(name, dtype, tolerance):
    labels = [slot.label for slot in OPERATORS[name].signature()[0]]
    for _, op, feeds in nodes(name, [0]):
        expected = evaluate([op], feeds)
        for blob, label in zip(op.inputs, labels):
            if feeds[blob].dtype.kind == "f" and label != "lr":
                feeds[blob] = feeds[blob].astype(dtype)
        got = evaluate([op], feeds)
        for blob in op.outputs:
            assert got[blob].dtype == dtype
            np.testing.assert_allclose(got[blob], expected[blob], tolerance, tolerance)


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_updates_check_ids_first_and_take_none(name):
    labels = [slot.label for slot in OPERATORS[name].signature()[0]]
    _, op, feeds = next(nodes(name))
    ids, grad = (op.inputs[labels.index(label)] for label in ("indices", "grad"))
    feeds[ids].flat[-1] = -1
    before = {blob: value.copy() for blob, value in feeds.items()}
    with pytest.raises(ParamregError, match="id -1 is out of range"):
        bind(op).run(*feeds.values())
    after = evaluate([op], {**feeds, ids: feeds[ids][:0], grad: feeds[grad][:0]})
    for blob in set(op.outputs) & set(op.inputs):
        np.testing.assert_array_equal(after[blob], before[blob])


def test_scalars_and_empty_parameters_step():
    zero, lr = np.zeros((), "float32"), floats(0.5)
    assert call("MomentumSGDUpdate", zero + 2, zero, lr, zero, outputs=3)[2] == -1
    assert call("Adagrad", floats(), floats(), floats(), lr, outputs=2)[0].shape == (0,)


def test_no_temporary_is_as_large_as_the_parameter():
    param, mean, square, grad = np.ones((4, 1 << 21))
    operator = bind(Op("AdamUpdate", tuple("abcdef"), tuple("abc")))
    tracemalloc.start()
    operator.run(param, mean, square, grad, floats(0.1), np.array([1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < param.nbytes / 4
    assert param[0] == param[-1] < 1


def test_mismatched_state_is_refused():
    with pytest.raises(ShapeError, match=r"\(1,\) and \(2,\) must be equal"):
        call("Adagrad", floats(1, 2), floats(1), floats(1, 2), floats(1), outputs=2)


@pytest.mark.parametrize("kind", ["FP16MomentumSGDUpdate", "FP32MomentumSGDUpdate"])
def test_momentum_with_weight_decay(kind):
    inputs = floats(1), floats(2), floats(0.5), floats(10)
    step, moment, param = call(kind, *inputs, outputs=3, momentum=0.5, weight_decay=0.1)
    assert (step, moment, param) == (2, 2, 8)


def test_counters_give_a_new_array():
    counter = np.array([4])
    assert bind(Op("AtomicIter", ("mutex", "i"), ("i",))).run(Mutex(), counter) == 5
    assert call("Iter", counter) == 5
    assert counter == 4


def test_every_policy_matches_caffe2_at_every_step(caffe2):
    cases = {str(op.args): op for _, op, _ in nodes("LearningRate", [0])}.values()
    feeds = {f"i{i}": np.array([i]) for i in range(1, 30)}
    for op in cases:
        ops = [op._replace(inputs=(name,), outputs=(f"lr_{name}",)) for name in feeds]
        expected = caffe2(run_in_caffe2, [serialized(ops)], feeds, [o.outputs[0] for o in ops])
        got = evaluate(ops, feeds)
        rates = [got[name] for name in expected]
        np.testing.assert_allclose(rates, list(expected.values()), atol=1e-5, err_msg=str(op.args))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"policy": "stepp"}, "no policy 'stepp'.*'step'"),
        ({"policy": "step", "gamma": 0.5}, "positive 'stepsize'"),
        ({"policy": "alter"}, "active_period"),
        ({"policy": "composite", "sub_policy_num_iters": [3]}, "sub_policy_0_policy"),
    ],
)
def test_incomplete_policies_are_refused(args, message):
    with pytest.raises(ParamregError, match=message):
        call("LearningRate", np.array([1]), base_lr=0.1, **args)
