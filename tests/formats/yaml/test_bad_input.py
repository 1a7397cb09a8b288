"""Mistakes name their line, and files that expand without bound are refused before building."""

import random
import re
import warnings
from pathlib import Path

import pytest

import paramreg as pr
from paramreg.formats.yaml import builder

EXAMPLES = Path(__file__).parents[3] / "examples"
START = "inputs: {x: [null, 4]}\nsteps:\n"


@pytest.mark.parametrize(
    ("text", "line", "told"),
    [
        (START + "- Rleu", 3, "Did you mean 'Relu'"),
        (START + "- fc: {name: a, dim_ou: 3}", 3, "Did you mean 'dim_out'"),
        (START + "- fc: {name: a, dim_out:3}", 3, "space after the colon"),
        (START + "- fc: {name: a}", 3, "needs the key 'dim_out'"),
        (START + "- fc: {name: a, dim_out: }", 3, "a value for 'dim_out'"),
        (START + "- fc:\n  name: a", 3, "Indent the settings"),
        (START + "- fc:\n    name: a\n    dim_out: 2.5", 5, "an integer, not '2.5'"),
        (START + "- fc: {name: a, dim_out: $w}\nvars: {W: 1}", 3, "Did you mean 'W'"),
        (START + "- fc: {name: a, dim_out: 1, weight_init: xavier}", 3, "Did you mean 'Xavier'"),
        (START + "- fc: {name: a, dim_out: 1}\n- fc: {name: a, dim_out: 1}", 4, "model.yaml:3"),
        (START + "- Relu: {in: X}", 3, "Did you mean 'x'"),
        (START + "- Relu\n- Reshape: {shape: [-1, -1]}", 4, "Reshape"),
        (START + "- Relu\nsteps: [Tanh]", 4, "already on line 2"),
        (START + "- Relu\noutput: x", 4, "Did you mean 'outputs'"),
        (START + "- Relu\noutputs: [y]", 4, "no blob 'y'"),
        (START + "- Relu\nshare: {a: b, b: a}", 4, "cycle"),
        (START + "- {repeat: -1, steps: [Relu]}", 3, "0 or more"),
        (START + "- {repeat: 3, each: {t: x}, steps: [Relu]}", 3, "3 turns on axis 1"),
        (START + "- {repeat: 3, carry: h, steps: [{Relu: {in: h}}]}", 3, "no first value"),
        (START + "- {carry: h, steps: [Relu]}", 3, "Add 'repeat'"),
        (START + "\t- Relu", 3, "not tabs"),
        (START + "- Relu\n---\nsteps: []", 5, "second document"),
        (START + "- !!python/object/apply:print [1]", 3, "tag"),
        ("steps: &a [*a]", 1, "No anchor 'a'"),
        ("steps: [Relu]", 1, "Name its input with 'in'"),
        ("inputs: {x: [-1, 4]}\nsteps: [Relu]", 1, "free dimension"),
        ("# nothing", 1, "no model"),
        ("blocks: {a: [b], b: [a]}\nsteps: [a]", 1, "a -> b -> a"),
        (b"name: a\n# caf\xe9\n", 2, "UTF-8"),
    ],
)
def test_a_mistake_names_its_line(load, text, line, told):
    with pytest.raises(pr.ParamregError, match=f"model.yaml:{line}: .*{re.escape(told)}"):
        load(text)


@pytest.mark.parametrize(
    ("data", "told"),
    [(b"", "empty"), (b"<!DOCTYPE html>", "HTML"), (b"version https://git-lfs.github", "LFS")],
)
def test_failed_downloads(load, data, told):
    with pytest.raises(pr.FormatError, match=f"model.yaml.*{told}"):
        load(data)


def test_the_builders_errors_keep_their_kind(load):
    with pytest.raises(pr.SharingError, match=r"(?s)model.yaml:4: .*shapes differ.*model.yaml:3"):
        load(START + "- fc: {name: a, dim_out: 1}\n- fc: {name: b, dim_out: 2}\nshare: {b: a}")


