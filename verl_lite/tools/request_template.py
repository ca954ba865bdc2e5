"""The chat template for conversations that an outside agent sends, with tools of their own."""

import json
import re
from itertools import count

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.data.messages import PICTURES, with_texts_changed
from verl_lite.data.records import BadRow
from verl_lite.data.rows import Row
from verl_lite.tools.calls import Message, Schema
from verl_lite.tools.reasoning import HEADERS
from verl_lite.tools.template import BREAK, CALL_ID, QUESTION, ChatTemplate, added_text, in_turns, results_from_the_user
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

    def written_turn(self, message: Message, schemas: list[Schema]) -> list[int]:
        """The tokens that the model would sample to write this message, up to the one that ends its turn."""
        calls = [{"type": "function", "function": one.get("function", one)} for one in message.get("tool_calls", ())]
        turn = self._defused(values_for_the_model(message | {"tool_calls": calls} if calls else message), True)
        if self._settings.tool_prompt == "template":
            (turn,) = _with_template_fields([turn])
        else:
            turn = self._with_calls_as_text(turn)
        before = self._render([QUESTION], schemas, goes_on=True)
        whole = self._render([QUESTION, turn], schemas, goes_on=False)
        text = added_text(before, whole)
        if not all(one["function"]["name"] in text for one in calls):
            raise BadRow(f"the chat template does not write tool calls. Set {MULTI_TURN}.tool_prompt=system, or none")
        reasoning = message.get("reasoning_content")
        if reasoning and self._defused({"content": for_the_model(reasoning)}, True)["content"].strip() not in whole:
            raise BadRow("the chat template does not write reasoning_content. Put the reasoning into the content")
        if not calls and not all(line.strip() in whole for line in re.split("</?think>|\n", turn["content"])):
            # The template drops the reasoning from a history, but the model has to write it.
            opened = before[before.rfind("<") :].strip()
            text = turn["content"].removeprefix(opened).lstrip() + self._after_a_turn([], None, schemas)

        tokens = self._encode(text)
        ends = [place for place, token in enumerate(tokens) if token in self.end_tokens]
        if ends:
            return tokens[: ends[-1] + 1]
        # GLM has no token that closes a turn. There, the model stops on the one that opens the next.
        answer = {"role": "tool", "name": calls[0]["function"]["name"], "content": "a"} if calls else QUESTION
        following = self.between_turns(-1, [answer], schemas)
        return [*tokens, next((token for token in following if token in self.end_tokens), min(self.end_tokens))]

    def shows(self, schemas: list[Schema]) -> bool:
        """Whether tools reach the prompt as `tool_prompt` says."""
        if self._settings.tool_prompt != "template":
            return True
        return self._render([QUESTION], schemas, True) != self._render([QUESTION], [], True)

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
