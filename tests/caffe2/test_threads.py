"""Several threads on one Caffe2 workspace, and results that owe nothing to earlier calls."""

import queue
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paramreg.caffe2.python import core, workspace


@pytest.fixture(autouse=True)
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    workspace.ResetWorkspace()
    yield
    sys.setswitchinterval(interval)


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [job.result(60) for job in [pool.submit(function) for function in functions]]


def test_every_step_counts_and_readers_see_whole_steps():
    workspace.blobs.update({name: np.zeros(2000, "f") for name in "ab"})
    workspace.blobs.update(ones=np.ones(2000, "f"), one=np.float32([1]))
    step, look = core.Net("step"), core.Net("look")
    step.WeightedSum(["a", "one", "ones", "one"], "a")
    step.Add(["b", "ones"], "b")
    look.Sub(["a", "b"], "gap")
    workspace.CreateNet(step)
    workspace.CreateNet(look)

    def train():
        workspace.RunNet(step, 300)

    def fetch():
        return all(np.array_equal(*workspace.FetchBlobs("ab")) for _ in range(300))

    def infer():
        return not any(workspace.RunNet(look) and workspace.blobs["gap"].any() for _ in range(300))

    assert together(fetch, infer, train, train)[:2] == [True, True]
    assert {*workspace.FetchBlob("a"), *workspace.FetchBlob("b")} == {600}


def test_a_python_operator_may_wait_for_another_threads_net():
    items, consumer, producer = queue.Queue(), core.Net("consumer"), core.Net("producer")
    consumer.Python(lambda _, outputs: outputs[0].feed(items.get(timeout=30)))([], "item")
    consumer.Add(["total", "item"], "total")
    producer.Add(["count", "one"], "count")
    producer.Python(lambda inputs, _: items.put(inputs[0].data))("count", [])
    workspace.blobs.update(total=np.float32([0]), count=np.float32([0]), one=np.float32([1]))
    workspace.CreateNet(consumer)
    workspace.CreateNet(producer)
    together(lambda: workspace.RunNet(consumer, 20), lambda: workspace.RunNet(producer, 20))
    assert workspace.FetchBlob("total") == 210


def test_nets_made_side_by_side_get_names_of_their_own():
    groups = together(*[lambda: [core.Net("racing").Name() for _ in range(500)]] * 4)
    assert len({name for group in groups for name in group}) == 2000


def test_arguments_that_compare_equal_stay_apart():
    values = [0.0, -0.0, 0, False, np.float32(-0.0), 1.0, 1, np.int32(1065353216), np.float32(1)]
    net = core.Net("fills")
    blobs = [net.ConstantFill([], 1, shape=[1], value=value) for value in values]
    workspace.RunNetOnce(net)
    for value, got in zip(values, workspace.FetchBlobs(blobs)):
        expected = np.array([value], "f" if isinstance(value, float | np.floating) else "int64")
        assert (got.dtype, got.tobytes()) == (expected.dtype, expected.tobytes())
