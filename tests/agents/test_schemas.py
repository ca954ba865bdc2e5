"""Tools as verl's YAML file and typed functions describe them, and the rows' settings for them."""

import json

import pytest

from tests.agents.chat import DONE, END, call, results, verl_tool
from tests.agents.scripted import config_with
from verl_lite import ConfigError
from verl_lite.preflight.agent import read_catalog

YAML = """
tools:
  - class_name: tests.agents.verl_code.Look
    config: {type: native, timeout: 1e-3}
    tool_schema:
      type: function
      function:
        name: look
        description: Finds a café.
        parameters:
          type: object
          properties:
            on: {type: string, enum: [yes, no, 007, 1.10], default: no}
            flag: {type: boolean, default: no}
            share: {type: number, minimum: 1e-3}
            where: {$ref: "#/$defs/Place"}
          required: [on]
          $defs:
            Place: {type: object, properties: {city: {type: string}}}
"""
TYPED = """
from __future__ import annotations

import pydantic

import verl_lite


class Item(pydantic.BaseModel):
    count: int


class Order(pydantic.BaseModel):
    items: list[Item]


@verl_lite.function_tool
def total(order: Order, extra: Item | None = None) -> int:
    '''Adds up.

    Args:
        order: What was bought.
    '''
    return sum(item.count for item in order.items) + extra.count
"""


def catalog_for(folder, text, encoding="utf-8"):
    (folder / "tools.yaml").write_text(text, encoding)
    return read_catalog(config_with(tool_config_path=str(folder / "tools.yaml")))


@pytest.mark.parametrize(("encoding", "verb"), [("utf-8", "Finds"), ("utf-16", "Fills in ${x} and ${ for")])
def test_a_schema_in_yaml_says_what_was_written(encoding, verb, tmp_path):
    function = catalog_for(tmp_path, YAML.replace("Finds", verb), encoding).schemas["look"]["function"]
    assert function["description"] == f"{verb} a café."
    assert function["parameters"]["required"] == ["on"]
    assert function["parameters"]["properties"] == {
        "on": {"type": "string", "enum": ["yes", "no", "007", "1.10"], "default": "no"},
        "flag": {"type": "boolean", "default": False},
        "share": {"type": "number", "minimum": 0.001},
        "where": {"type": "object", "properties": {"city": {"type": "string"}}},
    }


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [
        ("parameters:", "parameter:", r"function.parameter \(did you mean parameters\?\)"),
        ("parameters:", "input_schema:", "function.input_schema. The parameters go under"),
        ("  properties:", "  propertys:", r"did you mean properties\?"),
        ("enum:", "enums:", r"properties.on.enums \(did you mean enum\?\)"),
        ("required: [on]", "required: [flags]", r"requires flags, .* \(did you mean flag\?\)"),
        ("tool_schema:", "tools_schema:", r"did you mean tool_schema\?"),
        ("timeout: 1e-3", "run: 'echo ${x}'", r"config.run cannot be filled in.*write \\\$"),
        ("name: look", "name: look: here", "line 8 is not valid YAML"),
    ],
)
def test_a_mistake_in_yaml_is_refused_in_one_line(right, wrong, expected, tmp_path):
    with pytest.raises(ConfigError, match=expected) as caught:
        catalog_for(tmp_path, YAML.replace(right, wrong, 1))
    assert "\n" not in str(caught.value)


def test_a_tools_config_gets_its_variables_and_the_model_never_sees_their_secrets(play, tmp_path, monkeypatch):
    monkeypatch.setenv("LOOK", "Zq7-very-private-41")
    config = "{api_key: '${oc.env:LOOK}', password: hunter2-81}"
    (tmp_path / "tools.yaml").write_text(YAML.replace("{type: native, timeout: 1e-3}", config))
    row = {"tools_kwargs": {"look": {"create_kwargs": {"secret": "Zq7-very-private-41 hunter2-81"}}}}
    game = play(tools=False, tool_config_path=str(tmp_path / "tools.yaml"))
    assert results(game.run(call("look") + END, DONE, extra_info=row)) == ["*** ***"]


def test_a_rows_settings_may_be_json_text_or_what_pandas_writes(play, tmp_path):
    game = play(tools=False, tool_config_path=verl_tool(tmp_path)[0].split("=")[1])
    rows = [
        {"tools_kwargs": json.dumps({"look": {"create_kwargs": {"secret": "c"}}})},
        {"tools_kwargs": {"look": {"create_kwargs": '{"secret": "c"}'}}, "tool_selection": '["look"]'},
        {"Tools Kwargs": str({"look": {"create_kwargs": {"secret": "c"}}}), "tool_selection": str(["look"])},
    ]
    assert [results(game.run(call("look") + END, DONE, extra_info=row)) for row in rows] == [["c"]] * 3


def test_a_parameter_may_be_a_pydantic_model(play, tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    game = play("qwen3_5_nothink", function_tool_path=str(tmp_path / "typed.py"))
    order, extra = game.setup.catalog.schemas["total"]["function"]["parameters"]["properties"].values()
    assert (order["type"], order["description"], extra["type"]) == ("object", "What was bought.", "object")
    assert order["properties"]["items"]["items"]["properties"]["count"]["type"] == "integer"
    arguments = '<parameter=order>{"items": [{"count": 2}]}</parameter><parameter=extra>{"count": 3}</parameter>'
    assert results(game.run(f"<tool_call><function=total>{arguments}</function></tool_call>{END}", DONE)) == ["5"]
