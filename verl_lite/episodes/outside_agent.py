"""Runs episodes in which the user's own agent leads, and the policy answers it through the endpoint."""

import asyncio
import logging
import time
from functools import partial

from verl_lite.config.multi_turn import MOST_AGENT_TURNS
from verl_lite.config.schema import Config
from verl_lite.data.messages import in_openai_form
from verl_lite.data.prompts import Prompt
from verl_lite.endpoint.exchange import CONTEXT_IS_FULL, NO_TURNS_LEFT, TOO_LARGE
from verl_lite.endpoint.server import Endpoint
from verl_lite.endpoint.transcript import Rules, Transcript
from verl_lite.endpoint.turns import Turn, chains
from verl_lite.episodes.episode import Ending, Episode, TokenSequence
from verl_lite.episodes.interaction import Interaction
from verl_lite.episodes.turns import as_one_sequence, not_sampled, sampled
from verl_lite.rollout.interface import Generate
from verl_lite.tools.calls import AgentOutcome, AgentTask, Message, Schema
from verl_lite.tools.parsers import ParsedTurn
from verl_lite.tools.setup import AgentSetup
from verl_lite.tools.toolbox import Connection, EpisodeDiscardedError, EpisodeError

log = logging.getLogger("verl_lite")
# The model's own replies lead to these refusals. So an agent that raises after one has not failed.
LIMITS: dict[str | None, Ending] = {CONTEXT_IS_FULL: "length", TOO_LARGE: "length", NO_TURNS_LEFT: "max_turns"}
LOOKS_IN_A_TIME_LIMIT = 8
MOST_WARNINGS = 20


class OutsideAgent:
    """`address` is the one on which the endpoint listens."""

    def __init__(self, config: Config, setup: AgentSetup, address: str) -> None:
        self._setup = setup
        self._settings = setup.settings
        self._subject = f"The agent ({setup.settings.agent.description})"
        self.endpoint = Endpoint(address, setup.settings.agent.model, config.data.max_image_pixels)
        most_turns = self._settings.max_assistant_turns or MOST_AGENT_TURNS
        self._rules = Rules(setup, self.endpoint.model, config.max_sequence_length, most_turns, self._warn_of_ignored)
        self._slots = asyncio.Semaphore(self._settings.max_open_environments)
        self._warned_of: set[str] = set()
        self._has_warned_of_raising = False

    async def run(self, prompt: Prompt, generate: Generate, connection: Connection) -> Episode:
        transcript = Transcript(self._rules, generate, partial(self._parse, connection))
        async with self._slots:
            start = time.monotonic()
            with self.endpoint.serving(transcript) as key:
                outcome = await self._outcome(self._task(prompt, key), transcript, connection)
        self._require_a_turn(transcript)
        record = _record(transcript.turns, outcome)
        record.seconds = max(0.0, time.monotonic() - start - transcript.seconds_generating)
        ending = _limit_reached(transcript) or transcript.turns[-1].reply.ending
        text = "\n".join(turn.text for turn in transcript.turns)
        # The last reply comes last, since that is where a scorer looks and where the score falls.
        by_their_ends = sorted(chains(transcript.turns), key=lambda chain: transcript.turns.index(chain[-1]))
        return Episode(prompt, [_sequence(chain) for chain in by_their_ends], text, ending, record)

    def _task(self, prompt: Prompt, key: str) -> AgentTask:
        return AgentTask(
            base_url=self.endpoint.base_url,
            api_key=key,
            model=self.endpoint.model,
            messages=in_openai_form(prompt.messages),
            data_source=prompt.data_source,
            ground_truth=prompt.ground_truth,
            extra_info=prompt.extra_info,
            columns=prompt.columns,
        )

    async def _outcome(self, task: AgentTask, transcript: Transcript, connection: Connection) -> AgentOutcome:
        running = asyncio.create_task(connection.call(self._subject, "run_agent", task, keeps_state=True))
        try:
            # The time limit is for the agent's own work between two turns, and not for its wait for the model.
            pause = self._settings.timeout_s / LOOKS_IN_A_TIME_LIMIT
            while not running.done():
                await asyncio.wait([running], timeout=pause)
                if transcript.seconds_since_generating < 2 * pause:
                    connection.note_progress()
        finally:
            running.cancel()
        if transcript.failure:
            raise transcript.failure
        try:
            outcome: AgentOutcome = running.result()
        except EpisodeError as error:
            has_raised = error.cause and error.cause.has_raised
            if not (has_raised and _has_met_a_limit(transcript)):
                raise
            # Unless its last request was refused, it may be a fault of the agent's after all.
            if not (_limit_reached(transcript) or self._has_warned_of_raising):
                self._has_warned_of_raising = True
                log.warning(
                    "Where a reply was cut off or a request met a limit, an agent that raises is trained with no "
                    f"score of its own. {error}"
                )
            return AgentOutcome(score=None, extras={}, result=None, was_cut_short=True)
        return outcome

    def _require_a_turn(self, transcript: Transcript) -> None:
        if transcript.turns:
            return
        if _limit_reached(transcript):
            raise EpisodeDiscardedError(f"{self._subject} had its first request refused: {transcript.last_refusal}")
        cause = "Its client must use the base_url and api_key that it is given."
        if transcript.last_refusal:
            cause = f"Its last request was refused: {transcript.last_refusal}"
        raise EpisodeError(f"{self._subject} returned without one reply from the model. {cause}")

    async def _parse(self, connection: Connection, text: str, schemas: list[Schema]) -> ParsedTurn:
        parser = self._setup.parser
        if parser.is_ours:
            return parser.parse(text, schemas, before="")
        parsed: ParsedTurn = await connection.call(f"The parser {parser.format}", "parse", parser, text, schemas, "")
        return parsed

    def _warn_of_ignored(self, name: str) -> None:
        if name not in self._warned_of and len(self._warned_of) < MOST_WARNINGS:
            self._warned_of.add(name)
            log.warning(
                f"The agent's requests set {name[:60]!r}, which has no effect. The model samples as the keys under "
                "actor_rollout_ref.rollout say, since those are what is trained."
            )


