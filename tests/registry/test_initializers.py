import hashlib
import math

import numpy as np
import pytest

import paramreg as pr
from paramreg import init
from tests.support.peers import run_in_caffe2

INITIALIZERS = [
    init.Xavier(),
    init.MSRA(),
    init.Gaussian(1, 2),
    init.Uniform(-1, 3),
    init.Constant(0.3),
    init.TruncatedNormal(std=0.1),
    init.Orthogonal(2),
    init.Given(np.arange(700 * 300).reshape(700, 300)),
    init.Initializer("UniformIntFill", min=2, max=9),
    init.Gaussian().then("Clip", min=-1, max=1),
    init.Uniform().then("Sub", init.Uniform()).then("Scale", scale=3),
    init.Half(init.Xavier()),
    init.Half(init.Gaussian().then("Abs")),
]


def value(initializer, shape=(700, 300), name="w", seed=0, **options):
    model = pr.ModelHelper("m", seed=seed)
    return pr.Workspace(model)[model.create_param(name, shape, initializer, **options)]


@pytest.mark.parametrize("initializer", INITIALIZERS, ids=repr)
def test_clone_init_net_rows_and_lazy_value_have_the_same_bits(initializer):
    model = pr.ModelHelper("m")
    model.create_param("before", (5, 5), init.Gaussian())
    info = model.param_info(model.create_param("w", (700, 300), initializer))
    expected = value(initializer)

    full = pr.Workspace(model).run(model.param_init_net, fetch=["w"])["w"]
    net, blob = info.cloned_init_net()
    ws = pr.Workspace(model)
    assert ws.run(net, fetch=[blob])[blob].tobytes() == full.tobytes() == expected.tobytes()
    assert net.name == "param_1_w_init" and ws.nbytes == 0
    for index in (slice(215, 440), 699, [[3, 650], [3, -1]], slice(None, None, -97), []):
        np.testing.assert_array_equal(pr.Workspace(model).rows("w", index), expected[index])


def test_distributions():
    assert np.abs(value(init.Xavier())).max() == pytest.approx(math.sqrt(3 / 300), rel=1e-3)
    assert value(init.MSRA()).std() == pytest.approx(math.sqrt(2 / 700), rel=0.01)
    gaussian = value(init.Gaussian(1, 2))
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((1, 2), abs=0.02)
    truncated = value(init.TruncatedNormal())
    assert 1.99 < np.abs(truncated).max() <= 2
    assert truncated.std() == pytest.approx(0.8796, abs=0.01)
    for shape in ((6, 4), (4, 2, 3)):
        singular = np.linalg.svd(value(init.Orthogonal(2), shape).reshape(shape[0], -1))[1]
        np.testing.assert_allclose(singular, 2, 1e-5)
    assert value(init.Uniform().then("Sub", init.Uniform())).std() > 0.4


def test_a_value_depends_on_seed_and_name_but_not_on_threads(monkeypatch):
    first = value(init.Xavier(), (2000, 1000))
    assert not np.array_equal(first, value(init.Xavier(), (2000, 1000), seed=1))
    assert not np.array_equal(first, value(init.Xavier(), (2000, 1000), name="v"))
    for threads in "13":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        assert value(init.Xavier(), (2000, 1000)).tobytes() == first.tobytes()


def test_the_stream_is_the_documented_one():
    key = int.from_bytes(hashlib.blake2b(b"7\0a/w\x000", digest_size=8).digest(), "little") >> 1
    words = np.random.SFC64([key, 1]).random_raw(2).view(np.uint32)
    np.testing.assert_array_equal(
        value(init.Uniform(), (70000,), "a/w", 7)[65536:65540], (words >> 8) / 2**24
    )


@pytest.mark.parametrize(
    ("initializer", "golden"),
    [
        (init.Xavier(), "b1336fee246cd7dc"),
        (init.Gaussian(), "3c96edd67bbacba1"),
        (init.TruncatedNormal(), "158e1602ad42009c"),
        (init.Initializer("UniformIntFill", max=99), "f6eb09b4ff3cd9d0"),
    ],
)
def test_stream_1_never_changes(initializer, golden):
    assert hashlib.sha256(value(initializer).tobytes()).hexdigest()[:16] == golden


@pytest.mark.parametrize("dtype", ["float16", "float64", "int64", "uint8", "bool", "bfloat16"])
def test_dtypes(dtype):
    for initializer in (init.Constant(1), init.Given([1, 1])):
        made = value(initializer, (2,), dtype=dtype)
        assert made.dtype.name == dtype and made.tolist() == [1, 1]


def test_half_has_a_master():
    model = pr.ModelHelper("m")
    info = model.param_info(model.create_param("w", (700, 300), init.Half(init.Xavier())))
    ws, master = pr.Workspace(model), info.blob_copy[np.float32]
    assert info.dtype == "float16" and [p.name for p in model.params()] == list(model.registry) == [
        "w"
    ]
    np.testing.assert_array_equal(ws[master], value(init.Xavier()))
    np.testing.assert_array_equal(ws["w"], ws[master].astype("float16"))


def test_external_has_no_value_until_it_is_given():
    model = pr.ModelHelper("m")
    info = model.param_info(model.create_param("w", (2,), init.External()))
    ws = pr.Workspace(model)
    for attempt in (info.cloned_init_net, lambda: ws["w"]):
        with pytest.raises(pr.ParamregError, match="'w' is External"):
            attempt()
    ws["w"] = [1, 2]
    assert ws["w"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: init.Initializer("XaverFill"), "Did you mean 'XavierFill'"),
        (lambda: init.Initializer("GaussianFill", stdd=1), "Did you mean 'std'"),
        (lambda: init.Given([[1, 2]]), r"shape \(1, 2\)"),
        (lambda: init.MSRA(), "two or more axes"),
        (lambda: init.Xavier, r"Did you mean Xavier\(\)"),
    ],
)
def test_mistakes_surface_at_creation(make, message):
    model = pr.ModelHelper("m")
    with pytest.raises(pr.ParamregError, match=message):
        model.create_param("w", (3,), make())
    assert not model.registry and not model.params()


def test_caffe2_initializes_repeatably_and_each_parameter_differently(caffe2):
    model = pr.ModelHelper("m")
    for name in "ab":
        model.create_param(name, (4, 4), init.Gaussian(std=1))
    net = model.param_init_net.to_proto().SerializeToString()
    first, second = (caffe2(run_in_caffe2, [net], {}, ["a", "b"]) for _ in range(2))
    np.testing.assert_array_equal(first["a"], second["a"])
    assert not np.array_equal(first["a"], first["b"])
