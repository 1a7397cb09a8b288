import asyncio
import random
import threading

import pytest

import paramreg as pr
from paramreg import init, layers


def where(rules, *names):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing(rules):
        return [model.create_param(name, (2,)) for name in names]


@pytest.mark.parametrize(
    ("rules", "names", "expected"),
    [
        ({"b": "a"}, ["b/w", "b/x/w", "bb/w", "x/b/w"], ["a/w", "a/x/w", "bb/w", "x/b/w"]),
        ({"c": "b", "b": "a"}, ["c/w"], ["a/w"]),
        ({"c": "a", "a/x": "z"}, ["c/x/w"], ["z/w"]),
        ({"b": "a", "b/head": "h"}, ["b/head/w", "b/w"], ["h/w", "a/w"]),
        ({"b": ""}, ["b/w", "b_w"], ["w", "b_w"]),
        ({"layer1": "layer10"}, ["layer1/w", "layer11/w"], ["layer10/w", "layer11/w"]),
        ({"fc2": "fc1"}, ["fc2_w", "fc2_b", "fc2_x_w"], ["fc1_w", "fc1_b", "fc2_x_w"]),
        ({"head/w": "embed/table"}, ["head/w", "head/b"], ["embed/table", "head/b"]),
        (
            {"step_*": "cell"},
            ["step_1/w", "step_2_w", "step_size"],
            ["cell/w", "cell_w", "step_size"],
        ),
        ({"step_*": "step_0"}, ["step_3/w", "step_0/w"], ["step_0/w", "step_0/w"]),
        ({"*": "s"}, ["a/w", "fc_w", "w"], ["s/w", "s_w", "w"]),
        ({"*/emb": "emb"}, ["a/emb/w", "b/emb"], ["emb/w", "emb"]),
        ({"t0": "t0", "t1/": "/t0"}, ["t0/w", "t1/w"], ["t0/w", "t0/w"]),
    ],
)
def test_resolution(rules, names, expected):
    assert where(rules, *names) == expected


def test_rules_are_relative_nest_and_the_innermost_wins():
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"right": "left", "s/b": "outer"}):
        with pr.NameScope("right"), pr.ParameterSharing({"step_*": "step_0"}):
            assert model.create_param("step_4/w", (1,)) == "left/step_0/w"
        with pr.NameScope("s"):
            with pr.ParameterSharing({"b": "inner"}):
                assert model.create_param("b/w", (1,)) == "s/inner/w"
            assert model.create_param("b/v", (1,)) == "outer/v"
    with pr.NameScope("a[0]"), pr.ParameterSharing({"t*": "t"}), pr.NameScope("t1"):
        assert model.create_param("w", (1,)) == "a[0]/t/w"
        with pr.NameScope("top", reset=True):
            assert model.create_param("w", (1,)) == "top/w"


def test_random_chains_end_where_following_them_by_hand_does():
    for seed in range(50):
        rng = random.Random(seed)
        rules = {f"s{i}": f"s{rng.randrange(i)}" for i in range(1, 9) if rng.random() < 0.7}
        names = rng.sample([f"s{i}" for i in range(9)], 9)
        expected = []
        for name in names:
            while name in rules:
                name = rules[name]
            expected.append(f"{name}/w")
        assert where(rules, *(f"{name}/w" for name in names)) == expected


@pytest.mark.parametrize(
    "rules", [{"a": "b", "b": "a"}, {"a": "a/b"}, {"": "a"}, {"a": "b", "b": "c", "c": "a/x"}]
)
def test_cycles_are_refused(rules):
    with pytest.raises(pr.SharingError, match="cycle"), pr.ParameterSharing(rules):
        pass
    assert where({}, "a/w") == ["a/w"]


def test_a_typo_warns_and_suggests():
    with pytest.warns(pr.UnusedSharingWarning, match="rihgt -> left.*Did you mean 'right'") as seen:
        where({"rihgt": "left"}, "left/w", "right/w")
    assert seen[0].filename == __file__


