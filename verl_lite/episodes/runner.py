"""Runs the episodes of admitted groups, and then their reward function, on an event loop with a thread of its own."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count, groupby

import numpy as np

from verl_lite.config.roles import SamplingConfig
from verl_lite.data.prompts import Prompt, PromptSet
from verl_lite.episodes.agent import Agent
from verl_lite.episodes.loop import Generate, run_episode
from verl_lite.episodes.requests import Home, Requests
from verl_lite.episodes.trajectory import Group, Trajectory
from verl_lite.errors import RunFailedError
from verl_lite.preflight.context import RunContext
from verl_lite.reward.arguments import RewardRequest
from verl_lite.reward.pool import RewardPool
from verl_lite.rollout.interface import Completion, Sampling
from verl_lite.run.prompt_queue import Draw

GREEDY = SamplingConfig(do_sample=False)
Episode = asyncio.Task[Trajectory | None]


def seeds_of(draw: Draw, run_seed: int, count: int) -> list[int]:
    """An episode's random stream depends on its prompt's draw and its own number, and on no layout or timing."""
    state = np.random.SeedSequence([run_seed, draw.step, draw.attempt, draw.place]).generate_state(count, np.uint64)
    return (state >> np.uint64(1)).tolist()


class EpisodeRunner:
    """`changed` is set whenever a group has come further. `fail` ends the run at once, from this other thread."""

    def __init__(
        self, context: RunContext, requests: Requests, pool: RewardPool, fail: Callable[[RunFailedError], None]
    ) -> None:
        self._context, self._requests, self._pool, self._fail = context, requests, pool, fail
        self.changed = threading.Event()
        self._agent = Agent(context.config, context.inputs.agent) if context.inputs.agent else None
        self._error: BaseException | None = None
        self._loop, self._tasks = asyncio.new_event_loop(), set[asyncio.Task[None]]()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()

    def start(self, groups: list[Group], prompts: PromptSet, settings: SamplingConfig, with_greedy: bool) -> None:
        """Returns when each episode has begun, so that their first requests reach the engines in one call."""

        async def start_all() -> None:
            for progress, same in groupby(groups, lambda group: group.progress):
                episodes = {group: self._begin(group, prompts[group.draw.row], settings, with_greedy) for group in same}
                self._tasks.add(task := asyncio.create_task(self._finish(episodes, settings.n)))
                task.add_done_callback(self._note_end)
                progress.cancel = partial(self._loop.call_soon_threadsafe, task.cancel)
            await asyncio.sleep(0)

        if groups:
            with self._requests.lock:
                asyncio.run_coroutine_threadsafe(start_all(), self._loop).result()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        async def cancel_all() -> None:
            for task in (running := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            self._loop.stop()

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop)
        self._thread.join()
        self._loop.close()
        if self._agent:
            self._agent.close()

    def _begin(self, group: Group, prompt: Prompt, settings: SamplingConfig, with_greedy: bool) -> list[Episode]:
        sampling = self._sampling(settings)
        episodes = [(sampling, seed) for seed in seeds_of(group.draw, self._context.config.trainer.seed, settings.n)]
        episodes += [(self._sampling(GREEDY), 0)] if with_greedy else []
        return [asyncio.create_task(self._run(prompt, sampling, seed)) for sampling, seed in episodes]

    async def _run(self, prompt: Prompt, sampling: Sampling, seed: int) -> Trajectory | None:
        if self._agent:
            return await self._agent.run(prompt, partial(self._turns, sampling, seed))
        generate = self._requests.generate
        return await run_episode(prompt, lambda tokens, _: generate(tokens, sampling, seed), sampling.max_tokens)

    def _turns(self, sampling: Sampling, seed: int) -> Generate:
        """Each turn of an episode has a random stream of its own, and goes to the engine that drew the one before."""
        home, numbers = Home(), count()
        longest = self._context.config.actor_rollout_ref.rollout.multi_turn.max_turn_length or sampling.max_tokens

        async def generate(tokens: np.ndarray, room: int) -> tuple[Completion, str]:
            own_seed = int(np.random.default_rng([seed, next(numbers)]).integers(2**63))
            self._loop.call_soon(self.changed.set)  # The trainer may be resting, with no request to work on.
            return await self._requests.generate(
                tokens, replace(sampling, max_tokens=min(room, longest)), own_seed, home
            )

        return generate

    async def _finish(self, episodes: dict[Group, list[Episode]], samples: int) -> None:
        await asyncio.gather(*(episode for some in episodes.values() for episode in some))
        for group, some in episodes.items():
            results = [episode.result() for episode in some]
            if None not in results[samples:]:  # Without its baseline, ReMax cannot use the group.
                group.trajectories = [trajectory for trajectory in results[:samples] if trajectory]
                group.greedy = results[samples] if results[samples:] else None
            group.skipped = samples - len(group.trajectories)
        progress = next(iter(episodes)).progress
        progress.generated = True
        self.changed.set()
        sampled = [trajectory for group in episodes for trajectory in group.trajectories]
        await asyncio.gather(self._reward(sampled), self._reward([group.greedy for group in episodes if group.greedy]))
        progress.rewarded = True

    async def _reward(self, trajectories: list[Trajectory]) -> None:
        if not self._context.config.reward.custom_reward_function.path:
            trajectories = [one for one in trajectories if not one.interaction or one.interaction.reward is None]
        if self._context.inputs.runs_reward_function:
            scored = self._pool.submit(list(map(_reward_request, trajectories)))
            self.changed.set()  # The function may run on the trainer's thread.
            results = await asyncio.wrap_future(scored)
            for trajectory, result in zip(trajectories, results, strict=True):
                trajectory.reward = result

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RunFailedError):
            self._fail(error)
        elif error:
            self._error = error
        self.changed.set()

    def _sampling(self, settings: SamplingConfig) -> Sampling:
        length, stops = self._context.config.data.max_response_length, self._context.inputs.stop_tokens
        temperature = 0.0 if settings.greedy else settings.temperature
        return Sampling(length, stops, temperature, max(settings.top_k, 0), settings.top_p)


def _reward_request(trajectory: Trajectory) -> RewardRequest:
    prompt = trajectory.prompt
    extra_info = {"truncated": trajectory.finish_reason != "stop"} | prompt.extra_info
    if record := trajectory.interaction:
        extra_info |= record.tool_fields | {"tool_rewards": record.tool_rewards, "num_turns": record.num_turns}
    return RewardRequest(
        prompt.data_source, trajectory.text, prompt.ground_truth, extra_info, prompt.origin, trajectory.messages,
        len(prompt.messages), prompt.is_plain_text and not record, trajectory.tokens, prompt.columns,
    )  # fmt: skip
