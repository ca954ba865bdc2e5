"""Takes finished episodes to their source's reward function."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

from verl_lite.episodes.episode import Episode, Group
from verl_lite.episodes.reward_requests import reward_request
from verl_lite.episodes.score import require_agents_scores
from verl_lite.reward.pool import RewardPool
from verl_lite.run.context import RunContext
from verl_lite.workers.group import Models

if TYPE_CHECKING:
    from verl_lite.episodes.judge import Judge


class Rewards:
    """`score` runs on the episodes' thread. `wake_driver` says that the main thread has something to do."""

    def __init__(self, context: RunContext, models: Models, wake_driver: Callable[[], None]) -> None:
        config = context.config
        inputs = context.inputs
        self._sources = inputs.sources
        self._wake_driver = wake_driver
        self.pools: dict[str, RewardPool] = {}
        # Sources with the same reward share its processes, and so its limit on calls at once.
        by_settings: dict[str, RewardPool] = {}
        for name, source in inputs.sources.items():
            settings = repr(source.config.reward.model_dump(exclude={"reward_kwargs"}))
            if settings not in by_settings:
                by_settings[settings] = RewardPool(source.config.reward, config.env_vars, inputs.reward_functions)
            self.pools[name] = by_settings[settings]
        self.judge: Judge | None = None
        if inputs.judge:
            from verl_lite.episodes import judge  # Only a run with a judge or an agent needs aiohttp.

            self.judge = judge.Judge(config, inputs.judge, models.judge, wake_driver)

    async def score(self, groups: list[Group]) -> None:
        """Fills in each episode's `reward`. ReMax's greedy baselines go in calls of their own."""
        by_call = defaultdict[tuple[str, bool], list[tuple[Group, Episode]]](list)
        for group in groups:
            for episode in group.with_greedy:
                by_call[episode.prompt.source, episode is group.greedy].append((group, episode))
        async with self.judge.turn(len(groups)) if self.judge else nullcontext():
            await asyncio.gather(*(self._score_source(name, pairs) for (name, _), pairs in by_call.items()))

    def work(self) -> None:
        """The main thread calls this while it waits. Functions with no process of their own run here."""
        for pool in set(self.pools.values()):
            pool.work()

    def excuse(self, seconds: float) -> None:
        for pool in set(self.pools.values()):
            pool.excuse(seconds)

    def close(self) -> None:
        for pool in set(self.pools.values()):
            pool.close()

    async def _score_source(self, name: str, pairs: list[tuple[Group, Episode]]) -> None:
        source = self._sources[name]
        if not source.config.reward.custom_reward_function.path:
            # An environment's or an agent's score replaces the built-in scorers, but not the user's own function.
            pairs = [(group, one) for group, one in pairs if not (one.interaction and one.interaction.has_a_score)]
        if not source.runs_reward_function:
            require_agents_scores([episode for _, episode in pairs], source.config)
            return
        address = self.judge.endpoint.address if self.judge else None
        requests = [
            reward_request(episode, source.replies, uid=group.uid, split=group.split, judge_address=address)
            for group, episode in pairs
        ]
        scoring = self.pools[name].submit(requests)
        self._wake_driver()  # The function may run on the main thread.
        for (_, episode), result in zip(pairs, await asyncio.wrap_future(scoring), strict=True):
            episode.reward = result