def test_a_rule_cannot_redirect_an_existing_parameter():
    model = pr.ModelHelper("m")
    model.create_param("b/w", (2,))
    with (
        pytest.raises(pr.SharingError, match="already is a parameter"),
        pr.ParameterSharing({"b": "a"}),
    ):
        model.create_param("b/w", (2,))
    assert list(model.registry) == ["b/w"]


@pytest.mark.parametrize(
    ("second", "difference"),
    [
        ({"shape": (3,)}, "shapes"),
        ({"dtype": "float64"}, "dtypes"),
        ({"tags": "computed"}, "trainabilities"),
        ({"param_type": pr.ParameterType.DENSE}, "types"),
        ({"initializer": init.Constant(2)}, "initializers"),
    ],
)
def test_conflicts_name_both_requests(second, difference):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"b": "a"}):
        model.create_param("a/w", [2], init.Constant(1), param_type="sparse")
        with pytest.raises(pr.SharingError) as caught:
            model.create_param("b/w", **{"shape": (2,), **second})
    head, created, requested, _ = str(caught.value).split("\n")
    assert head == f"'b/w' is tied to 'a/w' by the rule b -> a, but their {difference} differ:"
    lines = [int(text.rpartition("test_sharing.py:")[2]) for text in (created, requested)]
    assert lines[1] == lines[0] + 2
    assert model.param_info("a/w").aliases == ()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("requests", "expected"),
    [
        ([("b/w", None, 1), ("c/w", 2, 3)], 2),
        ([("b/w", None, 1), ("a/w", None, 5)], 5),
        ([("a/w", None, 1), ("b/w", 7, None), ("c/w", 7.0, None)], 7),
        ([("a/w", None, None), ("b/w", None, 4)], 4),
    ],
)
def test_which_initializer_wins_does_not_depend_on_order(requests, expected, order):
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"[bc]": "a"}):
        for name, *given in requests[::order]:
            explicit, default = (value and init.Constant(value) for value in given)
            model.create_param(name, (), explicit, name, default_initializer=default)
    assert pr.Workspace(model)["a/w"] == expected
    assert model.param_info("a/w").tags == {name for name, *_ in requests}


def test_explain_tells_requests_lines_and_rules():
    model = pr.ModelHelper("m")
    with pr.ParameterSharing({"c": "b", "b": "a"}):
        model.create_param("c/w", (2,))
    text = model.registry.explain("c/w")
    assert "requested as c/w at test_sharing.py:" in text
    assert text.index("c -> b") < text.index("gives b/w") < text.index("b -> a")


@pytest.mark.parametrize("shared", [False, True])
def test_eight_threads_get_the_results_of_one(shared):
    def build(number, registry, barrier=None):
        model = pr.ModelHelper(f"m{number}", registry=registry)
        with pr.ParameterSharing({f"t{number}/body": "body"}), pr.NameScope(f"t{number}"):
            x = model.input("x", (None, 3))
            for i in range(20):
                if barrier:
                    barrier.wait(10)
                x = layers.fc(model, layers.fc(model, x, f"body/fc{i}", 3), f"own{i}", 3)
        ws = pr.Workspace(model)
        return [(info.name, ws[info.name].tobytes()) for info in model.params()]

    registry, barrier, results = pr.Registry() if shared else None, threading.Barrier(8), {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: build(n, registry, barrier)}))
        for n in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: build(n, None) for n in range(8)}
    if shared:
        assert len(registry["body/fc7_w"].aliases) == 8


def test_tasks_do_not_see_each_others_scopes():
    async def create(scope):
        with pr.NameScope(scope):
            await asyncio.sleep(0)
            return pr.ModelHelper("m").create_param("w", (1,))

    async def both():
        return await asyncio.gather(create("a"), create("b"))

    assert asyncio.run(both()) == ["a/w", "b/w"]


def test_a_repeated_request_for_float64_conflicts_with_the_default_dtype():
    model = pr.ModelHelper("m")
    model.create_param("w", (2,))
    with pytest.raises(pr.SharingError, match="dtypes differ"):
        model.create_param("w", (2,), dtype="float64")