def tenfold(first, line):
    return first + "".join(line(n, n - 1) + "\n" for n in range(1, 10))


BOMBS = {
    "aliases": tenfold(START + "- &a0 [Relu]\n", lambda n, m: f"- &a{n} [{f'*a{m}, ' * 10}]"),
    "blocks": tenfold(
        "steps: [b9]\nblocks:\n b0: [Relu]\n", lambda n, m: f" b{n}: [{f'b{m}, ' * 10}]"
    ),
    "repeats": START + "- " + "{repeat: 100, steps: [" * 5 + "Relu" + "]}" * 5,
    "one repeat": START + "- {repeat: 1e30, steps: [Relu]}",
    "empty turns": START + "- {repeat: 1e12, steps: [{repeat: 0, steps: [Relu]}]}",
    "a growing loop": START + "- {repeat: 1e6, steps: [{repeat: $i, steps: [Relu]}]}",
    "an argument": START
    + "- b: {n: 1e9}\nblocks: {b: {vars: {n: 1}, steps: [{repeat: $n, steps: [Relu]}]}}",
    "cells": START + "- {repeat: 1e6, steps: [{lstm_cell: {name: c$i, dim_out: 1}}]}",
    "values": tenfold(
        START + "- Relu\nvars:\n v0: &a0 [1]\n", lambda n, m: f" v{n}: &a{n} [{f'*a{m}, ' * 10}]"
    ),
    "variables": tenfold(
        START + "- Relu\nvars:\n v0: [1]\n", lambda n, m: f" v{n}: [{f'$v{m}, ' * 10}]"
    ),
    "text": tenfold(START + "- Relu\nvars:\n v0: ha\n", lambda n, m: f" v{n}: {f'$v{m}' * 10}"),
    "brackets": "steps: " + "[" * 100_000,
    "a chain of blocks": "steps: [b0]\nblocks:\n"
    + "".join(f" b{n}: [b{n + 1}]\n" for n in range(999)),
}


@pytest.mark.parametrize("name", BOMBS)
def test_expansion_is_refused_before_building(load, monkeypatch, name):
    monkeypatch.delattr(builder, "ModelHelper")
    with pytest.raises(pr.FormatError, match=r"model.yaml:\d+: .*limit of"):
        load(BOMBS[name])


def test_unroll_is_limited_by_its_input(load):
    with pytest.raises(pr.FormatError, match="limit of 5,000,000 operators"):
        load("inputs: {x: [1, 1e9, 1]}\nsteps: [{unroll: {name: r, dim_out: 1}}]")


def test_limits_can_be_changed(load):
    ten = START + "- {repeat: 10, steps: [Relu]}"
    assert len(load(ten, max_operators=10).net.ops) == 10
    with pytest.raises(pr.FormatError, match="max_operators"):
        load(ten, max_operators=9)
    deep = START + "- " + "[" * 40 + "Relu" + "]" * 40
    assert len(load(deep, max_depth=50).net.ops) == 1
    with pytest.raises(pr.FormatError, match="max_depth"):
        load(deep)


@pytest.mark.parametrize("example", ["siamese", "recurrent"])
def test_mutations_load_or_are_refused(load, example):
    text = (EXAMPLES / f"{example}.yaml").read_text().replace("32", "3")
    words = re.findall(r"\w+|\s+|.", text)
    spare = [*words, "null", "-1", "[]", "{}", "$", "*a", "&a ", '""', "1e99", "<<", "\0"]
    rng, refused = random.Random(0), 0
    for _ in range(300):
        changed = list(words)
        changed[rng.randrange(len(words))] = rng.choice(spare)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pr.UnusedSharingWarning)
            try:
                load("".join(changed))
            except pr.ParamregError as error:
                assert "model.yaml" in str(error)
                refused += 1
    assert 100 < refused < 300
