import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers
from tests.support.models import images, lookup, random_model, siamese


def dense(model, ws, gradient, feeds, shape):
    if isinstance(gradient, str):
        return ws.run(model.net, feeds, gradient)[gradient]
    result, found = np.zeros(shape), ws.run(model.net, feeds, gradient)
    result[found[gradient.indices]] = found[gradient.values]  # Each row comes once.
    return result


def check_by_finite_differences(model, feeds, loss):
    gradients, ws = model.add_gradients(loss), pr.Workspace(model)
    rng = np.random.default_rng(0)
    for info in model.params():
        start, step = ws[info.name], 1e-6 * rng.normal(size=info.shape)
        claimed = 0
        if info.name in gradients:
            claimed = (dense(model, ws, info.grad, feeds, info.shape) * step).sum()
        sides = []
        for value in (start + step, start - step, start):
            ws[info.name] = value
            sides.append(ws.run(model.net, feeds, loss)[loss])
        assert claimed == pytest.approx((sides[0] - sides[1]) / 2, rel=1e-4, abs=1e-11), info


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_with_ties_and_overwritten_blobs(seed):
    model, feeds = random_model(seed, "float64")
    check_by_finite_differences(model, feeds, "loss")


@pytest.mark.parametrize("seed", range(5))
def test_second_order_on_random_graphs(seed):
    model, feeds = random_model(seed, "float64")
    slopes = model.add_gradients("loss", wrt=["x", "b0"])
    penalty = model.net.Sum([model.net.SumSqrElements(slope) for slope in slopes.values()])
    check_by_finite_differences(model, feeds, penalty)


def test_second_order_names_the_operator_that_lacks_it():
    model = siamese(norm=True)
    slope = model.add_gradients("loss", wrt="left/image")["left/image"]
    with pytest.raises(pr.ParamregError, match="SpatialBN has no second-order gradient"):
        model.add_gradients(model.net.SumSqrElements(slope))


def test_sparse_plus_dense():
    model = pr.ModelHelper("m")
    table = model.create_param("E", (4, 2), init.Constant(1))
    row = model.net.Gather([table, model.input("ids", (1,), "int32")])
    grad = model.add_gradients(model.net.SumElements(model.net.MatMul([row, table], trans_b=1)))[
        "E"
    ]
    assert model.param_info("E").grad_type() is pr.ParameterType.DENSE
    result = pr.Workspace(model).run(model.net, {"ids": [0]}, grad)[grad]
    assert result.tolist() == [[5, 5], [1, 1], [1, 1], [1, 1]]


def test_lookups_of_any_rank_and_integer_type_merge():
    model = pr.ModelHelper("m")
    table = model.create_param("E", (5, 2))
    feeds = {"a": np.uint8(3), "b": np.int16([[3, 1], [1, 1]]), "c": np.int64([0, 3])}
    ids = [model.input(name, value.shape, value.dtype) for name, value in feeds.items()]
    assert model.param_info("E").grad is model.param_info("E").grad_type() is None
    grad = model.add_gradients([model.net.Gather([table, blob]) for blob in ids])["E"]
    assert model.param_info("E").grad_type() is pr.ParameterType.SPARSE
    result = pr.Workspace(model).run(model.net, feeds, grad)
    assert result[grad.indices].tolist() == [0, 1, 3]
    assert result[grad.values].tolist() == [[1, 1], [3, 3], [3, 3]]


def test_param_type_is_honoured():
    model = lookup(param_type=pr.ParameterType.DENSE)
    assert model.add_gradients("loss")["e_w"].shape == (8, 3)
    model = lookup(param_type=pr.ParameterType.SPARSE)
    with pytest.raises(pr.ParamregError, match="'e_w' is declared SPARSE, but SumElements"):
        model.add_gradients(["loss", model.net.SumElements("e_w")])


def test_head_gradients_several_losses_and_any_blob():
    model = pr.ModelHelper("m")
    x, w = model.input("x", (2,)), model.create_param("w", (2,), init.Given([2, 3]))
    product = x * w
    square, head = model.net.Sqr(product), model.input("head", (2,))
    heads = {product: [1, 10], square: head, w: 100}
    grads = model.add_gradients(list(heads), wrt=[x, w, product], head_grads=heads)
    result = pr.Workspace(model).run(model.net, {x: [1, 2], head: [1, -1]}, grads.values())
    assert [result[grads[blob]].tolist() for blob in (product, x, w)] == [
        [5, -2],
        [10, -6],
        [105, 96],
    ]


def test_grad_req_per_parameter():
    model = siamese()
    grads = model.add_gradients("loss", grad_req={"right/fc1_w": "add", "left/fc2_w": "null"})
    assert "right/fc2_w" not in grads and len(model.params()) == 4
    ws, fetch = pr.Workspace(model), [grads["left/fc1_w"], grads["right/fc1_b"]]
    first, second = (ws.run(model.net, images(), fetch) for _ in range(2))
    np.testing.assert_array_equal(second[fetch[0]], 2 * first[fetch[0]])
    np.testing.assert_array_equal(second[fetch[1]], first[fetch[1]])
    ws.reinitialize(fetch[0])
    ws.run(model.net, images())
    np.testing.assert_array_equal(ws[fetch[0]], first[fetch[0]])
    assert first[fetch[0]].any()
    with pytest.raises(pr.ParamregError, match="are one parameter"):
        model.add_gradients("loss", grad_req={"left/fc1_w": "add", "right/fc1_w": "null"})


def test_nothing_is_computed_for_frozen_parameters():
    model = pr.ModelHelper("m")
    hidden = model.net.Relu(layers.fc(model, model.input("x", (None, 3)), "body", 3))
    head = layers.fc(model, hidden, "head", 1)
    model.freeze(model.params(match="body*"))
    assert list(model.add_gradients(head)) == ["head_w", "head_b"]
    assert [op.type for op in model.net.ops if op.is_gradient] == ["ConstantFill", "FCGradient"]
    model.unfreeze("body_w")
    assert model.add_gradients(head)["head_w"] == "head_w_grad_2"
    assert model.param_info("body_w").grad == "body_w_grad"
