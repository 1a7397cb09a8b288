"""Importing the package is light, and gets along with other users of protobuf."""

import subprocess
import sys

import pytest

FEATURES = {"ml_dtypes", "rich", "safetensors", "scipy", "typer", "yaml"}
EXTRAS = {"huggingface_hub", "llvmlite", "mpi4py", "numba", "onnx", "sklearn", "tokenizers"}

EXPORT = """
model = paramreg.ModelHelper("tiny")
y = paramreg.layers.fc(model, model.input("x", (None, 2)), "fc", 3)
paramreg.save_nets(".", model, outputs=[y])
model, ws = paramreg.load_nets(".")
paramreg.export_onnx("tiny.onnx", model, ws, outputs=[y.name])
onnx.checker.check_model("tiny.onnx")
print(*sorted(tensor.name for tensor in onnx.load("tiny.onnx").graph.initializer))
"""


def printed(program, folder):
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True).split()


def test_importing_loads_only_numpy_and_protobuf(tmp_path):
    modules = printed("import sys, paramreg; print(*sys.modules)", tmp_path)
    assert "paramreg" in modules
    assert not (FEATURES | EXTRAS) & set(modules)


@pytest.mark.parametrize("order", ["onnx, paramreg", "paramreg, onnx"])
def test_works_beside_onnx(tmp_path, order):
    assert printed(f"import {order}\n{EXPORT}", tmp_path) == ["fc_b", "fc_w"]
