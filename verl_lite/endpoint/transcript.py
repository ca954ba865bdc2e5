"""One episode's side of the endpoint: from each request to exact tokens, and from the sampled tokens to a reply."""

import asyncio
import hashlib
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import takewhile
from uuid import uuid4

import numpy as np

from verl_lite.batch import Context
from verl_lite.data.messages import content_of, parts_of
from verl_lite.data.records import BadRow
from verl_lite.endpoint.exchange import CONTEXT_IS_FULL, NO_TURNS_LEFT, ApiError, Call, ChatRequest, Reply, message_of
from verl_lite.endpoint.turns import Lead, Turn
from verl_lite.rollout.interface import Completion, Generate
from verl_lite.tools.calls import UNKNOWN, Message, Schema
from verl_lite.tools.parsers import ParsedTurn
from verl_lite.tools.request_template import RequestTemplate
from verl_lite.tools.setup import AgentSetup

# From a turn's text after its reasoning, and the tools, to its calls. A user's parser runs in another process.
Parse = Callable[[str, list[Schema]], Awaitable[ParsedTurn]]


@dataclass(frozen=True)
class Rules:
    """What holds for every episode of a run. `note_ignored` hears of each field that has had no effect."""

    setup: AgentSetup
    model: str
    context_length: int
    most_turns: int
    note_ignored: Callable[[str], None]
    context_keys: str = "data.max_prompt_length + data.max_response_length"


