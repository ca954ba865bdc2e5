"""Reads from the chat template what stands around the model's turns. It knows no family of models."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any
from uuid import uuid4

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.config.schema import DataConfig
from verl_lite.data.records import BadRow
from verl_lite.data.rows import Row
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.tools.calls import UNKNOWN, Message, Schema

# No text can hold these, and no filter of a template changes them.
TURN, BREAK = uuid4().hex, uuid4().hex
MARKUP = re.compile(r"<\S.*>|\[\S.*\]")
QUESTION = {"role": "user", "content": "question"}
CALL_ID = "call00000"  # Some templates insist on nine letters or digits.
INSTRUCTIONS = """You can use these tools:
{tools}

To use one, write <tool_call>{{"name": NAME, "arguments": {{ARGUMENT: VALUE}}}}</tool_call> and end your turn."""


class ChatTemplate(PromptEncoder):
    r"""It renders new messages after a made-up turn, and keeps what follows that turn.

    The real history is never rendered again, so a template that rewrites it changes nothing. For ChatML, after a
    sampled <|im_end|>, `between_turns` gives "\n<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n".
    """

    def __init__(
        self,
        tokenizer: Any,
        data: DataConfig,
        settings: MultiTurnConfig,
        schemas: dict[str, Schema],
        stops: tuple[int, ...],
    ) -> None:
        super().__init__(tokenizer, data)
        self._schemas, self._tool_prompt, self._stop_tokens = schemas, settings.tool_prompt, stops
        self._control_tokens = {
            id: token.content
            for id, token in tokenizer.added_tokens_decoder.items()
            if id != tokenizer.unk_token_id or id in stops
            if token.special or MARKUP.fullmatch(token.content)
        }

    def schemas_for(self, row: Row) -> list[Schema]:
        if row.columns.get("agent_name") == "single_turn_agent":
            return []
        selected = row.extra_info.get("tool_selection") or self._schemas
        names = [selected] if isinstance(selected, str) else selected
        return [self._schemas[name] for name in dict.fromkeys(names) if name in self._schemas]

    def render(self, row: Row, **kwargs: Any) -> str:
        """The prompt, with its tools."""
        schemas, messages = self.schemas_for(row), row.messages
        if schemas and self._tool_prompt == "system":
            shown = INSTRUCTIONS.format(
                tools="\n".join(json.dumps(one["function"], ensure_ascii=False) for one in schemas)
            )
            own = messages[:1] if messages[0]["role"] == "system" else []
            content = "\n\n".join([*(message["content"] for message in own), shown])
            row = replace(row, messages=[{"role": "system", "content": content}, *messages[len(own) :]])
        return super().render(row, **self._tools_argument(schemas) | kwargs)

    def with_observation(self, row: Row, observation: list[Message]) -> list[int]:
        """The prompt's tokens, where an environment adds to it."""
        messages = [*row.messages, *map(self._defused, observation)]
        first, *rest = _in_turns(lambda some: self.render(replace(row, messages=some)), messages).split(BREAK)
        return self.tokenize([first])[0] + self._encode(BREAK.join(rest))

    def between_turns(self, last_token: int, messages: list[Message], schemas: list[Schema]) -> list[int]:
        """What follows a turn that ended with this token: the rest of its ending, the messages, the next opening."""
        called = None
        if self._tool_prompt != "template":
            messages = _results_from_the_user(messages)
        elif messages and messages[0]["role"] == "tool":
            called = messages[0].get("name", UNKNOWN)
        ending = self._encode(self._after_a_turn(called, None, schemas))
        following = self._encode(
            _in_turns(lambda some: self._after_a_turn(called, some, schemas), list(map(self._defused, messages)))
        )
        ends = [place for place, token in enumerate(ending) if token in self.end_tokens]
        start = (ends[0] if ends else len(ending)) if called else 0  # The made-up call's own syntax comes first.
        if last_token in self.end_tokens:
            # GLM has no token that closes a turn. There, the model stops on the one that opens the next.
            start = ends[0] + 1 if ends else start + (following[start : start + 1] == [last_token])
        return following[start:]

    def decode_turn(self, tokens: list[int]) -> str:
        """With the special tokens in which some models write their calls, but not the one that ends the turn."""
        return str(self._tokenizer.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The model's stop tokens, and the one with which the template closes a turn."""
        closing = self._encode(self._after_a_turn(None, None, []))[:1]
        return frozenset([*self._stop_tokens, *(token for token in closing if token in self._control_tokens)])

    @cached_property
    def opening(self) -> str:
        """The text with which the template starts the model's turn."""
        without, with_it = (self._render([QUESTION], [], goes_on) for goes_on in (False, True))
        return _added(without, with_it)

    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        """A turn with this call, as the template would have the model write it."""
        schemas = list(self._schemas.values())
        whole = self._render([QUESTION, _turn("", name, arguments)], schemas, False)
        return _added(self._render([QUESTION], schemas, True), whole)

    def hidden_tools(self) -> list[str]:
        """The names of those that the template does not show."""
        shown, plain = (self._render([QUESTION], schemas, True) for schemas in (list(self._schemas.values()), []))
        return [name for name in self._schemas if shown.count(name) <= plain.count(name)]

    def _after_a_turn(self, called: str | None, messages: list[Message] | None, schemas: list[Schema]) -> str:
        """With None for the messages, the conversation ends with the turn."""
        turn = _turn(TURN, called, {"text": TURN}) if called else {"role": "assistant", "content": TURN}
        answers = [one | {"tool_call_id": CALL_ID} if one["role"] == "tool" else one for one in messages or ()]
        _, found, rest = self._render([QUESTION, turn, *answers], schemas, messages is not None).rpartition(TURN)
        if not found:
            raise BadRow("the chat template leaves out the model's own turns")
        return rest

    def _render(self, messages: list[Message], schemas: list[Schema], goes_on: bool) -> str:
        row = Row(messages, True, "", None, {}, False, {})
        options = {"add_generation_prompt": goes_on, "continue_final_message": False}
        return super().render(row, **self._tools_argument(schemas) | options)

    def _tools_argument(self, schemas: list[Schema]) -> dict[str, Any]:
        return {"tools": schemas} if schemas and self._tool_prompt == "template" else {}

    def _defused(self, message: Message) -> Message:
        """Text that spells a control token gets a break inside it, at which `_encode` starts afresh."""
        text = message["content"]
        for id in self._control_tokens.keys() & self._encode(text):
            token = self._control_tokens[id]
            text = text.replace(token, token[0] + BREAK + token[1:])
        while self._control_tokens.keys() & self._encode(text):  # The tokenizer reads another spelling as that token.
            pieces = text.split(BREAK)
            if (halved := BREAK.join(map(self._halved, pieces))) == text:
                break
            text = halved
        return message | {"content": text}

    def _halved(self, text: str) -> str:
        middle = len(text) // 2
        is_harmless = not middle or self._control_tokens.keys().isdisjoint(self._encode(text))
        return text if is_harmless else text[:middle] + BREAK + text[middle:]

    def _encode(self, text: str) -> list[int]:
        pieces = self._tokenizer(
            text.split(BREAK), add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return [token for piece in pieces["input_ids"] for token in piece]


def _added(before: str, after: str) -> str:
    """It starts before a tag in which the two first differ, as <think> and </think> do."""
    return after.removeprefix(re.sub(r"<[^<>]*$", "", commonprefix([before, after])))  # noqa: RUF071


def _in_turns(render: Callable[[list[Message]], str], messages: list[Message]) -> str:
    try:
        return render(messages)
    except BadRow:  # Some templates want the roles to alternate.
        return render(_joined_by_role(messages))


def _turn(content: str, name: str, arguments: dict[str, Any]) -> Message:
    call = {"id": CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _results_from_the_user(messages: list[Message]) -> list[Message]:
    if not any(message["role"] == "tool" for message in messages):
        return messages
    return _joined_by_role([{"role": "user", "content": message["content"]} for message in messages])


def _joined_by_role(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"]:
            joined[-1] = joined[-1] | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined
