"""Parameters, sharing rules and predictor extraction."""

import random
import threading
import warnings

import numpy as np
import pytest

import paramreg as pr
from paramreg.caffe2.python import brew, core, workspace
from paramreg.caffe2.python.model_helper import ModelHelper
from paramreg.caffe2.python.modeling.initializers import Initializer
from paramreg.caffe2.python.modeling.parameter_info import ParameterTags, ParameterType
from paramreg.caffe2.python.modeling.parameter_sharing import (
    ParameterSharing,
    parameter_sharing_context,
)
from paramreg.errors import ParamregWarning, SharingError, UnusedSharingWarning

ONES = Initializer("ConstantFill", value=1.0)


def name_in(path):
    with core.NameScope(path):
        return parameter_sharing_context.get_parameter_name("w")


def resolved(root, programs):
    """The name of `w` inside each list of scopes and rules, or None if it is refused."""
    from contextlib import ExitStack
    from importlib import import_module

    sharing = import_module(root + ".python.modeling.parameter_sharing")
    scope = import_module(root + ".python.scope")
    names = []
    for program in programs:
        try:
            with ExitStack() as stack:
                for block in program:
                    kind = sharing.ParameterSharing if isinstance(block, dict) else scope.NameScope
                    stack.enter_context(kind(block))
                names.append(sharing.parameter_sharing_context.get_parameter_name("w"))
        except (AssertionError, RecursionError):
            names.append(None)
    return names


