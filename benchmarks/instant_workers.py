"""Times the driver's share of a step: the real step and the real dispatch, with no Ray and no model behind them."""

import pickle
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np

from tests.runs import ROLLOUT
from verl_lite import load_config
from verl_lite.algorithms.policy_statistics import RECORD
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import make_plan
from verl_lite.controller.dispatch import Dispatch, scatter
from verl_lite.data.prompts import Prompt
from verl_lite.episodes.collector import Collector
from verl_lite.episodes.colocated import ColocatedRollout
from verl_lite.reward.results import RewardResult
from verl_lite.rollout.interface import LOG_PROBS, VERSIONS
from verl_lite.run.context import Inputs, Source
from verl_lite.run.state import TrainState
from verl_lite.trainer.step import train_step
from verl_lite.trainer.updates import Updater
from verl_lite.utils.frozen_heap import frozen_heap

GROUP, PROMPT_TOKENS = 8, 512
META = dict.fromkeys(("seconds", "peak_memory_gb", "seconds_at_peak", "unknown_tokens"), 0) | {"counters": {}}
META |= {"grad_norm": 1.0, "metrics": {}}


class InstantWorkers:
    """Every role at once. `seconds` is the time spent making up answers, which is not the driver's."""

    def __init__(self, ranks, length):
        self.ranks, self.length, self.seconds = ranks, length, 0.0
        self._random = np.random.default_rng(0)

    def __getattr__(self, handle):
        """One object stands for the group and for each role."""
        return self

    def __call__(self, *_):
        """Methods such as `sleep` have nothing to do."""

    def generate(self, orders, _seconds):
        answers = []
        with self._not_the_drivers():
            for requests in (one.added for one in orders):
                ids = Ragged.from_lengths(np.ones(len(requests) * self.length, np.int32), [self.length] * len(requests))
                columns = {"request": np.array([one.id for one in requests]), LOG_PROBS: self._noise(ids)}
                columns |= dict.fromkeys(("output", "finish_reason"), np.full(len(requests), "", object))
                columns["records"] = np.full(len(requests), None, object)
                answers.append(Batch(columns | {"response_ids": ids, VERSIONS: ids}, META))
        return answers

    def compute_log_prob(self, batch):
        """The actor's and the reference's columns together."""
        per_token = ("log_probs", "entropy") if LOG_PROBS in batch else ("ref_log_probs", "kl")
        return self._dispatch(batch, per_token, per_row=["kl_sum"])

    def compute_values(self, batch):
        return self._dispatch(batch, ["values"], per_row=[])

    def estimate_advantages(self, batch, _kl_coef):
        return self._dispatch(batch, ["advantages", "returns"], per_row=["mean_advantage"])

    def update(self, batch, _lr):
        return self._dispatch(batch, [], per_row=["pg_loss"])

    def _noise(self, like):
        return like.like(-self._random.random(like.offsets[-1], np.float32))

    def _dispatch(self, batch, per_token, per_row):
        split = scatter(Dispatch.DATA_PARALLEL, (batch,), self.ranks, 1)
        answers = []
        for (part,) in split.shares:
            # A share's rows are joined when it is pickled, so that counts. Ray's copy of the buffers does not.
            pickle.dumps(part, protocol=5, buffer_callback=lambda _: None)
            with self._not_the_drivers():
                shape = part["response_ids" if "response_ids" in part else "loss_mask"]
                columns = dict.fromkeys(per_token, self._noise(shape) if per_token else None)
                columns |= dict.fromkeys(per_row, np.zeros(len(part), np.float32))
                if LOG_PROBS in part:
                    columns["policy_statistics"] = np.zeros(len(part), RECORD)
                answers.append(Batch(columns, META))
        return split.gather(answers)

    @contextmanager
    def _not_the_drivers(self):
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class InstantRewards:
    def submit(self, requests):
        future = Future()
        future.set_result([RewardResult(row % 3, {"acc": row % 3}) for row in range(len(requests))])
        return future

    def work(self):
        pass

    def close(self):
        pass


def time_steps(settings, responses, length, ranks):
    """Five steps after a warm-up."""
    prompts = responses // GROUP
    sizes = [f"data.train_batch_size={prompts}", f"{ROLLOUT}.n={GROUP}", f"data.max_response_length={length}"]
    config = load_config([*settings, *sizes, f"trainer.nnodes={ranks // 8}", "trainer.n_gpus_per_node=8"])
    prompt = Prompt([], True, "", "", {}, False, {}, np.ones(PROMPT_TOKENS, np.int32), "")
    source = Source(config, stop_tokens=(0,), agent=None, runs_reward_function=True, scorer="", replies=None)
    inputs = Inputs(None, [prompt] * prompts, [], {"": source}, actor=None, has_pictures=False)
    plan, workers, state = make_plan(config), InstantWorkers(ranks, length), TrainState.start(config, range(prompts))
    context = SimpleNamespace(config=config, plan=plan, inputs=inputs, total_steps=6)
    rollout, updater, seconds = ColocatedRollout(config, plan), Updater(context, workers), []
    rollout.role = workers
    # `fit` freezes the heap in the same way, from the command and from Python.
    with closing(Collector(context, state.prompts, workers, rollout)) as collector, frozen_heap():
        collector._rewards.pools[""] = InstantRewards()
        for _ in range(6):
            workers.seconds = 0.0
            metrics = train_step(context, state, workers, collector, updater)[1]
            seconds.append(metrics["timing_s/step"] - workers.seconds)
    return seconds[1:]
