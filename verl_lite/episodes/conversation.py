"""The other side of one episode: it runs the model's tool calls, and steps the environment."""

import asyncio
import re
import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

import numpy as np

from verl_lite.batch import Context
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.data.messages import content_of, pictures_in, with_pictures_back, without_pictures
from verl_lite.data.prompts import Prompt
from verl_lite.data.records import preview
from verl_lite.episodes.episode import Ending
from verl_lite.episodes.interaction import Interaction
from verl_lite.episodes.tool_health import ToolHealth
from verl_lite.rollout.interface import Completion
from verl_lite.tools.calls import UNKNOWN, Message, Observation, ToolCall, ToolResult
from verl_lite.tools.environments import RESET_ARGUMENTS
from verl_lite.tools.parsers import ParsedTurn
from verl_lite.tools.reasoning import split_reply
from verl_lite.tools.row_settings import tools_kwargs_of
from verl_lite.tools.setup import AgentSetup
from verl_lite.tools.toolbox import Connection, EpisodeError

PLAIN_NAME = re.compile(r"[\w.-]{1,64}")
MASKED = "A secret of this run stood in {}, and the model got *** in its place (see docs/secrets.md)."


class Conversation:
    """A turn with calls goes to the tools, and any other to the environment."""

    def __init__(self, setup: AgentSetup, prompt: Prompt, connection: Connection, health: ToolHealth) -> None:
        self._setup = setup
        self._settings = setup.settings
        self._template = setup.template
        self._prompt = prompt
        self._connection = connection
        self._health = health
        self._schemas = setup.template.schemas_for(prompt)
        self._environment = setup.environment_of(prompt)
        owners = setup.catalog.owners
        names = [schema["function"]["name"] for schema in self._schemas]
        self._stateful_tools = {owners[name]: name for name in names if name in owners}  # One tool of each class.
        self._before_turn = ""  # The end of the text that leads to the model's turn, which may open its reasoning.
        self.record = Interaction(reward=0.0 if self._environment else None, has_tools=bool(self._schemas))

    async def start(self, context: int) -> Prompt:
        """The prompt, with the environment's first observation."""
        if self._environment or self._stateful_tools:
            await self._connection.wait_for_a_slot()
        for owner, tool in self._stateful_tools.items():
            payload = ("start_tool", self._connection.number, tool, self._row())
            await self._timed(self._connection.call(f"The start of the tool {owner}", *payload, keeps_state=True))
        if self._environment:
            await self._reset(context)
        self._before_turn = self._template.decode_end(self._prompt.ids.tolist())
        return self._prompt

    async def respond(self, turn: Completion, text: str, room: int) -> Context | Ending:
        record = self.record
        parsed = await self._parse(turn, text)
        record.messages.append(_message_of(parsed) if parsed.calls else {"role": "assistant", "content": text})
        record.turns += 1
        record.calls += len(parsed.calls)
        is_last = self._is_last_turn()
        messages: list[Message] | None = []
        if parsed.calls:
            if not is_last and room:
                messages = await self._run_calls(_with_true_cause(parsed.calls, turn))
        elif self._environment:
            observation = await self._step(turn, text)
            if observation.done:
                return self._end_with(turn, room)
            messages = observation.messages
        else:
            return self._end_with(turn, room)
        if not room:
            return "length"
        if is_last:
            return "max_turns"
        return self._lead_to_next_turn(turn, messages, room)

    async def close(self) -> None:
        subject = f"The environment's {self._environment}.close"
        if self._stateful_tools:
            subject = f"The close of {' or '.join(filter(None, [*self._stateful_tools, self._environment]))}"
        await self._timed(self._connection.close(subject))

    def _is_last_turn(self) -> bool:
        turns = self.record.turns
        most_rounds = self._settings.max_user_turns
        return turns == self._settings.max_assistant_turns or bool(most_rounds and turns - 1 == most_rounds)

    def _end_with(self, turn: Completion, room: int) -> Ending:
        if turn.finish_reason == "length" and room:
            self.record.ended_by = "max_turn_length"
        return turn.finish_reason

    def _lead_to_next_turn(self, turn: Completion, messages: list[Message] | None, room: int) -> Context | Ending:
        if messages is not None and self._template.might_fit(messages, room):
            between = self._template.between_turns(int(turn.tokens[-1]), messages, self._schemas)
            if len(between) < room:
                self.record.messages += messages
                self._before_turn = self._template.decode_end(between)
                return Context(np.array(between, np.int32), self._template.media_in(between, messages))
        self.record.ended_by = "overflow"
        return "length"

    async def _parse(self, turn: Completion, text: str) -> ParsedTurn:
        if not self._schemas:
            return ParsedTurn(text, [])
        parser = self._setup.parser
        arguments = (self._template.decode_turn(turn.tokens.tolist()), self._schemas, self._before_turn)
        if parser.is_ours:
            return parser.parse(*arguments)
        parsed: ParsedTurn = await self._connection.call(f"The parser {parser.format}", "parse", parser, *arguments)
        return parsed if parser.format == "tokenizer" else replace(parsed, content=text)

    async def _run_calls(self, calls: list[ToolCall]) -> list[Message] | None:
        """None stands for results that no context could hold."""
        tasks = [asyncio.create_task(self._run_call(place, call)) for place, call in enumerate(calls)]
        try:
            results = await self._timed(asyncio.gather(*tasks))
        finally:
            for task in tasks:  # When one call ends the episode, the others are no longer wanted.
                task.cancel()
        messages = []
        for call, result in zip(calls, results, strict=True):
            self.record.add_result(call.name, result)
            self._warn_of(call.name, result)
            # A template may print the name, and the model made it up.
            name = call.name if PLAIN_NAME.fullmatch(call.name) else UNKNOWN
            messages.append({"role": "tool", "name": name, **content_of([*result.pictures, result.text or ""])})
        return None if any(result.text is None for result in results) else messages

    async def _run_call(self, place: int, call: ToolCall) -> ToolResult:
        names = [schema["function"]["name"] for schema in self._schemas]
        most = self._settings.max_parallel_calls
        if place >= most:
            return ToolResult.error(f"This call was not made. A turn can make at most {most}.")
        if call.error:
            return ToolResult.error(call.error)
        if call.name not in names:
            return ToolResult.error(f"There is no tool {preview(call.name)}. The tools are: {', '.join(names)}.")
        catalog = self._setup.catalog
        state = self._agent_data() if call.name in catalog.class_tools else {}
        keeps_state = bool(state) or call.name in catalog.owners or call.name not in catalog.schemas
        subject = f"The tool {call.name}, called with {preview(call.arguments)},"
        payload = ("call", self._connection.number, call, state)
        if call.name in catalog.calls_per_second:
            await self._connection.keep_the_rate(call.name, catalog.calls_per_second[call.name])
        try:
            result: ToolResult = await self._connection.call(subject, *payload, keeps_state=keeps_state)
        except EpisodeError as error:
            self._health.count(call.name, str(error))
            raise
        if result.report:
            self._health.count(call.name, f"{subject} {result.report}")
        elif not result.failed:
            self._health.count(call.name, None)
        return result

    def _warn_of(self, tool: str, result: ToolResult) -> None:
        if result.report:
            advice = "The model gets such an error as its result. Further ones are counted in tools/failure_frequency."
            self._health.warn_once(tool, "raised", f"The tool {tool} {result.report}\n{advice}")
        if result.was_cut:
            limit = f"{MULTI_TURN}.max_tool_response_length={self._settings.max_tool_response_length}"
            self._health.warn_once(tool, "cut", f"A result of {tool} was cut to {limit} characters.")
        if result.was_masked:
            self._health.warn_once(tool, "masked", MASKED.format(f"a result of {tool}"))

    def _agent_data(self) -> dict[str, Any]:
        return {
            "messages": without_pictures([*self._prompt.messages, *self.record.messages]),
            "tools_kwargs": tools_kwargs_of(self._prompt),
            "assistant_turns": self.record.turns,
            "user_turns": self.record.turns - 1,
            "tool_rewards": self.record.tool_rewards,
            "turn_scores": self.record.turn_scores,
        }

    def _row(self) -> dict[str, Any]:
        row = {name: getattr(self._prompt, name) for name in RESET_ARGUMENTS}
        return row | {"messages": without_pictures(self._prompt.messages)}

    async def _reset(self, context: int) -> None:
        observation = await self._ask_environment("reset", self._environment, self._row())
        prompt = replace(self._prompt, messages=[]) if observation.replaces_prompt else self._prompt
        first = observation.messages
        if first and observation.replaces_prompt:
            first = with_pictures_back(first, pictures_in(self._prompt.messages))
        if first == []:
            return
        if first is not None and self._template.might_fit(first, context):
            ids = self._template.with_observation(prompt, first)
            if len(ids) < context:
                messages = [*prompt.messages, *first]
                media = self._template.media_in(ids, messages)
                self._prompt = replace(prompt, messages=messages, ids=np.array(ids, np.int32), media=media)
                return
        raise EpisodeError(
            f"The prompt and the first observation of {self._environment} leave no room for a response within "
            f"data.max_prompt_length + data.max_response_length = {context} tokens."
        )

    async def _step(self, turn: Completion, text: str) -> Observation:
        # The marks around the reasoning may be special tokens, which `text` lacks.
        parts = split_reply(self._template.decode_turn(turn.tokens.tolist()), self._before_turn)
        reasoning = ""
        reply = text
        if parts:
            reasoning, reply = (self._template.without_special_tokens(part, text).strip() for part in parts)
        observation = await self._ask_environment("step", reply, reasoning)
        self.record.reward = (self.record.reward or 0) + observation.reward
        self.record.turn_scores.append(observation.reward)
        self.record.environment_metrics += observation.metrics.items()
        return observation

    async def _ask_environment(self, method: str, *arguments: Any) -> Observation:
        name = str(self._environment)
        payload = (method, self._connection.number, *arguments)
        call = self._connection.call(f"The environment's {name}.{method}", *payload, keeps_state=True)
        observation: Observation = await self._timed(call)
        if observation.was_masked:
            self._health.warn_once(name, "masked", MASKED.format(f"an observation of {name}"))
        return observation

    async def _timed(self, work: Awaitable[Any]) -> Any:
        start = time.perf_counter()
        result = await work
        self.record.seconds += time.perf_counter() - start
        return result


def _with_true_cause(calls: list[ToolCall], turn: Completion) -> list[ToolCall]:
    """A call that broke off with its turn has no fault of syntax for the model to look for."""
    if turn.finish_reason != "length" or not calls[-1].error:
        return calls
    error = f"The call was cut off, because a turn can have at most {len(turn.tokens)} tokens."
    return [*calls[:-1], replace(calls[-1], error=error)]


def _message_of(turn: ParsedTurn) -> Message:
    calls = [{"type": "function", "function": {"name": one.name, "arguments": one.arguments}} for one in turn.calls]
    return {"role": "assistant", "content": turn.content, "tool_calls": calls}
