"""Times the driver's share of a step: the real step and the real dispatch, with no Ray and no model behind them."""

import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
from verl_lite.trainer.experience import Experience

from tests.runs import ROLLOUT
from verl_lite import load_config
from verl_lite.batch import Batch, Ragged
from verl_lite.controller.dispatch import Dispatch, scatter
from verl_lite.data.sampler import PromptSampler
from verl_lite.reward.pool import RewardResult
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

    def __getitem__(self, role):
        return self

    def update_weights(self, _version=0):
        pass

    sleep = update_weights

    def watch(self, future):
        return future.result

    def generate(self, batch, _sampling):
        def answer(part):
            ids = Ragged.from_lengths(np.ones(len(part) * self.length, np.int32), [self.length] * len(part))
            texts = np.full(len(part), "", object)
            return {"response_ids": ids, "rollout_log_probs": self._noise(ids), "output": texts, "finish_reason": texts}

        return self._dispatch(batch, answer)

    def compute_log_prob(self, batch):
        return self._dispatch(
            batch, lambda part: dict.fromkeys(("log_probs", "entropy"), self._noise(part["response_ids"]))
        )

    def compute_values(self, batch):
        return self._dispatch(batch, lambda part: {"values": self._noise(part["response_ids"])})

    def update(self, batch, _lr):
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


def time_steps(settings, responses, length, ranks):
    """Five steps after a warm-up."""
    prompts = responses // GROUP
    sizes = [f"data.train_batch_size={prompts}", f"{ROLLOUT}.n={GROUP}", f"data.max_response_length={length}"]
    config = load_config([*settings, *sizes, f"trainer.nnodes={ranks // 8}", "trainer.n_gpus_per_node=8"])
    prompt = SimpleNamespace(
        ids=np.ones(PROMPT_TOKENS, np.int32), data_source="", ground_truth="", extra_info={}, origin=""
    )
    inputs = SimpleNamespace(train=[prompt] * prompts, stop_tokens=(0,), runs_reward_function=True, reward_model=None)
    workers, state = InstantWorkers(ranks, length), TrainState(PromptSampler(prompts, True, 0), 0.001)
    experience, updater = Experience(config, inputs, workers, InstantRewards()), Updater(config, workers, 2)
    seconds = []
    for _ in range(6):
        workers.seconds = 0.0
        seconds.append(train_step(config, state, workers, experience, updater)[1]["timing_s/step"] - workers.seconds)
    return seconds[1:]
