import json
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

import paramreg as pr
from paramreg.formats.yaml.schema import describe

ROOT = Path(__file__).parents[3]
SHIPPED = json.loads((resources.files("paramreg.formats.yaml") / "model.schema.json").read_text())


def test_the_shipped_schema_follows_the_loader():
    assert describe() == SHIPPED, "paramreg schema > paramreg/formats/yaml/model.schema.json"
    jsonschema.Draft7Validator.check_schema(SHIPPED)


def test_the_examples_and_the_manual_are_valid():
    page = (ROOT / "docs/yaml-and-cli.md").read_text(encoding="utf-8")
    texts = [part.partition("```")[0] for part in page.split("```yaml")[1:]]
    texts += [path.read_text() for path in (ROOT / "examples").glob("*.yaml")]
    assert len(texts) > 3
    for text in texts:
        jsonschema.validate(yaml.safe_load(text), SHIPPED)


@pytest.mark.parametrize(
    "steps",
    [
        "[]",
        "[{fc: {name: a}}]",
        "[{fc: {name: a, dim_out: wide}}]",
        "[{fc: {name: a, dim_out: 1, colour: red}}]",
        "[{fc: {name: a, dim_out: 1, weight_init: xavier}}]",
        "[{repeat: 2, step: [Relu]}]",
        "[{param: {name: w}}]",
        "[Relu]\noutput: x",
    ],
)
def test_both_refuse(load, steps):
    text = f"inputs: {{x: [1, 2]}}\nsteps: {steps}"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SHIPPED)
    with pytest.raises(pr.FormatError):
        load(text)
