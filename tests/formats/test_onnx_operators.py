"""Every translator against its operator's kernel, under ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import paramreg as pr
from paramreg.formats.onnx import export_onnx, exportable_operators
from paramreg.graph import Op
from paramreg.ops import OPERATORS
from paramreg.passes.partial import for_testing
from tests.support.operators import NESTING, defined_in_paramreg, evaluate, nodes


def session(path):
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(str(path), options)


def exported(path, op, feeds, shapes):
    model = pr.ModelHelper("one")
    for name, value in feeds.items():
        model.input(name, shapes[name], value.dtype)
    model.net.builder.extend([op])
    export_onnx(path, model, pr.Workspace(model), outputs=op.outputs)
    return session(path)


def compare(runtime, op, feeds):
    expected = evaluate([op], feeds)
    for name, found in zip(op.outputs, runtime.run(None, feeds), strict=True):
        want, told = expected[name], f"{op} {op.args}: {name}"
        assert (found.shape, found.dtype) == (want.shape, want.dtype), told
        if want.dtype == object:
            assert [text.encode() for text in found.flat] == list(want.flat)
        elif OPERATORS[op.type].is_random and (op.type.endswith("Fill") or name == op.outputs[-1]):
            continue  # Random numbers, or their key.
        elif want.dtype.kind != "f":
            np.testing.assert_array_equal(found, want, err_msg=told)
        else:
            limit = 1e-2 if want.itemsize == 2 else 2e-5
            np.testing.assert_allclose(found, want, rtol=limit, atol=limit, err_msg=told)


def examples(name, floats):
    for _, op, feeds in nodes(name, range(2)):
        arrays = {key: np.asarray(value) for key, value in feeds.items()}
        yield (
            for_testing(op),
            {
                key: value.astype(floats) if value.dtype in ("float32", "float64") else value
                for key, value in arrays.items()
            },
        )


def freed(op, feeds):
    """Free sizes everywhere but in kernels, and in vectors whose length decides a rank."""
    definition, shapes = OPERATORS[op.type], {}
    for position, (name, value) in enumerate(feeds.items()):
        is_kernel = op.type.startswith("Conv") and position == 1
        is_shape = op.args.get("input_as_shape") or (
            op.type in ("Reshape", "Expand") and definition.role(position) == "index"
        )
        shapes[name] = value.shape if is_kernel or is_shape else (None,) * value.ndim
    return shapes


@pytest.mark.parametrize("free", [False, True], ids=["static", "free"])
@pytest.mark.parametrize("name", sorted({*exportable_operators()} - NESTING))
def test_examples_agree(name, free, tmp_path):
    cases = list(examples(name, "float32"))
    assert cases
    for op, feeds in cases:
        shapes = freed(op, feeds) if free else {key: x.shape for key, x in feeds.items()}
        compare(exported(tmp_path / "op.onnx", op, feeds, shapes), op, feeds)


@pytest.mark.parametrize("name", ["FC", "Conv", "LayerNorm", "SparseLengthsSum", "Softmax", "Gelu"])
def test_half_precision(name, tmp_path):
    for op, feeds in examples(name, "float16"):
        compare(exported(tmp_path / "op.onnx", op, feeds, freed(op, feeds)), op, feeds)


def test_only_known_operators_are_listed():
    assert set(exportable_operators()) <= set(defined_in_paramreg())


@pytest.mark.parametrize("legacy_pad", [2, 3])
@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("Conv", {}),
        ("Conv", {"dilation": 2}),
    ],
)
def test_legacy_padding_is_exact_for_every_size(kind, extra, legacy_pad, tmp_path):
    rng = np.random.default_rng(0)
    for kernel, stride, pad in itertools.product((1, 2, 3), (1, 2, 3, 5), (0, 1, 2)):
        if pad and (legacy_pad == 2 or (kind != "Conv" and pad >= kernel)):
            continue
        args = {"kernel": kernel, "stride": stride, "pad": pad, "legacy_pad": legacy_pad, **extra}
        feeds = {"x": np.zeros((), "float32")}
        shapes = {"x": (None, 2, None, None), "w": (3, 2, kernel, kernel)}
        if kind == "Conv":
            feeds["w"] = rng.normal(size=shapes["w"]).astype("float32")
        op = Op(kind, tuple(feeds), ("y",), args)
        runtime = exported(tmp_path / "op.onnx", op, feeds, shapes)
        for size in range(5, 11):
            feeds["x"] = rng.normal(size=(1, 2, size, size + 1)).astype("float32")
            found, want = runtime.run(None, feeds)[0], evaluate([op], feeds)["y"]
            assert found.shape == want.shape, (args, size)
            # The maximum of a window that holds only padding is the lowest float, or -inf.
            np.testing.assert_allclose(
                found.clip(-1e30), want.clip(-1e30), atol=1e-5, err_msg=f"{args} {size}"
            )


@pytest.mark.parametrize(
    ("kind", "args", "mean", "std"),
    [
        ("UniformFill", {"min": 1.0, "max": 4.0}, 2.5, 3 / 12**0.5),
        ("GaussianFill", {"mean": -1.0, "std": 0.5}, -1, 0.5),
        ("UniformIntFill", {"min": -1, "max": 2}, 0.5, 1.25**0.5),
        ("XavierFill", {}, 0, 0.5),
        ("MSRAFill", {"shape": (4, 25_000)}, 0, 0.5**0.5),
    ],
)
def test_random_fills_keep_their_distribution(kind, args, mean, std, tmp_path):
    onnxruntime.set_seed(0)
    op = Op(kind, (), ("y",), {"shape": (25_000, 4), **args})
    (y,) = exported(tmp_path / "op.onnx", op, {}, {}).run(None, {})
    np.testing.assert_allclose([y.mean(), y.std()], [mean, std], atol=0.02)
