"""For every parser: a written call comes back whole, damaged text never becomes another call, and time is linear."""

import gc
import json
import random
import re
import time
from itertools import pairwise

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.agents.scripted import TEMPLATES
from verl_lite.registry import BUILT_IN_PARSERS
from verl_lite.tools.calls import ToolCall
from verl_lite.tools.parsers import Parser

# The published template that writes each format's calls. Granite's writes none.
WRITERS = {
    "hermes": "qwen2_5",
    "qwen3_coder": "qwen3_coder",
    "glm": "glm4_7",
    "llama3_json": "llama3_1",
    "gpt-oss": "gptoss",
    "mistral": "mistral_medium_3_5",
    "olmo3": "olmo3_instruct",
    "lfm2": "lfm2_v2",
    "gemma4": "gemma4_v5",
    "tokenizer": "qwen3_coder",
}
ONE_CALL_A_TURN = ("llama3_json", "gpt-oss")
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant\n",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
TYPES = {"text": "string", "from": "string", "count": "integer", "share": "number", "on": "boolean"}
TYPES |= {"items": "array", "options": "object"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
NAMES = ("look", "add_up")
SCHEMAS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in NAMES]
PLAIN_WORDS = ["x", "007", "true", "null", "1.50", " ", "\n", "é", "😀"]
HARD_WORDS = [*PLAIN_WORDS, *"\"'\\{}[](),:=<>\t", "\\n", "<think>", "</think>", "<tool_call>", "[TOOL_CALLS]"]
HARD_WORDS += ["</tool_call>", "</function>", "</function_calls>", "<tool_call|>", "<|tool_call_end|>", "<|call|>"]
MARKUP = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|[{}\[\]()\"',:=]")


def random_calls(rng, format, words):
    def text():
        return "".join(rng.choices(words, k=rng.randrange(5)))

    makers = {
        "string": text,
        "integer": lambda: rng.randrange(-999, 999),
        "number": lambda: rng.choice([0.5, -2.25, 1e-07]),
        "boolean": lambda: rng.random() < 0.5,
        "array": lambda: [text(), None, {"deep": [text()]}][: rng.randrange(4)],
        "object": lambda: {"name": text(), "off": False},
    }
    count = 1 if format in ONE_CALL_A_TURN else rng.randint(1, 2)
    keys = [rng.sample(list(TYPES), rng.randrange(4)) for _ in range(count)]
    return [ToolCall(rng.choice(NAMES), {key: makers[TYPES[key]]() for key in some}) for some in keys]


def written(format, calls):
    """The turn without the token that ends it."""
    functions = [{"name": call.name, "arguments": call.arguments} for call in calls]
    if format == "granite":
        return "<|tool_call|>" + json.dumps(functions)
    turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}
    template = (TEMPLATES / f"{WRITERS[format]}.jinja").read_text()
    conversation = [{"role": "user", "content": "QUESTION"}, turn]
    (text,), _ = render_jinja_template([conversation], chat_template=template, bos_token="", eos_token="")
    text = re.sub(r"(?s)^.*?QUESTION.*?(?:assistant(?:<\|end_header_id\|>|\|>)?|\[/INST\]|model)", "", text)
    return re.sub(r"(?:<\|(?:im_end|eot_id|call)\|>|<\|tool_response>|</s>)\s*$", "", text)


def calls_in(format, text):
    return Parser(format, "assistant\n", RESPONSE_TEMPLATE).parse(text, SCHEMAS).calls


@pytest.mark.parametrize("format", BUILT_IN_PARSERS)
def test_a_written_call_comes_back_whole(format):
    rng = random.Random(format)
    # A model's own response template knows no more than its patterns do.
    words = PLAIN_WORDS if format == "tokenizer" else HARD_WORDS
    for _ in range(100):
        calls = random_calls(rng, format, words)
        text = written(format, calls)
        assert calls_in(format, text) == calls, text


def damaged(text):
    """The text cut off at every place, and with each piece of markup lost or doubled."""
    yield from (text[:end] for end in range(len(text)))
    for markup in MARKUP.finditer(text):
        yield text[: markup.start()] + text[markup.end() :]
        yield text[: markup.end()] + text[markup.start() :]


@pytest.mark.parametrize("format", BUILT_IN_PARSERS)
def test_damaged_text_never_becomes_another_call(format):
    rng = random.Random(format)
    for _ in range(4 if format == "tokenizer" else 20):
        calls = random_calls(rng, format, ["x y"])
        for text in damaged(written(format, calls)):
            made = [call for call in calls_in(format, text) if not call.error and call.name in NAMES]
            assert all(any(is_meant(call, one) for one in calls) for call in made), text


def is_meant(call, meant):
    """Between tags, damage inside a list or an object leaves its text, which the tool's own check then refuses."""
    if call.name != meant.name or call.arguments.keys() != meant.arguments.keys():
        return False
    pairs = [(call.arguments[key], value) for key, value in meant.arguments.items()]
    return all(found == value or (isinstance(found, str) and isinstance(value, list | dict)) for found, value in pairs)


def work_for(format, text):
    """This thread's own CPU time, which other processes do not add to. The collector's pauses are left out."""
    gc.disable()
    try:
        start = time.thread_time()
        calls_in(format, text)
        return time.thread_time() - start
    finally:
        gc.enable()


@pytest.mark.parametrize("format", BUILT_IN_PARSERS)
def test_the_work_grows_in_proportion_to_the_text(format):
    """A model in a loop repeats some piece of a call. At 32 times the text, quadratic work is 1,024 times more."""
    text = written(format, [ToolCall("look", {"text": "x", "items": [1]})])
    cuts = sorted({0, len(text), *(place for markup in MARKUP.finditer(text) for place in markup.span())})
    loops = [(text[:start], text[start:end], text[end:]) for start, end in pairwise(cuts)]
    loops += [("", piece, "") for piece in (text, "<think>", "</think>", " ", 'so {"name": "x", "parameters": ')]
    for before, piece, after in loops:
        for ending in ("", after):
            small, large = (work_for(format, before + piece * repeats + ending) for repeats in (50, 1600))
            assert large < 0.2 or large < 200 * small, (before, piece, ending)
