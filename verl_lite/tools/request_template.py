"""The chat template for conversations that an outside agent sends, with tools of their own."""

import json
from itertools import count

from verl_lite.data.messages import PICTURES, with_texts_changed
from verl_lite.data.rows import Row
from verl_lite.tools.calls import Message, Schema
from verl_lite.tools.reasoning import HEADERS
from verl_lite.tools.template import BREAK, CALL_ID, ChatTemplate, in_turns, results_from_the_user
from verl_lite.utils.redaction import for_the_model, values_for_the_model


class RequestTemplate(ChatTemplate):
    """Every text has the run's secrets masked, and one that spells a special token stays text."""

    def whole_conversation(self, messages: list[Message], schemas: list[Schema], room: int) -> list[int] | None:
        """The tokens up to the start of the model's next turn, or None where they are surely more than `room`."""
        shown = []
        follows_a_turn = False
        for message in values_for_the_model(messages):
            # A prompt, or the model's own turn, may hold markup such as <think>. An observation may not.
            is_an_observation = follows_a_turn and message["role"] in ("tool", "user")
            follows_a_turn |= message["role"] == "assistant"
            shown.append(self._defused(message, only_special=not is_an_observation))
        if self._settings.tool_prompt == "template":
            shown = _with_template_fields(shown)
        else:
            shown = results_from_the_user([self._with_calls_as_text(message) for message in shown])
        schemas = values_for_the_model(schemas)

        def render(some: list[Message]) -> str:
            return self.render_with(Row(some, True, "", None, {}, False, {}), schemas)

        text = in_turns(render, shown)
        if not self.might_fit([{"content": text}], room):
            return None
        first, *rest = text.split(BREAK)
        return self.tokenize([first])[0] + self._encode(BREAK.join(rest))

    def after_reply(self, last_token: int, messages: list[Message], schemas: list[Schema]) -> list[int]:
        masked = [with_texts_changed(message, for_the_model) for message in messages]
        return self.between_turns(last_token, masked, schemas)

    def as_shown(self, part: str, text: str) -> str:
        """A part of a turn, without the special tokens that its `text` lacks."""
        return self.without_special_tokens(HEADERS.sub("", part), text)

    def _with_calls_as_text(self, message: Message) -> Message:
        """Where the template shows no tools, calls are written as `tool_prompt=system` asks for them."""
        if PICTURES in message:  # Only the model's own turns have calls, and those have no pictures.
            return message
        lines = [message["content"]] if message["content"] else []
        if not self._settings.has_own_parser:  # A user's parser leaves the calls in the text.
            for call in message.get("tool_calls", ()):
                lines.append(f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>")
        return {"role": message["role"], "content": "\n".join(lines)}


def _with_template_fields(messages: list[Message]) -> list[Message]:
    """Some templates want ids for calls, and they have three names for reasoning."""
    call_numbers = count()
    unanswered: list[str] = []
    complete = []
    for given in messages:
        message = dict(given)
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": CALL_ID.format(next(call_numbers))} for call in given["tool_calls"]]
            unanswered = [call["id"] for call in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else CALL_ID.format(next(call_numbers))
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
            if not (message["content"] and "tool_calls" in message):  # gpt-oss's template refuses all three at once.
                message["thinking"] = message["reasoning_content"]
        complete.append(message)
    return complete
