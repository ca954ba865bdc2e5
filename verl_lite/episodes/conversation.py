"""The other side of one episode: it runs the model's tool calls, and steps the environment."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import numpy as np

from verl_lite.data.prompts import Prompt
from verl_lite.data.records import preview
from verl_lite.episodes.trajectory import Ending, Interaction
from verl_lite.registry import BUILT_IN_PARSERS
from verl_lite.rollout.interface import Completion
from verl_lite.tools.calls import UNKNOWN, Message, Observation, ToolCall, ToolResult
from verl_lite.tools.parsers import ParsedTurn
from verl_lite.tools.setup import AgentSetup
from verl_lite.tools.toolbox import Connection, EpisodeError

PLAIN_NAME = re.compile(r"[\w.-]{1,64}")


class Conversation:
    """A turn with calls goes to the tools, and any other to the environment. `notice` hears of every tool's result."""

    def __init__(
        self, setup: AgentSetup, prompt: Prompt, connection: Connection, notice: Callable[[str, ToolResult], None]
    ) -> None:
        self._setup, self._settings, self._template = setup, setup.settings, setup.template
        self._prompt, self._connection, self._notice = prompt, connection, notice
        self._schemas, self._environment = setup.template.schemas_for(prompt), setup.environment_of(prompt)
        self.record = Interaction(reward=0.0 if self._environment else None, has_tools=bool(self._schemas))

    async def start(self, context: int) -> Prompt:
        """The prompt, with the environment's first observation."""
        if not self._environment:
            return self._prompt
        row = {name: getattr(self._prompt, name) for name in ("data_source", "ground_truth", "extra_info", "messages")}
        if (first := (await self._ask_environment("reset", self._environment, row)).messages) == []:
            return self._prompt
        if first is None or len(ids := self._template.with_observation(self._prompt, first)) >= context:
            raise EpisodeError(
                f"The prompt and the first observation of {self._environment} leave no room for a response within "
                f"data.max_prompt_length + data.max_response_length = {context} tokens."
            )
        self._prompt = replace(self._prompt, messages=[*self._prompt.messages, *first], ids=np.array(ids, np.int32))
        return self._prompt

    async def respond(self, turn: Completion, text: str, room: int) -> np.ndarray | Ending:
        record, settings, parsed = self.record, self._settings, await self._parse(turn, text)
        record.messages.append(_message_of(parsed) if parsed.calls else {"role": "assistant", "content": text})
        record.turns += 1
        is_last = record.turns == settings.max_assistant_turns or record.turns - 1 == (settings.max_user_turns or -1)
        messages: list[Message] | None = []
        if parsed.calls:
            record.calls += len(parsed.calls)
            if not is_last and room:
                messages = await self._run_calls(parsed.calls)
        elif self._environment:
            observation = await self._ask_environment("step", text)
            record.reward, messages = (record.reward or 0) + observation.reward, observation.messages
            if observation.done:
                return turn.finish_reason
        else:
            return turn.finish_reason
        if is_last or not room or messages is None:
            return "max_turns" if is_last and room else "length"
        if len(between := self._template.between_turns(int(turn.tokens[-1]), messages, self._schemas)) >= room:
            return "length"
        record.messages += messages
        return np.array(between, np.int32)

    async def close(self) -> None:
        await self._timed(self._connection.close(f"The environment's {self._environment}.close"))

    async def _parse(self, turn: Completion, text: str) -> ParsedTurn:
        if not self._schemas:
            return ParsedTurn(text, [])
        parser, written = self._setup.parser, self._template.decode_turn(turn.tokens.tolist())
        if parser.format in BUILT_IN_PARSERS:
            return parser.parse(written, self._schemas)
        answer = parser.split_reasoning(written)[1]
        return ParsedTurn(text, await self._connection.call(f"The parser {parser.format}", "parse", answer))

    async def _run_calls(self, calls: list[ToolCall]) -> list[Message]:
        results = await self._timed(asyncio.gather(*map(self._run_call, range(len(calls)), calls)))
        record, messages = self.record, []
        for call, result in zip(calls, results, strict=True):
            self._notice(call.name, result)
            record.failed_calls += result.failed
            record.cut_results += result.was_cut
            record.tool_rewards.append(result.reward or 0.0)
            record.tool_fields |= result.fields
            # A template may print the name, and the model made it up.
            name = call.name if PLAIN_NAME.fullmatch(call.name) else UNKNOWN
            messages.append({"role": "tool", "name": name, "content": result.text})
        return messages

    async def _run_call(self, place: int, call: ToolCall) -> ToolResult:
        names, most = [schema["function"]["name"] for schema in self._schemas], self._settings.max_parallel_calls
        if place >= most:
            return ToolResult.error(f"This call was not made. A turn can make at most {most}.")
        if call.error:
            return ToolResult.error(call.error)
        if call.name not in names:
            return ToolResult.error(f"There is no tool {preview(call.name)}. The tools are: {', '.join(names)}.")
        state = self._agent_data() if call.name in self._setup.catalog.class_tools else {}
        subject, number = f"The tool {call.name}, called with {preview(call.arguments)},", self._connection.number
        return await self._connection.call(subject, "call", number, call, state, keeps_state=bool(state))

    def _agent_data(self) -> dict[str, Any]:
        return {
            "messages": [*self._prompt.messages, *self.record.messages],
            "tools_kwargs": self._prompt.extra_info.get("tools_kwargs") or {},
            "assistant_turns": self.record.turns,
            "user_turns": self.record.turns - 1,
            "tool_rewards": self.record.tool_rewards,
        }

    async def _ask_environment(self, method: str, *arguments: Any) -> Observation:
        subject, number = f"The environment's {self._environment}.{method}", self._connection.number
        return await self._timed(self._connection.call(subject, method, number, *arguments, keeps_state=True))

    async def _timed(self, work: Awaitable[Any]) -> Any:
        start, result = time.perf_counter(), await work
        self.record.seconds += time.perf_counter() - start
        return result


def _message_of(turn: ParsedTurn) -> Message:
    calls = [{"type": "function", "function": {"name": one.name, "arguments": one.arguments}} for one in turn.calls]
    return {"role": "assistant", "content": turn.content, "tool_calls": calls}
