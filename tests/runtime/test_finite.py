import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim
from tests.support.models import images, siamese


def everything(ws):
    return {name: ws[name] for name in ws.registry.blobs}


def failure(model, net, feeds, fetch=()):
    """The message of a checked run, which must change nothing."""
    ws = pr.Workspace(model)
    before = everything(ws)
    with pytest.raises(pr.ParamregError) as raised:
        ws.run(net, feeds, fetch, check_finite=True)
    np.testing.assert_equal(everything(ws), before)
    return str(raised.value)


def line_of(model, kind):
    return str(next(op.site for op in model.net.ops if op.type == kind))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_first_operator_is_named_with_its_ranges(dtype):
    model = pr.ModelHelper("m")
    y = model.net.Log(model.input("x", (4,), dtype), "y")
    z = model.net.Sqrt(y - 1)
    message = failure(model, model.net, {"x": [-1, 0, 1, 2]}, z)
    assert message.startswith(f"Log('x') -> 'y' at {line_of(model, 'Log')}: makes a NaN:")
    assert f"input 'x': {dtype} (4,), from -1 to 2\n" in message
    assert "1 NaN, 1 infinite" in message
    assert np.isnan(pr.Workspace(model).run(model.net, {"x": [-1, 0, 1, 2]}, z)[z][0])


def test_a_gradient_is_traced_to_its_forward_line():
    model = pr.ModelHelper("m")
    y = layers.batch_norm(model, model.input("x", (None, 2)), "bn")
    root = model.net.Sqrt(model.create_param("w", (2,)))
    train = optim.Adam().minimize(model, model.net.SumElements(y + root))
    message = failure(model, train, {"x": [[1, 2], [3, 5]]})
    assert f"at {line_of(model, 'Sqrt')}: makes an infinity in the backward pass" in message


def test_an_update_that_overflows_is_not_made():
    model = pr.ModelHelper("m")
    a, b = (model.create_param(name, (1,), init.Constant(1)) for name in "ab")
    train = optim.SGD(1e30).minimize(model, a + b * 1e30)
    assert "input 'b': float32 (1,), from 1 to 1" in failure(model, train, {})


def test_a_fed_nan_passes_through_but_reaches_no_parameter():
    model, feeds = siamese(), images(0, 2)
    next(iter(feeds.values())).flat[0] = np.nan
    assert np.isnan(pr.Workspace(model).run(model.net, feeds, "loss", check_finite=True)["loss"])
    message = failure(model, optim.SGD().minimize(model, "loss"), feeds)
    assert repr(next(iter(feeds))) in message and "1 NaN" in message


def test_an_infinite_mask_is_a_fault_only_if_it_makes_a_nan():
    model = pr.ModelHelper("m")
    x = model.input("x", (1, 2))
    hidden = model.net.ConstantFill(x, value=-np.inf)
    y = model.net.Softmax(model.net.Max([x + np.array([0, -np.inf], "f"), hidden]))
    found = pr.Workspace(model).run(model.net, {x: [[1, 2]]}, y, check_finite=True)
    assert found[y].tolist() == [[1, 0]]
    assert failure(model, model.net, {x: [[-np.inf, 2]]}, y).startswith("Softmax")


def test_checked_steps_train_as_others_do():
    model = pr.ModelHelper("m")
    rows = layers.embedding(model, model.input("ids", (None,), "int64"), "e", 6, 4)
    y = model.net.Dropout(layers.batch_norm(model, layers.fc(model, rows, "fc", 3), "bn"))
    loss = model.net.SumElements(model.net.Tanh(y))
    train = optim.Adam(0.1, eps=0.01).minimize(model, loss, accumulate=2, clip_norm=1)
    plain, checked = pr.Workspace(model), pr.Workspace(model)
    for run in range(6):
        plain.run(train, {"ids": [run, 1, 4]})
        checked.run(train, {"ids": [run, 1, 4]}, check_finite=run != 3)
    for name, value in everything(plain).items():
        np.testing.assert_allclose(checked[name], value, 1e-4, 1e-5, err_msg=name)
