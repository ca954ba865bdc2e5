"""Gives the judge its turns on the trainer's devices.

Reward functions start only when such a turn does, so that no call waits for a judge that cannot answer.
"""

import asyncio
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from verl_lite.batch import Context
from verl_lite.config.schema import Config
from verl_lite.endpoint.judge import JudgeEndpoint, Wishes
from verl_lite.episodes.rollout_workers import TURN_CALL_S
from verl_lite.episodes.router import Answer, RequestRouter
from verl_lite.rollout.interface import Sampling
from verl_lite.run.context import JudgeSetup
from verl_lite.workers.judge import JudgeRollout


@dataclass(eq=False)
class _Scoring:
    groups: int
    may_start: asyncio.Event
    loop: asyncio.AbstractEventLoop


class Judge:
    """Episodes enter `turn` on their own thread, and the main thread calls `serve`."""

    def __init__(self, config: Config, setup: JudgeSetup, role: JudgeRollout, wake_driver: Callable[[], None]) -> None:
        self._settings = config.reward.reward_model.rollout
        self._seed = config.trainer.seed
        self._stop_tokens = tuple(sorted(setup.chat.template.end_tokens))
        self._role = role
        self._wake_driver = wake_driver
        self._router = RequestRouter(config.trainer.world_size)
        self._open: set[_Scoring] = set()
        self._times_asked = Counter[int]()
        self.endpoint = JudgeEndpoint(setup, config.data.max_image_pixels, self._sample)

    @property
    def waiting_groups(self) -> int:
        return sum(scoring.groups for scoring in self._open.copy())

    @asynccontextmanager
    async def turn(self, groups: int) -> AsyncIterator[None]:
        scoring = _Scoring(groups, asyncio.Event(), asyncio.get_running_loop())
        self._open.add(scoring)
        self._wake_driver()
        try:
            await scoring.may_start.wait()
            yield
        finally:
            self._open.discard(scoring)

    def serve(self, rest: Callable[[], None], excuse: Callable[[float], None]) -> None:
        """Answer the reward functions of all groups that are waiting now, until they have their scores."""
        started = self._open.copy()
        self._times_asked.clear()
        self._role.update_weights(0)
        for scoring in started:
            scoring.loop.call_soon_threadsafe(scoring.may_start.set)
        while started & self._open.copy() or self._router.has_requests:
            if self._router.has_requests:
                start = time.monotonic()
                self._router.advance(self._role, TURN_CALL_S)
                excuse(time.monotonic() - start)  # A function's time limit is for its own work.
            else:
                rest()
        self._role.sleep()

    def _sample(self, wishes: Wishes, context: Context, room: int, stop: tuple[str, ...]) -> Answer:
        """A reply's random stream comes from its prompt, and from how often that was asked in this turn."""
        settings = self._settings
        usual_temperature = settings.temperature if settings.do_sample else 0.0
        sampling = Sampling(
            max_tokens=min(room, settings.response_length),
            stop_tokens=self._stop_tokens,
            temperature=usual_temperature if wishes.temperature is None else wishes.temperature,
            top_k=max(wishes.top_k or settings.top_k, 0),
            top_p=wishes.top_p or settings.top_p,
            stop_strings=stop,
        )
        prompt = zlib.crc32(context.key())
        self._times_asked[prompt] += 1
        entropy = [self._seed, prompt, self._times_asked[prompt]] if wishes.seed is None else [abs(wishes.seed)]
        answer = self._router.generate(context, sampling, int(np.random.default_rng(entropy).integers(2**63)))
        self._wake_driver()
        return answer
