"""Ctrl-C, and other threads, while a net is built and read."""

import contextlib
import itertools
import sys
import threading
import traceback

import pytest

import paramreg as pr
from paramreg import layers

# Python drops an interruption that strikes while it closes a generator.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
CALLS = 400


def interrupted(work, count):
    """Whether Ctrl-C struck `work`, as it entered its `count`th Python function or generator."""
    calls = itertools.count()

    def strike(frame, *_):
        is_leaving = any(f.f_code.co_name == "__exit__" for f, _ in traceback.walk_stack(frame))
        if not is_leaving and next(calls) == count:  # No `with` block can guard its own exit.
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(strike)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def add_layers(model, names):
    x = model.input("x", (None, 4))
    for name in names:
        layers.fc(model, x, name, 4)


def state(model):
    requests = {name: [r.name for r in model.registry[name].requests] for name in model.registry}
    listed = [(info.name, info.aliases) for info in model.params()]
    return requests, listed, list(model.layer_sites), [op[:3] for op in model.net.ops]


@contextlib.contextmanager
def tied(names):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"s*": "s0"}):
        add_layers(model, names)
        yield model


@pytest.mark.parametrize("name", ["s2", "own"])
def test_an_interrupted_layer_in_a_loop_leaves_nothing(name):
    with tied(["s0", "s1"]) as model:
        expected = state(model)
    struck = []
    for count in range(CALLS):
        with tied(["s0", "s1"]) as model:
            if interrupted(lambda: add_layers(model, [name]), count):
                assert state(model) == expected
                struck.append(count)
    assert 10 < max(struck) < CALLS - 1


def test_an_interrupted_reading_changes_nothing():
    names = ["s0", "s1", "s2", "own", "s3"]
    with tied(names) as model:
        expected = state(model)
    for count in range(CALLS):
        with tied(names) as model:
            struck = interrupted(lambda: (model.registry.explain("s0_w"), model.net.ops), count)
            assert state(model) == expected
    assert not struck


@contextlib.contextmanager
def meanwhile(read):
    """Have another thread call `read` again and again, taking turns often."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def keep_reading():
        while not done.is_set():
            read()

    reader = threading.Thread(target=keep_reading)
    sys.setswitchinterval(1e-6)
    reader.start()
    try:
        yield
    finally:
        done.set()
        reader.join()
        sys.setswitchinterval(interval)


def test_operators_can_be_read_while_they_are_added():
    model = pr.ModelHelper("m")
    x = model.input("x", (2,))
    with meanwhile(lambda: model.net.ops):
        names = [model.net.Relu(x) for _ in range(1000)]
    assert [op.outputs[0] for op in model.net.ops] == names


def test_requests_can_be_read_while_they_are_made():
    names = [f"s{i}" for i in range(500)]
    with tied(names[:2]) as model, meanwhile(lambda: model.registry.explain("s0_w")):
        add_layers(model, names[2:])
    assert [r.name for r in model.registry["s0_w"].requests] == [f"{name}_w" for name in names]
