"""Pictures, as Graphviz reads them."""

import json
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import paramreg as pr
from paramreg import layers
from paramreg.formats.drawing import save_drawing, to_dot
from paramreg.formats.drawing.folding import fold
from paramreg.formats.yaml import load_yaml
from tests.support.peers import program

EXAMPLES = Path(__file__).parents[3] / "examples"
needs_dot = pytest.mark.usefixtures("graphviz")


@pytest.fixture
def graphviz():
    program("dot")


def parsed(model, **options):
    """The labels of the boxes, and for each node its label and how many edges leave it."""
    dot = to_dot(model.net, model.outputs, **options).encode()
    graph = json.loads(subprocess.check_output(["dot", "-Tdot_json"], input=dot))
    boxes, nodes = [], []
    for item in graph["objects"]:
        label = " ".join(ElementTree.fromstring(item["label"]).itertext())
        if item["name"].startswith("cluster"):
            boxes.append(label)
        else:
            nodes.append((label, sum(edge["tail"] == item["_gvid"] for edge in graph["edges"])))
    return boxes, nodes


@needs_dot
def test_a_shared_parameter_is_one_node_with_an_edge_to_each_use():
    boxes, nodes = parsed(load_yaml(EXAMPLES / "siamese.yaml"))
    assert boxes == ["left", "right"]
    assert [node for node in nodes if "fc1_w" in node[0]] == [("left/fc1_w 128×64, 2 uses", 2)]


@needs_dot
def test_steps_are_folded():
    model = load_yaml(EXAMPLES / "recurrent.yaml")
    boxes, nodes = parsed(model)
    assert boxes == ["step_0 … step_31  × 32", "rnn"]
    assert sum(label.startswith("Tanh") for label, _ in nodes) == 1
    assert sum(label.startswith("Tanh") for label, _ in parsed(model, folded=False)[1]) == 32


@needs_dot
def test_layers_without_scopes_are_folded_only_where_they_are_alike():
    model = pr.ModelHelper("stack")
    x = model.input("x", (None, 3))
    for depth in range(7):
        x = model.net.Relu(layers.fc(model, x, f"fc{depth}", 8))
    labels = [label for label, _ in parsed(model)[1] if label.startswith("FC")]
    assert len(labels) == 2
    assert "fc0_w  8×3" in labels[0]
    assert "× 6" in labels[1]


def test_folds_nest():
    looks = list("x" + "abbbb" * 4 + "y")
    scopes = [(str((i - 1) // 5),) for i in range(22)]
    assert fold(looks, scopes, [(1,)] * 22) == [0, *[1, 2, 2, 2, 2] * 4, 21]


@needs_dot
@pytest.mark.parametrize("name", ['a"];b', "<b>&amp;</b>", "\\N\\", "模型", "]]>", "x\x1b\ny"])
def test_names_stay_text(tmp_path, name):
    model = pr.ModelHelper(name)
    model.net.Relu(model.input(name.replace("/", ""), (1,)), "y")
    save_drawing(tmp_path / "a.svg", to_dot(model.net, model.outputs))
    shown = name.replace("/", "").replace("\x1b", "\\x1b").replace("\n", "\\n")
    texts = ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")
    assert shown in ["".join(text.itertext()) for text in texts]


def test_without_graphviz_only_dot_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pr.ParamregError, match="Install Graphviz"):
        save_drawing(tmp_path / "a.svg", "digraph {}")
    save_drawing(tmp_path / "a.dot", "digraph {}")
    assert [path.name for path in tmp_path.iterdir()] == ["a.dot"]


@needs_dot
def test_steps_with_lengths_are_folded_without_their_constants():
    model = pr.ModelHelper("padded")
    x, lengths = model.input("x", (None, 6, 3)), model.input("lengths", (None,), "int32")
    model.outputs = [layers.unroll(model, x, "rnn", 5, cell="rnn", lengths=lengths)[0]]
    boxes, nodes = parsed(model)
    assert "step_0 … step_5  × 6" in boxes
    assert sum(label.startswith("Tanh") for label, _ in nodes) == 1
    assert not [label for label, _ in nodes if "Fill" in label]


@needs_dot
def test_a_shortcut_is_not_folded_with_layers_that_only_look_like_it():
    model = pr.ModelHelper("residual")
    net, x = model.net, model.input("x", (None, 3))
    x = net.Add([net.Tanh(x), layers.fc(model, x, "shortcut", 3)])
    for depth in range(5):
        x = net.Add([layers.fc(model, net.Tanh(x), f"fc{depth}", 3), x])
    titles = [label.split(" →")[0] for label, _ in parsed(model)[1] if label.startswith("FC")]
    assert titles == ["FC shortcut_w  3×3 shortcut_b  3", "FC  × 5 fc0_w  3×3 fc0_b  3"]
