"""Reads from the chat template what stands around the model's turns. It knows no family of models."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any
from uuid import uuid4

import numpy as np

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.config.schema import DataConfig
from verl_lite.data.cells import read_cell
from verl_lite.data.messages import content_of, parts_of, with_texts_changed
from verl_lite.data.processor import Processor
from verl_lite.data.records import BadRow
from verl_lite.data.rows import Row
from verl_lite.data.tokenize import MAX_PROMPT_CHARS, PromptEncoder
from verl_lite.tools.calls import UNKNOWN, Catalog, Message, Schema
from verl_lite.tools.row_settings import environment_of, selected_tools

# No text can hold these, and no filter of a template changes them.
TURN, BREAK = uuid4().hex, uuid4().hex
MARKUP = re.compile(r"<\S.*>|\[\S.*\]")
QUESTION = {"role": "user", "content": "question"}
CALL_ID = "call{:05}"  # Some templates insist on nine letters or digits.
PIECE_CHARS = 8192
TOKENS_LOST_AT_A_CUT = 16  # The most by which cutting a text in two is taken to raise its count of tokens.
TOKENS_IN_A_MARK = 40  # Enough for any mark that opens reasoning, even at one token for each byte.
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
        catalog: Catalog,
        stops: tuple[int, ...],
        processor: Processor | None = None,
    ) -> None:
        super().__init__(tokenizer, data, processor)
        self._catalog = catalog
        self._schemas = catalog.all_schemas
        self._settings = settings
        self._tool_prompt = settings.tool_prompt
        self._stop_tokens = stops
        self._special_tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._control_tokens = {
            id: token.content
            for id, token in tokenizer.added_tokens_decoder.items()
            if id != tokenizer.unk_token_id or id in stops
            if token.special or MARKUP.fullmatch(token.content)
        }

    def schemas_for(self, row: Row) -> list[Schema]:
        if read_cell(row.columns, "agent_name") == "single_turn_agent":
            return []
        of_its_environment = self._catalog.environment_schemas.get(environment_of(row, self._settings) or "", {})
        offered = self._catalog.schemas | of_its_environment
        names = (offered and selected_tools(row)) or offered
        return [offered[name] for name in names if name in offered]

    def render(self, row: Row, **kwargs: Any) -> str:
        """The prompt, with its tools."""
        return self.render_with(row, self.schemas_for(row), **kwargs)

    def render_with(self, row: Row, schemas: list[Schema], **kwargs: Any) -> str:
        messages = row.messages
        if schemas and self._tool_prompt == "system":
            shown = INSTRUCTIONS.format(
                tools="\n".join(json.dumps(one["function"], ensure_ascii=False) for one in schemas)
            )
            own = messages[:1] if messages[0]["role"] == "system" else []
            (system,) = _joined_by_role([*own, {"role": "system", "content": shown}])
            row = replace(row, messages=[system, *messages[len(own) :]])
        return super().render(row, **self._tools_argument(schemas) | kwargs)

    def with_observation(self, row: Row, observation: list[Message]) -> list[int]:
        """The prompt's tokens, where an environment adds to it."""
        messages = [*row.messages, *map(self._defused, observation)]
        first, *rest = in_turns(lambda some: self.render(replace(row, messages=some)), messages).split(BREAK)
        return self.tokenize([first])[0] + self._encode(BREAK.join(rest))

    def between_turns(self, last_token: int, messages: list[Message], schemas: list[Schema]) -> list[int]:
        """What follows a turn that ended with this token: the rest of its ending, the messages, the next opening."""
        if self._tool_prompt != "template":
            messages = results_from_the_user(messages)
        called = [message.get("name", UNKNOWN) for message in takewhile(_is_a_result, messages)]
        ending = self._encode(self._after_a_turn(called, None, schemas))
        following = self._encode(
            in_turns(lambda some: self._after_a_turn(called, some, schemas), list(map(self._defused, messages)))
        )
        ends = [place for place, token in enumerate(ending) if token in self.end_tokens]
        start = (ends[0] if ends else len(ending)) if called else 0  # The made-up call's own syntax comes first.
        if last_token in self.end_tokens:
            # GLM has no token that closes a turn. There, the model stops on the one that opens the next.
            start = ends[0] + 1 if ends else start + (following[start : start + 1] == [last_token])
        return following[start:]

    def might_fit(self, messages: list[Message], room: int) -> bool:
        """False where the messages surely take more than `room` tokens. It tokenizes little more than that many."""
        text = "".join(message["content"] for message in messages)
        if len(text) > MAX_PROMPT_CHARS * 0.9:  # The template adds to the text, and the encoder takes no more.
            return False
        if len(text) <= max(room, PIECE_CHARS):
            return True
        tokens = 0
        for start in range(0, len(text), PIECE_CHARS):
            tokens += len(self._encode(text[start : start + PIECE_CHARS])) - TOKENS_LOST_AT_A_CUT
            if tokens > room:
                return False
        return True

    def decode_end(self, tokens: list[int] | np.ndarray) -> str:
        return str(self._tokenizer.decode(list(map(int, tokens[-TOKENS_IN_A_MARK:]))))

    def without_special_tokens(self, text: str, shown: str) -> str:
        """Special tokens that also stand in `shown`, the turn as the reward sees it, stay."""
        for token in self._special_tokens:
            if token in text and token not in shown:
                text = text.replace(token, "")
        return text

    def decode_turn(self, tokens: list[int]) -> str:
        """With the special tokens in which some models write their calls, but not the one that ends the turn."""
        return str(self._tokenizer.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The model's stop tokens, and the one with which the template closes a turn."""
        closing = self._encode(self._after_a_turn([], None, []))[:1]
        return frozenset([*self._stop_tokens, *(token for token in closing if token in self._control_tokens)])

    @cached_property
    def opening(self) -> str:
        """The text with which the template starts the model's turn."""
        without, with_it = (self._render([QUESTION], [], goes_on) for goes_on in (False, True))
        return added_text(without, with_it)

    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        """A turn with this call, as the template would have the model write it."""
        schemas = list(self._schemas.values())
        whole = self._render([QUESTION, _turn("", [name], arguments)], schemas, False)
        return added_text(self._render([QUESTION], schemas, True), whole)

    def prompt_with_tools(self) -> str:
        return self._render([QUESTION], list(self._schemas.values()), True)

    def hidden_tools(self) -> list[str]:
        """The names of the tools that the template does not show."""
        shown = self.prompt_with_tools()
        plain = self._render([QUESTION], [], True)
        return [name for name in self._schemas if shown.count(name) <= plain.count(name)]

    def _after_a_turn(self, called: list[str], messages: list[Message] | None, schemas: list[Schema]) -> str:
        """What follows a turn that called these tools. With None for the messages, the conversation ends there."""
        answers = [
            message | {"tool_call_id": CALL_ID.format(place)} if _is_a_result(message) else message
            for place, message in enumerate(messages or ())
        ]
        turns = [{"role": "assistant", "content": TURN}]
        if called:
            # Gemma 4 puts a turn's text after its results, so the turn has text only if the template drops its calls.
            turns = [_turn("", called, {"text": TURN}), _turn(TURN, called, {"text": TURN})]
        for turn in turns:
            try:
                text = self._render([QUESTION, turn, *answers], schemas, messages is not None)
            except BadRow:
                if len(called) <= 1:
                    raise
                return self._after_a_turn(called[:1], messages, schemas)  # Llama 3 writes one call in a turn.
            if TURN in text:
                return text.rpartition(TURN)[2]
        raise BadRow("the chat template leaves out the model's own turns")

    def _render(self, messages: list[Message], schemas: list[Schema], goes_on: bool) -> str:
        row = Row(messages, True, "", None, {}, False, {})
        options = {"add_generation_prompt": goes_on, "continue_final_message": False}
        return super().render(row, **self._tools_argument(schemas) | options)

    def _tools_argument(self, schemas: list[Schema]) -> dict[str, Any]:
        return {"tools": schemas} if schemas and self._tool_prompt == "template" else {}

    def _defused(self, message: Message, only_special: bool = False) -> Message:
        """Text that spells a control token gets a break inside it, at which `_encode` starts afresh."""
        control = self._control_tokens
        if only_special:
            control = {id: token for id, token in control.items() if token in self._special_tokens}
        return with_texts_changed(message, partial(self._broken_up, control=control))

    def _broken_up(self, text: str, control: dict[int, str]) -> str:
        spelled = control.keys() & self._encode(text)
        if not spelled:
            return text
        for id in spelled:
            token = control[id]
            text = text.replace(token, token[0] + BREAK + token[1:])
        while control.keys() & self._encode(text):  # The tokenizer reads another spelling as that token.
            halved = BREAK.join(self._halved(piece, control) for piece in text.split(BREAK))
            if halved == text:
                break
            text = halved
        return text

    def _halved(self, text: str, control: dict[int, str]) -> str:
        middle = len(text) // 2
        is_harmless = not middle or control.keys().isdisjoint(self._encode(text))
        return text if is_harmless else text[:middle] + BREAK + text[middle:]

    def _encode(self, text: str) -> list[int]:
        pieces = self._tokenizer(
            text.split(BREAK), add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return [token for piece in pieces["input_ids"] for token in piece]


def added_text(before: str, after: str) -> str:
    """It starts before a tag in which the two first differ, as <think> and </think> do."""
    return after.removeprefix(re.sub(r"<[^<>]*$", "", commonprefix([before, after])))  # noqa: RUF071


def in_turns(render: Callable[[list[Message]], str], messages: list[Message]) -> str:
    try:
        return render(messages)
    except BadRow:  # Some templates want the roles to alternate.
        return render(_joined_by_role(messages))


def _turn(content: str, names: list[str], arguments: dict[str, Any]) -> Message:
    calls = [
        {"id": CALL_ID.format(place), "type": "function", "function": {"name": name, "arguments": arguments}}
        for place, name in enumerate(names)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _is_a_result(message: Message) -> bool:
    return bool(message["role"] == "tool")


def results_from_the_user(messages: list[Message]) -> list[Message]:
    if not any(map(_is_a_result, messages)):
        return messages
    return _joined_by_role(
        [{"role": "user", **content_of(parts_of(one))} if _is_a_result(one) else one for one in messages]
    )


def _joined_by_role(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"]:
            joined[-1] = joined[-1] | content_of([*parts_of(joined[-1]), "\n\n", *parts_of(message)])
        else:
            joined.append(message)
    return joined
