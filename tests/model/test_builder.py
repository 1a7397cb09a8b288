import copy
import pickle
import pydoc

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers
from tests.support.models import assert_same, images, random_model, siamese, values


def names(infos):
    return [info.name for info in infos]


def test_a_parameter_has_many_names_and_is_seen_once():
    model = siamese(norm=True)
    info = model.param_info("right/fc1_w")
    assert (info.name, info.aliases, info.shape, info.size) == (
        "left/fc1_w",
        ("right/fc1_w",),
        (5, 6),
        30,
    )
    assert info == model.params()[0] and info.param_id == 0 and not info.blob_copy
    assert len(model.params()) == len(model.registry) == 8
    assert names(model.params(tags="computed_param")) == ["left/bn_rm", "left/bn_riv"]
    assert names(model.params(scope="right", tags=["BIAS"], match="right/fc*")) == [
        "left/fc1_b",
        "left/fc2_b",
    ]
    assert model.params(scope="righ") == []
    assert (model.inputs, model.outputs) == (["left/image", "right/image"], ["loss"])
    with pytest.raises(pr.ParamregError, match="Did you mean 'left/fc1_w'"):
        model.param_info("left/fc1_ww")


def test_the_table_shows_what_sharing_saves_and_keeps_names_as_text():
    model = siamese()
    lines = str(model).split("\n")
    assert lines[2].split() == ["left/fc1_w", "(5,", "6)", "float32", "WEIGHT", "right/fc1_w"]
    assert lines[-1] == "4 parameters, 53 values, 212 B; sharing saves 53 values, 212 B"
    model.create_param("<script>\x1b[2J", (1,))
    assert "<script>" not in model._repr_html_() and "&lt;script&gt;" in model._repr_html_()
    assert "\x1b" not in str(model)


def test_models_on_one_registry_share_and_leave_values_alone():
    first = siamese()
    ws = pr.Workspace(first)
    ws["right/fc1_b"] = np.ones(5)
    second = siamese(registry=first.registry)
    second.create_param("extra", (1,))
    ws.run(second.param_init_net)
    ws.run(second.net, images(), "loss")
    assert ws["left/fc1_b"].tolist() == [1] * 5
    assert (len(first.params()), len(second.params()), len(first.registry)) == (4, 5, 5)
    with pytest.raises(pr.ParamregError, match="not both"):
        pr.ModelHelper("m", seed=1, registry=first.registry)


def test_reuse_demands():
    model = pr.ModelHelper("m")
    with pytest.raises(pr.SharingError, match="no parameter 'w'"):
        model.create_param("w", (1,), reuse=True)
    model.create_param("w", (1,), reuse=False)
    with pytest.raises(pr.SharingError, match="created at test_builder.py"):
        model.create_param("w", (1,), reuse=False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.net.Rleu("distance"), "Did you mean 'Relu'"),
        (lambda m: m.net.Relu("distanse"), "Did you mean 'distance'"),
        (lambda m: m.net.Softmax("left/fc2", axs=1), "Did you mean 'axis'"),
        (lambda m: m.net.Softmax("left/fc2", axis=1.5), "must be an integer"),
        (lambda m: m.net.FC(["left/fc2", "left/fc1_w"]), "takes 3 inputs"),
        (lambda m: m.net.FC(["left/fc2", "right/fc1_w", "left/fc1_b"]), "test_builder.py.*3 and 6"),
        (lambda m: m.net.Relu("left/fc2", "right/fc1_w"), "to the parameter 'left/fc1_w'"),
        (lambda m: m.create_param("distance", (1,)), "already is an input or an activation"),
        (lambda m: m.create_param("w", (-1, 2)), "negative"),
        (lambda m: m.input("left/image", (3,)), "already is an input"),
        (lambda m: layers.fc(m, "left/fc2", "new", 2, dim_in=9), "3 and 9"),
        (lambda m: layers.fc(m, "left/image", "left/fc1", 5), "pass reuse=True"),
        (lambda m: m.params()[0].blob + np.ones(4), "do not broadcast"),
        (lambda m: m.add_gradients("loss", head_grads=2.0, grad_req="ad"), "Did you mean 'add'"),
    ],
)
def test_a_mistake_raises_at_its_line_and_changes_nothing(mistake, message):
    model = siamese()
    before = model.net.to_proto(), model.param_init_net.to_proto(), list(model.registry.blobs)
    with pytest.raises(pr.ParamregError, match=message):
        mistake(model)
    assert before == (
        model.net.to_proto(),
        model.param_init_net.to_proto(),
        list(model.registry.blobs),
    )
    assert layers.fc(model, "left/fc2", "new", 4).shape == (None, 4)


def test_references_compute_and_work_as_names():
    model = pr.ModelHelper("m")
    with pr.NameScope("s"):
        x = model.input("x", (None, 2))
        assert model.net.Relu("x", "r") == "s/r"
        y = (1 - x * x / 2 + np.float32(3) * -x) ** 2 @ np.eye(2)
        joined, sizes = model.net.Concat([x, y], ["j", "sizes"], axis=1)
    data = np.array([[1.0, 2.0]])
    result = pr.Workspace(model).run(model.net, {x: data}, [y, "s/sizes"])
    np.testing.assert_allclose(result[y], (1 - data * data / 2 - 3 * data) ** 2)
    assert result[sizes].tolist() == [2, 2] and joined.shape == (None, 4)
    assert "the " + x == "the s/x" and not hasattr(model.net, "Nothing")


def test_clone_partial_follows_overwritten_blobs():
    net = pr.Net("n")
    net.Scale("x", "x", scale=2)
    net.Scale("x", "a", scale=3)
    net.Scale("a", "b", scale=5)
    net.Scale("other", "a", scale=7)
    net.Add(["a", "b"], "b")
    net.Sqr("unrelated", "u")

    def run(inputs, outputs, **feeds):
        clone, blobs = net.clone_partial("c", inputs, outputs)
        assert all(name.startswith("c/") for op in clone.ops for name in op.outputs)
        result = pr.Workspace().run(clone, {k: np.float32(v) for k, v in feeds.items()}, blobs)
        return len(clone.ops), [result[blob] for blob in blobs]

    assert run([], ["b", "x"], x=1, other=1) == (5, [37, 2])
    assert run({"x": "z", "a": "q"}, ["b"], z=1, q=100) == (4, [130])
    assert run([], ["a"], other=2) == (1, [14])
    with pytest.raises(pr.ParamregError, match="no blob 'nothing'"):
        net.clone_partial("c", [], ["nothing"])


@pytest.mark.parametrize("seed", range(10))
def test_clones_and_protos_of_random_nets_compute_the_same(seed):
    model, feeds = random_model(seed)
    ws = pr.Workspace(model)
    expected = ws.run(model.net, feeds, "loss")["loss"]
    clone, (loss,) = model.net.clone_partial("part", [], ["loss"])
    used = {name: feeds[name] for name in clone.input_types}
    assert ws.run(clone, used, loss)[loss] == expected

    train = pr.optim.Adam(0.1).minimize(model, "loss")
    reread, other = pr.Net.from_proto(train.to_proto()), pr.Workspace(model)
    assert reread.to_proto() == train.to_proto()
    for _ in range(2):
        ws.run(train, feeds)
        other.run(reread, {k: v for k, v in feeds.items() if k in reread.input_types})
    assert_same(values(ws), values(other))


def test_operators_on_the_init_net_make_constants_and_join_initializers():
    model = pr.ModelHelper("m")
    w = model.create_param("w", (2,), init.Constant(3))
    model.param_init_net.Sqr(w, w)
    two = model.param_init_net.ConstantFill([], "two", shape=[1], value=2.0)
    y = model.net.Mul([w, two])
    assert pr.Workspace(model).run(model.net, fetch=y)[y].tolist() == [18, 18]
    assert model.param_info("two").tags == {"COMPUTED"}


def test_an_init_net_takes_no_input():
    with pytest.raises(pr.ParamregError, match="never fed"):
        pr.ModelHelper("m").param_init_net.input("x", (2,))


def test_a_users_operator_runs_and_differentiates():
    @pr.register_op
    class Triple(pr.Operator):
        offset: float = 0.0

        def run(self, x):
            return 3 * x + self.offset

        def gradient(self, g):
            return [g.Triple([g.grad()])]

    model = pr.ModelHelper("m")
    y = model.net.Triple(model.create_param("w", (1,), init.Constant(2)), offset=1)
    grad = model.add_gradients(y)["w"]
    assert pr.Workspace(model).run(model.net, fetch=[y, grad]) == {y: 7, grad: 3}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_can_be_copied(duplicate):
    model = siamese()
    twin = duplicate(model)
    twin.create_param("more", (1,))
    losses = [pr.Workspace(m).run(m.net, images(), "loss") for m in (model, twin)]
    assert losses[0] == losses[1] and "more" not in model.registry


def test_tie_and_untie_keep_the_chosen_values():
    model = siamese(tied=False, norm=True)
    ws = pr.Workspace(model)
    ws["right/fc1_w"] = np.full((5, 6), 0.25)
    for name in ("fc1_w", "fc1_b", "bn_s", "bn_b", "bn_rm", "bn_riv", "fc2_w", "fc2_b"):
        model.tie(f"left/{name}", to=f"right/{name}")
    same = dict.fromkeys(model.inputs, images()["left/image"])
    assert ws.run(model.net, same, "loss")["loss"] == 0
    assert len(model.params()) == 8 and (ws["left/fc1_w"] == 0.25).all()

    model.untie("left/fc1_w")
    assert ws.run(model.net, same, "loss")["loss"] == 0
    ws["left/fc1_w"] = np.eye(5, 6)
    assert ws.run(model.net, same, "loss")["loss"] > 0 and (ws["right/fc1_w"] == 0.25).all()
    fresh = pr.Workspace(model)
    np.testing.assert_array_equal(fresh["left/fc1_w"], fresh["right/fc1_w"])

    with pytest.raises(pr.SharingError, match="shapes differ"):
        model.tie("left/fc1_w", to="left/fc2_w")
    model.add_gradients("loss")
    with pytest.raises(pr.SharingError, match="already has gradients"):
        model.untie("left/fc2_w")


def test_untying_a_half_parameter_gives_it_its_own_master():
    model = siamese(weight_init=init.Half(init.Xavier()))
    ws = pr.Workspace(model)
    ws["left/fc1_w"] = np.full((5, 6), 0.1)
    model.untie("right/fc1_w")
    master = model.param_info("right/fc1_w").blob_copy["float32"]
    assert master == "right/fc1_w_fp32" and (ws[master] == np.float32(0.1)).all()
    fresh = pr.Workspace(model)
    np.testing.assert_array_equal(fresh[master], fresh["left/fc1_w_fp32"])


def test_an_activation_of_another_model_is_refused_not_taken_by_name():
    first = siamese()
    second = siamese(registry=first.registry)
    theirs = first.net.Relu("left/fc2")
    second.net.Relu("right/fc2")
    for mistake in (
        lambda: second.net.Tanh(theirs),
        lambda: layers.fc(second, theirs, "more", 2),
        lambda: pr.optim.SGD().minimize(second, theirs),
    ):
        with pytest.raises(pr.ParamregError, match="not activations"):
            mistake()
    assert second.net.Tanh(first.params()[0].blob).shape == (5, 6)


def test_an_explicit_initializer_counts_even_if_the_default_was_read():
    model = pr.ModelHelper("m")
    ws = pr.Workspace(model)
    for name in ("read", "set"):
        assert ws[model.create_param(name, ())] == 0
    ws["set"] = 1
    for name in ("read", "set"):
        model.create_param(name, (), init.Constant(7))
    assert dict(ws) == {"read": 7, "set": 1}


def test_a_clone_keeps_clear_of_other_names_and_cuts_where_its_outputs_read():
    net = pr.Net("n")
    net.Add(["c/y", net.Scale("c/y", "y", scale=2)], "z")
    net.Relu("y", "y")
    clone, (z,) = net.clone_partial("c", [], "z")
    assert pr.Workspace().run(clone, {"c/y": 1.0}, z)[z] == 3
    clone, (z,) = net.clone_partial("c", "y", "z")
    assert pr.Workspace().run(clone, {"c/y": 1.0, "y": 5.0}, z)[z] == 6


@pytest.mark.parametrize(
    "mistake",
    [
        lambda m, ws: ws.run(m.net, [np.ones(2)]),
        lambda m, ws: ws.run(m),
        lambda m, ws: m.net.FC("left/image", "left/fc1_w", "left/fc1_b"),
        lambda m, ws: ws.reinitialize("left/fc1_w", init.Xavier),
        lambda m, ws: ws.scope(None),
        lambda m, ws: ws.rows("left/fc1_w", slice(0, 2, 0)),
        lambda m, ws: m.params(scope=3),
        lambda m, ws: m.untie([]),
        lambda m, ws: pr.optim.SGD().minimize("loss", m),
        lambda m, ws: pr.optim.SGD([0.1]),
        lambda m, ws: pr.optim.CosineDecay(pr.optim.Warmup(0.1, 2), 5),
        lambda m, ws: pr.save_checkpoint(None, ws),
        lambda m, ws: pr.save_nets(None, m, outputs="loss"),
        lambda m, ws: pr.load_nets(b"bytes"),
        lambda m, ws: pr.visit.ema(ws, ws, "x"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_our_error(mistake):
    model = siamese()
    with pytest.raises(pr.ParamregError):
        mistake(model, pr.Workspace(model))


def test_operators_describe_themselves():
    net = pr.Net()
    assert {"FC", "Relu", "constant"} <= set(dir(net))
    page = pydoc.plain(pydoc.render_doc(net.FC))
    assert "FC(inputs=(), outputs=None, *, axis=1, axis_w=1" in " ".join(page.split())
    assert pr.ops.lookup("FC").summary()[:20] in page and "Inputs: X, W, b. Outputs: Y." in page


def test_an_operator_may_be_added_by_its_class():
    net = pr.Net()
    y = net.add(pr.ops.lookup("Scale"), "x", scale=3)
    assert pr.Workspace().run(net, {"x": np.ones(1, "f")}, y)[y] == 3
