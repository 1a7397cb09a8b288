import inspect
import textwrap

import numpy as np
import pytest


def run_program(package, source, name, args):
    """Call a function whose globals are the common modules of `package`, on a new workspace."""
    import importlib

    scope = {"np": np, "caffe2_pb2": importlib.import_module(f"{package}.proto.caffe2_pb2")}
    for module in ("brew", "core", "model_helper", "optimizer", "rnn_cell", "workspace"):
        scope[module] = importlib.import_module(f"{package}.python.{module}")
    scope["load"] = lambda module: importlib.import_module(f"{package}.python.{module}")
    scope["workspace"].ResetWorkspace()
    scope["optimizer"]._optimizer_instance_count.clear()
    exec(source, scope)
    return scope[name](*args)


def assert_same(ours, theirs, where="result"):
    if isinstance(theirs, dict):
        assert sorted(ours) == sorted(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for place, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, f"{where}[{place}]")
    elif isinstance(theirs, np.ndarray):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5, err_msg=where)
    else:
        assert ours == theirs, where


@pytest.fixture
def agrees(caffe2):
    """Runs a program here and under real Caffe2, compares the results, and gives ours."""

    def agrees(program, *args):
        given = textwrap.dedent(inspect.getsource(program)), program.__name__, args
        ours = run_program("paramreg.caffe2", *given)
        assert_same(ours, caffe2(run_program, "caffe2", *given))
        return ours

    return agrees
