"""No result depends on what the process did before, and no cache forgets everything at once."""

import numpy as np
import pytest

import paramreg as pr
from paramreg import layers, optim
from paramreg.graph import Op, TensorType
from paramreg.graph.caches import BoundedCache
from paramreg.passes.shapes import args_key, infer_op
from paramreg.runtime.plan import Plan


def test_arguments_that_only_look_alike_have_different_keys():
    numbers = [0, 0.0, -0.0, False, np.float32(0), np.float32(-0.0), np.int64(0), "0"]
    values = [*numbers, *[(number,) for number in numbers], *[((number,),) for number in numbers]]
    assert len({args_key({"value": value}) for value in values * 2}) == len(values)


def test_a_shape_of_floats_is_refused_also_after_the_same_integers():
    inputs = (TensorType((2, 6), np.dtype("f")),)
    assert infer_op(Op("Reshape", ("x",), ("y",), {"shape": (-1, 3)}), inputs)[0].shape == (4, 3)
    with pytest.raises(pr.ParamregError, match="integers"):
        infer_op(Op("Reshape", ("x",), ("y",), {"shape": (-1.0, 3.0)}), inputs)


@pytest.mark.parametrize("earlier", [1, 3000])
def test_gradients_do_not_depend_on_the_batch_size_of_an_earlier_run(earlier):
    model = pr.ModelHelper("m")
    x = model.input("x", (None, 64))
    for _ in range(3):
        x = model.net.Tanh(layers.fc(model, x, "fc", 64, reuse=None if x == "x" else True))
    net, batch = optim.SGD(0).minimize(model, model.net.SumSqrElements(x)), np.random.default_rng(0)
    used, fresh = pr.Workspace(model), pr.Workspace(model)
    used.run(net, {"x": np.ones((earlier, 64), "f")})
    feeds = {"x": batch.random((40, 64), "f")}
    found, expected = (ws.run(net, feeds, "fc_w_grad")["fc_w_grad"] for ws in (used, fresh))
    np.testing.assert_array_equal(found, expected)


def test_a_cycle_just_too_long_for_a_cache_mostly_hits():
    cache, misses = BoundedCache(64), 0
    for key in list(range(65)) * 40:
        if key not in cache:
            misses += 1
            cache.keep(key, None)
        assert len(cache) <= 64
    assert misses < 65 * 4


def test_many_lists_of_ids_share_one_plan(monkeypatch):
    model, compiled, compile = pr.ModelHelper("m"), [], Plan._compile
    monkeypatch.setattr(Plan, "_compile", lambda *args: compiled.append(1) or compile(*args))
    bags = []
    for n in range(8):
        ids, lengths = (model.input(f"{kind}{n}", (None,), "int32") for kind in ("ids", "lengths"))
        bags.append(layers.embedding_bag(model, ids, f"table{n}", 9, 4, lengths=lengths))
    net = optim.Adagrad().minimize(model, model.net.SumSqrElements(model.net.Sum(bags)))
    ws = pr.Workspace(model)
    for sizes in np.random.default_rng(0).integers(1, 40, (20, 8)):
        feeds = {f"ids{n}": np.zeros(size, "i") for n, size in enumerate(sizes)}
        ws.run(net, feeds | {f"lengths{n}": [size] for n, size in enumerate(sizes)})
    assert len(compiled) == 1


def test_shapes_are_checked_whatever_fitted_before():
    model = pr.ModelHelper("m")
    a, b = (model.net.Relu(model.input(name, (None, None))) for name in "ab")
    y, ws = model.net.MatMul([a, b]), pr.Workspace(model)
    for left, right in np.random.default_rng(0).integers(1, 4, (40, 2, 2)):
        feeds = {"a": np.ones(left, "f"), "b": np.ones(right, "f")}
        if left[1] == right[0]:
            assert ws.run(model.net, feeds, y)[y].shape == (left[0], right[1])
        else:
            with pytest.raises(pr.ShapeError, match="inner sizes"):
                ws.run(model.net, feeds, y)
