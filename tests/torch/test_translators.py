"""Every translator against its operator's kernel and gradient rule, on the operator's examples."""

import itertools

import numpy as np
import pytest

import paramreg as pr
from paramreg.formats.onnx import exportable_operators
from paramreg.graph import Op, TensorType
from paramreg.ops import OPERATORS, Operator
from paramreg.ops.fills.given import given_ops
from paramreg.passes.gradients import Request, differentiate
from paramreg.passes.partial import for_testing
from tests.support.operators import NESTING, dense, evaluate, nodes

torch = pytest.importorskip("torch")

from paramreg.torch import to_module  # noqa: E402
from paramreg.torch.source import TRANSLATORS  # noqa: E402
from tests.support.modules import DEVICE, listed, tensors  # noqa: E402

NAMES = sorted(TRANSLATORS.keys() - NESTING)
#: The shapes of their results depend on values, whatever the arguments.
READ_VALUES = {"Unique", "LengthsToSegmentIds", "LengthsRangeFill"}


def module_of(ops, feeds, outputs, shape=np.shape):
    model = pr.ModelHelper("one")
    for name, value in feeds.items():
        model.input(name, shape(value), value.dtype)
    model.net.builder.extend(ops)
    return to_module(model, pr.Workspace(model), outputs=outputs).to(DEVICE)


def examples(name, seeds=range(2)):
    for _, op, feeds in nodes(name, seeds):
        expected = evaluate([for_testing(op)], feeds)
        if all(x.dtype.isbuiltin == 1 and x.dtype != object for x in expected.values()):
            yield op, feeds, for_testing(op).outputs


def is_random(op, output):
    return OPERATORS[op.type].is_random and (op.type.endswith("Fill") or output == op.outputs[-1])


def assert_close(found, want, told, limit=2e-5):
    found = found.detach().cpu().numpy()
    assert (found.shape, found.dtype) == (want.shape, want.dtype), told
    if want.dtype.kind == "f":
        limit = 1e-2 if want.itemsize == 2 else limit
        np.testing.assert_allclose(found, want, rtol=limit, atol=limit, err_msg=told)
    else:
        np.testing.assert_array_equal(found, want, err_msg=told)


def compare(results, op, feeds):
    tested = for_testing(op)
    expected = evaluate([tested], feeds)
    for name, found in zip(tested.outputs, listed(results), strict=True):
        if is_random(op, name):
            assert found.shape == expected[name].shape
            assert found.cpu().numpy().dtype == expected[name].dtype
        else:
            assert_close(found, expected[name], f"{op} {op.args}: {name}")


def test_whatever_exports_to_onnx_translates():
    assert set(exportable_operators()) - set(TRANSLATORS) == {"GivenTensorStringFill"}


@pytest.mark.parametrize("name", NAMES)
def test_values_agree(name):
    cases = list(examples(name))
    assert cases
    for (op, feeds, outputs), shape in itertools.product(cases, (np.shape, lambda x: None)):
        given = tensors(feeds)
        compare(module_of([op], feeds, outputs, shape).eval()(*given), op, feeds)
        assert all(np.array_equal(x.cpu(), y, True) for x, y in zip(given, feeds.values()))


def with_float_results(name):
    slots = OPERATORS[name].signature()[1]
    for op, feeds, outputs in examples(name):
        if name == "Dropout":
            op = for_testing(op)
        values = evaluate([op], feeds)
        results = [
            y
            for y, slot in zip(outputs, itertools.chain(slots, itertools.repeat(slots[-1])))
            if values[y].dtype.kind == "f" and slot.mark != "~" and slot.role != "computed"
        ]
        if results and any(x.dtype.kind == "f" for x in feeds.values()):
            yield op, feeds, {y: values[y] for y in results}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in NAMES
        if (OPERATORS[name].gradient is not Operator.gradient or OPERATORS[name].stops_gradient)
        and any(with_float_results(name))
    ],
)
def test_gradients_agree(name):
    rng = np.random.default_rng(0)
    for op, feeds, results in with_float_results(name):
        heads = {f"d{y}": np.asarray(rng.normal(size=v.shape), v.dtype) for y, v in results.items()}
        wrt = [
            x
            for position, x in enumerate(op.inputs)
            if feeds[x].dtype.kind == "f" and OPERATORS[name].role(position) != "computed"
        ]
        types = {x: TensorType.of(value) for x, value in (feeds | heads).items()}
        made = differentiate([op], Request(list(zip(results, heads)), wrt, types, reserved=types))
        blobs = evaluate([*made.forward, *made.backward], feeds | heads)

        given = {x: t.requires_grad_(x in wrt) for x, t in zip(feeds, tensors(feeds))}
        found = listed(module_of([op], feeds, list(results))(*given.values()))
        loss = sum((y * head).sum() for y, head in zip(found, tensors(heads)))
        if loss.requires_grad:
            loss.backward()
        for x in wrt:
            grad = torch.zeros_like(given[x]) if given[x].grad is None else given[x].grad
            want = dense(made.gradients.get(x), blobs, feeds[x])
            assert_close(grad, want, f"{op} {op.args}: {x}", 2e-4)


