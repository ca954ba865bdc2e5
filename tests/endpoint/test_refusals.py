"""Bad input gets the status and the shape that the real APIs give, and the episode goes on."""

import http.client
import json
import random
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tests.agents.chat import call
from tests.endpoint.test_apis import FUNCTION, PARAMETERS, QUESTION, TOOLS
from verl_lite.endpoint.server import LARGEST_BODY_BYTES

CHAT = {"messages": [QUESTION]}
PICTURE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/never-fetched.png"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "double", "arguments": "{"}}]}


def post(served, route, body, key=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(served.base_url).netloc, timeout=30)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", f"/v1/{route}", data, {"Authorization": f"Bearer {key or served.key}", **headers})
    with connection.getresponse() as response:
        return response.status, json.loads(response.read())


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat/completions", b'{"messages": [', 400, "Invalid JSON"),
        ("chat/completions", b"\xff\xfe", 400, "Invalid JSON"),
        ("chat/completions", b"[" * 100_000, 400, "Invalid JSON"),
        ("chat/completions", b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        ("chat/completions", {"messages": []}, 400, "no messages"),
        ("chat/completions", {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
        ("chat/completions", CHAT | {"n": 2}, 400, "several choices"),
        ("chat/completions", CHAT | {"max_tokens": 0}, 400, "max_tokens"),
        ("chat/completions", CHAT | {"stop": ""}, 400, "stop strings"),
        ("chat/completions", CHAT | {"response_format": {"type": "json_object"}}, 400, "constrained output"),
        ("chat/completions", {"messages": [{"role": "user", "content": [PICTURE]}]}, 400, "a picture by its URL"),
        ("chat/completions", {"messages": [QUESTION, BAD_CALL]}, 400, "no JSON object"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, 400, "other than functions"),
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, 400, "no response with that id"),
        ("messages", {"messages": [QUESTION, {"role": "assistant", "content": "It"}]}, 400, "prefilled"),
        ("embeddings", {}, 404, "no such route"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request(route, body, status, words, serve):
    served = serve("Four")
    got, answer = post(served, route, body)
    assert got == status and words in answer["error"]["message"] and answer["error"]["type"] == "invalid_request_error"
    assert answer.keys() == ({"type", "error"} if route == "messages" else {"error"})
    assert served.chat([QUESTION]).message.content == "Four" and served.transcript.failure is None


def test_a_huge_body_is_refused_before_it_is_read(serve):
    status, answer = post(serve(), "messages", b"", **{"Content-Length": str(LARGEST_BODY_BYTES + 1)})
    assert (status, answer["error"]["type"]) == (413, "request_too_large")


def test_a_key_dies_with_its_episode(serve):
    served = serve()
    assert post(served, "chat/completions", CHAT, key="sk-guess")[0] == 401
    served.end()
    with pytest.raises(openai.AuthenticationError) as refusal:
        served.chat([QUESTION])
    assert refusal.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        served.anthropic.messages.create(model="any", messages=[QUESTION], max_tokens=9)


@pytest.mark.parametrize("characters", [200, 5_000_000])
def test_a_full_context(characters, serve):
    served = serve(context=100)
    messages = [{"role": "user", "content": "x" * characters}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 100 tokens") as refusal:
        served.chat(messages, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        served.anthropic.messages.create(model="any", messages=messages, max_tokens=9)


def test_a_turn_ends_with_the_context_and_an_episode_with_its_turns(serve):
    served = serve("x" * 200, context=100, most_turns=1)
    assert served.openai.chat.completions.create(model="any", messages=[QUESTION]).usage.total_tokens == 100
    with pytest.raises(openai.BadRequestError, match="max_assistant_turns"):
        served.chat([QUESTION])


def damaged(value, draw):
    """One value, at any depth, gives way to one of another type."""
    if isinstance(value, dict | list) and value and draw.random() < 0.85:
        place = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[place] = damaged(value[place], draw)
        return copy
    return draw.choice([None, True, -1, 1e99, "", "x", [], [[]], [None], {}, {"type": 3}, {"$ref": "#/nowhere"}])


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("qwen3", call("double", a=2)),
        (
            "qwen3_5_nothink",
            "<tool_call>\n<function=double>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_no_damaged_request_fails_on_our_side(family, turn, serve):
    made = {"id": "1", "type": "function", "function": {"name": "double", "arguments": '{"a": 2}'}}
    used = {"type": "tool_use", "id": "1", "name": "double", "input": {"a": 2}}
    whole = {
        "chat/completions": {
            "messages": [QUESTION, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "4"}],
            "tools": TOOLS,
        },
        "responses": {
            "input": [QUESTION, {"type": "function_call", **made["function"]}, {"type": "function_call_output"}],
            "tools": [{"type": "function", **FUNCTION}],
        },
        "messages": {
            "messages": [QUESTION, {"role": "assistant", "content": [used]}, QUESTION],
            "tools": [{"name": "double", "input_schema": PARAMETERS}],
        },
    }
    served = serve(*[turn] * 300, family=family, most_turns=999)
    draw = random.Random(0)
    statuses = set()
    for route in list(whole) * 100:
        body = damaged(whole[route], draw)
        status, answer = post(served, route, body)
        assert status in (200, 400), (body, answer)
        statuses.add(status)
    assert statuses == {200, 400}
