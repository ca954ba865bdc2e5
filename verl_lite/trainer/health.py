"""Warnings about a run that works but is not learning, and advice for one that ran out of memory."""

import logging
import re
from collections import Counter

from verl_lite.config.plan import ROLLOUT
from verl_lite.config.roles import ACTOR
from verl_lite.errors import Failure

log = logging.getLogger("verl_lite")
OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|MemoryError|can't allocate memory", re.IGNORECASE)
MEMORY_KEYS = {
    "actor.update": f"lower {ACTOR}.ppo_max_token_len_per_gpu or ppo_micro_batch_size_per_gpu; raise "
    f"{ACTOR}.ulysses_sequence_parallel_size; set actor_rollout_ref.model.enable_gradient_checkpointing or lora_rank, "
    f"or {ACTOR}.fsdp_config.keep_gathered=false, optimizer_offload or offload_policy",
    "actor.compute_log_prob": f"lower {ROLLOUT}.log_prob_max_token_len_per_gpu or log_prob_micro_batch_size_per_gpu",
    "ref.compute_log_prob": "lower actor_rollout_ref.ref.log_prob_max_token_len_per_gpu or "
    "log_prob_micro_batch_size_per_gpu",
    "teacher.": "lower actor_rollout_ref.ref.log_prob_max_token_len_per_gpu; set its fsdp_config.param_offload",
    "critic.update": "lower critic.ppo_max_token_len_per_gpu or ppo_micro_batch_size_per_gpu",
    "critic.compute_values": "lower critic.forward_max_token_len_per_gpu or forward_micro_batch_size_per_gpu",
    "reward_model.classify": "lower reward.reward_model.forward_max_token_len_per_gpu or micro_batch_size_per_gpu",
    "rollout.": f"lower {ROLLOUT}.gpu_memory_utilization, kv_cache_gb or max_num_seqs; raise "
    f"tensor_model_parallel_size; set {ACTOR}.fsdp_config.param_offload and optimizer_offload",
    "weight_": f"lower {ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
    "": "use more devices or actor_rollout_ref.model.lora_rank; set each role's param_offload",
}


def add_memory_advice(failure: Failure) -> None:
    if OUT_OF_MEMORY.search(failure.message):
        advice = next(keys for method, keys in MEMORY_KEYS.items() if (failure.method or "").startswith(method))
        failure.message += f"\nMemory ran out in {failure.method or 'the time between phases'}. To need less, {advice}."


def _cause_of_cuts(metrics: dict[str, float]) -> str:
    """The commonest cause, and what to do about it."""
    at_a_turn = metrics.get("episodes/max_turn_length_ratio", 0)
    overflowed = metrics.get("episodes/overflow_ratio", 0)
    at_the_end = metrics["response_length/clip_ratio"] - at_a_turn - overflowed
    if at_a_turn > max(overflowed, at_the_end):
        return f"at {ROLLOUT}.multi_turn.max_turn_length. Raise it if they need an ending to score."
    if overflowed > at_the_end:
        return (
            "because a tool's result or an observation did not fit. Raise data.max_response_length, or shorten the "
            f"results with {ROLLOUT}.multi_turn.max_tool_response_length."
        )
    return "at data.max_response_length. Raise it if they need an ending to score."


class HealthCheck:
    """Warns once each time that a symptom has lasted for its number of steps."""

    def __init__(self) -> None:
        self._steps_with: Counter[str] = Counter()
        self._has_called = False

    def observe(self, metrics: dict[str, float], is_last: bool = False) -> None:
        self._check_rewards(metrics)
        self._check_lengths(metrics)
        self._check_tool_calls(metrics, is_last)
        self._check_rollout(metrics)

    def _check_rewards(self, metrics: dict[str, float]) -> None:
        score = metrics["critic/score/max"]
        is_constant = score == metrics["critic/score/min"] and "actor/distillation/loss" not in metrics
        warning = (
            f"All responses have had the same reward (now {score:g}) for 10 steps, so there is nothing to learn from. "
            "Read some responses in samples.jsonl, and check the reward function."
        )
        self._note("constant", is_constant, steps=10, warning=warning)

    def _check_lengths(self, metrics: dict[str, float]) -> None:
        warning = f"For 5 steps, nearly all responses were cut off {_cause_of_cuts(metrics)}"
        self._note("cut off", metrics["response_length/clip_ratio"] >= 0.9, steps=5, warning=warning)

    def _check_tool_calls(self, metrics: dict[str, float], is_last: bool) -> None:
        self._has_called |= metrics.get("tools/call_frequency", 0) > 0
        steps = min(3, self._steps_with["no calls"] + 1) if is_last else 3  # A shorter run is warned at its end.
        warning = (
            "No tool has been called so far. Read some turns in samples.jsonl, and check that the model writes calls "
            f"as {ROLLOUT}.multi_turn.format reads them, and that the prompts give it a reason to."
        )
        self._note("no calls", "tools/call_frequency" in metrics and not self._has_called, steps, warning)

    def _check_rollout(self, metrics: dict[str, float]) -> None:
        gap = metrics.get("training/rollout_log_probs_diff_mean", 0)
        is_fresh = not metrics.get("training/off_policy/trajectory_staleness_worst/max")  # Older weights do differ.
        warning = (
            f"The rollout's log-probs differ from the trainer's by {gap:.2f} on average; bf16 explains about 0.04. "
            "Check the rollout's precision and engine_kwargs, or set algorithm.rollout_correction.rollout_is."
        )
        self._note("drift", is_fresh and gap > 0.15, steps=1, warning=warning)

        # The symptom never clears, so this warning comes once in a run.
        has_sampled_unknown = self._steps_with["unknown tokens"] > 0 or "response/unknown_tokens" in metrics
        warning = (
            "The model sampled ids that its tokenizer does not have, and the reward sees nothing in their place. "
            "response/unknown_tokens counts them. Check actor_rollout_ref.model.tokenizer_path, or cut off such rare "
            f"tokens with {ROLLOUT}.top_p."
        )
        self._note("unknown tokens", has_sampled_unknown, steps=1, warning=warning)

    def _note(self, symptom: str, present: bool, steps: int, warning: str) -> None:
        self._steps_with[symptom] = self._steps_with[symptom] + 1 if present else 0
        if self._steps_with[symptom] == steps:
            log.warning(warning)