def _limit_reached(transcript: Transcript) -> Ending | None:
    return LIMITS.get(transcript.last_refusal.code) if transcript.last_refusal else None


def _has_met_a_limit(transcript: Transcript) -> bool:
    """With requests side by side, it need not have been the last. openai-agents raises for a reply that was cut off."""
    was_cut_off = transcript.ends_on_a_cut or transcript.has_filled_a_context
    return was_cut_off or not transcript.refusal_codes.isdisjoint(LIMITS)


def _sequence(chain: list[Turn]) -> TokenSequence:
    """Whatever precedes the chain is its context, and is not trained here."""
    context = chain[0].lead.context()
    pieces: list[TokenSequence] = []
    for turn in chain:
        if pieces:
            pieces.append(not_sampled(context, turn.lead.added, like=turn.completion))
        pieces.append(sampled(context, turn.completion))
    sequence = as_one_sequence(pieces)
    sequence.messages = chain[-1].conversation()
    sequence.text = "\n".join(turn.text for turn in chain)
    return sequence


def _record(turns: list[Turn], outcome: AgentOutcome) -> Interaction:
    """The messages are each reply and what the agent said to it, in order, however it has rewritten its history."""
    messages = [turns[0].message]
    for turn in turns[1:]:
        messages += [*_after_the_last_reply(turn.lead.messages), turn.message]
    return Interaction(
        reward=None,
        has_tools=any(turn.offered_tools for turn in turns),
        messages=messages,
        turns=len(turns),
        calls=sum(len(turn.reply.calls) for turn in turns),
        outcome=outcome,
    )


def _after_the_last_reply(messages: list[Message]) -> list[Message]:
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[replies[-1] + 1 :] if replies else messages
