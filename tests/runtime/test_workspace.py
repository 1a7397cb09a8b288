import itertools
import sys
import tracemalloc

import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, optim
from tests.support.models import assert_same, images, lookup, siamese, values


def test_a_terabyte_builds_prints_and_gives_rows():
    model = pr.ModelHelper("huge")
    table = model.create_param("table", (2**32, 64))
    ws = pr.Workspace(model)
    assert "1.0 TiB" in str(model)
    assert ws.rows(table, [0, 2**32 - 1]).shape == (2, 64) and ws.nbytes == 0
    with pytest.raises(pr.ParamregError, match="needs 1.0 TiB, over the memory limit"):
        ws[table]


def test_only_what_a_run_needs_is_made():
    model = siamese()
    optim.Adam().minimize(model, "loss")
    ws = pr.Workspace(model)
    ws.run(model.net, {"left/image": images()["left/image"]}, "left/fc1")
    assert ws.nbytes == (30 + 5) * 4


def test_snapshots_results_and_given_arrays_are_independent():
    model = siamese()
    view = model.net.Reshape("left/fc1_w", shape=(30,))
    train, ws = optim.SGD(0.5).minimize(model, "loss"), pr.Workspace(model)
    given, feeds = np.ones((3, 5), "f"), images()
    ws["right/fc2_w"] = given
    given[:] = 7
    corner = ws["left/fc1_w"][:2, ::2]
    start = ws["left/fc1_w"].copy()
    result = ws.run(train, feeds, [view, "left/image", "right/fc1_w"])
    after_one = ws["left/fc1_w"].copy()
    feeds["left/image"][:] = 0
    ws.run(train, feeds)
    np.testing.assert_array_equal(corner, start[:2, ::2])
    np.testing.assert_array_equal(result[view], start.ravel())
    np.testing.assert_array_equal(result["right/fc1_w"], after_one)
    assert result["left/image"].any() and (given == 7).all() and not (after_one == start).all()
    with pytest.raises(ValueError, match="read-only"):
        ws["left/fc1_w"][0] = 1


