"""Threads that share a workspace see whole steps."""

import contextlib
import sys
import threading

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, optim, visit


def counting():
    """Each step adds 1 to every element of "a" and of "b"."""
    model = pr.ModelHelper("m")
    a, b = (model.create_param(name, (300,), init.Constant(0)) for name in "ab")
    gap, loss = model.net.Sub([a, b], "gap"), -model.net.SumElements(a + b)
    return model, pr.Workspace(model), optim.SGD(1.0).minimize(model, loss), gap


@contextlib.contextmanager
def training(ws, net, threads=1):
    """Yields the number of steps that each thread has taken."""
    done, steps, interval = threading.Event(), [0] * threads, sys.getswitchinterval()

    def train(number):
        while not done.is_set():
            ws.run(net)
            steps[number] += 1

    trainers = [threading.Thread(target=train, args=[n]) for n in range(threads)]
    sys.setswitchinterval(1e-5)
    for trainer in trainers:
        trainer.start()
    try:
        yield steps
    finally:
        done.set()
        for trainer in trainers:
            trainer.join()
        sys.setswitchinterval(interval)


def test_every_step_of_every_thread_counts():
    _, ws, net, _ = counting()
    with training(ws, net, 3) as steps:
        while min(steps) < 50:
            assert not ws.torn
    assert (ws["a"] == sum(steps)).all()


@pytest.mark.parametrize("how", ["items", "run", "save", "copy", "pickle"])
def test_a_reader_gets_the_state_between_two_steps(how, tmp_path):
    import pickle

    model, ws, net, gap = counting()

    def read():
        if how == "run":
            return ws.run(model.net, fetch=gap)[gap], 0
        if how == "save":
            pr.save_checkpoint(tmp_path / "a.npz", ws)
            return pr.open_checkpoint(tmp_path / "a.npz").values()
        if how == "copy":
            visit.copy(other := pr.Workspace(model), ws)
            return other["a"], other["b"]
        return dict((ws if how == "items" else pickle.loads(pickle.dumps(ws))).items()).values()

    with training(ws, net) as steps:
        seen = []
        while len(seen) < 30 or steps[0] < 30:
            a, b = read()
            assert (a == b).all() and len(set(a)) == 1
            seen.append((a, a[0]))
    assert all((a == then).all() for a, then in seen)


def test_runs_that_update_nothing_go_side_by_side():
    both_inside = threading.Barrier(2, timeout=20)

    @pr.register_op
    class Rendezvous(pr.Operator):
        """X, once two threads are here."""

        inputs = "X"

        def run(self, x):
            both_inside.wait()
            return x.copy()

    model = pr.ModelHelper("m")
    y, ws = model.net.Rendezvous(model.create_param("w", (2,))), pr.Workspace(model)
    other = threading.Thread(target=ws.run, args=(model.net, {}, y))
    other.start()
    assert ws.run(model.net, fetch=y)[y].tolist() == [0, 0]
    other.join()


def test_no_two_results_share_memory():
    model = pr.ModelHelper("m")
    x = model.net.Relu(model.input("x", (2, 2)))
    blobs = [x, model.net.Flatten(x), model.net.StopGradient(x), model.net.Reshape(x, shape=[4])]
    found = list(pr.Workspace(model).run(model.net, {"x": np.ones((2, 2))}, blobs).values())
    for result in found:
        result *= 3
    assert all((result == 3).all() for result in found)