def shaped_by_shapes(name, seeds):
    """The examples, with constants for the inputs that give sizes, as real nets have them."""
    for op, feeds, outputs in examples(name, seeds):
        code = module_of([op], feeds, outputs).code
        sizes = [x for x in feeds if f"{x}.flatten().tolist()" in code]
        args = op.args
        has_rows = args.get("num_segments", 0) > 0 or args.get("output_first_dim") or "x2" in feeds
        if name.startswith(("Unsorted", "SparseToDense")) and not has_rows:
            continue
        fills = [fill for x in sizes for fill in given_ops(x, feeds[x], f"{x}_wide")]
        rest = {x: value for x, value in feeds.items() if x not in sizes}
        yield module_of([*fills, op], rest, outputs).eval(), op, feeds, rest


@pytest.mark.parametrize("name", [name for name in NAMES if name not in READ_VALUES])
def test_no_value_is_read_on_the_host(name):
    for module, op, feeds, rest in shaped_by_shapes(name, [0]):
        expected = evaluate([for_testing(op)], feeds)
        for y, found in zip(op.outputs, listed(module.to("meta")(*tensors(rest, "meta")))):
            assert found.shape == expected[y].shape, (op, op.args)


#: Tracing is slow, so one operator stands for those that share its translator.
TRACED = {tuple(w for _, w in TRANSLATORS[n]): n for n in NAMES[::-1] if n not in READ_VALUES}


@pytest.mark.parametrize("name", sorted(TRACED.values()))
def test_examples_compile_and_export_with_free_sizes(name):
    for module, op, feeds, rest in list(shaped_by_shapes(name, [0]))[-1:]:
        given = tensors(rest)
        compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
        compare(compiled(*given), op, feeds)
        torch.compiler.reset()
        free = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in given]
        program = torch.export.export(module, tuple(given), dynamic_shapes=free or None)
        compare(program.module()(*given), op, feeds)


@pytest.mark.parametrize("legacy_pad", [0, 2, 3])
@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {}),
        ("Conv", {}),
        ("Conv", {"dilation": 2}),
    ],
)
def test_padding_is_exact_for_every_size(kind, extra, legacy_pad):
    rng = np.random.default_rng(0)
    for kernel, stride, pad in itertools.product((1, 2, 3), (1, 2, 3, 5), (0, 1, 2)):
        if pad and (legacy_pad == 2 or (kind != "Conv" and pad >= kernel)):
            continue
        args = {"kernel": kernel, "stride": stride, "pad": pad, "legacy_pad": legacy_pad, **extra}
        feeds = {"x": np.zeros((), "float32")}
        if kind == "Conv":
            feeds["w"] = rng.normal(size=(3, 2, kernel, kernel)).astype("float32")
        op = Op(kind, tuple(feeds), ("y",), args)
        module = module_of([op], feeds, ["y"], lambda x: None)
        for size in range(5, 11):
            feeds["x"] = rng.normal(size=(1, 2, size, size + 1)).astype("float32")
            # The maximum of a window that holds only padding is the lowest float, or -inf.
            found, want = module(*tensors(feeds)), evaluate([op], feeds)["y"]
            assert_close(found.clamp(min=-1e30), want.clip(-1e30), f"{args} {size}")


def test_resizing_rounds_as_in_single_precision():
    for scale, size in itertools.product(np.arange(1, 40) / 10, range(10, 31)):
        op = Op("ResizeNearest", ("x",), ("y",), {"height_scale": float(scale), "width_scale": 2.0})
        feeds = {"x": np.arange(size, dtype="float32").reshape(1, 1, size, 1)}
        compare(module_of([op], feeds, ["y"])(*tensors(feeds)), op, feeds)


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
def test_random_fills_keep_their_distribution(kind, args, mean, std):
    torch.manual_seed(0)
    y = module_of([Op(kind, (), ("y",), {"shape": (25_000, 4), **args})], {}, ["y"])().numpy()
    np.testing.assert_allclose([y.mean(), y.std()], [mean, std], atol=0.02)
