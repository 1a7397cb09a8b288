import numpy as np
import pytest

import paramreg as pr
from paramreg import init, layers, visit
from tests.support.models import siamese


def filled(model, value):
    ws = pr.Workspace(model)
    for info in model.params():
        ws[info.name] = np.full(info.shape, value)
    return ws


@pytest.mark.parametrize("average_computed", [False, True])
def test_ema_moves_a_tied_parameter_once_and_copies_statistics(average_computed):
    model = siamese(norm=True)
    shadow = filled(model, 0)
    visit.ema(shadow, filled(model, 1), 0.9, average_computed=average_computed)
    np.testing.assert_allclose(shadow["right/fc1_w"], 0.1, 1e-6)
    np.testing.assert_allclose(shadow["right/bn_rm"], 0.1 if average_computed else 1, 1e-6)


def test_ema_of_half_parameters_goes_through_their_masters():
    model = siamese(weight_init=init.Half(init.Xavier()))
    shadow, live = filled(model, 1), filled(model, 2)
    for _ in range(50):
        visit.ema(shadow, live, 0.9999)
    np.testing.assert_allclose(shadow["left/fc1_w"], 2 - 0.9999**50, atol=5e-4)


def test_a_teacher_scope_follows_a_student_scope():
    model = pr.ModelHelper("m")
    x = model.input("x", (None, 2))
    for scope in ("student", "teacher"):
        with pr.NameScope(scope), pr.ParameterSharing({"fc2": "fc1"}):
            layers.fc(model, layers.fc(model, x, "fc1", 2), "fc2", 2)
    ws = pr.Workspace(model)
    student, teacher = ws["student/fc1_w"], ws["teacher/fc1_w"]
    assert [row[0] for row in visit.zip_params(ws.scope("teacher"), ws.scope("student"))] == [
        "fc1_w",
        "fc1_b",
    ]
    visit.ema(ws.scope("teacher"), ws.scope("student"), 0.75)
    np.testing.assert_allclose(ws["teacher/fc2_w"], 0.75 * teacher + 0.25 * student, 1e-5)
    np.testing.assert_array_equal(ws["student/fc2_w"], student)


def test_average_copy_and_diff_with_checkpoints(tmp_path):
    model, path = siamese(), tmp_path / "four.safetensors"
    pr.save_checkpoint(path, filled(model, 4))
    ws = filled(model, 1)
    visit.average(ws, ws, filled(model, 1), path)
    assert visit.diff(ws, path) == dict.fromkeys(model.registry, 2.0)
    visit.copy(ws, path)
    assert visit.diff(path, ws) == {}


def test_structures_that_differ_are_reported_and_nothing_changes():
    tied, untied, wider = filled(siamese(), 1), filled(siamese(tied=False), 2), siamese(norm=True)
    with pytest.raises(
        pr.SharingError,
        match="'left/fc1_w' and 'right/fc1_w' are tied in view 1, but not in view 2",
    ):
        visit.copy(tied, untied)
    with pytest.raises(pr.ParamregError, match="'left/bn_s' is only in view 2"):
        visit.copy(tied, filled(wider, 3))
    assert (tied["left/fc1_w"] == 1).all()


def test_copy_does_not_read_its_target():
    target = pr.Workspace(siamese(weight_init=init.External()))
    visit.copy(target, filled(siamese(), 3))
    assert (target["right/fc1_w"] == 3).all()
