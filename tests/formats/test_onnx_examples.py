"""The examples' models under ONNX Runtime. ALBERT is tested beside its published weights."""

import importlib

import numpy as np
import pytest

import paramreg as pr
from tests.formats.test_onnx import agreeing
from tests.support.peers import ROOT

EXAMPLES = ROOT / "examples"
#: Per script, how to get a model from it.
BUILDERS = {
    "char_lstm": lambda script: script.build(7, width=8)[0],
    "finetune": lambda script: script.build(),
    "gan": lambda script: script.build_generator(pr.Registry())[0],
    "siamese": lambda script: script.build()[0],
    "two_towers": lambda script: script.build(7)[0],
}


def check(model, path):
    """The export agrees on the outputs and on what they are made from, for two batch sizes."""
    rng = np.random.default_rng(0)
    outputs = list(dict.fromkeys([*model.outputs, model.net.ops[-1].inputs[0]]))
    for batch in (1, 3):
        feeds = {
            name: rng.uniform(0, 7 if dtype.kind == "i" else 1, (batch, *shape[1:])).astype(dtype)
            for name, (shape, dtype) in model.net.input_types.items()
        }
        agreeing(path, model, outputs, feeds)


@pytest.mark.parametrize("name", BUILDERS)
def test_python_examples_agree(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    check(BUILDERS[name](importlib.import_module(name)), tmp_path / "model.onnx")


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.yaml")))
def test_yaml_examples_agree(name, tmp_path):
    check(pr.load_yaml(EXAMPLES / name), tmp_path / "model.onnx")
