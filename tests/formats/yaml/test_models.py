"""YAML models against their Python twins, and against arithmetic."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers
from paramreg.formats.yaml import load_yaml, steps

EXAMPLES = Path(__file__).parents[3] / "examples"


def same(model, twin):
    assert [op._replace(site=None) for op in model.net.ops] == [
        op._replace(site=None) for op in twin.net.ops
    ]
    ours, theirs = ([p._replace(requests=()) for p in m.registry.values()] for m in (model, twin))
    assert ours == theirs
    assert model.net.input_types == twin.net.input_types
    assert model.outputs == twin.outputs


def test_siamese_is_its_python_twin():
    twin, towers = pr.ModelHelper("siamese", seed=0), []
    with pr.ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with pr.NameScope(side):
                image = twin.input("image", (None, 64))
                hidden = twin.net.Relu(layers.fc(twin, image, "fc1", dim_out=128))
                towers.append(layers.fc(twin, hidden, "fc2", dim_out=16))
    twin.net.SquaredL2Distance(towers, "distance")
    same(load_yaml(EXAMPLES / "siamese.yaml"), twin)
    assert len((EXAMPLES / "siamese.yaml").read_text().splitlines()) < 25


def test_recurrent_example_computes_an_elman_network():
    model = load_yaml(EXAMPLES / "recurrent.yaml")
    ws = pr.Workspace(model)
    tokens = np.random.default_rng(0).integers(1000, size=(2, 32))
    got = ws.run(model.net, {"tokens": tokens}, model.outputs)["next_word"]
    h = np.zeros((2, 64))
    for t in range(32):
        h = np.tanh(
            ws["embed_w"][tokens[:, t]] @ ws["cell/rnn/i2h_w"].T + h @ ws["cell/rnn/h2h_w"].T
        )
        scores = np.exp(h @ ws["embed_w"].T)
        np.testing.assert_allclose(got[:, t], scores / scores.sum(1, keepdims=True), rtol=1e-4)
    assert len(model.params()) == 6


def test_blocks_variables_and_parameters(load):
    model = load("""
        seed: 7
        vars: {width: 4}
        inputs: {x: [null, $width]}
        params:
          gain: {shape: $width, init: {Constant: 2}, tags: [weight, mine]}
        blocks:
          residual:
            inputs: [skip]
            vars: {hidden: 8}
            steps:
              - fc: {name: up, dim_out: $hidden, weight_init: {Gaussian: {std: 1e-2}}}
              - fc: {name: down, dim_out: $width}
              - Add: {in: [_, skip]}
              - Mul: {in: [_, gain]}
        steps:
          - repeat: [3, 5]
            as: n
            steps:
              - residual: {name: r$n, hidden: $n}
          - residual: {name: last}
    """)
    twin = pr.ModelHelper("model", seed=7)
    x = twin.input("x", (None, 4))
    gain = twin.create_param("gain", (4,), init.Constant(2), ["WEIGHT", "mine"])
    for scope, hidden in (("r3", 3), ("r5", 5), ("last", 8)):
        with pr.NameScope(scope):
            up = layers.fc(twin, x, "up", hidden, weight_init=init.Gaussian(std=0.01))
            x = (layers.fc(twin, up, "down", 4) + x) * gain
    same(model, twin)
    assert model.registry.seed == 7


def test_a_carried_lstm_agrees_with_unroll(load):
    model = load("""
        inputs: {x: [null, 5, 3]}
        steps:
          - unroll: {name: lstm, dim_out: 4, out: [all, last_h, last_c]}
          - repeat: 5
            share: {t*/lstm: lstm/layer0/cell}
            scope: t$i
            each: {now: x}
            carry: [h, c]
            collect: mine
            steps:
              - lstm_cell: {name: lstm, state: [h, c], dim_out: 4, out: [h, c]}
        outputs: [all, mine, last_c, c]
    """)
    x = np.random.default_rng(0).normal(size=(2, 5, 3))
    got = pr.Workspace(model).run(model.net, {"x": x}, model.outputs)
    assert len(model.params()) == 4
    np.testing.assert_array_equal(got["all"], got["mine"])
    np.testing.assert_array_equal(got["last_c"], got["c"])


def test_scalars_mean_what_their_place_expects(load):
    model = load("""
        name: 1.10
        inputs: {no: [None, 010]}
        params:
          007: {shape: [2], dtype: int64, init: {Constant: 010}}
          null: {shape: [2], init: {Given: [1e-3, -.inf]}}
          half: {shape: [2], init: {Half: {Uniform: {min: -1, max: 1}}}}
          clipped: {shape: [9], init: [{GaussianFill: {std: 9}}, {Clip: {min: 1, max: 1}}]}
        steps:
          - fc: {name: 1e3, in: no, dim_out: 1e1, bias: no}
          - Scale: {scale: 1e-3, out: on}
          - ReduceSum: {axes: 1, keepdims: off, out: 12:30}
    """)
    ws = pr.Workspace(model)
    assert model.name == "1.10"
    assert model.param_info("1e3_w").shape == (10, 10)
    assert "1e3_b" not in model.registry
    assert ws["007"].tolist() == [10, 10]
    assert ws["null"].tolist() == [np.float32(0.001), -np.inf]
    assert ws["half"].dtype == np.float16
    assert ws["clipped"].tolist() == [1] * 9
    assert model.net.ops[-2].args == {"scale": 0.001}
    assert model.net.type_of("12:30").shape == (None,)


def test_anchors_and_merges(load):
    model = load("""
        inputs: {x: [1, 2]}
        steps:
          - fc: &wide {name: a, dim_out: 6}
          - fc: {<<: *wide, name: b}
          - {scope: one, steps: &pair [Relu, {fc: {name: c, dim_out: 6}}]}
          - {scope: two, steps: *pair}
    """)
    assert [p.name for p in model.params(tags="WEIGHT")] == ["a_w", "b_w", "one/c_w", "two/c_w"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = "# 模型 модель\n" + (EXAMPLES / "siamese.yaml").read_text()
    path = tmp_path / "мой [1] model.YML"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    same(load_yaml(path), load_yaml(EXAMPLES / "siamese.yaml"))


def test_explain_points_at_the_file():
    told = load_yaml(EXAMPLES / "siamese.yaml").registry.explain("right/fc2_w")
    assert "requested as right/fc2_w at siamese.yaml:13" in told
    assert "right -> left at siamese.yaml:8" in told


@pytest.mark.parametrize("kind", steps.LAYER_SIZES)
def test_layer_sizes_are_those_of_the_layers(kind):
    model = pr.ModelHelper("m")
    if kind == "multi_head_attention":
        layers.multi_head_attention(model, model.input("x", (1, 2, 4)), "a", 2)
    else:
        state = [model.input("x", (1, 4))] * (2 if kind == "lstm_cell" else 1)
        getattr(layers, kind)(model, "x", "cell", state, 4)
    assert len(model.net.builder.ops) == steps.LAYER_SIZES[kind]


def test_pyyaml_is_imported_on_first_use():
    code = "import sys, paramreg.formats.yaml; sys.exit('yaml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_default_outputs_go_by_their_out_names(load):
    model = load(
        """
        inputs: {x: [null, 4]}
        steps:
          - fc: {name: a, dim_out: 2, out: logits}
          - fc: {name: b, in: x, dim_out: 3, out: lost}
          - fc: {name: c, in: x, dim_out: 5, out: lost}
          - Relu: {out: y}
        """
    )
    assert model.outputs == ["logits", "b", "y"]
    got = pr.Workspace(model).run(model.net, {"x": np.ones((1, 4))}, ["logits", "a"])
    np.testing.assert_array_equal(got["logits"], got["a"])


@pytest.mark.parametrize(("out", "outputs"), [("", ["rnn"]), (", out: [y, h]", ["h", "y"])])
def test_the_last_states_of_unroll_are_outputs_only_if_named(load, out, outputs):
    inputs = "inputs: {x: [null, 3, 4], n: {shape: [null], dtype: int32}}"
    model = load(f"{inputs}\nsteps:\n- unroll: {{name: rnn, in: x, dim_out: 2, lengths: n{out}}}")
    assert model.outputs == outputs
