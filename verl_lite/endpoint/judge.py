"""The endpoint through which reward functions call the judge. Each request stands alone, and nothing is trained."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Annotated

from aiohttp import web
from pydantic import Field

from verl_lite.batch import Context
from verl_lite.config.fields import NonNegative, Share
from verl_lite.endpoint.exchange import Wire
from verl_lite.endpoint.server import Endpoint, read_body
from verl_lite.endpoint.transcript import Rules, Transcript
from verl_lite.rollout.interface import Completion
from verl_lite.run.context import JudgeSetup
from verl_lite.tools.calls import Schema
from verl_lite.tools.parsers import ParsedTurn

CONTEXT_KEYS = "reward.reward_model.rollout.prompt_length + response_length"


class Wishes(Wire):
    """Unlike the policy, the judge samples as each request asks."""

    temperature: NonNegative | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None


Sample = Callable[[Wishes, Context, int, tuple[str, ...]], Awaitable[tuple[Completion, str]]]


class JudgeEndpoint(Endpoint):
    """verl's reward functions send no key, so the secret is part of the `address` that they are given."""

    def __init__(self, judge: JudgeSetup, max_pixels: int, sample: Sample) -> None:
        super().__init__("127.0.0.1", judge.model.source.path, max_pixels, root=f"/{secrets.token_urlsafe(24)}")
        self.address = self.base_url.removeprefix("http://").removesuffix("/v1")
        self._rules = Rules(judge.chat, self.model, judge.context, 1, lambda _: None, CONTEXT_KEYS)
        self._sample = sample

    async def _transcript_for(self, http: web.Request) -> Transcript:
        wishes = await read_body(http, lambda body: Wishes.model_validate_json(body or "{}"))

        def generate(context: Context, room: int, stop: tuple[str, ...] = ()) -> Awaitable[tuple[Completion, str]]:
            return self._sample(wishes, context, room, stop)

        return Transcript(self._rules, generate, self._parse)

    async def _parse(self, text: str, schemas: list[Schema]) -> ParsedTurn:
        return self._rules.setup.parser.parse(text, schemas, before="")
