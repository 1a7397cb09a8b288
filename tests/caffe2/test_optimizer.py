"""Optimizers: where Caffe2 is wrong, half precision, and mistakes."""

import numpy as np
import pytest

from paramreg.caffe2.python import core, model_helper, optimizer, workspace
from paramreg.caffe2.python.modeling.gradient_clipping import GradientClipping
from paramreg.caffe2.python.modeling.initializers import Initializer, PseudoFP16Initializer
from paramreg.caffe2.python.optimizer_context import OptimizerContext, UseOptimizer
from paramreg.errors import ParamregError


@pytest.fixture(autouse=True)
def fresh_workspace():
    workspace.ResetWorkspace()
    optimizer.reset_optimizer_instance_count()


def two_ones(model=None, kind=Initializer):
    """The parameters w and b, which start at 1 and have the gradients 3 and 4."""
    model = model or model_helper.ModelHelper("model")
    terms = []
    for name, tag, slope in [("w", "WEIGHT", 3.0), ("b", "BIAS", 4.0)]:
        param = model.create_param(name, [1], kind("ConstantFill", value=1.0), tags=tag)
        if kind is PseudoFP16Initializer:
            param = model.net.HalfToFloat(param, f"{name}_wide")
        terms.append(model.net.Scale(param, f"{name}_term", scale=slope))
    model.AddGradientOperators([model.net.Sum(terms, "loss")])
    return model


def after(model, steps=1):
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    workspace.RunNet(model.net, steps)
    return [workspace.FetchBlob(name).item() for name in ("w", "b")]


@pytest.mark.parametrize(("chosen", "expected"), [(["b"], [1, 0.9]), ([], [1, 1])])
def test_only_the_chosen_parameters_step(chosen, expected):
    model = two_ones()
    optimizer.build_adagrad(model, 0.1, parameters=chosen)
    assert after(model) == pytest.approx(expected, abs=1e-4)


def test_weight_decay_counts_as_a_setting():
    model = two_ones()
    optimizer.build_sgd(model, 0.1, weight_decay=0.5)
    assert after(model) == pytest.approx([0.65, 0.55])


def test_weight_decay_of_a_table_reaches_the_rows_in_use():
    model = model_helper.ModelHelper("model")
    table = model.create_param("table", [3, 1], Initializer("ConstantFill", value=2.0))
    model.AddGradientOperators([model.net.Gather([table, "ids"], "rows")])
    optimizer.build_sgd(model, 0.1, weight_decay=0.5)
    workspace.FeedBlob("ids", np.array([1]))
    workspace.RunNetOnce(model.param_init_net)
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("table").ravel() == pytest.approx([2, 1.8, 2])


def test_clipping_reaches_the_optimizer_of_a_tag():
    with UseOptimizer({"BIAS": optimizer.SgdOptimizer(1.0)}):
        model = two_ones()
    optimizer.build_sgd(model, 0.1, max_gradient_norm=1.0)
    assert after(model) == pytest.approx([1 - 0.1 * 3 / 5, 1 - 4 / 5])


def test_a_multiplier_combines_with_clipping():
    with UseOptimizer(sgd := optimizer.SgdOptimizer(1.0)):
        model = two_ones()
    sgd.add_lr_multiplier(model.param_init_net.ConstantFill([], "half", shape=[1], value=0.5))
    optimizer.build_adam(model, 0.1, max_gradient_norm=1.0)
    assert after(model) == pytest.approx([0.7, 0.6])


def test_inner_uses_add_to_outer_ones():
    with UseOptimizer({"a": 1, "b": 2}), UseOptimizer({"b": 3}):
        assert [OptimizerContext.current().get_optimizer(tag) for tag in "ab"] == [1, 3]
    assert not OptimizerContext.current().has_optimizer("a")


def test_a_second_model_advances_the_counter():
    first = two_ones()
    optimizer.build_sgd(first, 0.1)
    second = two_ones(model_helper.ModelHelper("second", param_model=first))
    optimizer.build_sgd(second, 0.1)
    after(second, 3)
    assert workspace.FetchBlob("optimizer_iteration") == 3


def test_a_name_scope_does_not_hasten_the_counter():
    model, sgd = two_ones(), optimizer.SgdOptimizer(0.1)
    with core.NameScope("s"):
        for param, grad in model.param_to_grad.items():
            sgd(model.net, model.param_init_net, param, grad)
    after(model, 3)
    assert workspace.FetchBlob("s/optimizer_iteration") == 3


def test_an_injected_factor_scales_the_rate():
    model = two_ones()
    optimizer.build_sgd(model, 0.1, allow_lr_injection=True)
    after(model)
    optimizer.set_lr_injection(0.5)
    workspace.RunNet(model.net)
    assert workspace.FetchBlob("w") == pytest.approx(1 - 0.3 - 0.15)


def test_a_master_copy_gathers_steps_too_small_for_halves():
    model = two_ones(kind=PseudoFP16Initializer)
    optimizer.build_multi_precision_sgd(model, 1e-4, max_gradient_norm=0.5)
    assert after(model, 100) == pytest.approx([0.997, 0.996], abs=3e-4)
    assert workspace.FetchBlob("w").dtype == "float16"


@pytest.mark.parametrize("kind", [Initializer, PseudoFP16Initializer])
def test_fp16_sgd_decays_and_steps(kind):
    model = two_ones(kind=kind)
    optimizer.build_fp16_sgd(model, 0.1, weight_decay=0.5)
    assert after(model) == pytest.approx([0.65, 0.55], abs=1e-3)


@pytest.mark.parametrize(
    ("clipping", "expected"),
    [
        (GradientClipping("by_value", clip_max=3.5), [0.7, 0.65]),
        (GradientClipping("by_norm", clip_threshold=2, blobs_to_exclude=["b"]), [0.8, 0.6]),
        (GradientClipping("by_norm", "l1_norm", 2, use_parameter_norm=True), [0.8, 0.8]),
    ],
)
def test_each_gradient_can_be_clipped_by_itself(clipping, expected):
    model = two_ones()
    clipping(model.net, model.param_init_net, model.param_to_grad)
    optimizer.build_sgd(model, 0.1)
    assert after(model) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (optimizer.build_sgd, {"base_learning_rate": -1}, "must not be negative"),
        (optimizer.build_sgd, {"max_gradient_norm": 0}, "must be positive"),
        (optimizer.build_adam, {"rowWise": True, "max_gradient_norm": 1}, "has a dense one"),
        (optimizer.build_adagrad, {"parameters": ["x"]}, "no parameter 'x'"),
        (optimizer.build_adagrad, {"rowWise": True}, "has a dense one"),
        (optimizer.build_adam, {"use_smart_decay": True}, "'use_smart_decay' is out of scope"),
    ],
)
@pytest.mark.parametrize("hand_out", [False, True])
def test_a_refused_optimizer_adds_nothing(build, settings, message, hand_out):
    model = two_ones()
    if hand_out:
        model.Proto()
    before = model.net.graph(), model.param_init_net.graph()
    with pytest.raises(ParamregError, match=message):
        build(model, **{"base_learning_rate": 0.1, **settings})
    for net, graph in zip([model.net, model.param_init_net], before):
        assert (net.graph().ops, net.graph().inputs) == (graph.ops, graph.inputs)
    optimizer.build_sgd(model, 0.1)
    assert after(model) == pytest.approx([0.7, 0.6])
