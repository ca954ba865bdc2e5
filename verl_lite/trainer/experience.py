"""From prompts to scored responses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.batch.partition import rows_by_group
from verl_lite.config.roles import SamplingConfig
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.data.prompts import Prompt
from verl_lite.data.sampler import PromptSampler
from verl_lite.errors import Failure, RewardError
from verl_lite.preflight import Inputs
from verl_lite.reward.pool import RewardPool
from verl_lite.rollout.interface import Sampling
from verl_lite.trainer.metrics import StepMetrics
from verl_lite.trainer.scoring import Scorer, objects

GREEDY = SamplingConfig(do_sample=False)
FEWEST_TRIES = 10


def prompt_rows(prompts: list[Prompt], n: int, seed: tuple[int, ...]) -> Batch:
    """n rows for each prompt. A row's random stream depends on `seed`, its prompt's place and its own, and no more."""
    seeds = [np.random.SeedSequence([*seed, group]).generate_state(n, np.uint64) for group in range(len(prompts))]
    repeated = [prompt for prompt in prompts for _ in range(n)]
    return Batch(
        {
            "group": np.repeat(np.arange(len(prompts)), n),
            "seed": (np.concatenate(seeds) >> np.uint64(1)).astype(np.int64),
            "prompt": objects(repeated),
            "prompt_ids": Ragged.from_rows((prompt.ids for prompt in repeated), np.int32),
        }
    )


class Experience:
    def __init__(self, config: Config, inputs: Inputs, workers: RayWorkerGroup, pool: RewardPool) -> None:
        self._config, self._inputs, self._workers = config, inputs, workers
        self._scorer = Scorer(config, inputs, workers, pool)
        self._vocabulary = max(inputs.tokenizer.get_vocab().values()) + 1

    def collect(
        self, step: int, sampler: PromptSampler, metrics: StepMetrics
    ) -> tuple[Batch, Callable[[Batch], Batch]]:
        """A step's responses, and a function that waits for their scores and leaves out those that have none."""
        pending: list[Callable[[], dict[str, np.ndarray]]] = []
        with self._rollout_awake(step - 1, metrics):
            if self._config.algorithm.filter_groups.enable:
                batch = self._sample_until_varied(step, sampler, metrics)
            else:
                batch = self._sample(sampler, step, 0, metrics)
                pending.append(self._scorer.start(batch, metrics))
            if self._config.algorithm.adv_estimator == "remax":
                pending.append(self._start_greedy_baseline(batch, metrics))

        def add_scores(unscored: Batch) -> Batch:
            columns = {name: column for wait in pending for name, column in wait().items()}
            return _without_unscored(unscored.with_columns(**columns), metrics)

        return batch.with_columns(policy_version=np.full(len(batch), step - 1)), add_scores

    def validate(self, step: int) -> Batch:
        settings, metrics = self._config.actor_rollout_ref.rollout.val_kwargs, StepMetrics()
        rows = prompt_rows(list(self._inputs.val), settings.n, (self._config.trainer.seed, 0, 0))
        with self._rollout_awake(step, metrics):
            batch = self._generate(rows, settings, metrics)
        return _without_unscored(batch.with_columns(**self._scorer.start(batch, metrics, shaped=False)()), metrics)

    @contextmanager
    def _rollout_awake(self, version: int, metrics: StepMetrics) -> Iterator[None]:
        """The version of the weights is the number of steps that have trained them."""
        with metrics.timed("update_weights"):
            self._workers["rollout"].update_weights(version)
        yield
        with metrics.timed("update_weights"):
            self._workers["rollout"].sleep()

    def _sample(self, sampler: PromptSampler, step: int, attempt: int, metrics: StepMetrics) -> Batch:
        data, rollout = self._config.data, self._config.actor_rollout_ref.rollout
        prompts = [self._inputs.train[row] for row in sampler.take(data.gen_batch_size or data.train_batch_size)]
        rows = prompt_rows(prompts, rollout.n, (self._config.trainer.seed, step, attempt))
        return self._generate(rows, rollout, metrics)

    def _generate(self, rows: Batch, settings: SamplingConfig, metrics: StepMetrics) -> Batch:
        temperature = 0.0 if settings.greedy else settings.temperature
        length, stops = self._config.data.max_response_length, self._inputs.stop_tokens
        sampling = Sampling(length, stops, temperature, max(settings.top_k, 0), settings.top_p)
        generate = self._workers["rollout"].generate
        generated = metrics.measure("gen", generate, rows.select("group", "seed", "prompt_ids"), sampling)
        ids = generated["response_ids"]
        metrics["perf/generated_tokens"] = metrics.get("perf/generated_tokens", 0) + len(ids.values)
        metrics["perf/generated_tokens_per_second"] = metrics["perf/generated_tokens"] / metrics["timing_s/gen"]
        if unknown := int((ids.values >= self._vocabulary).sum()):
            metrics["response/unknown_tokens"] = metrics.get("response/unknown_tokens", 0) + unknown
        mask = ids.like(np.ones(len(ids.values), bool))
        return rows.with_columns(**generated.columns, loss_mask=mask)

    def _start_greedy_baseline(self, batch: Batch, metrics: StepMetrics) -> Callable[[], dict[str, np.ndarray]]:
        one_for_each_prompt = batch.select("group", "seed", "prompt", "prompt_ids").take(_firsts(rows_by_group(batch)))
        wait = self._scorer.start(self._generate(one_for_each_prompt, GREEDY, metrics), metrics)
        return lambda: {"greedy_score": wait()["score"][batch["group"]]}

    def _sample_until_varied(self, step: int, sampler: PromptSampler, metrics: StepMetrics) -> Batch:
        """DAPO's dynamic sampling: a group whose responses all score the same teaches nothing, so it is replaced."""
        data, settings = self._config.data, self._config.algorithm.filter_groups
        one_pass = len(self._inputs.train) // (data.gen_batch_size or data.train_batch_size)
        tries = settings.max_num_gen_batches if settings.max_num_gen_batches > 0 else max(one_pass, FEWEST_TRIES)
        groups: list[Batch] = []
        for attempt in range(tries):
            batch = self._sample(sampler, step, attempt, metrics)
            batch = batch.with_columns(**self._scorer.start(batch, metrics)())
            groups += [group for group in map(batch.take, rows_by_group(batch)) if _varies(group, settings.metric)]
            if len(groups) >= data.train_batch_size:
                metrics["train/num_gen_batches"] = attempt + 1
                kept = groups[: data.train_batch_size]
                numbers = np.repeat(np.arange(len(kept)), list(map(len, kept)))
                return Batch.concat(kept).with_columns(group=numbers)
        raise _reward_error(
            f"After {tries} tries, only {len(groups)} of the {data.train_batch_size} groups that a step needs vary in "
            f"{settings.metric!r}. The prompts are too easy or too hard, or the reward is constant. "
            "Raise algorithm.filter_groups.max_num_gen_batches to try for longer."
        )


def _firsts(groups: Iterable[list[int]]) -> list[int]:
    return [rows[0] for rows in groups]


def _varies(group: Batch, metric: str) -> bool:
    scored = np.isfinite(group["score"])
    if metric in ("reward", "seq_reward", "seq_final_reward", "score"):
        return len(set(group["raw_score" if metric == "score" else "score"][scored])) > 1
    try:
        return len({extras[metric] for extras in group["extras"][scored]}) > 1
    except KeyError:
        raise _reward_error(f"algorithm.filter_groups.metric={metric}, but the reward returns no such key.") from None


def _without_unscored(batch: Batch, metrics: StepMetrics) -> Batch:
    scored = np.isfinite(batch["score"] + batch.columns.get("greedy_score", 0))
    metrics["reward/skipped"] = int((~scored).sum())
    if not scored.any():
        raise _reward_error("No response of this batch could be scored. Set reward.on_error=fail to see the cause.")
    return batch.take(np.flatnonzero(scored))


def _reward_error(message: str) -> RewardError:
    return RewardError(Failure("reward", message))
