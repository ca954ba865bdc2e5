"""Times the driver's share of a step: the real step and the real dispatch, with no Ray and no model behind them."""

import gc
import time
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import numpy as np

from tests.runs import ROLLOUT
from verl_lite import load_config
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import make_plan
from verl_lite.controller.dispatch import Dispatch, scatter
from verl_lite.data.prompts import Prompt
from verl_lite.episodes.collector import Collector
from verl_lite.episodes.generation import ColocatedGeneration
from verl_lite.episodes.requests import Requests
from verl_lite.reward.results import RewardResult
from verl_lite.run.state import TrainState
from verl_lite.trainer.step import train_step
from verl_lite.trainer.updates import Updater

GROUP, PROMPT_TOKENS = 8, 512
META = {"seconds": 0.0, "peak_memory_gb": 0.0, "grad_norm": 1.0, "seconds_at_peak": 0.0}


class InstantWorkers:
    """Every role at once. `seconds` is the time spent making up answers, which is not the driver's."""

    def __init__(self, ranks, length):
        self.ranks, self.length, self.seconds = ranks, length, 0.0
        self._random = np.random.default_rng(0)

    def __getattr__(self, handle):
        """It stands for its group and for each role."""
        return self

    def __call__(self, *_):
        """Methods such as `sleep` have nothing to do."""

    def generate(self, orders, _seconds):
        start, answers = time.perf_counter(), []
        for requests in (one.added for one in orders):
            ids = Ragged.from_lengths(np.ones(len(requests) * self.length, np.int32), [self.length] * len(requests))
            columns = {"request": np.array([one.id for one in requests]), "log_probs": self._noise(ids)}
            columns |= dict.fromkeys(("output", "finish_reason"), np.full(len(requests), "", object))
            answers.append(Batch(columns | {"response_ids": ids, "versions": ids}, META))
        self.seconds += time.perf_counter() - start
        return answers

    def compute_log_prob(self, batch):
        return self._dispatch(
            batch, lambda part: dict.fromkeys(("log_probs", "entropy"), self._noise(part["response_ids"]))
        )

    def compute_values(self, batch):
        return self._dispatch(batch, lambda part: {"values": self._noise(part["response_ids"])})

    def update(self, batch, *_):
        return self._dispatch(batch, lambda part: {"pg_loss": np.zeros(len(part), np.float32)})

    def _noise(self, like):
        return like.like(-self._random.random(len(like.values), np.float32))

    def _dispatch(self, batch, answer):
        split = scatter(Dispatch.DATA_PARALLEL, (batch,), self.ranks, 1)
        start = time.perf_counter()
        answers = [Batch(answer(part), META) for (part,) in split.shares]
        self.seconds += time.perf_counter() - start
        return split.gather(answers)


class InstantRewards:
    def submit(self, requests):
        future = Future()
        future.set_result([RewardResult(row % 3, {"acc": row % 3}) for row in range(len(requests))])
        return future

    def work(self):
        pass


def time_steps(settings, responses, length, ranks):
    """Five steps after a warm-up."""
    gc.freeze()  # The command does this after its imports.
    prompts = responses // GROUP
    sizes = [f"data.train_batch_size={prompts}", f"{ROLLOUT}.n={GROUP}", f"data.max_response_length={length}"]
    config = load_config([*settings, *sizes, f"trainer.nnodes={ranks // 8}", "trainer.n_gpus_per_node=8"])
    prompt = Prompt([], True, "", "", {}, False, {}, np.ones(PROMPT_TOKENS, np.int32), "")
    inputs = SimpleNamespace(
        train=[prompt] * prompts, stop_tokens=(0,), runs_reward_function=True, reward_model=None, agent=None
    )
    plan, workers, state = make_plan(config), InstantWorkers(ranks, length), TrainState.start(config, range(prompts))
    context = SimpleNamespace(config=config, plan=plan, inputs=inputs, total_steps=6, vocabulary_size=2)
    requests, updater, seconds = Requests(ranks), Updater(context, workers), []
    generation = ColocatedGeneration(plan.rollout, workers, requests)
    with closing(Collector(context, state.prompts, workers, requests, generation, InstantRewards())) as collector:
        for _ in range(6):
            workers.seconds = 0.0
            metrics = train_step(context, state, workers, collector, updater)[1]
            seconds.append(metrics["timing_s/step"] - workers.seconds)
    return seconds[1:]