def test_random_rules_resolve_as_in_caffe2(caffe2):
    rng = random.Random(0)

    def path(least=1):
        return "/".join(rng.choices("abc", k=rng.randint(least, 2)))

    programs = [
        [path() if rng.random() < 0.5 else {path(): path(0), path(): path(0)} for _ in range(4)]
        for _ in range(600)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = resolved("paramreg.caffe2", programs)
    pairs = [pair for pair in zip(ours, caffe2(resolved, "caffe2", programs)) if all(pair)]
    assert len(pairs) > 200
    assert [pair for pair in pairs if pair[0] != pair[1]] == []


@pytest.mark.parametrize("rules", [{"a": "b", "b": "a"}, {"a": "a/b"}, {"": "a"}])
def test_cycles_are_refused(rules):
    with pytest.raises(SharingError, match="cycle"), ParameterSharing(rules):
        pass
    assert name_in("a") == "a/w"


def test_a_target_may_start_like_its_source():
    with ParameterSharing({"layer1": "layer10", "layer10": "layer10"}):
        assert name_in("layer1") == "layer10/w"


def test_the_rest_of_a_path_is_not_redirected():
    with ParameterSharing({"c": "a", "a/x": "z"}):
        with pytest.warns(ParamregWarning, match="stay there"):
            assert name_in("c/x") == "a/x/w"
        assert name_in("a/x") == "z/w"


def test_rules_stay_in_their_thread():
    seen = []
    with ParameterSharing({"b": "a"}):
        thread = threading.Thread(target=lambda: seen.append(name_in("b")))
        thread.start()
        thread.join()
        assert (name_in("b"), seen) == ("a/w", ["b/w"])


@pytest.mark.parametrize(("source", "hint"), [("rigth", "'right'"), ("right/fc", "scopes only")])
def test_an_unused_rule_warns(source, hint):
    warns = pytest.warns(UnusedSharingWarning, match=hint)
    with warns, ParameterSharing({source: "left"}), core.NameScope("right"):
        brew.fc(ModelHelper(), "x", "fc", 2, 2)


def test_shapes_and_tags_may_be_tuples():
    model = ModelHelper()
    w = model.create_param("w", (2, 3), ONES, (ParameterTags.WEIGHT, "mine"))
    assert model.create_param("w", [2, 3], ONES) is w
    assert model.weights == model.params == [w]
    with pytest.raises(AssertionError, match=r"(?s)\(2, 3\) .*test_model_helper.*\(3, 2\)"):
        model.create_param("w", [3, 2], ONES)


def test_each_model_has_its_own_gradients():
    first = ModelHelper()
    second = ModelHelper(param_model=first)
    table = first.create_param("table", [5, 2], ONES)
    first.AddGradientOperators([first.net.AveragedLoss(first.net.Gather([table, "ids"]))])
    second.AddGradientOperators([second.net.AveragedLoss(table)])
    kinds = [model.GetOptimizationParamInfo()[0].grad_type() for model in (first, second)]
    assert kinds == [ParameterType.SPARSE, ParameterType.DENSE]
    assert first.GetOptimizationParamInfo([]) == []


def test_a_cloned_init_net_makes_one_parameter():
    workspace.ResetWorkspace()
    model = ModelHelper()
    model.create_param("other", [1], ONES)
    info = model.get_param_info(model.create_param("w", [2], ONES))
    net, blob = info.cloned_init_net()
    workspace.RunNetOnce(net)
    assert workspace.Blobs() == [blob] == ["param_1_w_init/w"]
    np.testing.assert_array_equal(workspace.FetchBlob(blob), [1, 1])
    assert info.cloned_init_net()[0] is net


def extracted(root):
    from importlib import import_module

    brew, helpers = (import_module(f"{root}.python.{name}") for name in ("brew", "model_helper"))
    model = helpers.ModelHelper("train")
    model.net.Cast("raw", "data", to=1)
    model.StopGradient("data", "data")
    brew.relu(model, brew.fc(model, "data", "hidden", 3, 4), "hidden")
    model.net.Scale("label", "unrelated", scale=2.0)
    brew.softmax(model, brew.fc(model, "hidden", "scores", 4, 2), "softmax")
    model.AddGradientOperators([model.AveragedLoss(model.LabelCrossEntropy(["softmax", "label"]))])
    net, params = helpers.ExtractPredictorNet(
        model.Proto(), ["data"], ["softmax"], renames={"data": "image"}, disabled_inputs=["label"]
    )
    proto = net.Proto()
    ops = [(op.type, list(op.input), list(op.output)) for op in proto.op]
    return ops, sorted(params), sorted(proto.external_input), list(proto.external_output)


def test_extracted_predictor_matches_caffe2(caffe2):
    assert extracted("paramreg.caffe2") == caffe2(extracted, "caffe2")


def test_a_conflict_names_the_first_line_though_the_initializer_chose_another_blob():
    class Renaming(Initializer):
        def create_param(self, param_name, init_net, shape):
            return super().create_param(core.BlobReference(f"{param_name}_own"), init_net, shape)

    model = ModelHelper("m")
    model.create_param("w", [2], Renaming("ConstantFill"))
    with pytest.raises(SharingError, match=r"created at .*test_model_helper\.py"):
        model.create_param("w", [3], Renaming("ConstantFill"))


def test_a_model_declares_its_parameters_in_a_real_registry(tmp_path):
    model = ModelHelper("m")
    with ParameterSharing({"right": "left"}):
        for side in ("left", "right"):
            with core.NameScope(side):
                brew.fc(
                    ModelHelper(param_model=model),
                    "x",
                    "fc",
                    2,
                    3,
                    bias_init=("ConstantFill", {"value": 2.0}),
                )
    model.AddParameter(model.param_init_net.Const([1, 2], "ids", "int32"), "COMPUTED_PARAM")
    registry = model.registry
    assert isinstance(registry, pr.Registry)
    assert list(registry) == ["left/fc_w", "left/fc_b", "ids"]
    weight, ids = registry["right/fc_w"], registry["ids"]
    assert (weight.name, weight.shape, weight.tags) == ("left/fc_w", (3, 2), {"WEIGHT"})
    assert (ids.shape, ids.dtype, ids.trainable) == ((2,), "int32", False)
    assert "the rule right -> left at test_model_helper.py" in registry.explain("left/fc_w")
    pr.save_checkpoint(tmp_path / "a.safetensors", pr.Workspace(registry))
    assert pr.open_checkpoint(tmp_path / "a.safetensors")["right/fc_b"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("rule_first", [True, False])
def test_a_name_outside_its_rule_is_a_parameter_of_its_own(rule_first):
    model, names = ModelHelper(), []
    for rules in [{"b": "a"}, {}][:: 1 if rule_first else -1]:
        with ParameterSharing(rules), core.NameScope("b"):
            names.append(model.create_param("w", [1], ONES))
            model.create_param("w", [1], Initializer("XavierFill"), ParameterTags.COMPUTED_PARAM)
    assert sorted(map(str, names)) == sorted(model.registry) == ["a/w", "b/w"]
    assert model.registry["b/w"].name == "b/w"
    assert model.registry["a/w"].trainable


def test_rules_have_no_globs():
    with ParameterSharing({"[mask]": "*", "m": "m"}):
        assert [name_in(path) for path in ("[mask]", "m")] == ["*/w", "m/w"]


def ported():
    return str(ModelHelper().create_param("w", [1], ONES))


def native():
    return str(pr.ModelHelper("m").create_param("w", (1,)))


@pytest.mark.parametrize(
    ("build", "scope", "advice"),
    [
        (ported, pr.NameScope, "Use core.NameScope"),
        (lambda: str(core.Net("n").Relu("x", "w")), pr.NameScope, "Use core.NameScope"),
        (native, core.NameScope, "Use paramreg.NameScope"),
    ],
)
def test_a_scope_of_the_other_api_warns(build, scope, advice):
    with pytest.warns(ParamregWarning, match=advice), scope("b"):
        assert build() == "w"
    with pr.NameScope("b"), core.NameScope("b"):
        assert build() == "b/w"


@pytest.mark.parametrize(
    ("build", "sharing"), [(ported, pr.ParameterSharing), (native, ParameterSharing)]
)
def test_a_rule_of_the_other_api_warns(build, sharing):
    warns = pytest.warns(ParamregWarning, match="b -> a belongs to the other API")
    with warns, sharing({"b": "a"}), pr.NameScope("b"), core.NameScope("b"):
        assert build() == "b/w"
