import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.single import call, floats, slopes


def in_torch(name, x, args):
    import torch

    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = getattr(torch.nn.functional, name)(x, **args)
    y.sum().backward()
    return y.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize(
    ("kind", "args", "name", "their_args"),
    [
        ("Elu", {}, "elu", {}),
        ("Gelu", {}, "gelu", {}),
        ("Gelu", {"fast_gelu": 1}, "gelu", {"approximate": "tanh"}),
        ("LeakyRelu", {"alpha": -0.5}, "leaky_relu", {"negative_slope": -0.5}),
        ("Relu", {}, "relu", {}),
        ("Selu", {}, "selu", {}),
        ("Sigmoid", {}, "sigmoid", {}),
        ("Softplus", {}, "softplus", {}),
        ("Softsign", {}, "softsign", {}),
        ("Swish", {}, "silu", {}),
        ("Tanh", {}, "tanh", {}),
    ],
)
def test_large_and_small_values_match_torch(kind, args, name, their_args, torch):
    sizes = floats(0, 1e-6, 1, 5, 20, 100, 1e4, 1e30)
    x = np.concatenate([-sizes, sizes])
    y, dx = torch(in_torch, name, x, their_args)
    assert_allclose(call(kind, x, **args), y, 1e-5, 1e-6)
    assert_allclose(slopes(kind, x, **args)[0], dx, 1e-5, 1e-6)


def test_relu_passes_nan_on():
    assert np.isnan(call("Relu", floats(np.nan)))


def test_an_inactive_relu_stops_an_infinite_gradient():
    assert_array_equal(call("ReluGradient", floats(0, 1), floats(np.inf, 2)), [0, 2])
