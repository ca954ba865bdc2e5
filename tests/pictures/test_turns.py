"""Pictures from tools, environments and agents, in later turns."""

import json
from pathlib import Path

import pytest

from tests.agents.chat import MULTI_TURN
from tests.pictures.families import stock_gradient, stock_prompt
from tests.pictures.user_code import in_base64, picture
from tests.runs import relative_gap
from verl_lite import ToolError
from verl_lite.data.messages import pictures_in
from verl_lite.endpoint import anthropic_messages, chat_completions, responses
from verl_lite.endpoint.exchange import ApiError
from verl_lite.tools.returns import split_off_pictures
from verl_lite.verl_aliases.verl.tools.schemas import ToolResponse

CODE = Path(__file__).with_name("user_code.py")
TWO_TURNS = (f"{MULTI_TURN}.max_assistant_turns=2", f"{MULTI_TURN}.max_turn_length=2", f"{MULTI_TURN}.num_workers=1")
ROOM = ("data.max_prompt_length=900", "data.max_response_length=300")
TOOL = (f"{MULTI_TURN}.function_tool_path={CODE}", f"{MULTI_TURN}.format=always")
SOURCES = {
    "tool": ("Qwen3-VL", TOOL),
    "tool in a user's message": ("SmolVLM", (*TOOL, f"{MULTI_TURN}.tool_prompt=none")),
    "environment": ("Gemma 3", (f"{MULTI_TURN}.environment={{path: {CODE}, name: Gallery}}",)),
    "rewritten prompt": ("Qwen3.5", (f"{MULTI_TURN}.environment={{path: {CODE}, name: Rewrites}}",)),
    "agent": ("Qwen2.5-VL", (f"{MULTI_TURN}.agent={{path: {CODE}, name: on_openai}}",)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_later_pictures_train_as_in_stock_transformers(source, step_on_pictures, vision_model, picture_rows):
    name, settings = SOURCES[source]
    run = step_on_pictures(name, *settings, *TWO_TURNS, *ROOM)
    records = [json.loads(line) for line in picture_rows.read_text().splitlines()]

    def pictures_of(line):
        return [
            *stock_prompt(vision_model(name), records[line["number"]], picture_rows.parent)[1],
            picture(1),
            picture(2),
        ]

    lines = run.responses()
    assert len(lines) == 8 and all(0 in line["response_mask"] for line in lines)
    assert relative_gap(run.first_gradient(), stock_gradient(vision_model(name), lines, pictures_of)) < 1e-5
    assert run.metrics[0]["training/rollout_log_probs_diff_max"] < 1e-4
    assert any("thumbnails" in turn for turn in run.lines("samples.jsonl")[0]["turns"])


def test_a_picture_in_a_run_without_a_tower_names_the_key(step_on_pictures, tmp_path):
    (tmp_path / "text.jsonl").write_text('{"prompt": "Look.", "number": 0}\n' * 4)
    with pytest.raises(ToolError, match=r"(?s)zoom.*returned a picture.*set data.use_images=true"):
        step_on_pictures("Qwen3-VL", *TOOL, *TWO_TURNS, *ROOM, f"data.train_files={tmp_path}/text.jsonl")


def test_only_a_picture_is_taken_for_one():
    image = picture(0)
    assert split_off_pictures(ToolResponse(text="Here.", image=[image])) == ("Here.", [image])
    found = [{"type": "image", "url": "https://example.com/cat.png"}, {"type": "image", "bytes": 20481}]
    assert split_off_pictures(found) == (found, [])


def request_with(api, url):
    part = {"type": "image_url", "image_url": {"url": url}}
    if api is responses:
        return {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}
    if api is anthropic_messages:
        source = {"type": "base64", "data": url.partition(",")[2]} if "base64" in url else {"type": "url", "url": url}
        part = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize("api", [chat_completions, responses, anthropic_messages])
def test_each_api_takes_a_picture_in_base64_and_in_no_other_way(api):
    def read(url, max_pixels=10**6):
        return api.read_request(json.dumps(request_with(api, url)).encode(), max_pixels)

    url = f"data:image/png;base64,{in_base64(1)}"
    assert [one.open().tobytes() for one in pictures_in(read(url).messages)] == [picture(1).tobytes()]
    for bad, message in [("https://example.com/a.png", "by its URL"), (__file__, "by its URL"), (url[:99], "picture")]:
        with pytest.raises(ApiError, match=message):
            read(bad)
    with pytest.raises(ApiError, match=r"data.max_image_pixels is 100"):
        read(url, max_pixels=100)
