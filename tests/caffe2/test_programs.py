"""Whole programs under `python -m paramreg.caffe2`."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def run(tmp_path):
    def run(*arguments, source=""):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "paramreg.caffe2", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]])
def test_a_program_runs_as_under_python(run, tmp_path, how):
    source = """
        import os, sys
        import caffe2.python.core
        from paramreg.caffe2.python import core
        print(__name__, os.path.basename(sys.argv[0]), *sys.argv[1:], caffe2.python.core is core)
        print(sys.path[0])
        sys.exit(3)
    """
    result = run(*how, "-h", source=source)
    assert result.stdout.splitlines() == ["__main__ program.py -h True", str(tmp_path.resolve())]
    assert result.returncode == 3


@pytest.mark.parametrize("arguments", [[], ["absent.py"], ["-m", "absent"], ["-x"]])
def test_a_wrong_command_gets_a_short_message(run, arguments):
    result = run(*arguments)
    assert result.returncode == 2
    assert "paramreg.caffe2" in result.stderr
    assert "Traceback" not in result.stderr


def test_what_is_out_of_scope_imports_and_refuses_use(run):
    source = """
        from caffe2.python import dyndep, schema
        from caffe2.python.layers.layers import ModelLayer
        class Layer(ModelLayer):
            pass
        print("imported")
        schema.Struct()
    """
    result = run("program.py", source=source)
    assert result.stdout == "imported\n"
    assert "schema.Struct is out of scope" in result.stderr


def test_a_gpu_program_runs_with_one_warning(run):
    source = """
        from caffe2.python import core, muji, workspace
        for gpu in range(2):
            net = core.Net("gpu")
            with core.DeviceScope(muji.OnGPU(gpu)):
                net.ConstantFill([], "x", value=2.0)
            workspace.RunNetOnce(net)
        net.RunAllOnGPU(use_cudnn=True)
        workspace.RunNetOnce(net)
        print(workspace.FetchBlob("x"))
    """
    result = run("program.py", source=source)
    assert (result.stdout, result.stderr.count("on the CPU")) == ("2.0\n", 1)


def test_python_operators_run_forward_and_backward(run):
    source = """
        import numpy as np
        from caffe2.python import core, workspace
        def square(inputs, outputs):
            outputs[0].feed(inputs[0].data ** 2)
        def square_gradient(inputs, outputs):
            outputs[0].reshape(inputs[0].shape)
            outputs[0].data[...] = 2 * inputs[0].data * inputs[2].data
        net = core.Net("python")
        net.AddGradientOperators([net.Python(square, square_gradient)(["x"], ["y"])])
        workspace.FeedBlob("x", np.float32([3]))
        workspace.RunNetOnce(net)
        print(*workspace.FetchBlobs(["y", "x_grad"]))
    """
    assert run("program.py", source=source).stdout == "[9.] [6.]\n"


@pytest.mark.usefixtures("caffe2")
def test_the_unit_tests_of_caffe2_pass(run, shared):
    """The suite leaves out `test_cond` and `test_loop`, which pass too."""
    source = f"""
        import runpy, sys
        suite = runpy.run_path("{shared}/peers/caffe2_suite.py")
        suite["main"].__globals__["OUT_OF_SCOPE"] = ""
        sys.exit(suite["main"](suite["REQUIRED"]))
    """
    result = run("program.py", source=source)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert "68 passed" in result.stdout


def test_the_resnet_trainer_of_caffe2_trains_and_resumes(run, caffe2, tmp_path, monkeypatch):
    """The trainer and its model are read from the peer."""
    monkeypatch.setenv("PARAMREG_FAST", "0")
    [folder] = Path(caffe2.python).parents[1].glob("lib/python3.9/site-packages/caffe2/python")
    source = f"""
        import runpy
        import caffe2.python.models.resnet as resnet
        vars(resnet).update(runpy.run_path("{folder}/models/resnet.py"))
        runpy.run_path("{folder}/examples/resnet50_trainer.py", run_name="__main__")
    """
    options = (
        "--train_data null --use_cpu --num_gpus 2 --batch_size 4 --epoch_size 4 --num_layers 50 "
        f"--resnext_width_per_group 2 --num_labels 3 --file_store_path {tmp_path} "
        "--save_model_name saved"
    ).split()
    for more in (["--num_epochs=1"], ["--num_epochs=2", "--load_model_path=saved_1.mdl"]):
        result = run("program.py", *options, *more, source=source)
        assert result.returncode == 0, result.stderr[-3000:]
    assert (tmp_path / "saved_2.mdl").exists()
    logs = [line for path in tmp_path.glob("*.log") for line in path.read_text().splitlines()]
    assert sum(line.startswith("time_spent,") for line in logs) == 2