class Transcript:
    """`turns` are those whose reply went out to the agent, and only they are trained on.

    `failure` is an error on our side of a request. The agent gets a status 500 for it, and the episode raises it.
    """

    def __init__(self, rules: Rules, generate: Generate, parse: Parse) -> None:
        self._rules = rules
        assert isinstance(rules.setup.template, RequestTemplate)
        self._template = rules.setup.template
        self._generate = generate
        self._parse = parse
        self.turns: list[Turn] = []
        self.last_refusal: ApiError | None = None
        self.refusal_codes: set[str | None] = set()
        self.ends_on_a_cut = False  # A reply was cut off, and no request has come since.
        self.failure: Exception | None = None
        self._by_history: dict[bytes, Turn] = {}
        self._by_id: dict[str, Turn] = {}
        self._latest_attempt: dict[tuple[object, ...], asyncio.Task[Turn]] = {}
        self._under_way: set[asyncio.Task[Turn]] = set()
        self._is_closed = False
        self._generating = 0
        self._generated_at = -np.inf
        self._waiting_since = 0.0
        self.seconds_generating = 0.0

    @property
    def seconds_since_generating(self) -> float:
        return 0.0 if self._generating else time.monotonic() - self._generated_at

    @property
    def has_filled_a_context(self) -> bool:
        lengths = [turn.reply.input_tokens + turn.reply.output_tokens for turn in self.turns]
        return max(lengths, default=0) >= self._rules.context_length

    async def answer(self, request: ChatRequest, is_retry: bool) -> Turn:
        """A retry gets the turn that its first attempt drew. The same request without that mark is a new sample."""
        for name in request.ignored:
            self._rules.note_ignored(name)
        messages = self._whole_conversation(request)
        histories = _histories(request.tools, messages)
        identity = (histories[-1], request.max_tokens, request.stop, request.may_call)

        earlier = self._latest_attempt.get(identity)
        if is_retry and earlier:
            await asyncio.wait([earlier])
            if not (earlier.cancelled() or earlier.exception()):
                return earlier.result()
        self._refuse_if_over()
        self.ends_on_a_cut = False
        attempt = asyncio.create_task(self._new_turn(request, self._lead(request, messages, histories), histories[-1]))
        self._latest_attempt[identity] = attempt
        self._under_way.add(attempt)
        attempt.add_done_callback(self._under_way.discard)
        try:
            return await attempt
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and not task.cancelling():  # The episode has ended, and the client is still there.
                self._refuse_if_over()
            raise

    def note_delivery(self, turn: Turn) -> None:
        if self._is_closed or turn.reply.id in self._by_id:
            return
        self.turns.append(turn)
        parent = turn.lead.parent
        if parent and parent.completion.records:
            parent.completion.records.forget_routes()
        self.last_refusal = None
        self.ends_on_a_cut |= turn.reply.ending == "length"
        self._by_id[turn.reply.id] = turn
        if turn.history:
            self._by_history[turn.history] = turn

    def note_refusal(self, error: ApiError) -> None:
        self.last_refusal = error
        self.refusal_codes.add(error.code)

    def count_tokens(self, request: ChatRequest) -> int:
        messages = self._whole_conversation(request)
        return len(self._lead(request, messages, _histories(request.tools, messages)).context())

    def close(self) -> None:
        """Requests that are still under way are aborted."""
        self._is_closed = True
        for attempt in self._under_way:
            attempt.cancel()

    def _refuse_if_over(self) -> None:
        if self._is_closed:
            raise ApiError("This key's episode has ended.", status=401, code="invalid_api_key")
        most = self._rules.most_turns
        if len(self.turns) + sum(not attempt.done() for attempt in self._under_way) >= most:
            raise ApiError(
                f"This episode has had its {most} turns (multi_turn.max_assistant_turns).", code=NO_TURNS_LEFT
            )

    def _whole_conversation(self, request: ChatRequest) -> list[Message]:
        earlier: list[Message] = []
        tool_of_call = {}
        if request.previous_reply:
            previous = self._by_id.get(request.previous_reply)
            if not previous:
                reason = "This episode has no response with that id."
                raise ApiError(reason, code="previous_response_not_found", param="previous_response_id")
            earlier = previous.conversation()[int(previous.lead.has_instructions) :]
            tool_of_call = {call.id: call.name for call in previous.reply.calls}

        messages = [{"role": "system", "content": request.instructions}] if request.instructions else []
        messages += earlier
        for message in _in_order_of_calls(request.messages, list(tool_of_call)):
            if "tool_call_id" in message:
                name = tool_of_call.get(message["tool_call_id"], UNKNOWN)
                message = {"role": "tool", "name": name, **content_of(parts_of(message))}
            messages.append(message)
        if not messages:
            raise ApiError("The request has no messages.", param="messages")
        return messages

    def _lead(self, request: ChatRequest, messages: list[Message], histories: list[bytes]) -> Lead:
        """A request that goes on from one of our replies keeps its tokens. Any other is rendered whole."""
        self._check_tools(request.tools, messages)
        last_reply = max((place for place, one in enumerate(messages) if one["role"] == "assistant"), default=-1)
        parent = self._by_history.get(histories[last_reply + 1])
        new = messages[last_reply + 1 :] if parent else messages
        if not self._template.might_fit(new, self._rules.context_length):
            raise self._context_is_full("more")
        tokens: list[int] | None
        try:
            if parent:
                tokens = self._template.after_reply(int(parent.completion.tokens[-1]), new, request.tools)
            else:
                tokens = self._template.whole_conversation(new, request.tools, self._rules.context_length)
            if tokens is None:
                raise self._context_is_full("more")
            added = Context(np.array(tokens, np.int32), self._template.media_in(tokens, new))
        except BadRow as error:
            raise ApiError(f"These messages cannot be shown to the model: {error}.", param="messages") from None
        return Lead(parent, new, added, bool(request.instructions))

    def _check_tools(self, tools: list[Schema], messages: list[Message]) -> None:
        why_no_tools = self._rules.setup.why_no_tools
        if why_no_tools and (tools or any(one["role"] == "tool" or "tool_calls" in one for one in messages)):
            raise ApiError(why_no_tools, code="unsupported_parameter", param="tools")

    def _context_is_full(self, tokens: int | str) -> ApiError:
        message = (
            f"This model's maximum context length is {self._rules.context_length} tokens. However, your messages "
            f"resulted in {tokens} tokens. The limit is {self._rules.context_keys}."
        )
        return ApiError(message, code=CONTEXT_IS_FULL, param="messages")

    async def _new_turn(self, request: ChatRequest, lead: Lead, history: bytes) -> Turn:
        context = lead.context()
        room = self._rules.context_length - len(context)
        if room < 1:
            raise self._context_is_full(len(context))
        if not len(context):
            raise ApiError("The request's messages are empty.", param="messages")
        try:
            completion, text = await self._sample(context, min(room, request.max_tokens or room), request.stop)
            reply, cut_off = await self._reply(request, context.tokens, completion, text)
        except Exception as error:
            self.failure = error
            raise ApiError(f"The trainer failed on this request: {error}", status=500) from error

        # The sampled tokens hold the stop string, so they are the context only of a client that puts it back.
        message = message_of(reply, cut_off)
        can_go_on = not (cut_off and reply.calls)
        history_after = _extended(history, message) if can_go_on else None
        return Turn(lead, completion, text, reply, message, history_after, bool(request.tools))

    async def _sample(self, context: Context, room: int, stop: tuple[str, ...]) -> tuple[Completion, str]:
        if not self._generating:
            self._waiting_since = time.monotonic()
        self._generating += 1
        try:
            return await self._generate(context, room, stop)
        finally:
            self._generating -= 1
            self._generated_at = time.monotonic()
            if not self._generating:
                self.seconds_generating += self._generated_at - self._waiting_since

    async def _reply(
        self, request: ChatRequest, context: np.ndarray, completion: Completion, text: str
    ) -> tuple[Reply, str]:
        """Also returns the end of the turn that the reply leaves out, from its stop string on."""
        template = self._template
        written = template.decode_turn(completion.tokens.tolist())
        stops = [string for string in request.stop if string in written]
        stop_string = min(stops, key=written.index, default=None)
        end = written.index(stop_string) if stop_string else len(written)

        reasoning, answer = self._rules.setup.parser.split_off_reasoning(written[:end], template.decode_end(context))
        parsed = ParsedTurn(answer, [])
        if request.tools and request.may_call:
            with_calls = await self._parse(answer, request.tools)
            if with_calls.calls and not any(call.error for call in with_calls.calls):  # A broken call stays text.
                parsed = with_calls
        content = template.as_shown(parsed.content, text)

        reply = Reply(
            id=uuid4().hex,
            model=self._rules.model,
            created=int(time.time()),
            reasoning=template.as_shown(reasoning or "", text).strip(),
            content=content if reasoning is None else content.lstrip(),
            calls=[Call(f"call_{uuid4().hex[:24]}", call.name, call.arguments) for call in parsed.calls],
            ending="length" if completion.finish_reason == "length" else "stop",
            stop_string=stop_string,
            input_tokens=len(context),
            output_tokens=len(completion.tokens),
        )
        return reply, written[end:]


def _in_order_of_calls(messages: list[Message], call_ids: list[str]) -> list[Message]:
    """Sorts the results with which a request answers the calls of its previous response."""
    results = list(takewhile(lambda message: message.get("tool_call_id") in call_ids, messages))
    results.sort(key=lambda result: call_ids.index(result["tool_call_id"]))
    return results + messages[len(results) :]


def _histories(tools: list[Schema], messages: list[Message]) -> list[bytes]:
    """A hash of the tools and the first n messages, for each n from 0 on."""
    histories = [_extended(b"", tools)]
    for message in messages:
        histories.append(_extended(histories[-1], message))
    return histories


def _extended(history: bytes, value: object) -> bytes:
    text = json.dumps(value, sort_keys=True, default=lambda picture: picture.digest.hex())
    return hashlib.sha256(history + text.encode()).digest()
