"""Runs the episodes of admitted groups, and then their reward function, on an event loop with a thread of its own."""

import asyncio
import threading
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np

from verl_lite.batch import Context
from verl_lite.config.roles import RolloutConfig, SamplingConfig
from verl_lite.data.prompt_queue import QueuedPrompt
from verl_lite.data.prompts import Prompt, PromptSet
from verl_lite.episodes.agent import Agent
from verl_lite.episodes.episode import Episode, Group, Progress
from verl_lite.episodes.rewards import Rewards
from verl_lite.episodes.router import Affinity, Answer, RequestRouter
from verl_lite.episodes.turns import run_episode
from verl_lite.errors import RunFailedError
from verl_lite.rollout.interface import Generate, Sampling
from verl_lite.run.context import RunContext
from verl_lite.workers.group import Models

GREEDY = SamplingConfig(do_sample=False)
# The result is None for an episode that was left out.
EpisodeTask = asyncio.Task[Episode | None]


def seeds_of(queued: QueuedPrompt, run_seed: int, episodes: int) -> list[int]:
    """An episode's random stream depends on its prompt's place and its own number, and on no layout or timing."""
    entropy = [run_seed, queued.step, queued.attempt, queued.place]
    state = np.random.SeedSequence(entropy).generate_state(episodes, np.uint64)
    return (state >> np.uint64(1)).tolist()


class EpisodeRunner:
    """The main thread calls the public methods, and all others run on the thread named `episodes`.

    `changed` is set whenever a group has come further. A failure on that other thread ends the run at once.
    """

    def __init__(self, context: RunContext, router: RequestRouter, models: Models) -> None:
        self._context = context
        self._config = context.config
        self._sources = context.inputs.sources
        self._router = router
        self._fail = models.group.fail
        self._agents = {name: Agent(one.config, one.agent) for name, one in self._sources.items() if one.agent}
        self._unchecked_groups = 0
        self._error: BaseException | None = None
        self.changed = threading.Event()
        self.rewards = Rewards(context, models, self.changed.set)
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_serving(), self._loop).result()

    def start(self, groups: list[Group], prompts: PromptSet, settings: SamplingConfig, with_greedy: bool) -> None:
        """Returns when each episode has begun, so that their first requests reach the engines in one call."""
        if groups:
            with self._router.lock:
                starting = self._start_groups(groups, prompts, settings, with_greedy)
                asyncio.run_coroutine_threadsafe(starting, self._loop).result()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop)
        self._thread.join()
        self._loop.close()
        for agent in self._agents.values():
            agent.close()
        self.rewards.close()

    async def _start_serving(self) -> None:
        for agent in self._agents.values():
            await agent.start_serving()
        if self.rewards.judge:
            await self.rewards.judge.endpoint.start()

    async def _cancel_all(self) -> None:
        try:
            await _cancel(self._tasks)
            for agent in self._agents.values():
                await agent.stop_serving()
            if self.rewards.judge:
                await self.rewards.judge.endpoint.stop()
            await _cancel(asyncio.all_tasks() - {asyncio.current_task()})
        finally:
            self._loop.stop()

    async def _start_groups(
        self, groups: list[Group], prompts: PromptSet, settings: SamplingConfig, with_greedy: bool
    ) -> None:
        samplings = {name: self._sampling(settings, name) for name in self._sources}
        for progress, rewarded_together in groupby(groups, lambda group: group.progress):
            tasks: dict[Group, list[EpisodeTask]] = {}
            for group in rewarded_together:
                prompt = prompts[group.queued.row]
                sampling = samplings[prompt.source]
                seeds = seeds_of(group.queued, self._config.trainer.seed, settings.n)
                tasks[group] = [asyncio.create_task(self._episode(prompt, sampling, seed)) for seed in seeds]
                if with_greedy:
                    greedy = self._sampling(GREEDY, prompt.source)
                    tasks[group].append(asyncio.create_task(self._episode(prompt, greedy, 0)))
            finishing = asyncio.create_task(self._finish(tasks, progress, settings.n))
            finishing.add_done_callback(self._note_end)
            self._tasks.add(finishing)
            progress.cancel = partial(self._loop.call_soon_threadsafe, finishing.cancel)
        await asyncio.sleep(0)  # Each new task runs up to its first request.

    def _episode(self, prompt: Prompt, sampling: Sampling, seed: int) -> Coroutine[Any, Any, Episode | None]:
        if prompt.source in self._agents:
            return self._agents[prompt.source].run(prompt, partial(self._generate_turns, prompt.source, sampling, seed))

        def generate(context: Context, room: int, stop: tuple[str, ...] = ()) -> Answer:
            return self._router.generate(context, sampling, seed)

        return run_episode(prompt, generate, sampling.max_tokens)

    def _generate_turns(self, source: str, sampling: Sampling, seed: int) -> Generate:
        """Each turn of an episode has a random stream of its own, and goes to the engine of the turn before."""
        affinity = Affinity()
        turn_numbers = count()
        settings = self._sources[source].config.actor_rollout_ref.rollout.multi_turn
        longest = settings.max_turn_length or sampling.max_tokens

        def generate(context: Context, room: int, stop: tuple[str, ...] = ()) -> Answer:
            turn_seed = int(np.random.default_rng([seed, next(turn_numbers)]).integers(2**63))
            turn_sampling = replace(sampling, max_tokens=min(room, longest), stop_strings=sampling.stop_strings + stop)
            self._loop.call_soon(self.changed.set)  # The main thread may be resting, with no request to work on.
            return self._router.generate(context, turn_sampling, turn_seed, affinity)

        return generate

    async def _finish(self, tasks: dict[Group, list[EpisodeTask]], progress: Progress, samples: int) -> None:
        """A group's first `samples` tasks are its episodes, and one more is its greedy baseline."""
        await asyncio.gather(*(task for of_group in tasks.values() for task in of_group))
        self._check_tools(len(tasks))
        for group, of_group in tasks.items():
            results = [task.result() for task in of_group]
            baselines = results[samples:]
            if None not in baselines:  # Without its baseline, ReMax cannot use the group.
                group.episodes = [episode for episode in results[:samples] if episode]
                group.greedy = baselines[0] if baselines else None
            group.skipped = samples - len(group.episodes)
        progress.generated = True
        self.changed.set()

        await self.rewards.score(list(tasks))
        progress.rewarded = True

    def _check_tools(self, finished_groups: int) -> None:
        """Groups that run ahead end one by one. One prompt proves little, so a step's worth is judged together."""
        plan = self._context.plan
        self._unchecked_groups += finished_groups
        if self._unchecked_groups >= plan.prompts or not plan.rollout.prompts_ahead:
            self._unchecked_groups = 0
            for agent in self._agents.values():
                agent.health.check()

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, RunFailedError):
            self._fail(error)
        elif error:
            self._error = error
        self.changed.set()

    def _sampling(self, settings: SamplingConfig, source: str) -> Sampling:
        is_for_training = isinstance(settings, RolloutConfig)
        return Sampling(
            max_tokens=self._sources[source].config.data.max_response_length,
            stop_tokens=self._sources[source].stop_tokens,
            temperature=0.0 if settings.greedy else settings.temperature,
            top_k=max(settings.top_k, 0),
            top_p=settings.top_p,
            min_p=settings.min_p,
            kept_width=self._config.kept_width if is_for_training else 0,
            wants_routes=is_for_training,
            stop_strings=tuple(self._config.actor_rollout_ref.rollout.stop or ()),
        )


async def _cancel(tasks: Iterable[Any]) -> None:
    running = list(tasks)
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