@pytest.mark.parametrize(
    "optimizer", [optim.SGD(0.1, 0.9, weight_decay=0.1), optim.Adagrad(), optim.AdamW()], ids=repr
)
def test_a_sparse_step_allocates_nothing_of_the_tables_size(optimizer):
    model = lookup(200_000, 16)
    train, ws = optimizer.minimize(model, "loss", clip_norm=1, accumulate=2), pr.Workspace(model)
    for _ in range(2):
        ws.run(train, {"ids": [1, 5, 1]})
    assert ws["e_w"].any()  # A snapshot that is gone costs no copy.
    tracemalloc.start()
    for _ in range(2):
        ws.run(train, {"ids": [1, 7, 1]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def classifier():
    model = pr.ModelHelper("m")
    x = layers.embedding(model, model.input("ids", (None,), "int32"), "e", 9, 4)
    x = layers.fc(model, model.net.Dropout(layers.batch_norm(model, x, "bn")), "fc", 3)
    model.net.SoftmaxWithLoss([x, model.input("label", (None,), "int32")], ["p", "loss"])
    return model, optim.Adam(optim.CosineDecay(0.1, 9)).minimize(model, "loss")


GOOD = {"ids": [1, 2], "label": [0, 2]}


@pytest.mark.parametrize(
    ("feeds", "fetch", "message"),
    [
        ({"ids": [1, 2]}, (), "needs a feed for 'label'"),
        ({**GOOD, "lable": [1]}, (), "Did you mean 'label'"),
        ({**GOOD, "fc_b": [1, 2, 3]}, (), "is a parameter"),
        ({**GOOD, "ids": [[1, 2]]}, (), "declared as int32"),
        ({**GOOD, "ids": [1.5, 2]}, (), "got float64"),
        ({**GOOD, "ids": [2**40, 2]}, (), "do not fit"),
        ({**GOOD, "ids": [1, 2, 3]}, (), "SoftmaxWithLoss"),
        ({**GOOD, "ids": [1, 9]}, (), "Gather.*9"),
        ({**GOOD, "ids": [1, -1]}, (), "Gather.*-1"),
        ({**GOOD, "label": [0, 3]}, (), "SoftmaxWithLoss.*3"),
        (GOOD, "los", "Did you mean 'loss'"),
    ],
)
def test_a_refused_run_changes_nothing(feeds, fetch, message):
    model, train = classifier()
    ws, untouched = pr.Workspace(model), pr.Workspace(model)
    with pytest.raises(pr.ParamregError, match=message):
        ws.run(train, feeds, fetch)
    for each in (ws, untouched):
        each.run(train, GOOD)
    assert_same(values(ws), values(untouched))


def test_an_interrupt_at_any_line_leaves_a_whole_workspace_or_a_torn_one(tmp_path):
    model, train = classifier()
    ws = pr.Workspace(model)
    ws.run(train, GOOD)
    pr.save_checkpoint(tmp_path / "before", ws)
    before = values(ws), ws.snapshot().random
    ws.run(train, GOOD)
    after = values(ws), ws.snapshot().random
    seen = set()
    for moment in itertools.count(0, 3):
        pr.load_checkpoint(tmp_path / "before", ws)
        lines = itertools.count()

        def interrupt(frame, event, _, moment=moment, lines=lines):
            if "paramreg/runtime" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == moment:
                raise KeyboardInterrupt
            return interrupt

        with np.errstate():
            sys.settrace(interrupt)
            try:
                ws.run(train, GOOD)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
        if ws.torn:
            seen.add("torn")
            with pytest.raises(pr.ParamregError, match="torn"):
                pr.save_checkpoint(tmp_path / "after", ws)
        else:
            state = after if ws["fc_b:adam/step"] == 2 else before
            seen.add("after" if state is after else "before")
            assert_same(values(ws), state[0])
            assert ws.snapshot().random == state[1]
    assert seen == {"before", "torn", "after"}


def test_assignment_is_checked():
    ws = pr.Workspace(siamese())
    with pytest.raises(pr.ShapeError, match=r"declared as float32 \(5,\)"):
        ws["right/fc1_b"] = np.ones(4)
    with pytest.raises(pr.ParamregError, match="Did you mean"):
        ws["left/fc1_bb"] = np.ones(5)
    with pytest.raises(pr.ParamregError, match="Row 5 is out of range"):
        ws.rows("left/fc1_w", 5)
    ws.scope("right")["fc1_b"] = np.arange(5)
    assert ws.scope("left/")["fc1_b"].tolist() == [0, 1, 2, 3, 4]
    assert list(ws.scope("right")) == ["fc1_w", "fc1_b", "fc2_w", "fc2_b"]


def test_a_net_of_another_registry_is_refused():
    with pytest.raises(pr.ParamregError, match="another registry"):
        pr.Workspace(siamese()).run(siamese().net, images())


def test_a_workspace_without_a_source_runs_plain_protos():
    model = siamese()
    ws = pr.Workspace()
    ws.run(pr.Net.from_proto(model.param_init_net.to_proto()))
    got = ws.run(pr.Net.from_proto(model.net.to_proto()), images(), "loss")
    assert got == pr.Workspace().run(model.net, images(), "loss")


def test_dropout_differs_by_run_and_node_and_repeats_by_seed():
    model = pr.ModelHelper("m")
    ones = model.create_param("ones", (4000,), init.Constant(1))
    a, b = model.net.Dropout(ones, ratio=0.25), model.net.Dropout(ones, ratio=0.25)
    ws = pr.Workspace(model)
    first, second = (ws.run(model.net, fetch=[a, b]) for _ in range(2))
    assert (first[a] == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (first[a] != first[b]).any() and (first[a] != second[a]).any()
    np.testing.assert_array_equal(pr.Workspace(model).run(model.net, fetch=b)[b], first[b])
    assert (ws.run(model.predict_net(a), fetch=a)[a] == 1).all()
