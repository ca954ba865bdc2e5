"""A response's score: the reward function's, the reward model's, and DAPO's length penalty."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.config.schema import Config, RewardShapingConfig
from verl_lite.controller import RayWorkerGroup
from verl_lite.errors import Failure, RewardError
from verl_lite.preflight import Inputs
from verl_lite.preflight.reward_model import RewardModelFacts
from verl_lite.reward.pool import RewardPool, RewardRequest
from verl_lite.trainer.metrics import StepMetrics


def objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))


class Scorer:
    def __init__(self, config: Config, inputs: Inputs, workers: RayWorkerGroup, pool: RewardPool) -> None:
        self._config, self._inputs, self._workers, self._pool = config.reward, inputs, workers, pool

    def start(self, batch: Batch, metrics: StepMetrics, shaped: bool = True) -> Callable[[], dict[str, np.ndarray]]:
        """Returns at once. The result waits, and gives `score` (NaN where skipped), `raw_score` and `extras`."""
        wait_for_function = None
        if self._inputs.runs_reward_function:
            future = self._pool.submit([self._request(batch, row) for row in range(len(batch))])
            wait_for_function = self._workers.watch(future)

        def wait() -> dict[str, np.ndarray]:
            scores, extras = np.zeros(len(batch)), [dict[str, Any]() for _ in range(len(batch))]
            if self._inputs.reward_model:
                scores = self._model_scores(batch, self._inputs.reward_model, metrics)
                extras = [{"reward_model": score} for score in scores.tolist()]
            if wait_for_function:
                with metrics.timed("reward"):
                    results = wait_for_function()
                extras = [known | result.extras for known, result in zip(extras, results, strict=True)]
                if self._config.counts_rule_reward:
                    scores = scores + [np.nan if result.score is None else result.score for result in results]
            penalty = overlong_penalty(batch["response_ids"].lengths, self._config.reward_kwargs) if shaped else 0
            return {"score": scores + penalty, "raw_score": scores, "extras": objects(extras)}

        return wait

    def _request(self, batch: Batch, row: int) -> RewardRequest:
        prompt, truncated = batch["prompt"][row], batch["finish_reason"][row] != "stop"
        extra_info = {"truncated": truncated} | prompt.extra_info
        return RewardRequest(prompt.data_source, batch["output"][row], prompt.ground_truth, extra_info, prompt.origin)

    def _model_scores(self, batch: Batch, model: RewardModelFacts, metrics: StepMetrics) -> np.ndarray:
        tokenizer, pairs = model.tokenizer, zip(batch["prompt"], batch["output"], strict=True)
        if tokenizer.chat_template:
            chats = [[*prompt.messages, {"role": "assistant", "content": output}] for prompt, output in pairs]
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
        else:
            texts = [_plain_text(prompt.messages, output, self._inputs.tokenizer) for prompt, output in pairs]
        ids = tokenizer(
            texts, add_special_tokens=not tokenizer.chat_template, truncation=True, max_length=model.max_length
        )["input_ids"]
        request = Batch({"response_ids": Ragged.from_rows(ids, np.int32)})
        logits = metrics.measure("reward", self._workers["reward_model"].classify, request)["logits"].astype(float)
        scores = logits[:, model.label]
        if self._config.reward_model.output == "probability":
            # A single logit stands against 0, which makes this its sigmoid.
            rivals = logits if logits.shape[1] > 1 else np.pad(logits, ((0, 0), (0, 1)))
            scores = np.exp(scores - np.logaddexp.reduce(rivals, axis=1))
        if self._config.on_error == "fail" and len(bad := np.flatnonzero(~np.isfinite(scores))):
            origin, output = batch["prompt"][bad[0]].origin, batch["output"][bad[0]]
            raise RewardError(Failure("reward", f"The reward model gave {scores[bad[0]]} for {origin}: {output!r}"))
        return scores


def _plain_text(messages: list[dict[str, Any]], output: str, policy_tokenizer: Any) -> str:
    """A base model's response continues its prompt. A chat model's is a turn of its own."""
    return "\n".join(message["content"] for message in messages) + "\n" * bool(policy_tokenizer.chat_template) + output


def overlong_penalty(lengths: np.ndarray, config: RewardShapingConfig) -> np.ndarray:
    buffer = config.overlong_buffer_cfg
    if not buffer.enable:
        return np.zeros(len(lengths))
    return np.minimum(0, -(lengths - (config.max_resp_len - buffer.len)) / buffer.len * buffer.penalty_factor)
