"""Each example runs from its command line, and learns."""

import re
import subprocess
import sys

import autoencoder
import char_lstm
import finetune
import gan
import numpy as np
import pytest
import siamese
import two_towers
from common import digits

import paramreg as pr
from tests.support.peers import ROOT


def first_and_last(output):
    return map(float, re.search(r"([\d.]+) at first, ([\d.]+) at last", output).groups())


def percentages(output):
    return [float(number) for number in re.findall(r"right: ([\d.]+)%", output)]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What `make demo` prints, and the folder that it writes."""
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, ROOT / "examples" / "siamese.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout, folder / "out"


def test_the_demo_gets_95_percent_of_held_out_pairs_right(demo):
    output, _ = demo
    assert percentages(output)[0] >= 95


def test_the_demo_prints_its_ties_clones_a_weight_and_reloads(demo):
    output, _ = demo
    assert re.search(r"left/conv2_w .* right/conv2_w", output)
    assert "the same left/conv2_w: True" in output
    assert "the same embeddings: True" in output


def test_held_out_images_are_not_trained_on():
    seen, held_out = ({image.tobytes() for image in images} for images, _ in digits())
    assert (len(seen), len(held_out), seen & held_out) == (1437, 360, set())


def test_a_pair_is_two_different_images_and_is_labelled_truly():
    numbers, labels = np.arange(30), np.arange(30) % 10
    left, right, same = siamese.pairs((numbers, labels), 200, np.random.default_rng(0)).values()
    assert (left != right).all()
    np.testing.assert_array_equal(same, labels[left] == labels[right])
    assert same.mean() == 0.5


def predict(init_net, predict_net, images):
    from caffe2.python import workspace

    return list(workspace.Predictor(init_net, predict_net).run(images))


def test_real_caffe2_predicts_from_the_demos_files(demo, caffe2):
    _, folder = demo
    images = siamese.pairs(digits()[1], 50, np.random.default_rng(1))
    del images["same"]
    files = [(folder / name).read_bytes() for name in ("init_net.pb", "predict_net.pb")]
    theirs = caffe2(predict, *files, list(images.values()))

    model, ws = pr.load_nets(folder)
    ours = ws.run(model.net, images, fetch=siamese.OUTPUTS)
    for name, expected in zip(siamese.OUTPUTS, theirs, strict=True):
        np.testing.assert_allclose(ours[name], expected, atol=1e-4, err_msg=name)


def test_two_towers_beat_a_coin(capsys):
    two_towers.main(["--steps", "300"])
    output = capsys.readouterr().out
    _, last = first_and_last(output)
    assert last < 0.85 * np.log(2)
    assert "SPARSE" in output


def test_the_lstm_learns_pythons_text(capsys):
    char_lstm.main(["--steps", "30"])
    first, last = first_and_last(capsys.readouterr().out)
    assert last < 0.85 * first


def test_the_lstm_continues_a_users_text(tmp_path, capsys):
    (tmp_path / "text").write_text("déjà vu, " * 50, "utf-8")
    char_lstm.main(["--steps", "25", "--text", str(tmp_path / "text")])
    assert "déjà vu, " * 10 in capsys.readouterr().out


@pytest.mark.parametrize("example", [char_lstm, two_towers])
def test_a_missing_or_short_text_is_refused(example, tmp_path):
    with pytest.raises(SystemExit, match="Cannot read .*absent"):
        example.main(["--text", str(tmp_path / "absent")])
    (tmp_path / "short").write_text("Too short.")
    with pytest.raises(SystemExit, match="too short"):
        example.main(["--text", str(tmp_path / "short")])


def test_the_gans_average_generator_nears_real_digits(capsys):
    gan.main(["--steps", "100"])
    first, last = first_and_last(capsys.readouterr().out)
    assert last < 0.6 * first


def test_fine_tuning_learns_new_digits_with_the_head_alone(tmp_path, capsys):
    finetune.main(["--steps", "60", "--out", str(tmp_path)])
    output = capsys.readouterr().out
    pretrained, tuned = percentages(output)
    assert min(pretrained, tuned) > 90
    assert output.endswith("Changed by fine-tuning: head_w head_b\n")


def test_the_siamese_net_learns_as_a_module(capsys):
    pytest.importorskip("torch")
    import siamese_torch

    siamese_torch.main(["--steps", "200"])
    assert percentages(capsys.readouterr().out)[0] >= 90


def test_the_tied_autoencoder_learns_with_one_matrix_per_pair_of_layers(capsys):
    autoencoder.main(["--steps", "150"])
    output = capsys.readouterr().out
    first, last = first_and_last(output)
    assert last < 0.5 * first and "decode1_w = Transposed('encode1_w')" in output


def test_a_transformer_of_one_shared_layer_learns_and_loads_on_meta(tmp_path, capsys):
    pytest.importorskip("torch")
    import shared_transformer

    shared_transformer.main(["--steps", "60", "--out", str(tmp_path)])
    output = capsys.readouterr().out
    first, last = first_and_last(output)
    assert last < 0.85 * first and output.endswith("the same outputs: True, findings: []\n")
